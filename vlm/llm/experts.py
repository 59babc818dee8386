"""A mixture of experts (MoE), in the place of a layer's MLP."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from vlm.backends.reference.experts import choose, gated
from vlm.backends.reference.quantized import dequantize, join, stack
from vlm.backends.types import ELSEWHERE, Experts, Matrix, Router, Routes, Routing, Rows
from vlm.errors import LoadError
from vlm.layers.linear import Linear
from vlm.layers.lora import LowRank
from vlm.layers.mlp import GatedMLP
from vlm.layers.weights import ALL, Weights, halves
from vlm.llm.dispatch import Dispatcher


@dataclass(frozen=True)
class ExpertsConfig:
    """The sizes of one layer's router, routed experts and shared expert."""

    count: int
    inner: int  # of each expert
    routing: Routing
    shared_inner: int = 0
    gated_shared: bool = False  # a sigmoid scales the shared expert's output
    activation: str = "silu"
    router_name: str = "gate"
    names: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")  # of one expert's matrices
    router_bias: bool = False

    def __post_init__(self) -> None:
        chosen, groups, kept = self.routing.chosen, self.routing.groups, self.routing.kept_groups
        if self.count % groups or kept > groups or not 0 < chosen <= self.count // groups * kept:
            among = f", from {kept} of {groups} groups" if groups > 1 else ""
            raise LoadError(f"a token cannot be given {chosen} of {self.count} experts{among}")

    def work_per_token(self, width: int) -> int:
        """About how many values are alive at its peak, for each row."""
        return self.routing.chosen * (self.inner + width) + 3 * self.shared_inner

    def build(self, weights: Weights, width: int) -> "Mixture":
        """Load the mixture, from its layer's weights."""
        return Mixture(self, width, weights / "mlp")

    def gates_and_ups(self, own: slice) -> list[slice]:
        """Return where a shard's gates and its ups are, among a fused matrix's stored outputs."""
        return halves(own, self.inner)

    def load_experts(self, weights: Weights, width: int) -> Experts:
        """Load this rank's shard of the routed experts, from their own weights."""
        experts = _load(weights, self.count, width, self.inner, self.names)
        return replace(experts, activation=self.activation)


class Mixture:
    """A router and its experts.

    Each rank has its shard of every expert's inner width, or with expert parallelism whole experts.
    """

    projection = None  # the router reads the rows too, so they are never quantized

    def __init__(self, config: ExpertsConfig, width: int, weights: Weights) -> None:
        self._backend, routing, bias = weights.backend, config.routing, None
        wide = replace(weights.in_dtype(torch.float32), adapters=weights.adapters)
        router = config.router_name
        if routing.sigmoid:  # in bfloat16 the biases would be coarser than the scores' differences
            bias = wide.take(f"{router}.e_score_correction_bias", config.count)
        weight = weights.take(f"{router}.weight", config.count, width)
        logit_bias = wide.take(f"{router}.bias", config.count) if config.router_bias else None
        self.router = Router(routing, weight, bias, logit_bias)
        routed, self._dispatch = weights / "experts", None
        if self._backend.mesh.layout.experts:
            self._dispatch = Dispatcher(weights, config.count)
            routed = routed.whole_experts(self._dispatch.own)
        self.experts = config.load_experts(routed, width)
        if self._dispatch:
            self.experts = self._dispatch.share_of(self.experts)
        if self._backend.fp8_weights:
            both, dtype = (self.experts.gate_up, self.experts.down), self._backend.dtype
            first, second = (self._backend.quantize(dequantize(x, dtype)) for x in both)
            self.experts = replace(self.experts, gate_up=first, down=second)
        self._router_low = LowRank.load(wide / router, width, config.count)
        self._lows = _load_lows(routed, config, width)
        self.shared, self._shared_gate = None, None
        if config.shared_inner:
            scope = weights.either("shared_mlp", "shared_expert", "shared_experts")
            own = self._backend.group.shard(config.shared_inner)
            self.shared = GatedMLP.load(
                scope, width, config.shared_inner, False, own, config.activation
            ).for_decoding()
        if config.gated_shared:
            scope = replace(weights, packed=False) / "shared_expert_gate"
            self._shared_gate = Linear.load(scope, width, 1, bias=False)

    def __call__(self, x: Rows, adapters: Tensor | None) -> Tensor:
        """Send each row to its experts, and add up what they return."""
        assert isinstance(x, Tensor)
        shared: Callable[[], Tensor] | None = None
        if self.shared and len(x) == 1:  # forking would cost more than it saves
            shared = partial(self._run_shared, adapters, x)
        elif self.shared:
            shared = self._backend.start(partial(self._run_shared, adapters), x)
        return self.combine(x, self.route(x, adapters), adapters, shared)

    def combine(
        self,
        x: Tensor,
        routes: Routes,
        adapters: Tensor | None,
        shared: Callable[[], Tensor] | None = None,
    ) -> Tensor:
        """Return the weighted sum of each row's chosen experts, plus what `shared` returns."""
        if self._dispatch:
            return self._dispatch(self._mix, x, routes, adapters, shared)
        return self._mix(x, routes, adapters, shared)

    def _mix(
        self,
        x: Tensor,
        routes: Routes,
        adapters: Tensor | None,
        shared: Callable[[], Tensor] | None,
    ) -> Tensor:
        """`combine`, for the experts of this rank."""
        if not any(self._lows):
            return self._backend.mix(x, routes, self.experts, shared)
        assert adapters is not None
        out = self._mix_adapted(x, routes, adapters)
        return out.add_(shared()) if shared else out

    def route(self, x: Tensor, adapters: Tensor | None) -> Routes:
        """Choose each row's experts, and their weights."""
        if self._router_low is None:
            return self._backend.route(x, self.router)
        x, router, low = x.float(), self.router, self._router_low
        logits = low.add(F.linear(x, router.weight.float()), low.ranks(adapters, x))
        return choose(logits, router)

    def _mix_adapted(self, x: Tensor, routes: Routes, adapters: Tensor) -> Tensor:
        """Each row is repeated for each of its experts, whose LoRA factors are further matmuls."""
        experts, (rows, chosen) = self.experts, routes.ids.shape
        product = self._backend.expert_product(routes, experts)

        def project(x: Tensor, which: int) -> Tensor:
            out = product(x, (experts.gate_up, experts.down)[which])
            if (bias := (experts.gate_up_bias, experts.down_bias)[which]) is not None:
                out += bias[routes.ids.flatten()]
            if low := self._lows[which]:
                ranks = low.keep(product(x, low.down).view(rows, chosen, -1), adapters)
                out += product(ranks.flatten(0, 1), low.up)
            return out

        both = project(x.repeat_interleave(chosen, 0), 0)
        inner = (
            gated(both, experts) if experts.limit else self._backend.gate(both, experts.activation)
        )
        made = project(inner, 1).view(rows, chosen, -1)
        if self._dispatch:
            made.masked_fill_((routes.ids == ELSEWHERE)[..., None], 0)
        return torch.bmm(routes.shares[:, None].to(x.dtype), made)[:, 0]

    def _run_shared(self, adapters: Tensor | None, x: Tensor) -> Tensor:
        assert self.shared is not None
        out = self.shared(x, adapters)
        if not self._shared_gate:
            return out
        gate = self._shared_gate(x, adapters).expand_as(out)
        return self._backend.apply_gate(out, gate, "sigmoid")


