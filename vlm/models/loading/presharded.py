"""Reads matrices that were saved already cut, with each tensor-parallel rank's piece in a file."""

from functools import partial
from itertools import count, takewhile

import torch
from torch import Tensor

from vlm.backends import Backend
from vlm.backends.reference.quantized import join
from vlm.backends.types import Matrix
from vlm.errors import LoadError
from vlm.layers.weights import ALL, Index
from vlm.models.loading.sources import Derived, piece_name

_Piece = tuple[str, tuple[int, ...], Index]  # its name, its shape, and what is wanted of it


class Presharded(Derived):
    """A source that joins such pieces, for any number of ranks. Other tensors pass through."""

    def read(self, name: str, shape: tuple[int, ...], backend: Backend, index: Index) -> Tensor:
        axis, pieces = self._pieces(name, shape, index)
        parts = [self._source.read(piece, size, backend, cut) for piece, size, cut in pieces]
        return torch.cat(parts, axis) if parts[1:] else parts[0]

    def read_packed(
        self, name: str, shape: tuple[int, ...], backend: Backend, index: Index, transposed: bool
    ) -> Matrix | None:
        axis, pieces = self._pieces(name, shape, index)
        parts = [
            self._source.read_packed(piece, size, backend, cut, transposed)
            for piece, size, cut in pieces
        ]
        packed = [part for part in parts if part is not None]
        if len(packed) < len(parts):
            return None
        return join(packed, backend.dtype, partial(_along, axis)) if packed[1:] else packed[0]

    def _pieces(self, name: str, shape: tuple[int, ...], index: Index) -> tuple[int, list[_Piece]]:
        """The axis that was cut, and the pieces that `index` touches. The others are skipped."""
        names = list(takewhile(self.has, (piece_name(name, rank) for rank in count())))
        if not (size := names and self.shape(names[0])):
            return 0, [(name, shape, index)]
        axis = int(size[:1] == shape[:1]) % len(shape)
        if size[axis] * len(names) != shape[axis]:
            raise LoadError(
                f"the tensor {name} has {len(names)} pieces of {list(size)}, but the config makes "
                f"it {list(shape)}; a file may be missing"
            )
        size, cuts = (*shape[:axis], size[axis], *shape[axis + 1 :]), index or (ALL,) * len(shape)
        start, stop, _ = cuts[axis].indices(shape[axis])
        pieces = []
        for piece, first in zip(names, range(0, shape[axis], size[axis]), strict=True):
            own = slice(max(start - first, 0), min(stop - first, size[axis]))
            if own.start < own.stop:
                pieces.append((piece, size, (*cuts[:axis], own, *cuts[axis + 1 :])))
            else:
                self.skip(piece)
        return axis, pieces


def _along(axis: int, parts: list[Tensor]) -> Tensor:
    return torch.cat(parts, axis)
