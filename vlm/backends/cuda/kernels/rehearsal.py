"""Compiles a pass's kernels side by side, where a real run would wait a second for each in turn."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import torch
import triton
from triton.runtime import driver

from vlm import host

_THREADS = 8
_LAUNCH = triton.KernelInterface.__getitem__


@contextmanager
def rehearsal() -> Iterator[None]:
    """In the block, `kernel[grid](...)` only has the kernel compiled. At its end all are loaded.

    So a pass in it leaves the caches as they were, and its results are noise. Torch's own
    operations still run, and so does a `Launch` that has run before.
    """
    wanted: dict[tuple[object, ...], Any] = {}

    def compile_for(kernel: Any, grid: tuple[int, ...]) -> Callable[..., None]:
        def note(*arguments: object, **options: object) -> None:
            # Triton tells variants apart too, but takes longer than all the rest of a layer.
            key = id(kernel), *map(_traits, arguments), *options.items()
            if key not in wanted:
                wanted[key] = kernel.warmup(*arguments, grid=grid, **options)

        return note

    with ThreadPoolExecutor(min(host.cores(), _THREADS), "vlm-compile") as threads:
        with triton.AsyncCompileMode(threads, ignore_errors=True):
            triton.KernelInterface.__getitem__ = compile_for
            try:
                yield
            finally:
                triton.KernelInterface.__getitem__ = _LAUNCH
            fresh = {x.result() for x in wanted.values() if isinstance(x, triton.FutureKernel)}
        for kernel in fresh:
            # Triton 3.6 builds a launcher with the C compiler. This only fills its cache on disk:
            # launchers share a module's name, so two threads that load them can get each other's.
            threads.submit(driver.active.launcher_cls, kernel.src, kernel.metadata)
    for kernel in fresh:
        kernel[1, 1, 1]  # binding a grid loads it, which a capture should not have to do


def is_rehearsal() -> bool:
    """Whether kernels leave their outputs unwritten. Indices for torch must then be filled."""
    return triton.KernelInterface.__getitem__ is not _LAUNCH


def _traits(argument: object) -> object:
    """What Triton may choose a kernel's variant by."""
    if isinstance(argument, torch.Tensor):
        return argument.dtype, argument.data_ptr() % 16
    return argument if isinstance(argument, int | float | str | tuple) else type(argument)