def _load(weights: Weights, count: int, width: int, inner: int, names: Sequence[str]) -> Experts:
    """Experts are stored one by one, or fused with either their inputs or their outputs last."""
    own, dtype = weights.backend.group.shard(inner), weights.backend.dtype
    last = weights.shard(inputs=own)
    stored = [weights.shape(x) for x in ("gate_up_proj", "down_proj")]
    if any(stored):
        turned = stored == [(count, width, 2 * inner), (count, inner, width)]

        def fused(scope: Weights, name: str, *sizes: int) -> Matrix:
            return scope.matrix(name, count, *sizes[:: -1 if turned else 1], transposed=turned)

        # A shard is copied on the host, which is slow, so a lone rank reads both halves at once.
        shards = halves(own, inner) if weights.backend.group.size > 1 else [ALL]
        scopes = [weights.shard(outputs=rows) for rows in shards]
        both = [fused(scope, "gate_up_proj", 2 * inner, width) for scope in scopes]
        gate_up = join(both, dtype, lambda parts: torch.cat(parts, 1))
        return Experts(gate_up, fused(last, "down_proj", width, inner))
    first, held = weights.shard(outputs=own), range(count)[weights.experts]
    for other in set(range(count)).difference(held):
        (weights / other).skip()
    gates_and_ups = [
        join([first.matrix(f"{i}.{x}.weight", inner, width) for x in names[:2]], dtype)
        for i in held
    ]
    downs = [last.matrix(f"{i}.{names[2]}.weight", width, inner) for i in held]
    return Experts(stack(gates_and_ups, dtype), stack(downs, dtype))


def _load_lows(
    weights: Weights, config: ExpertsConfig, width: int
) -> tuple[LowRank | None, LowRank | None]:
    """What adapters add to the experts' two matrices."""
    count, inner = config.count, config.inner
    own = weights.backend.group.shard(inner)
    if first := LowRank.load_experts(weights, "gate_up_proj", count, width, 2 * inner):
        first = replace(
            first, up=torch.cat([first.up[:, half] for half in config.gates_and_ups(own)], 1)
        )
    last = LowRank.load_experts(weights.shard(inputs=own), "down_proj", count, inner, width)

    def held(low: LowRank | None) -> LowRank | None:
        if low is None or weights.experts == ALL:
            return low
        return replace(
            low, down=low.down[weights.experts].clone(), up=low.up[weights.experts].clone()
        )

    return held(first), held(last)
