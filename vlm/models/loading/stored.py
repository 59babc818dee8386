"""One rank's shard of a quantized matrix, as a weight format reads it from a checkpoint."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from vlm.backends import Backend
from vlm.layers.weights import ALL, TensorSource

Block = tuple[int, int]  # the outputs and the inputs that one stored value is for; 0 is all


@dataclass(frozen=True)
class StoredMatrix:
    """The tensors of one layer, or of all its experts where those are fused."""

    source: TensorSource
    device: torch.device
    name: str  # of the plain matrix
    experts: tuple[int, ...]  # their count, or nothing
    outputs: int
    inputs: int
    rows: range  # this rank's outputs
    columns: range  # and inputs
    transposed: bool  # the plain matrix is stored with its outputs last

    def name_of(self, part: str) -> str:
        """Return a tensor's full name. Fused experts have no `.weight` at the end of theirs."""
        if self.name.endswith(".weight"):
            return self.name.removesuffix("weight") + part
        if part.startswith("weight") and self.source.shape(f"{self.name}_{part}") is None:
            return self.name + part.removeprefix("weight")  # only ModelOpt keeps that word
        return f"{self.name}_{part}"

    def shape_of(self, part: str) -> tuple[int, ...] | None:
        """Return the shape of one of its tensors, if that is stored."""
        return self.source.shape(self.name_of(part))

    def whole(self, part: str, dtype: torch.dtype, *shape: int) -> Tensor:
        """Read all of a tensor."""
        return self.source.read(self.name_of(part), shape, Backend(self.device, dtype), ())

    def grid(self, part: str, dtype: torch.dtype, block: Block, turned: bool = False) -> Tensor:
        """Read the blocks that touch the shard, as [..., outputs, inputs].

        `turned` says that the format stores the outputs last.
        """
        tall, wide = self._sides(block)
        sizes = -(-self.outputs // tall), -(-self.inputs // wide)
        if block == (0, 0):  # a number for each expert or for all, stored in one of several shapes
            stored, wanted = self.shape_of(part), (*self.experts, 1, 1)
            if stored is None or math.prod(stored) not in (1, math.prod(wanted)):
                stored = wanted
            return self.whole(part, dtype, *stored).flatten().expand(math.prod(wanted)).view(wanted)
        cuts = _touched(self.rows, tall), _touched(self.columns, wide)
        step = -1 if turned or self.transposed else 1
        shape, index = (*self.experts, *sizes[::step]), (ALL,) * len(self.experts) + cuts[::step]
        read = self.source.read(self.name_of(part), shape, Backend(self.device, dtype), index)
        return read.mT if step < 0 else read

    def group(self, block: Block) -> int:
        """Return the shard's inputs that share a scale. A cut through one makes all smaller."""
        return math.gcd(block[1], self.columns.start) if block[1] else len(self.columns)

    def spread(self, grid: Tensor, block: Block) -> Tensor:
        """Return a grid with a value for each of the shard's outputs and groups."""
        (tall, wide), rows, columns = self._sides(block), self.rows, self.columns
        first = rows.start % tall
        kept = [at // wide - columns.start // wide for at in columns[:: self.group(block)]]
        grid = grid if len(kept) == grid.shape[-1] else grid[..., kept]
        return grid.repeat_interleave(tall, -2)[..., first : first + len(rows), :]

    def _sides(self, block: Block) -> Block:
        return block[0] or self.outputs, block[1] or self.inputs


def _touched(own: range, size: int) -> slice:
    return slice(own.start // size, -(-own.stop // size))
