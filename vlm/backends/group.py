"""Some ranks, and the collectives that they run together. Alone, a rank does nothing here."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

_UNITS = (128, 32, 8, 1)  # kernels and quantized groups suit the larger ones
_FEWEST = 4  # units for each rank, so that their shares differ little

# Newer releases of torch warn of the older names.
_ALL_GATHER = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
_REDUCE_SCATTER = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)

Pending = Callable[[], Tensor]  # waits for a collective, and returns its result


@dataclass(frozen=True)
class Group:
    """Every rank must make the same calls in the same order, `shard` aside."""

    rank: int = 0
    size: int = 1
    handle: Any = field(default=None, repr=False)  # torch's process group, once they have met
    # Where tensors must be to travel. With gloo that is the host, wherever they are computed.
    wire: torch.device = field(default_factory=lambda: torch.device("cpu"))

    def shard(self, total: int) -> slice:
        """This rank's run of a width."""
        unit = next((x for x in _UNITS if total >= _FEWEST * x * self.size), 1)
        if total % (32 * self.size) == 0:  # the fullest rank sizes the KV pool of all
            unit = 32
        units = -(-total // unit)
        first, last = (units * rank // self.size * unit for rank in (self.rank, self.rank + 1))
        return slice(first, min(last, total))

    def sum(self, x: Tensor) -> Tensor:
        """In place."""
        if self.size == 1:
            return x
        dist.all_reduce(sent := x.to(self.wire), group=self.handle)
        return x if sent is x else x.copy_(sent)

    def broadcast(self, x: Tensor, source: int = 0) -> Tensor:
        """In place."""
        if self.size == 1:
            return x
        dist.broadcast(sent := x.to(self.wire), group=self.handle, group_src=source)
        return x if sent is x else x.copy_(sent)

    def post(self, x: Tensor) -> Pending:
        """Be the source of a `broadcast`, without waiting. `x` must not change meanwhile."""
        sent = x.to(self.wire)
        work = dist.broadcast(sent, group=self.handle, group_src=self.rank, async_op=True)
        return _pending(work, sent, self.wire)

    def gather(self, x: Tensor, total: int) -> Tensor:
        """Joins the ranks' columns, which are their shares of `total`."""
        if self.size == 1:
            return x
        shares = [Group(rank, self.size).shard(total) for rank in range(self.size)]
        widths = [share.stop - share.start for share in shares]
        parts = self.gather_rows(F.pad(x, (0, max(widths) - x.shape[1])))().chunk(self.size)
        return torch.cat([part[:, :width] for part, width in zip(parts, widths, strict=True)], 1)

    def gather_rows(self, x: Tensor, beside: bool = False) -> Pending:
        """Join the ranks' rows, of which each has as many. It may run `beside` what follows."""
        sent = x.to(self.wire).contiguous()
        joined = sent.new_empty(self.size * len(x), *x.shape[1:])
        return _pending(_ALL_GATHER(joined, sent, self.handle, beside), joined, x.device)

    def sum_rows(self, x: Tensor, beside: bool = False) -> Pending:
        """Add up the ranks' tensors, and give each the rows that it gave to `gather_rows`."""
        sent = x.to(self.wire)
        own = sent.new_empty(len(x) // self.size, *x.shape[1:])
        work = _REDUCE_SCATTER(own, sent, group=self.handle, async_op=beside)
        return _pending(work, own, x.device)

    def poll(self, numbers: list[int]) -> list[list[int]]:
        """Return each rank's numbers, of which each has as many. It waits for the device."""
        if self.size == 1:
            return [numbers]
        return self.gather_rows(torch.tensor([numbers], dtype=torch.int64))().tolist()

    def least(self, number: int) -> int:
        """Return the smallest of the ranks' values."""
        return min(self.poll([number]))[0]

    def barrier(self) -> None:
        """Wait for all ranks."""
        self.poll([0])

    def exchange(self, data: bytes) -> list[bytes]:
        """Return each rank's bytes. Unlike torch's collectives of objects, it pickles nothing."""
        lengths = [length for (length,) in self.poll([len(data)])]
        padded = self.poll(list(data.ljust(max(lengths) + 1)))
        return [bytes(each[:length]) for each, length in zip(padded, lengths, strict=True)]


def _pending(work: Any, result: Tensor, device: torch.device) -> Pending:
    def wait() -> Tensor:
        if work is not None:
            work.wait()
        return result.to(device)

    return wait


ALONE = Group()
