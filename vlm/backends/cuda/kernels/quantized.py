"""Matmuls with `Quantized` weights, by the method that suits the number of rows."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from vlm.backends.cuda.kernels.card import Card
from vlm.backends.cuda.kernels.overlap import overlaps, wait_for_inputs
from vlm.backends.cuda.kernels.unpack import load_tile, packing_of
from vlm.backends.types import Quantized

_SLICE = 64 << 20  # weights that are unpacked at once for cuBLAS


class Tiling(NamedTuple):
    """The work of one program, and how it is compiled."""

    rows: int
    columns: int
    depth: int
    warps: int
    stages: int


WARPS_A_CORE = 16
TILINGS = {
    32: Tiling(32, 64, 128, 4, 3),
    64: Tiling(64, 64, 64, 4, 4),
    float("inf"): Tiling(128, 128, 64, 8, 3),
}  # by most rows


@triton.jit
def accumulate(
    x: tl.tensor,
    present: tl.tensor,
    words: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    stored: tl.tensor,
    first: int,
    last: int,
    PACKING: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """The rows that `x` points to, times the weight's `stored` rows, over some tiles of inputs."""
    sums = tl.zeros((x.shape[0], stored.shape[0]), tl.float32)
    turned: tl.constexpr = x.shape[0] == 32 or x.shape[0] == 64  # weights go faster on the left
    if turned:
        sums = tl.zeros((stored.shape[0], x.shape[0]), tl.float32)
    for tile in range(first, last):
        column, inside = tile * DEPTH + tl.arange(0, DEPTH)[None, :], present[:, None]
        if PACKING.inputs % DEPTH:
            inside &= column < PACKING.inputs
        given = tl.load(x[:, None] + column, inside, 0.0)
        weights = load_tile(words, scales, zeros, stored, tile * DEPTH, PACKING, DEPTH, given.dtype)
        sums = tl.dot(weights, given.T, sums) if turned else tl.dot(given, weights.T, sums)
    return sums.T if turned else sums


@triton.jit(do_not_specialize=["rows", "share"])
def _matmul(
    x: tl.tensor,
    words: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    rows: int,
    share: int,
    PACKING: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """`out` is [splits, rows, outputs]. Each split sums its `share` of the tiles."""
    wait_for_inputs()
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)
    column, split = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS), tl.program_id(2)
    stored, first = tl.minimum(column, PACKING.outputs - 1), split * share
    last = tl.minimum(first + share, tl.cdiv(PACKING.inputs, DEPTH))
    x, present = x + row * PACKING.inputs, row < rows
    sums = accumulate(x, present, words, scales, zeros, stored, first, last, PACKING, DEPTH)
    if bias is not None:
        sums += tl.where(split == 0, tl.load(bias + stored).to(tl.float32), 0.0)[None, :]
    out += (split * rows + row)[:, None] * PACKING.outputs + column[None, :]
    tl.store(out, sums, present[:, None] & (column < PACKING.outputs)[None, :])


@triton.jit(do_not_specialize=["splits"])
def _add_splits(
    parts: tl.tensor, out: tl.tensor, splits: int, size: int, BLOCK: tl.constexpr
) -> None:
    wait_for_inputs()
    at, total = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), tl.zeros((4, BLOCK), tl.float32)
    for first in range(0, splits, 4):
        split = first + tl.arange(0, 4)[:, None]
        total += tl.load(parts + split * size + at, (split < splits) & (at < size), 0.0)
    tl.store(out + at, tl.sum(total, 0), at < size)


def matmul(x: Tensor, weight: Quantized, bias: Tensor | None, card: Card) -> Tensor:
    """Unpack the weights on their way to the tensor cores, once for each block of rows."""
    (rows, inputs), outputs = x.shape, len(weight)
    tiling = next(tiling for most, tiling in TILINGS.items() if rows <= most)
    grid, tiles = (
        (-(-rows // tiling.rows), -(-outputs // tiling.columns)),
        -(-inputs // tiling.depth),
    )
    # Too few programs would leave most of the card idle, so the inputs are split as well.
    splits = max(
        1, min(WARPS_A_CORE // tiling.warps * card.cores // (grid[0] * grid[1]), tiles // 4)
    )
    out = x.new_empty(rows, outputs)
    parts = x.new_empty(splits, rows, outputs, dtype=torch.float32) if splits > 1 else out
    _matmul[(*grid, splits)](
        *(x.contiguous(), weight.words, weight.scales, weight.zeros, bias, parts),
        *(rows, -(-tiles // splits), packing_of(weight, x.dtype), *tiling[:3]),
        num_warps=tiling.warps,
        num_stages=tiling.stages,
        launch_pdl=overlaps(),
    )
    if splits > 1:
        size = out.numel()
        _add_splits[(-(-size // 512),)](parts, out, splits, size, 512, launch_pdl=overlaps())
    return out


@triton.jit
def _unpack(
    words: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    out: tl.tensor,
    PACKING: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    row, first = tl.program_id(1) * ROWS + tl.arange(0, ROWS), tl.program_id(0) * DEPTH
    stored, column = tl.minimum(row, PACKING.outputs - 1), first + tl.arange(0, DEPTH)[None, :]
    tile = load_tile(words, scales, zeros, stored, first, PACKING, DEPTH, out.dtype.element_ty)
    inside = (row[:, None] < PACKING.outputs) & (column < PACKING.inputs)
    tl.store(out + row[:, None] * PACKING.inputs + column, tile, inside)


def unpack(weight: Quantized, room: Tensor) -> Tensor:
    """Write a matrix to the first rows of `room`, and return that."""
    _unpack[(-(-weight.shape[1] // 256), -(-len(weight) // 16))](
        weight.words, weight.scales, weight.zeros, room, packing_of(weight, room.dtype), 16, 256
    )
    return room


def matmul_unpacked(x: Tensor, weight: Quantized, bias: Tensor | None) -> Tensor:
    """Unpack the weights once, a slice at a time, and leave the matmul to cuBLAS."""
    outputs, inputs = weight.shape
    slices = -(-outputs * inputs // _SLICE)
    height = -(-outputs // (256 * slices)) * 256
    out, room = x.new_empty(len(x), outputs), x.new_empty(min(height, outputs), inputs)
    for first in range(0, outputs, height):
        own = slice(first, first + height)
        part = weight[own] if slices > 1 else weight
        unpack(part, room)
        if bias is None:
            torch.mm(x, room[: len(part)].T, out=out[:, own])
        else:
            torch.addmm(bias[own], x, room[: len(part)].T, out=out[:, own])
    return out
