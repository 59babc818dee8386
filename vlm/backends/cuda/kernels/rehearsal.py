"""Compiles a pass's kernels side by side. Run as it is, it would wait a second for each in turn."""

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
    """In the block, Triton's kernels are not launched. By its end they are compiled and loaded.

    So its passes leave the caches as they were, and their results are noise.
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
    """All that Triton may choose a kernel's variant by."""
    if isinstance(argument, torch.Tensor):
        return argument.dtype, argument.data_ptr() % 16
    return argument if isinstance(argument, int | str | tuple) else type(argument)
