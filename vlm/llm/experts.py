"""A mixture of experts, in the place of a layer's MLP."""

from functools import partial

import torch
from torch import Tensor

from vlm.backends.reference.quantized import join, restore
from vlm.backends.types import Experts, Matrix, Router
from vlm.layers.linear import Linear
from vlm.layers.mlp import GatedMLP
from vlm.layers.weights import Weights, halves
from vlm.llm.config import ExpertsConfig


class Mixture:
    """Each rank has its share of every expert's width, and gives its part of the sum."""

    def __init__(self, config: ExpertsConfig, width: int, weights: Weights) -> None:
        self._backend, routing, bias = weights.backend, config.routing, None
        if routing.sigmoid:  # in bfloat16 the biases would be coarser than the scores' differences
            bias = weights.in_dtype(torch.float32).take(
                "gate.e_score_correction_bias", config.count
            )
        self.router = Router(routing, weights.take("gate.weight", config.count, width), bias)
        self.experts = _load(weights / "experts", config.count, width, config.width)
        if self._backend.fp8_weights:
            both, dtype = (self.experts.gate_up, self.experts.down), self._backend.dtype
            first, second = (self._backend.quantize(restore(x, dtype)) for x in both)
            self.experts = Experts(first.values, second.values, (first.scales, second.scales))
        self.shared, self._shared_gate = None, None
        if config.shared_width:
            scope = weights.either("shared_expert", "shared_experts")
            own = self._backend.group.share(config.shared_width)
            self.shared = GatedMLP.load(scope, width, config.shared_width, False, own).quantized()
        if config.gated_shared:
            self._shared_gate = Linear.load(weights / "shared_expert_gate", width, 1, bias=False)

    def __call__(self, x: Tensor, adapters: Tensor | None) -> Tensor:
        shared = self._backend.start(partial(self._share, adapters), x) if self.shared else None
        return self._backend.mix(x, self._backend.route(x, self.router), self.experts, shared)

    def _share(self, adapters: Tensor | None, x: Tensor) -> Tensor:
        assert self.shared is not None
        out = self.shared(x, adapters)
        return out * self._shared_gate(x, adapters).sigmoid() if self._shared_gate else out


def _load(weights: Weights, count: int, width: int, inner: int) -> Experts:
    """Experts are stored one by one, or fused with either their inputs or their outputs last."""
    own, dtype = weights.backend.group.share(inner), weights.backend.dtype
    last, stored = (
        weights.cut(inputs=own),
        [weights.shape(x) for x in ("gate_up_proj", "down_proj")],
    )
    if any(stored):
        turned = stored == [(count, width, 2 * inner), (count, inner, width)]

        def fused(scope: Weights, name: str, *sizes: int) -> Matrix:
            return scope.matrix(name, count, *sizes[:: -1 if turned else 1], transposed=turned)

        scopes = [weights.cut(outputs=half) for half in halves(own, inner)]
        both = [fused(scope, "gate_up_proj", 2 * inner, width) for scope in scopes]
        gate_up = join(both, dtype, lambda parts: torch.cat(parts, 1))
        return Experts(gate_up, fused(last, "down_proj", width, inner))
    names = [f"{i}.{half}_proj.weight" for i in range(count) for half in ("gate", "up")]
    gate_up = join([weights.cut(outputs=own).matrix(name, inner, width) for name in names], dtype)
    down = [last.matrix(f"{i}.down_proj.weight", width, inner) for i in range(count)]
    return Experts(_by_expert(gate_up, count), _by_expert(join(down, dtype), count))


def _by_expert(rows: Matrix, count: int) -> Matrix:
    return join([rows], torch.float32, lambda one: one[0].unflatten(0, (count, -1)))
