"""RMSNorm and LayerNorm, fused with the residual addition before them."""

from dataclasses import dataclass
from functools import partial
from typing import Protocol

import torch
from torch import Tensor

from vlm.backends import Backend
from vlm.backends.types import Rows, Scaled
from vlm.layers.linear import Linear
from vlm.layers.weights import Weights


@dataclass(frozen=True)
class Norm:
    """LayerNorm where there is a bias, and otherwise RMSNorm."""

    backend: Backend
    weight: Tensor
    bias: Tensor | None
    eps: float

    @staticmethod
    def rms(weights: Weights, width: int, eps: float) -> "Norm":
        """Load an RMSNorm."""
        return Norm(weights.backend, weights.take("weight", width), None, eps)

    @staticmethod
    def layer(weights: Weights, width: int, eps: float) -> "Norm":
        """Load a LayerNorm."""
        weight, bias = weights.take("weight", width), weights.take("bias", width)
        return Norm(weights.backend, weight, bias, eps)

    def __call__(self, x: Tensor) -> Tensor:
        return self.add(x, None)[0]

    def add(self, x: Tensor, residual: Tensor | None) -> tuple[Tensor, Tensor]:
        """Return the norm of x + residual, and that sum. It may overwrite `residual`."""
        return self.backend.norm(x, residual, self.weight, self.bias, self.eps)

    def sum(self, x: Tensor, residual: Tensor | None) -> tuple[Tensor, Tensor]:
        """Like `add`, where each tensor-parallel rank has only its part of `x`."""
        return self.backend.sum_norm(x, residual, self.weight, self.bias, self.eps)

    def after(self, first: "Norm", x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        """Compute `add(first(x), residual)` in one kernel. Both are RMSNorms with one epsilon."""
        return self.backend.sandwich_norm(x, residual, first.weight, self.weight, self.eps)

    def onto(self, x: Tensor, residual: Tensor, scale: float = 1.0) -> Tensor:
        """Compute (RMSNorm(x) + residual) * scale in one kernel. It may overwrite `residual`."""
        return self.backend.sandwich_norm(x, residual, self.weight, self.weight, self.eps, scale)[1]

    def feed(
        self, linear: Linear | None, x: Tensor, residual: Tensor | None
    ) -> tuple[Rows, Tensor]:
        """Like `add`, but if `linear` takes FP8 rows they are quantized in the same kernel."""
        takes_fp8 = linear and isinstance(linear.weight, Scaled) and not linear.low
        if not takes_fp8 or self.bias is not None:
            return self.add(x, residual)
        return self.backend.norm_fp8(x, residual, self.weight, self.eps)


class NormConfig(Protocol):
    """The kind of norm that a decoder's layers have."""

    @property
    def eps(self) -> float:
        """What is added to the variance."""

    def build(self, weights: Weights, width: int) -> Norm:
        """Load the norm that is stored under this prefix."""


@dataclass(frozen=True)
class LayerNormConfig:
    """LayerNorms, with a weight and a bias."""

    eps: float

    def build(self, weights: Weights, width: int) -> Norm:
        """Load the norm that is stored under this prefix."""
        return Norm.layer(weights, width, self.eps)


@dataclass(frozen=True)
class RMSNormConfig:
    """How a family's RMSNorms use their stored weights."""

    eps: float
    offset: float = 0.0  # is added to them, so 1 where they are centred on zero
    float32: bool = False  # they multiply before the result is rounded, and not after
    stored: bool = True  # without weights, all are 1

    def build(self, weights: Weights, width: int) -> Norm:
        """Load the norm that is stored under this prefix."""
        source = weights.in_dtype(torch.float32) if self.float32 else weights
        ones = partial(torch.ones, dtype=source.backend.dtype, device=source.backend.device)
        weight = source.take("weight", width) if self.stored else ones(width)
        if self.offset and not weight.is_meta:  # arithmetic on the meta device is slow to import
            weight = weight + self.offset
        return Norm(weights.backend, weight, None, self.eps)
