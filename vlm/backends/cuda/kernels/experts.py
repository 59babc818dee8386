"""All of a layer's experts in two products, whose launches do not depend on the routes.

A *pair* is a row with one of its experts, numbered row * chosen + rank. Pairs are grouped by
expert on the device, so that a block of them shares one read of the weights.
"""

from collections.abc import Callable
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from vlm.backends.cuda.kernels import quantized_matvec
from vlm.backends.cuda.kernels.activations import gated
from vlm.backends.cuda.kernels.card import Card
from vlm.backends.cuda.kernels.matvec import matvec
from vlm.backends.cuda.kernels.overlap import overlaps, wait_for_inputs
from vlm.backends.cuda.kernels.quantized import accumulate
from vlm.backends.cuda.kernels.unpack import packing_of
from vlm.backends.types import Experts, Matrix, Quantized, Routes, Scaled


class Tiling(NamedTuple):
    """The work of one program, and how it is compiled."""

    pairs: int
    columns: int
    depth: int
    warps: int
    stages: int


UNGROUPED_ROWS = 2  # so few rows seldom share an expert, and grouping would only cost a launch
# By the mean number of pairs that an expert gets, up to:
TILINGS = {
    12: Tiling(16, 64, 128, 4, 4),
    64: Tiling(64, 128, 64, 4, 4),
    float("inf"): Tiling(128, 256, 64, 8, 3),
}


