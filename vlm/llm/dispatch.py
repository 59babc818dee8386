"""Expert parallelism: which experts a rank holds, and how rows get to them and back.

The ranks of a tensor-parallel group all have the same rows. Each runs the experts that it holds,
and the layer's all-reduce combines the results. Data-parallel groups have different rows, so these
are first dispatched by an all-gather, and the results combined by a reduce-scatter. Both have a
shape that is known before the routes are, so a step waits for nothing and fits in a CUDA graph.
"""

from collections.abc import Callable
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from vlm.backends.group import ALONE, Group, Pending
from vlm.backends.types import ELSEWHERE, Experts, Routes
from vlm.errors import LoadError
from vlm.layers.weights import Weights

_FEWEST_HALVED = 32  # rows of a group. Each half reads the experts' weights, so few rows stay whole

# (rows, their routes, their adapters, the shared expert's result) -> the sum of their experts
Mix = Callable[[Tensor, Routes, Tensor | None, Pending | None], Tensor]


class Dispatcher:
    """One rank's part of one layer's experts."""

    def __init__(self, weights: Weights, count: int) -> None:
        self._backend, mesh = weights.backend, weights.backend.mesh
        self._groups = mesh.data if weights.in_step else ALONE
        tensor, groups = mesh.tensor, self._groups
        self.ranks = Group(groups.rank * tensor.size + tensor.rank, groups.size * tensor.size)
        if count < self.ranks.size:
            raise LoadError(
                f"expert_parallel has {self.ranks.size} ranks to give whole experts to, "
                f"but a layer has only {count}"
            )
        first, last = (count * x // self.ranks.size for x in (self.ranks.rank, self.ranks.rank + 1))
        self.own = slice(first, last)
        numbers = [x - first if first <= x < last else ELSEWHERE for x in range(count)]
        # Each expert's number on this rank. The last entry is for rows of padding.
        self._numbers = torch.tensor([*numbers, ELSEWHERE], dtype=torch.int32).to(
            self._backend.device
        )

    def share_of(self, experts: Experts) -> Experts:
        """Mark experts as this rank's. Their matrices were read so, and their biases whole."""
        first, last = (
            x if x is None else x[self.own] for x in (experts.gate_up_bias, experts.down_bias)
        )
        return replace(experts, gate_up_bias=first, down_bias=last, ranks=self.ranks.size)

    def __call__(
        self, mix: Mix, x: Tensor, routes: Routes, adapters: Tensor | None, shared: Pending | None
    ) -> Tensor:
        """Return this rank's part of the sum for its own rows. `mix` runs the rank's experts."""
        if self._groups.size == 1:
            return mix(x, Routes(self._numbers[routes.ids], routes.shares), adapters, shared)
        rows, (count, chosen) = self._backend.lockstep_rows, routes.ids.shape
        labels = [routes.ids.float(), routes.shares]
        labels += [] if adapters is None else [adapters[:, None].float()]
        padded = F.pad(x, (0, 0, 0, rows - count)) if rows > count else x
        label = F.pad(torch.cat(labels, 1), (0, 0, 0, rows - count), value=len(self._numbers) - 1)

        # With two halves, the second travels while the first is computed, and then the reverse.
        halved = self._backend.mesh.overlaps and rows >= _FEWEST_HALVED
        parts = zip(padded.chunk(1 + halved), label.chunk(1 + halved), strict=True)
        arriving = [[self._groups.gather_rows(each, halved) for each in part] for part in parts]
        returning = []
        for wait_for_rows, wait_for_labels in arriving:
            ids, shares, owners = wait_for_labels().tensor_split([chosen, 2 * chosen], 1)
            here = Routes(self._numbers[ids.int()], shares.contiguous())
            owner = None if adapters is None else owners[:, 0].long()
            returning.append(self._groups.sum_rows(mix(wait_for_rows(), here, owner, None), halved))
        extra = shared() if shared else None
        out = (torch.cat([wait() for wait in returning]) if halved else returning[0]())[:count]
        return out if extra is None else out.add_(extra)
