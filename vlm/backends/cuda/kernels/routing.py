"""From a layer's input to each row's experts and their shares."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from vlm.backends.cuda.kernels.activations import tanh
from vlm.backends.cuda.kernels.matvec import matvec
from vlm.backends.cuda.kernels.overlap import overlaps, wait_for_inputs
from vlm.backends.cuda.kernels.rehearsal import is_rehearsal
from vlm.backends.types import Router, Routes


@triton.jit(do_not_specialize=["rows"])
def _logits(
    x: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    rows: int,
    WIDTH: tl.constexpr,
    EXPERTS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Kept in float32: rounded to the model's type, close scores would tie."""
    wait_for_inputs()
    row = tl.program_id(0) * 16 + tl.arange(0, 16)[:, None]
    expert = tl.program_id(1) * 16 + tl.arange(0, 16)
    x += row.to(tl.int64) * WIDTH
    weight += tl.minimum(expert, EXPERTS - 1)[:, None] * WIDTH
    sums = tl.zeros((16, 16), tl.float32)
    for at in range(0, WIDTH, DEPTH):
        column = at + tl.arange(0, DEPTH)[None, :]
        tile = tl.load(x + column, (row < rows) & (column < WIDTH), 0.0)
        sums = tl.dot(tile, tl.load(weight + column, column < WIDTH, 0.0).T, sums)
    tl.store(out + row * EXPERTS + expert[None, :], sums, (row < rows) & (expert < EXPERTS))


@triton.jit
def _first_best(merit: tl.tensor, index: tl.tensor) -> tl.tensor:
    return tl.min(tl.where(merit == tl.max(merit), index, 1 << 30))


@triton.jit
def _choose(
    logits: tl.tensor,
    logit_bias: tl.tensor,
    bias: tl.tensor,
    ids: tl.tensor,
    shares: tl.tensor,
    scale: float,
    CAP: tl.constexpr,
    GROUPS: tl.constexpr,
    SIZE: tl.constexpr,
    KEPT: tl.constexpr,
    CHOSEN: tl.constexpr,
    SIGMOID: tl.constexpr,
    NORMALIZE: tl.constexpr,
    BLOCK_GROUPS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    BLOCK_CHOSEN: tl.constexpr,
) -> None:
    """One row, whose experts are laid out as [group, member]."""
    wait_for_inputs()
    row, never = tl.program_id(0), -float("inf")
    group, member = tl.arange(0, BLOCK_GROUPS), tl.arange(0, BLOCK_SIZE)[None, :]
    expert, real = group[:, None] * SIZE + member, (group[:, None] < GROUPS) & (member < SIZE)
    scores = tl.load(logits + row * GROUPS * SIZE + expert, real, never)
    if logit_bias is not None:
        scores += tl.load(logit_bias + expert, real, 0.0)
    if CAP > 0:
        scores = tl.where(real, CAP * tanh(scores / CAP), never)
    if SIGMOID:
        scores = tl.sigmoid(scores)
    else:
        scores = tl.exp(scores - tl.max(scores))
        scores /= tl.sum(scores)
    merit = scores if bias is None else scores + tl.load(bias + expert, real, 0.0)
    # The ids become addresses, so even a row of NaN must choose real experts.
    merit = tl.where(real, tl.where(merit == merit, merit, 0.0), never)
    if KEPT < GROUPS:
        best, where = tl.max(merit, 1, return_indices=True)
        if SIGMOID:
            best += tl.max(tl.where(member == where[:, None], never, merit), 1)
        kept = group < 0
        for _ in tl.static_range(KEPT):
            kept |= group == _first_best(tl.where(kept, never, best), group)
        merit = tl.where(kept[:, None], merit, never)
    rank = tl.arange(0, BLOCK_CHOSEN)
    picks, parts = tl.zeros((BLOCK_CHOSEN,), tl.int32), tl.zeros((BLOCK_CHOSEN,), tl.float32)
    for i in tl.static_range(CHOSEN):
        pick = _first_best(merit, tl.where(real, expert, 1 << 30))
        picks = tl.where(rank == i, pick, picks)
        parts = tl.where(rank == i, tl.sum(tl.where(real & (expert == pick), scores, 0.0)), parts)
        merit = tl.where(expert == pick, never, merit)
    if NORMALIZE:
        parts /= tl.sum(parts) + 1e-20
    tl.store(ids + row * CHOSEN + rank, picks, rank < CHOSEN)
    tl.store(shares + row * CHOSEN + rank, parts * scale, rank < CHOSEN)


def route(x: Tensor, router: Router) -> Routes:
    """Choose each row's experts, and their shares."""
    (rows, width), count, routing = x.shape, len(router.weight), router.routing
    if rows == 1:
        logits = matvec(x, router.weight, None, None, torch.float32)
    else:
        logits = x.new_empty(rows, count, dtype=torch.float32)
        _logits[(-(-rows // 16), -(-count // 16))](
            x.contiguous(),
            router.weight,
            logits,
            rows,
            width,
            count,
            256,
            num_stages=4,
            launch_pdl=overlaps(),
        )
    ids = logits.new_empty(rows, routing.chosen, dtype=torch.int32)
    if is_rehearsal():
        ids.zero_()
    shares = logits.new_empty(rows, routing.chosen)
    groups, size = routing.groups, count // routing.groups
    _choose[(rows,)](
        *(logits, router.logit_bias, router.bias, ids, shares, float(routing.scale), routing.cap),
        *(groups, size, routing.kept_groups, routing.chosen, routing.sigmoid, routing.normalize),
        *map(triton.next_power_of_2, (groups, size, routing.chosen)),
        num_warps=1,
        launch_pdl=overlaps(),
    )
    return Routes(ids, shares)
