"""The two kinds of feed-forward layer."""

from dataclasses import dataclass

from torch import Tensor

from vlm.backends.reference.backend import ACTIVATIONS
from vlm.backends.types import Rows
from vlm.errors import LoadError
from vlm.layers.linear import Linear
from vlm.layers.weights import Weights

# Tensor cores run at half speed on a width such as 3420, so it is padded with zeros.
_ALIGNMENT = 64


@dataclass(frozen=True)
class GatedMLP:
    gate_up: Linear
    down: Linear

    @staticmethod
    def load(weights: Weights, width: int, inner: int, bias: bool) -> "GatedMLP":
        if weights.has("gate_up_proj"):
            halves = Linear.load(weights / "gate_up_proj", width, 2 * inner, bias).halves()
        else:
            halves = [
                Linear.load(weights / x, width, inner, bias) for x in ("gate_proj", "up_proj")
            ]
        down = Linear.load(weights / "down_proj", inner, width, bias)
        plain = all(isinstance(x.weight, Tensor) for x in (*halves, down))
        spare = -inner % _ALIGNMENT if plain else 0
        down = down.padded(inputs=spare)
        return GatedMLP(Linear.stack([half.padded(outputs=spare) for half in halves]), down)

    def quantized(self) -> "GatedMLP":
        return GatedMLP(self.gate_up.quantized(), self.down.quantized())

    def __call__(self, x: Rows) -> Tensor:
        return self.down(self.gate_up.gated(x))


@dataclass(frozen=True)
class MLP:
    up: Linear
    activation: str
    down: Linear

    def __post_init__(self) -> None:
        if self.activation not in ACTIVATIONS:
            raise LoadError(f"the activation {self.activation!r} is not supported")

    def __call__(self, x: Tensor) -> Tensor:
        return self.down(self.up.backend.activate(self.up(x), self.activation))
