"""Reads a checkpoint that was saved with its LoRA adapters still in it, as PEFT wraps layers."""

from collections.abc import Collection
from dataclasses import dataclass

from torch import Tensor

from vlm.backends import Backend
from vlm.backends.types import Matrix
from vlm.layers.weights import Index, Pair, TensorSource, Weights


@dataclass(frozen=True)
class BaseLayers:
    """A source that finds the weights of wrapped layers by their plain names."""

    source: TensorSource
    wrapped: Collection[str]  # the last parts of those layers' names

    def has(self, prefix: str) -> bool:
        """Whether a tensor has this name, or one under it. Random weights are wrapped as well."""
        return prefix.rpartition(".")[2] in self.wrapped or self.source.has(self._stored(prefix))

    def shape(self, name: str) -> tuple[int, ...] | None:
        """Return the shape of the stored tensor of this name, if there is one."""
        return self.source.shape(self._stored(name))

    def skip(self, prefix: str) -> None:
        """Mark the tensors under this prefix as unused on purpose."""
        self.source.skip(self._stored(prefix))

    def read(self, name: str, shape: tuple[int, ...], backend: Backend, index: Index) -> Tensor:
        """Read part of a tensor."""
        return self.source.read(self._stored(name), shape, backend, index)

    def read_packed(
        self, name: str, shape: tuple[int, ...], backend: Backend, index: Index, transposed: bool
    ) -> Matrix | None:
        """Read part of a quantized matrix."""
        return self.source.read_packed(self._stored(name), shape, backend, index, transposed)

    def _stored(self, name: str) -> str:
        return ".".join(x + ".base_layer" * (x in self.wrapped) for x in name.split("."))


class StoredAdapter:
    """One of those adapters, which changes each of the `wrapped` layers."""

    def __init__(
        self, root: Weights, name: str, rank: int, alpha: float, wrapped: Collection[str]
    ) -> None:
        self._root, self._name, self._rank, self._scale = root, name, rank, alpha / rank
        self._wrapped = wrapped
        self._last: dict[str, Pair] = {}  # a fused layer asks again for each of its parts

    def pair(self, prefix: str, inputs: int, outputs: int) -> Pair | None:
        """Return the two factors whose product it adds to a layer, if it changes that layer."""
        if prefix.split(".")[-2] not in self._wrapped:
            return None
        if prefix not in self._last:
            down = self._root.take(f"{prefix}lora_A.{self._name}.weight", self._rank, inputs)
            up = self._root.take(f"{prefix}lora_B.{self._name}.weight", outputs, self._rank)
            self._last = {prefix: (down, up if up.is_meta else up * self._scale)}
        return self._last[prefix]

    def expert_pair(self, prefix: str, name: str, count: int, inputs: int, outputs: int) -> None:
        """It changes no experts."""

    def check_table(self, prefix: str, stored: Weights, count: int, width: int) -> None:
        """It has no table of its own."""
