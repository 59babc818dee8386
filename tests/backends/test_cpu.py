import pytest
import torch

from vlm.backends import Backend, open_backend
from vlm.backends.types import Angles, AttentionShape
from vlm.runtime.batches import lay_out
from vlm.step import Chunk

CPU = torch.device("cpu")


@pytest.mark.parametrize("rows", [1, 37])
@pytest.mark.parametrize("biased", [False, True])
def test_linear_on_a_view_of_wider_rows(rows, biased):
    x, weight = torch.randn(rows, 700)[:, :400], torch.randn(500, 400) / 20
    bias = torch.randn(500) if biased else None
    ours = open_backend(CPU, "float32", "float32", 0).linear(x, weight, bias)
    assert torch.allclose(ours, Backend(CPU, torch.float32).linear(x, weight, bias), atol=1e-4)


@pytest.mark.parametrize("turned", [8, 4])
@pytest.mark.parametrize("pairwise", [False, True])
def test_rotary_with_the_kv_write(turned, pairwise):
    qkv, turns, slots = torch.randn(5, 8, 16), torch.randn(5, turned), torch.tensor([7, 0, 3, 9, 4])
    results = []
    for backend in (open_backend(CPU, "float32", "float32", 0), Backend(CPU, torch.float32)):
        cache, angles = torch.zeros(2, 3, 4, 2, 16), Angles(turns.cos(), turns.sin(), pairwise)
        results.append((backend.rotate_and_store(qkv.clone(), angles, cache, slots), cache))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("name", ["gelu", "gelu_pytorch_tanh"])
def test_a_linear_layer_with_its_activation(name):
    given = torch.randn(37, 400), torch.randn(500, 400) / 10, torch.randn(500), name
    ours, plain = open_backend(CPU, "float32", "float32", 0), Backend(CPU, torch.float32)
    assert (ours.activated_linear(*given) - plain.activated_linear(*given)).abs().max() < 5e-5


def test_decodes_of_different_lengths_in_two_layers():
    shape = AttentionShape(6, 2, 16, 0.3)
    chunks = [Chunk(0, 0, 9, 10, (5, 1, 3), 0, None), Chunk(1, 1, 2, 3, (4,), 0, None)]
    queries, caches = torch.randn(2, 10, 16)[:, :6], torch.randn(2, *shape.cache_shape(6, 4))
    results = []
    for backend in (open_backend(CPU, "float32", "float32", 0), Backend(CPU, torch.float32)):
        attend = backend.paged_attention(shape, 4).plan(lay_out(chunks, [], 4)[1])
        results.append([attend(queries, cache) for cache in caches])
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("rows", [1, 5])
def test_norm_and_gate(rows):
    x, residual, gain = torch.randn(rows, 48), torch.randn(rows, 48), torch.randn(48)
    ours, plain = open_backend(CPU, "float32", "float32", 0), Backend(CPU, torch.float32)
    torch.testing.assert_close(*(each.norm(x, residual, gain, None, 0.1) for each in (ours, plain)))
    torch.testing.assert_close(ours.gate(x), plain.gate(x))
