"""FlashInfer's all-reduce, residual add and RMSNorm in one kernel, for the ranks of one machine."""

import logging
import socket
from collections.abc import Callable
from typing import Any

import msgspec
import torch
from torch import Tensor

from vlm.backends.group import Group
from vlm.errors import first_line

log = logging.getLogger("vlm")

MOST_ROWS = 256  # it is made for latency; NCCL moves a prefill's rows as fast
_TOLERANCE = 0.02  # of the result's norm; the kernels round at different places

# (x, residual, weight, eps) -> the norm of the ranks' x plus the residual, and that sum
SumNorm = Callable[[Tensor, Tensor, Tensor, float], tuple[Tensor, Tensor]]


class _Exchange:
    """How FlashInfer's ranks swap their memory handles. Its own way would send pickles."""

    def __init__(self, group: Group) -> None:
        self._group = group

    def Get_rank(self) -> int:
        return self._group.rank

    def Get_size(self) -> int:
        return self._group.size

    def allgather(self, data: Any) -> list[Any]:
        return [*map(msgspec.msgpack.decode, self._group.exchange(msgspec.msgpack.encode(data)))]

    def bcast(self, data: Any, root: int) -> Any:
        return self.allgather(data)[root]

    def barrier(self) -> None:
        self._group.barrier()


def open_kernel(group: Group, width: int, dtype: torch.dtype) -> SumNorm:
    """Map the ranks' buffers into each other's memory, and return the kernel that uses them."""
    from flashinfer import comm

    workspace = comm.create_allreduce_fusion_workspace(
        "trtllm", group.size, group.rank, MOST_ROWS, width, dtype, comm_backend=_Exchange(group)
    )

    def run(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
        normed, total = x.new_empty(x.shape), x.new_empty(x.shape)
        comm.allreduce_fusion(
            x.contiguous(),
            workspace,
            comm.AllReduceFusionPattern.kARResidualRMSNorm,
            residual_out=total,
            norm_out=normed,
            residual_in=residual.contiguous(),
            rms_gamma=weight,
            rms_eps=eps,
            fp32_acc=True,
        )
        return normed, total

    return run


def _compile() -> None:
    from flashinfer.comm.trtllm_ar import get_trtllm_comm_module

    get_trtllm_comm_module()


def checked_kernel(group: Group, like: Tensor, plain: SumNorm) -> SumNorm | None:
    """Return the fused kernel for rows `like` this one, if on every rank it agrees with `plain`.

    The ranks agree after each stage, since one that went on alone would wait for ever.
    """
    kernels: list[SumNorm] = []

    def check_machine() -> None:
        if len(set(group.exchange(socket.gethostname().encode()))) > 1:
            raise RuntimeError("the tensor-parallel ranks are on several machines")
        if not group.rank:
            log.info("preparing the fused all-reduce; a first start compiles it, for many minutes")
        _compile()

    def make() -> None:
        kernels.append(open_kernel(group, len(like), like.dtype))

    def compare() -> None:
        common, own = (
            torch.Generator().manual_seed(0),
            torch.Generator().manual_seed(1 + group.rank),
        )
        errors = []
        for rows in (1, 7, MOST_ROWS):  # it has one way for few rows, and another for many
            x, residual = (
                torch.randn(rows, len(like), generator=g).to(like) for g in (own, common)
            )
            weight = torch.randn(len(like), generator=common).to(like)
            both = [f(x.clone(), residual.clone(), weight, 1e-6) for f in (kernels[0], plain)]
            errors += [
                (a - b).float().norm() / b.float().norm() for a, b in zip(*both, strict=True)
            ]
        if not (worst := torch.stack(errors).max()) < _TOLERANCE:
            raise RuntimeError(f"its result is off by {worst:.0%}")

    for stage in (check_machine, make, compare):
        cause = ""
        try:
            stage()
        except Exception as error:
            cause = first_line(error)
        if failure := next(filter(None, group.exchange(cause.encode())), None):
            if not group.rank:
                log.warning("FlashInfer's fused all-reduce is not used: %s", failure.decode())
            return None
    if not group.rank:
        log.info("FlashInfer's fused all-reduce agrees with the plain one, and is used")
    return kernels[0]
