"""What LoRA adapters add to a layer, for a batch whose rows each have their own adapter."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from vlm.layers.weights import Pair, Weights

_ALIGNMENT = 16  # of the experts' ranks, which are a width to their kernel


@dataclass(frozen=True)
class LowRank:
    """LoRA for one layer, with all adapters side by side.

    Every row takes both matmuls, and keeps only its own adapter's ranks. So the work has one shape
    whatever the mix of adapters, as a CUDA graph needs. For a mixture's experts, `down` and `up`
    have the experts first.
    """

    down: Tensor  # [ranks, inputs]
    up: Tensor  # [outputs, ranks], scaled
    owners: Tensor  # int64 [ranks]: the adapter of each, from 1
    layer: str = ""  # its name in the checkpoint

    @staticmethod
    def load(weights: Weights, inputs: int, outputs: int) -> "LowRank | None":
        """Load this rank's shard for the layer at this scope. None if no adapter changes it."""
        pairs = [adapter.pair(weights.prefix, inputs, outputs) for adapter in weights.adapters]
        return LowRank._join(weights, pairs)

    @staticmethod
    def load_experts(
        weights: Weights, name: str, count: int, inputs: int, outputs: int
    ) -> "LowRank | None":
        """Load the adapters of one matrix of every expert. None if no adapter changes it."""
        asked = weights.prefix, name, count, inputs, outputs
        low = LowRank._join(weights, [adapter.expert_pair(*asked) for adapter in weights.adapters])
        if low is None:
            return None
        spare = -len(low.owners) % _ALIGNMENT
        down, up = F.pad(low.down, (0, 0, 0, spare)), F.pad(low.up, (0, spare))
        return LowRank(down.contiguous(), up.contiguous(), F.pad(low.owners, (0, spare)))

    @staticmethod
    def _join(weights: Weights, pairs: Sequence[Pair | None]) -> "LowRank | None":
        downs, ups, owners = [], [], []
        for number, pair in enumerate(pairs, 1):
            if pair:
                downs.append(pair[0][..., weights.inputs])
                ups.append(pair[1][..., weights.outputs, :])
                owners += [number] * pair[0].shape[-2]
        if not owners:
            return None
        device, dtype = weights.backend.device, weights.backend.dtype
        down, up = torch.cat(downs, -2).to(device, dtype), torch.cat(ups, -1).to(device, dtype)
        return LowRank(down, up, torch.tensor(owners, device=device), weights.prefix)

    @staticmethod
    def stack(parts: Sequence["LowRank | None"], heights: Sequence[int]) -> "LowRank | None":
        """Fuse the adapters of layers with these numbers of outputs, as `Linear.stack` does."""
        given = [part for part in parts if part]
        if not given:
            return None
        if all(part and part.layer == given[0].layer for part in parts) and given[0].layer:
            # They are parts of one stored layer, and so share its ranks.
            return replace(given[0], up=torch.cat([part.up for part in given]))
        ups = [
            F.pad(part.up, (0, 0, sum(heights[:i]), sum(heights[i + 1 :])))
            for i, part in enumerate(parts)
            if part
        ]
        down, owners = torch.cat([x.down for x in given]), torch.cat([x.owners for x in given])
        return LowRank(down, torch.cat(ups, 1), owners)

    def padded(self, inputs: int, outputs: int) -> "LowRank":
        """Return the adapters for a layer that was padded by so many inputs and outputs."""
        up = F.pad(self.up, (0, 0, 0, outputs))
        return replace(self, down=F.pad(self.down, (0, inputs)), up=up)

    def keep(self, ranks: Tensor, adapters: Tensor | None) -> Tensor:
        """Zeroes in place, in [rows, ..., ranks], those of other adapters than the row's."""
        assert adapters is not None
        return ranks.masked_fill_(adapters.view(-1, *[1] * (ranks.ndim - 1)) != self.owners, 0)

    def ranks(self, adapters: Tensor | None, x: Tensor) -> Tensor:
        """Project each row down to its own adapter's ranks."""
        return self.keep(F.linear(x, self.down), adapters)

    def add(self, out: Tensor, ranks: Tensor) -> Tensor:
        """Project the ranks up, and add them to `out` in place."""
        return out.addmm_(ranks, self.up.T)
