"""The CUDA backend on a GPU if there is one, and otherwise its kernels in Triton's interpreter."""

import pytest
import torch

pytest.importorskip("triton", reason="Triton has no build for this platform")

from vlm.backends import Backend
from vlm.backends.cuda.backend import CudaBackend

GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda:0" if GPU else "cpu")
DTYPE = torch.bfloat16 if GPU else torch.float32  # the interpreter has no bfloat16 products
TOLERANCE = 2e-2 if GPU else 1e-4


class Interpreted(CudaBackend):
    def __init__(self, device, dtype):
        Backend.__init__(self, device, dtype)
        self._cores, self._flashinfer_works = 8, {}

    upload, download = Backend.upload, Backend.download
    graph_sizes, capture, replayed = Backend.graph_sizes, Backend.capture, Backend.replayed


def fast_backend():
    return (CudaBackend if GPU else Interpreted)(DEVICE, DTYPE)


def reference_backend():
    return Backend(DEVICE, torch.float32)


def random(*shape):
    return torch.randn(shape, device=DEVICE).to(DTYPE)


def wide(tensor):
    """A float32 copy, for the reference backend."""
    return None if tensor is None else tensor.to(torch.float32, copy=True)


def assert_close(ours, reference):
    torch.testing.assert_close(ours.float(), reference, atol=TOLERANCE, rtol=TOLERANCE)
