"""The CUDA backend on a GPU if there is one, and otherwise its kernels in Triton's interpreter."""

from dataclasses import replace

import pytest
import torch

pytest.importorskip("triton", reason="Triton has no build for this platform")

import tests.support.ptx  # noqa: F401
from vlm.backends import Backend
from vlm.backends.cuda.backend import CudaBackend
from vlm.backends.cuda.kernels.card import Card

GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda:0" if GPU else "cpu")
DTYPE = torch.bfloat16 if GPU else torch.float32  # the interpreter has no bfloat16 products
TOLERANCE = 2e-2 if GPU else 1e-4
GELU = "gelu_pytorch_tanh"


def _patch_the_language_once_a_launch():
    """The interpreter does it at each call of a device function, which is most of its time."""
    from triton.runtime import interpreter

    patch, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def patch_once(function):
        known = function.__module__ in patched
        patched.add(function.__module__)
        return None if known else patch(function)

    def launch_afresh(*arguments, **options):
        patched.clear()
        return launch(*arguments, **options)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_afresh


def _keep_masks_boolean():
    """Triton 3.9's interpreter broadcasts a scalar comparison as integers, and refuses that."""
    from triton.runtime.interpreter import InterpreterBuilder

    splat = InterpreterBuilder.create_splat

    def splat_as_it_is(builder, shape, scalar):
        result = splat(builder, shape, scalar)
        if scalar.data.dtype == bool:
            result.data = result.data.astype(bool)
        return result

    InterpreterBuilder.create_splat = splat_as_it_is


def _spare_idle_work():
    """The interpreter works out whether each integer sum overflows, and only a debug run looks.

    It also builds a table of all dtypes for each one that it looks up.
    """
    from triton.runtime import interpreter

    builder, look_up, known = interpreter.interpreter_builder, interpreter._get_np_dtype, {}
    builder.options = replace(builder.options, sanitize_overflow=builder.options.debug)

    def numpy_dtype(dtype):
        if (name := dtype.scalar.name) not in known:
            known[name] = look_up(dtype)
        return known[name]

    interpreter._get_np_dtype = numpy_dtype


_patch_the_language_once_a_launch()
_spare_idle_work()
_keep_masks_boolean()


class Interpreted(CudaBackend):
    def __init__(self, device, dtype):
        Backend.__init__(self, device, dtype)
        self._card, self._flashinfer_works = Card(8, 99 << 10), {}

    upload, download = Backend.upload, Backend.download
    graph_sizes, capture, _captured = Backend.graph_sizes, Backend.capture, Backend._captured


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
