"""How layers get their tensors: each takes what it needs, by its name in the checkpoint."""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from vlm.backends import Backend


class TensorSource(Protocol):
    def has(self, prefix: str) -> bool:
        """Whether a stored tensor has this name, or a name under it."""

    def shape(self, name: str) -> tuple[int, ...] | None:
        """None unless a stored tensor has this name."""

    def skip(self, prefix: str) -> None:
        """The tensors under this prefix, if any, are left unused on purpose."""

    def read(self, name: str, shape: tuple[int, ...], backend: Backend) -> Tensor:
        """On the backend's device and in its dtype. Raises LoadError for another shape."""


@dataclass(frozen=True)
class Weights:
    """The tensors under a prefix. `weights / "mlp"` goes one level down."""

    source: TensorSource
    backend: Backend
    prefix: str = ""

    def __truediv__(self, name: str | int) -> "Weights":
        return Weights(self.source, self.backend, f"{self.prefix}{name}.")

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
