"""How layers get their tensors: each takes what it needs, by its name in the checkpoint."""

from dataclasses import dataclass, replace
from typing import Protocol

import torch
from torch import Tensor

from vlm.backends import Backend
from vlm.backends.types import Matrix, Quantized


class TensorSource(Protocol):
    def has(self, prefix: str) -> bool:
        """Whether a stored tensor has this name, or a name under it."""

    def shape(self, name: str) -> tuple[int, ...] | None:
        """None unless a stored tensor has this name."""

    def skip(self, prefix: str) -> None:
        """The tensors under this prefix, if any, are left unused on purpose."""

    def read(self, name: str, shape: tuple[int, ...], backend: Backend) -> Tensor:
        """On the backend's device and in its dtype. Raises LoadError for another shape."""

    def read_packed(
        self, name: str, shape: tuple[int, ...], backend: Backend, transposed: bool
    ) -> Quantized | None:
        """None unless the matrix is quantized. `read` gives such a matrix restored."""


@dataclass(frozen=True)
class Weights:
    """The tensors under a prefix. `weights / "mlp"` goes one level down."""

    source: TensorSource
    backend: Backend
    prefix: str = ""
    packed: bool = False  # whether `matrix` leaves quantized weights as they are

    def __truediv__(self, name: str | int) -> "Weights":
        return replace(self, prefix=f"{self.prefix}{name}.")

    def has(self, name: str) -> bool:
        return self.source.has(self.prefix + name)

    def shape(self, name: str) -> tuple[int, ...] | None:
        return self.source.shape(self.prefix + name)

    def skip(self) -> None:
        self.source.skip(self.prefix)

    def in_float32(self) -> "Weights":
        return Weights(self.source, Backend(self.backend.device, torch.float32), self.prefix)

    def either(self, *names: str) -> "Weights":
        """Goes down the first name that is stored, or else the last: layouts differ."""
        return self / next((name for name in names if self.has(name)), names[-1])

    def take(self, name: str, *shape: int) -> Tensor:
        return self.source.read(self.prefix + name, shape, self.backend)

    def matrix(self, name: str, *shape: int, transposed: bool = False) -> Matrix:
        """With its inputs last. `shape` is as stored, where if `transposed` they are not."""
        whole = self.prefix + name
        if self.packed and (x := self.source.read_packed(whole, shape, self.backend, transposed)):
            return x
        plain = self.take(name, *shape)
        return plain.mT.contiguous() if transposed else plain
