"""Routing and experts, written to be plainly right."""

import torch
import torch.nn.functional as F
from torch import Tensor

from vlm.backends.reference.activations import ACTIVATIONS
from vlm.backends.reference.quantized import dequantize
from vlm.backends.types import ELSEWHERE, Experts, Matrix, Router, Routes


def choose(logits: Tensor, router: Router) -> Routes:
    """`logits` is float32 [rows, experts]: the rows times the router's weight."""
    routing, bias = router.routing, router.bias
    if router.logit_bias is not None:
        logits = logits + router.logit_bias
    if routing.cap:
        logits = routing.cap * torch.tanh(logits / routing.cap)
    scores = logits.sigmoid() if routing.sigmoid else logits.softmax(-1)
    merit = scores if bias is None else scores + bias
    if routing.groups > 1:
        merit = merit.unflatten(1, (routing.groups, -1))
        best = merit.topk(2 if routing.sigmoid else 1).values.sum(-1)
        kept = F.one_hot(best.topk(routing.kept_groups).indices, routing.groups).any(1)
        merit = merit.masked_fill(~kept[..., None], -torch.inf).flatten(1)
    ids = merit.topk(routing.chosen).indices
    shares = scores.gather(1, ids)
    if routing.normalize:
        shares = shares / (shares.sum(-1, keepdim=True) + 1e-20)
    return Routes(ids.int(), shares * routing.scale)


def mix(x: Tensor, routes: Routes, experts: Experts) -> Tensor:
    """Return the weighted sum of each row's experts."""
    out = torch.zeros_like(x, dtype=torch.float32)
    for expert in _held(routes.ids):
        rows, ranks = torch.where(routes.ids == expert)
        both = _linear(x[rows], experts.gate_up, expert, experts.gate_up_bias)
        made = _linear(gated(both, experts), experts.down, expert, experts.down_bias)
        out.index_add_(0, rows, made * routes.shares[rows, ranks, None])
    return out.to(x.dtype)


def gated(both: Tensor, experts: Experts) -> Tensor:
    """Apply the experts' gate to rows that have a gate's values, and then an up projection's."""
    gate, up = both.chunk(2, dim=-1)
    if limit := experts.limit:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit) + 1
    return ACTIVATIONS[experts.activation](gate) * up


def by_expert(ids: Tensor, x: Tensor, weights: Matrix) -> Tensor:
    """`x` has a row for each of `ids`."""
    out = x.new_empty(len(x), weights.shape[1])
    for expert in _held(ids):
        own = ids.flatten() == expert
        out[own] = _linear(x[own], weights, expert)
    return out


def _held(ids: Tensor) -> list[int]:
    return [expert for expert in ids.unique().tolist() if expert != ELSEWHERE]


def _linear(x: Tensor, weights: Matrix, expert: int, biases: Tensor | None = None) -> Tensor:
    bias = None if biases is None else biases[expert]
    return F.linear(x, dequantize(weights[expert], x.dtype), bias)
