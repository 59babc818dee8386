"""What runs on a device. `reference` is plain torch, and is the oracle of `cuda`."""

import logging

import torch

from vlm import host
from vlm.backends import probes
from vlm.backends.cpu import CpuBackend
from vlm.backends.mesh import SOLE, Mesh, card_sharing
from vlm.backends.reference.backend import Backend
from vlm.errors import LoadError

__all__ = ["Backend", "open_backend", "open_device"]

log = logging.getLogger("vlm")


def open_device(name: str, index: int = 0, ranks: int = 1) -> torch.device:
    """Select a device by the name that the user gave, and warn of what will make it slow.

    The `ranks` of one machine take consecutive GPUs, from the one named. This is the `index`-th.
    """
    if name == "cpu":
        return torch.device("cpu")
    kind, _, number = name.partition(":")
    if name != "auto" and (kind != "cuda" or not (number or "0").isdecimal()):
        raise LoadError(f"unknown device {name!r}; use auto, cpu, cuda or cuda:N")
    first, count = int(number or 0), probes.gpu_count()
    unusable = None if count or (check := probes.check_gpu()).status == "ok" else check
    if name == "auto" and not count:
        if unusable and not index:
            log.warning("running on the CPU, because %s", unusable)
        return torch.device("cpu")
    if first >= count:
        why = f"; {unusable}" if unusable else ""
        raise LoadError(f"there is no device {name!r}: torch sees {count} NVIDIA GPUs{why}")
    if first + ranks > count and not card_sharing():
        raise LoadError(
            f"the parallel options ask for {ranks} ranks, but from 'cuda:{first}' on "
            f"torch sees {count - first} NVIDIA GPUs; --ray places ranks on several machines"
        )
    device = torch.device("cuda", first if card_sharing() else first + index)
    for check in (probes.check_gpu(device.index), probes.check_compiler()):
        if check.status == "problem":
            raise LoadError(str(check))
        if check.status == "warning" and not index:
            log.warning("%s", check)
    torch.cuda.set_device(device)
    return device


def open_backend(
    device: torch.device,
    dtype: str,
    parameters: int = 0,
    quantization: str | None = None,
    cache_dtype: str = "auto",
    mesh: Mesh = SOLE,
) -> Backend:
    """Build the fastest backend that works on a device.

    On a CPU, the number of `parameters` decides whether "auto" has room for float32.
    """
    torch.set_num_threads(min(torch.get_num_threads(), host.cores()))  # torch ignores CPU quotas
    on_cpu = device.type == "cpu"
    backend = _on_cpu(device, dtype, parameters, mesh) if on_cpu else _on_gpu(device, dtype)
    backend.mesh = mesh
    backend.use_fp8(quantization in ("fp8", "fp8-all"), cache_dtype == "fp8")
    backend.fp8_encoders = quantization == "fp8-all"
    return backend


def _on_cpu(device: torch.device, dtype: str, parameters: int, mesh: Mesh) -> Backend:
    if dtype == "auto":
        fits = mesh.world.least(int(4.5 * parameters < host.free_memory() // mesh.neighbours))
        dtype = "float32" if fits and not _cpu_has_amx() else "bfloat16"
    x86 = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
    return (CpuBackend if x86 else Backend)(device, getattr(torch, dtype))


def _on_gpu(device: torch.device, dtype: str) -> Backend:
    card, ampere = torch.cuda.get_device_name(device), torch.cuda.get_device_capability()[0] >= 8
    if dtype == "auto":
        # Whatever the checkpoint says: most that are stored in float16 were trained in bfloat16,
        # and their activations can overflow it.
        dtype = "bfloat16" if ampere else "float16"
    if dtype == "bfloat16" and not ampere:
        raise LoadError(f"the {card} has no bfloat16; use --dtype float16")
    if dtype == "float32":
        log.warning("float32 on the %s runs in plain torch, which is slow", card)
    if dtype == "float32" or not ampere or probes.check_compiler().status != "ok":
        return Backend(device, getattr(torch, dtype))
    from vlm.backends.cuda.backend import CudaBackend  # imports Triton

    probes.put_ninja_on_path()
    return CudaBackend(device, getattr(torch, dtype))


def _cpu_has_amx() -> bool:
    """Only with AMX do bfloat16 products clearly beat float32.

    A virtual machine may list AMX and yet refuse its use, and only a private call of torch's asks.
    """
    ask_for_amx = getattr(torch.cpu, "_init_amx", None)
    return bool(ask_for_amx and ask_for_amx())
