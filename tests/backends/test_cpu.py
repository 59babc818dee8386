import pytest
import torch

from vlm.backends import Backend, open_backend

CPU = torch.device("cpu")


@pytest.mark.parametrize("rows", [1, 37])
@pytest.mark.parametrize("biased", [False, True])
def test_linear_on_a_view_of_wider_rows(rows, biased):
    x, weight = torch.randn(rows, 700)[:, :400], torch.randn(500, 400) / 20
    bias = torch.randn(500) if biased else None
    ours = open_backend(CPU, "float32", "float32", 0).linear(x, weight, bias)
    assert torch.allclose(ours, Backend(CPU, torch.float32).linear(x, weight, bias), atol=1e-4)
