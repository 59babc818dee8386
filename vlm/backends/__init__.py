"""What runs on a device. `reference` is plain torch, and is the oracle of `cuda`."""

import logging

import torch

from vlm.backends.cpu import CpuBackend
from vlm.backends.group import ALONE, Group
from vlm.backends.reference.backend import Backend
from vlm.errors import LoadError

__all__ = ["Backend", "open_backend", "open_device"]

log = logging.getLogger("vlm")


def open_device(name: str, group: Group = ALONE) -> torch.device:
    """The ranks of a group take consecutive GPUs, from the one named."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    kind, _, index = name.partition(":")
    if name == "cpu":
        return torch.device("cpu")
    if kind != "cuda" or not (index or "0").isdecimal():
        raise LoadError(f"unknown device {name!r}; use auto, cpu, cuda or cuda:N")
    if int(index or 0) >= (count := torch.cuda.device_count()):
        raise LoadError(f"there is no device {name!r}: torch sees {count} NVIDIA GPUs")
    if int(index or 0) + group.size > count:
        raise LoadError(
            f"tensor_parallel is {group.size}, but from {name!r} on "
            f"torch sees {count - int(index or 0)} NVIDIA GPUs"
        )
    device = torch.device("cuda", int(index or 0) + group.rank)
    torch.cuda.set_device(device)
    return device


def open_backend(
    device: torch.device,
    dtype: str,
    stored: str,
    parameters: int,
    quantization: str | None = None,
    cache_dtype: str = "auto",
    group: Group = ALONE,
) -> Backend:
    """`stored` is the checkpoint's dtype, which with its size decides what "auto" means."""
    backend = _backend(device, dtype, stored, parameters, group)
    backend.group = group
    backend.use_fp8(quantization == "fp8", cache_dtype == "fp8")
    return backend


def _backend(
    device: torch.device, dtype: str, stored: str, parameters: int, group: Group
) -> Backend:
    if device.type == "cpu":
        if dtype == "auto":
            free = Backend(device, torch.float32).free_memory() // group.size
            fits = group.least(int(4.5 * parameters < free), device)
            dtype = "float32" if fits and not _cpu_has_bfloat16() else "bfloat16"
        x86 = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
        return (CpuBackend if x86 else Backend)(device, getattr(torch, dtype))

    card, ampere = torch.cuda.get_device_name(device), torch.cuda.get_device_capability()[0] >= 8
    if dtype == "auto":
        # Checkpoints stored in float32 are served in half that, as the fast kernels need.
        dtype = "bfloat16" if ampere and stored != "float16" else "float16"
    if dtype == "bfloat16" and not ampere:
        raise LoadError(f"the {card} has no bfloat16; use --dtype float16")
    if dtype == "float32" or not ampere:
        log.warning("%s on the %s runs in plain torch, which is slow", dtype, card)
        return Backend(device, getattr(torch, dtype))
    from vlm.backends.cuda.backend import CudaBackend  # imports Triton

    return CudaBackend(device, getattr(torch, dtype))


def _cpu_has_bfloat16() -> bool:
    """Only with AMX do bfloat16 products clearly beat float32."""
    return bool(torch.cpu._is_amx_tile_supported() and torch.cpu._init_amx())
