"""How layers get their tensors: each takes what it needs, by its name in the checkpoint."""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from vlm.backends import Backend


class TensorSource(Protocol):
    def has(self, prefix: str) -> bool:
        """Whether a stored tensor has this name, or a name under it."""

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

    def either(self, *names: str) -> "Weights":
        """Goes down the first name that is stored, or else the last: layouts differ."""
        return self / next((name for name in names if self.has(name)), names[-1])

    def take(self, name: str, *shape: int) -> Tensor:
        return self.source.read(self.prefix + name, shape, self.backend)
