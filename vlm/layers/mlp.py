"""The two kinds of feed-forward layer."""

from dataclasses import dataclass

from torch import Tensor

from vlm.backends.reference.activations import ACTIVATIONS
from vlm.backends.types import Rows
from vlm.errors import LoadError
from vlm.layers.linear import Linear
from vlm.layers.weights import ALL, Weights, halves

# Tensor cores run at half speed on a width such as 3420, so it is padded with zeros.
_ALIGNMENT = 64
_GATES = ("silu", "gelu", "gelu_pytorch_tanh")  # those that the fused kernels have


@dataclass(frozen=True)
class GatedMLP:
    """down(activation(gate(x)) * up(x)), with the gate and up projections fused."""

    gate_up: Linear
    down: Linear
    activation: str = "silu"

    def __post_init__(self) -> None:
        if self.activation not in _GATES:
            raise LoadError(f"a gated MLP with the activation {self.activation!r} is not supported")

    @staticmethod
    def load(
        weights: Weights,
        width: int,
        inner: int,
        bias: bool,
        own: slice = ALL,
        activation: str = "silu",
    ) -> "GatedMLP":
        """Load this rank's shard, `own`, of the inner width."""
        if weights.has("gate_up_proj"):
            scopes = [weights.shard(outputs=half) / "gate_up_proj" for half in halves(own, inner)]
            first = [Linear.load(scope, width, 2 * inner, bias) for scope in scopes]
        else:
            scopes = [weights.shard(outputs=own) / name for name in ("gate_proj", "up_proj")]
            first = [Linear.load(scope, width, inner, bias) for scope in scopes]
        down = Linear.load(weights.shard(inputs=own) / "down_proj", inner, width, bias)
        plain = all(isinstance(x.weight, Tensor) for x in (*first, down))
        spare = -down.weight.shape[1] % _ALIGNMENT if plain else 0
        down = down.padded(inputs=spare)
        return GatedMLP(
            Linear.stack([half.padded(outputs=spare) for half in first]), down, activation
        )

    @property
    def projection(self) -> Linear:
        """Its first matmul."""
        return self.gate_up

    def for_decoding(self) -> "GatedMLP":
        """Return the same MLP with its weights as `Linear.for_decoding` leaves them."""
        return GatedMLP(self.gate_up.for_decoding(), self.down.for_decoding(), self.activation)

    def __call__(self, x: Rows, adapters: Tensor | None = None) -> Tensor:
        if self.gate_up.low or self.down.low:
            inner = self.down.backend.gate(self.gate_up(x, adapters), self.activation)
            return self.down(inner, adapters)
        return self.down(self.gate_up.gated(x, self.activation))


@dataclass(frozen=True)
class MLP:
    """down(activation(up(x))), as towers and projectors have it."""

    up: Linear
    activation: str
    down: Linear

    def __post_init__(self) -> None:
        if self.activation not in ACTIVATIONS:
            raise LoadError(f"the activation {self.activation!r} is not supported")

    def __call__(self, x: Tensor) -> Tensor:
        return self.down(self.up.activated(x, self.activation))
