"""How layers get their tensors: each takes what it needs, by its name in the checkpoint."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

import torch
from torch import Tensor

from vlm.backends import Backend
from vlm.backends.types import Matrix

Index = tuple[slice, ...]  # into a stored tensor; () is all of it
ALL = slice(None)
Pair = tuple[Tensor, Tensor]  # [..., rank, inputs] and [..., outputs, rank], on the host


class TensorSource(Protocol):
    """Where tensors come from: a checkpoint, or a random generator."""

    def has(self, prefix: str) -> bool:
        """Whether a stored tensor has this name, or a name under it."""

    def shape(self, name: str) -> tuple[int, ...] | None:
        """Return the shape of the stored tensor of this name, if there is one."""

    def skip(self, prefix: str) -> None:
        """Mark the tensors under this prefix, if any, as unused on purpose."""

    def read(self, name: str, shape: tuple[int, ...], backend: Backend, index: Index) -> Tensor:
        """Read part of a tensor, in the backend's dtype. Raises LoadError for another shape."""

    def read_packed(
        self, name: str, shape: tuple[int, ...], backend: Backend, index: Index, transposed: bool
    ) -> Matrix | None:
        """Read part of a quantized matrix, packed if the kernels can take it. None if plain."""


class Adapter(Protocol):
    """A LoRA adapter, from which each layer takes its pair of factors."""

    def pair(self, prefix: str, inputs: int, outputs: int) -> Pair | None:
        """Return the two factors whose product it adds to a layer, if it changes that layer."""

    def expert_pair(
        self, prefix: str, name: str, count: int, inputs: int, outputs: int
    ) -> Pair | None:
        """Like `pair`, with the experts first. `name` is gate_up_proj or down_proj."""

    def check_table(self, prefix: str, stored: "Weights", count: int, width: int) -> None:
        """Raises LoadError if it has a table for that layer which is not the `stored` one."""


@dataclass(frozen=True)
class Weights:
    """The tensors under a prefix. `weights / "mlp"` goes one level down."""

    source: TensorSource
    backend: Backend
    prefix: str = ""
    packed: bool = False  # whether `matrix` leaves quantized weights as they are
    adapters: Sequence[Adapter] = ()
    # This rank's shard of each matrix
    outputs: slice = field(default_factory=lambda: ALL)
    inputs: slice = field(default_factory=lambda: ALL)
    experts: slice = field(default_factory=lambda: ALL)
    in_step: bool = True  # false for layers that data-parallel groups run at different times

    def __truediv__(self, name: str | int) -> "Weights":
        return replace(self, prefix=f"{self.prefix}{name}.")

    def shard(self, outputs: slice = ALL, inputs: slice = ALL) -> "Weights":
        """Take only these rows and columns of matrices. Sharded inputs need an all-reduce."""
        return replace(self, outputs=outputs, inputs=inputs)

    def whole_experts(self, own: slice) -> "Weights":
        """Take only these experts of a mixture, and each of them unsharded."""
        return replace(self, backend=Backend(self.backend.device, self.backend.dtype), experts=own)

    def held(self, here: bool) -> "Weights":
        """Unless a part is held `here`, build it on the meta device: it has only its shapes."""
        if here:
            return self
        elsewhere = Backend(torch.device("meta"), self.backend.dtype)
        elsewhere.mesh = self.backend.mesh
        return replace(self, backend=elsewhere)

    @property
    def exists(self) -> bool:
        """Whether any tensor is stored under the prefix. Random weights store none."""
        return self.source.has(self.prefix.removesuffix("."))

    def has(self, name: str) -> bool:
        """Whether a stored tensor has this name, or a name under it."""
        return self.source.has(self.prefix + name)

    def shape(self, name: str) -> tuple[int, ...] | None:
        """Return the shape of the stored tensor of this name, if there is one."""
        return self.source.shape(self.prefix + name)

    def skip(self) -> None:
        """Mark the tensors under the prefix as unused on purpose."""
        self.source.skip(self.prefix)

    def in_dtype(self, dtype: torch.dtype) -> "Weights":
        """Read the same tensors in another dtype, whole and without adapters."""
        return Weights(self.source, Backend(self.backend.device, dtype), self.prefix)

    def either(self, *names: str) -> "Weights":
        """Go down the first name that is stored, or else the last: layouts differ."""
        return self / next((name for name in names if self.has(name)), names[-1])

    def take(self, name: str, *shape: int) -> Tensor:
        """Read a whole tensor, whatever the shard."""
        return self.source.read(self.prefix + name, shape, self.backend, ())

    def matrix(self, name: str, *shape: int, transposed: bool = False) -> Matrix:
        """Read this rank's shard as [..., outputs, inputs]. `shape` is as it is stored."""
        asked = self.prefix + name, shape, self.backend, self._index(shape, transposed)
        packed = self.source.read_packed(*asked, transposed) if self.packed else None
        return self.plain(name, *shape, transposed=transposed) if packed is None else packed

    def plain(self, name: str, *shape: int, transposed: bool = False) -> Tensor:
        """Like `matrix`, but never packed."""
        index = self._index(shape, transposed)
        matrix = self.source.read(self.prefix + name, shape, self.backend, index)
        return matrix.mT.contiguous() if transposed else matrix

    def _index(self, shape: tuple[int, ...], transposed: bool) -> Index:
        last = (self.inputs, self.outputs) if transposed else (self.outputs, self.inputs)
        return (self.experts,) * (len(shape) - 2) + last


def shape_of(shape: tuple[int, ...], index: Index) -> tuple[int, ...]:
    """Return the shape of a tensor's part."""
    cuts = index or (ALL,) * len(shape)
    return tuple(len(range(size)[cut]) for size, cut in zip(shape, cuts, strict=True))


def halves(own: slice, inner: int) -> list[slice]:
    """Return the same rows in each half of a fused gate and up projection."""
    first, last, _ = own.indices(inner)
    return [slice(first, last), slice(inner + first, inner + last)]