@triton.jit(do_not_specialize=["rows"])
def _group(
    ids: tl.tensor,
    order: tl.tensor,
    counts: tl.tensor,
    rows: int,
    CHOSEN: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Lists one expert's pairs in its row of `order`. It has at most one for each row."""
    wait_for_inputs()
    expert, count = tl.program_id(0), 0
    for at in range(0, rows * CHOSEN, BLOCK):
        pair = at + tl.arange(0, BLOCK)
        mine = (tl.load(ids + pair, pair < rows * CHOSEN, -1) == expert).to(tl.int32)
        tl.store(order + expert * rows + count + tl.cumsum(mine) - 1, pair, mine > 0)
        count += tl.sum(mine)
    tl.store(counts + expert, count)


@triton.jit(do_not_specialize=["rows"])
def _product(
    x: tl.tensor,
    weights: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    ids: tl.tensor,
    order: tl.tensor,
    counts: tl.tensor,
    rows: int,
    EXPERTS: tl.constexpr,
    BLOCK_EXPERTS: tl.constexpr,
    CHOSEN: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    GATE: tl.constexpr,
    LIMIT: tl.constexpr,
    PAIRS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    SHARING: tl.constexpr,
    PACKING: tl.constexpr,
) -> None:
    """One block of an expert's pairs, times one tile of its weights. `out` has a row a pair.

    SHARING adjacent pairs read one row of `x`. With a PACKING the weights are `Quantized`.
    """
    wait_for_inputs()
    tiles: tl.constexpr = (OUTPUTS + COLUMNS - 1) // COLUMNS
    block, tile = tl.program_id(0) // tiles, tl.program_id(0) % tiles
    rank = tl.arange(0, PAIRS)
    if order is None:
        expert, pair, present = tl.load(ids + block), block + 0 * rank, rank == 0
    else:
        each = tl.arange(0, BLOCK_EXPERTS)
        blocks = tl.cdiv(tl.load(counts + each, each < EXPERTS, 0), PAIRS)
        before = (tl.cumsum(blocks) <= block).to(tl.int32)
        expert = tl.sum(before)
        if expert >= EXPERTS:  # the grid allows for the worst case
            return
        rank += (block - tl.sum(before * blocks)) * PAIRS
        present = rank < tl.load(counts + expert)
        pair = tl.load(order + expert * rows + rank, present, 0)

    column = tile * COLUMNS + tl.arange(0, COLUMNS)
    if GATE is not None:  # columns alternate between the gate's half of the weights and the other
        stored = tl.minimum(column // 2, OUTPUTS // 2 - 1) + column % 2 * (OUTPUTS // 2)
    else:
        stored = tl.minimum(column, OUTPUTS - 1)
    x += (pair // SHARING).to(tl.int64) * INPUTS
    if PACKING is not None:
        weights += expert.to(tl.int64) * (OUTPUTS * INPUTS // PACKING.per_word)
        scales += expert * (OUTPUTS * PACKING.groups)
        if zeros is not None:
            zeros += expert * (OUTPUTS * PACKING.groups)
        steps: tl.constexpr = (INPUTS + DEPTH - 1) // DEPTH
        sums = accumulate(x, present, weights, scales, zeros, stored, 0, steps, PACKING, DEPTH)
    else:
        depth = tl.arange(0, DEPTH)
        x = x[:, None] + depth[None, :]
        weights += expert.to(tl.int64) * OUTPUTS * INPUTS
        weights += stored[None, :] * INPUTS + depth[:, None]
        sums = tl.zeros((PAIRS, COLUMNS), tl.float32)
        for at in range(0, INPUTS, DEPTH):
            inside = depth < (DEPTH if INPUTS % DEPTH == 0 else INPUTS - at)
            a = tl.load(x + at, present[:, None] & inside[None, :], 0.0)
            sums = tl.dot(a, tl.load(weights + at, inside[:, None], 0.0).to(a.dtype), sums)
        if scales is not None:
            sums *= tl.load(scales + expert * OUTPUTS + stored)[None, :]
    if bias is not None:
        sums += tl.load(bias + expert * OUTPUTS + stored).to(tl.float32)[None, :]

    width: tl.constexpr = OUTPUTS // 2 if GATE is not None else OUTPUTS
    if GATE is not None:
        gate, up = tl.split(tl.reshape(sums, (PAIRS, COLUMNS // 2, 2)))
        sums = gated(gate, up, GATE, LIMIT)
        column = tile * (COLUMNS // 2) + tl.arange(0, COLUMNS // 2)
    out += pair.to(tl.int64)[:, None] * width + column[None, :]
    tl.store(out, sums, present[:, None] & (column < width)[None, :])


@triton.jit
def _combine(
    made: tl.tensor,
    shares: tl.tensor,
    shared: tl.tensor,
    ids: tl.tensor,
    out: tl.tensor,
    CHOSEN: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    wait_for_inputs()
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    if shared is not None:
        total += tl.load(shared + row * WIDTH + column, column < WIDTH).to(tl.float32)
    for rank in tl.static_range(CHOSEN):
        pair = row * CHOSEN + rank
        written = column < WIDTH
        if ids is not None:  # some pairs' experts are on other ranks
            written &= tl.load(ids + pair) >= 0
        part = tl.load(made + pair * WIDTH + column, written, 0.0).to(tl.float32)
        total += part * tl.load(shares + pair)
    tl.store(out + row * WIDTH + column, total, column < WIDTH)


class Grouped:
    """Groups the pairs once, for any number of products."""

    def __init__(self, ids: Tensor, experts: Experts, card: Card) -> None:
        (rows, chosen), count = ids.shape, len(experts.down)
        pairs = blocks = rows * chosen
        tiling = next(
            tiling for most, tiling in TILINGS.items() if pairs <= most * count * experts.ranks
        )
        grouped = rows > UNGROUPED_ROWS
        if isinstance(experts.gate_up, Quantized) or isinstance(experts.down, Quantized):
            tiling = Tiling(min(tiling.pairs, 64), 64, 128, 4, 3)  # unpacking takes registers
            grouped &= pairs > count  # the kernel for single pairs unpacks twice as fast
        order = counts = None
        if grouped or experts.ranks > 1:  # grouping leaves out the pairs of other ranks' experts
            order, counts = ids.new_empty(count, rows), ids.new_empty(count)
            _group[(count,)](
                ids, order, counts, rows, chosen, 2048, num_warps=8, launch_pdl=overlaps()
            )
            blocks = min(pairs, pairs // tiling.pairs + count)
        self._ids, self._order, self._counts = ids, order, counts
        self._tiling, self._blocks, self._card = tiling, blocks, card

    def __call__(
        self,
        x: Tensor,
        weights: Matrix,
        gate: str | None = None,
        bias: Tensor | None = None,
        limit: float = 0.0,
    ) -> Tensor:
        """Return a row for each pair. `x` has one for each pair, or for each of the step's rows."""
        (rows, chosen), (count, outputs, inputs) = self._ids.shape, weights.shape
        scales = zeros = packing = None
        if isinstance(weights, Quantized):
            if weights.order is not None:
                orders = weights.order[self._ids].view(len(x), -1, inputs)
                x = x[:, None].take_along_dim(orders, 2).view(-1, inputs)
            if self._order is None:
                return quantized_matvec.matvec(x, weights, bias, gate, self._card, self._ids, limit)
            scales, zeros, packing = weights.scales, weights.zeros, packing_of(weights, x.dtype)
            weights = weights.words
        elif isinstance(weights, Scaled):
            scales, weights = weights.scales, weights.values
        elif self._order is None:
            return matvec(x, weights, bias, gate, None, self._ids, limit)
        out, tiling = x.new_empty(rows * chosen, outputs // 2 if gate else outputs), self._tiling
        _product[(self._blocks * -(-outputs // tiling.columns),)](
            *(x.contiguous(), weights, scales, zeros, bias, out),
            *(self._ids, self._order, self._counts, rows, count),
            *(1 << (count - 1).bit_length(), chosen, outputs, inputs, gate, limit),
            *(tiling.pairs, tiling.columns, tiling.depth, len(out) // len(x), packing),
            num_warps=tiling.warps,
            num_stages=tiling.stages,
            launch_pdl=overlaps(),
        )
        return out


def mix(
    x: Tensor, routes: Routes, experts: Experts, shared: Callable[[], Tensor] | None, card: Card
) -> Tensor:
    """Return the weighted sum of each row's experts, plus what `shared` returns."""
    (rows, chosen), width = routes.ids.shape, experts.down.shape[1]
    product = Grouped(routes.ids, experts, card)
    inner = product(x, experts.gate_up, experts.activation, experts.gate_up_bias, experts.limit)
    made = product(inner, experts.down, None, experts.down_bias)
    out, extra = x.new_empty(rows, width), shared() if shared else None
    ids = routes.ids if experts.ranks > 1 else None
    _combine[(rows, -(-width // 1024))](
        made, routes.shares, extra, ids, out, chosen, width, 1024, launch_pdl=overlaps()
    )
    return out
