"""RMSNorm and LayerNorm, fused with the residual addition before them."""

from dataclasses import dataclass

from torch import Tensor

from vlm.backends import Backend
from vlm.backends.types import Rows
from vlm.layers.linear import Linear
from vlm.layers.weights import Weights


@dataclass(frozen=True)
class Norm:
    backend: Backend
    weight: Tensor
    bias: Tensor | None
    eps: float

    @staticmethod
    def rms(weights: Weights, width: int, eps: float) -> "Norm":
        return Norm(weights.backend, weights.take("weight", width), None, eps)

    @staticmethod
    def layer(weights: Weights, width: int, eps: float) -> "Norm":
        weight, bias = weights.take("weight", width), weights.take("bias", width)
        return Norm(weights.backend, weight, bias, eps)

    def __call__(self, x: Tensor) -> Tensor:
        return self.add(x, None)[0]

    def add(self, x: Tensor, residual: Tensor | None) -> tuple[Tensor, Tensor]:
        """The norm of x + residual, and that sum. It may overwrite `residual`."""
        return self.backend.norm(x, residual, self.weight, self.bias, self.eps)

    def feed(self, linear: Linear, x: Tensor, residual: Tensor | None) -> tuple[Rows, Tensor]:
        """Like `add`, in the form that `linear` takes fastest."""
        if linear.scales is None or linear.low or self.bias is not None:
            return self.add(x, residual)
        return self.backend.norm_fp8(x, residual, self.weight, self.eps)
