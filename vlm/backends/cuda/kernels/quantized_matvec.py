"""A few rows times `Quantized` weights, which is a matter of streaming and unpacking the codes.

Triton's own matmul would pass the unpacked weights through shared memory. So this kernel is written
for single threads: each loads *pieces* of 16 bytes, unpacks them, and hands them to the tensor
cores. The warps of a program take turns along the inputs, and add up their sums at the end.

A token that is *alone* leaves seven of the tensor cores' eight columns free, which buys two things.
Each row of the weights is *folded* into two of a tile's, so that a warp reads whole cache lines.
And the columns hold the inputs of several steps, which are thus loaded at once.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from vlm.backends.cuda.kernels import ptx
from vlm.backends.cuda.kernels.activations import gated
from vlm.backends.cuda.kernels.card import Card
from vlm.backends.cuda.kernels.overlap import overlaps, wait_for_inputs
from vlm.backends.cuda.kernels.unpack import decode, load_group, packing_of
from vlm.backends.types import Quantized


class Tiling(NamedTuple):
    """The work of one program."""

    tiles: int  # of 16 rows of the weights
    blocks: int  # of 8 rows of the input
    warps: int
    depth: int  # the most pieces of a row that a thread has in flight
    fold: int = 1  # the rows of a tile that one row of the weights takes; 1 unless a token is alone


@triton.jit
def _fetch(
    words: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    rows: tl.tuple,
    piece: tl.tensor,
    AHEAD: tl.constexpr,
    PACKING: tl.constexpr,
) -> tuple[tuple[tl.tensor, ...], ...]:
    """Each row's piece AHEAD of `piece`: its words, then a scale and a zero point for each half."""
    size: tl.constexpr = 4 * PACKING.per_word
    column, fetched = piece * size, ()
    # Constant offsets let the steps of a round share their addresses, which saves registers.
    if PACKING.groups > 1 and AHEAD * size % PACKING.group == 0:
        scales += AHEAD * size // PACKING.group * PACKING.stride
        if zeros is not None:
            zeros += AHEAD * size // PACKING.group * PACKING.stride
    else:
        column += AHEAD * size
    for index in tl.static_range(len(rows)):
        row = rows[index]
        start = words + row.to(tl.int64) * (PACKING.inputs // size * 4)
        own = ptx.load(start + 4 * piece + 4 * AHEAD, True)
        group = load_group(scales, zeros, row, column, PACKING)
        own += group
        if PACKING.group % size:
            group = load_group(scales, zeros, row, column + size // 2, PACKING)
        fetched += (own + group,)
    return fetched


@triton.jit
def _read(
    x: tl.tuple, piece: tl.tensor, PACKING: tl.constexpr
) -> tuple[tuple[tl.tensor, ...], ...]:
    """The inputs that a piece multiplies, eight at a time, for each block of tokens."""
    size: tl.constexpr = 4 * PACKING.per_word
    piece, given = tl.minimum(piece, PACKING.inputs // size - 1), ()
    for block in tl.static_range(len(x)):
        for part in tl.static_range(size // 8):
            given += (ptx.load(x[block] + piece * size + 8 * part, False),)
    return given


@triton.jit
def _multiply(
    fetched: tl.tuple,
    given: tl.tuple,
    sums: tl.tuple,
    inside: tl.tensor,
    wanted: tl.tuple,
    PACKING: tl.constexpr,
    dtype: tl.constexpr,
) -> tuple[tuple[tl.tensor, ...], ...]:
    """Adds one piece of every row, times each block of tokens. `sums` is by tile, then block.

    A thread holds two columns of the result, and adds only those that are `wanted`.
    """
    size: tl.constexpr = 4 * PACKING.per_word
    pieces: tl.constexpr = PACKING.inputs // size
    parts: tl.constexpr = size // 8
    blocks: tl.constexpr = len(given) // parts
    # The four threads of a row sum adjacent pieces. If those share a scale, it waits for the sum.
    shared: tl.constexpr = PACKING.groups == 1 or PACKING.group % (4 * size) == 0
    late: tl.constexpr = shared and pieces % 4 == 0
    nothing, added = tl.zeros(inside.shape, tl.float32), ()
    for index in tl.static_range(len(sums)):
        top, bottom = fetched[index // blocks * 2], fetched[index // blocks * 2 + 1]
        c, d = sums[index], (nothing, nothing, nothing, nothing)
        for part in tl.static_range(parts):
            upper = _eight(top, inside, part, late, PACKING, dtype)
            lower = _eight(bottom, inside, part, late, PACKING, dtype)
            b = given[index % blocks * parts + part]
            d = ptx.mma((upper[0], lower[0], upper[1], lower[1]), b[:2], d, dtype)
            d = ptx.mma((upper[2], lower[2], upper[3], lower[3]), b[2:], d, dtype)
        total = ()
        for i in tl.static_range(4):
            made = d[i] * _scale(top if i < 2 else bottom, inside, 0, PACKING) if late else d[i]
            total += (c[i] + tl.where(wanted[i % 2], made, 0.0),)
        added += (total,)
    return added


@triton.jit
def _scale(
    own: tl.tuple, inside: tl.tensor, HALF: tl.constexpr, PACKING: tl.constexpr
) -> tl.tensor:
    """The scale for half of a fetched piece, which is zero unless the piece is `inside`."""
    # A scale for the whole row may be float32, so it waits for the row's sum.
    return tl.where(inside, 1.0 if PACKING.groups == 1 else own[4 + 2 * HALF], 0.0)


@triton.jit
def _eight(
    own: tl.tuple,
    inside: tl.tensor,
    PART: tl.constexpr,
    UNSCALED: tl.constexpr,
    PACKING: tl.constexpr,
    dtype: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Eight weights of a fetched piece, as four pairs."""
    count: tl.constexpr = 8 // PACKING.per_word
    half: tl.constexpr = PART * count // 2
    pairs = ()  # type: tuple[tl.tensor, ...]
    for word in tl.static_range(PART * count, (PART + 1) * count):
        if UNSCALED:
            pairs += decode(own[word], None, own[5 + 2 * half], PACKING, dtype)
        else:
            scale = _scale(own, inside, half, PACKING)
            pairs += decode(own[word], scale, own[5 + 2 * half], PACKING, dtype)
    return pairs


@triton.jit
def _round(
    words: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    rows: tl.tuple,
    inputs: tl.tuple,
    sums: tl.tuple,
    at: tl.tensor,
    waits: tl.tensor,
    PIECES: tl.constexpr,
    PACKING: tl.constexpr,
    TILING: tl.constexpr,
) -> tuple[tuple[tl.tensor, ...], ...]:
    """Loads so many PIECES of each row from `at` on, all at once, and adds their products."""
    lanes: tl.constexpr = 4 * TILING.fold  # a warp's threads on one row of the weights
    stride: tl.constexpr = lanes * TILING.warps
    dtype: tl.constexpr = inputs[0].dtype.element_ty
    thread = tl.arange(0, 32 * TILING.warps)
    within, fetched = thread // 32 * lanes + thread % lanes, ()
    for ahead in tl.static_range(0, PIECES, stride):
        if ahead + stride <= PIECES:
            fetched += (_fetch(words, scales, zeros, rows, at + within, ahead, PACKING),)
        else:
            last = at + tl.minimum(within + ahead, PIECES - 1)
            fetched += (_fetch(words, scales, zeros, rows, last, 0, PACKING),)
    if waits:
        wait_for_inputs()  # so far it has read only weights
    if TILING.fold > 1:
        tl.static_assert(TILING.depth * TILING.fold <= 8)
        given = _read(inputs, at + within + thread % 32 // lanes * stride, PACKING)
    for step in tl.static_range(len(fetched)):
        own, wanted = within + step * stride, (thread >= 0, thread >= 0)
        if TILING.fold > 1:
            column = step * TILING.fold + thread // 4 % TILING.fold
            wanted = thread % 4 * 2 == column, thread % 4 * 2 + 1 == column
        else:
            given = _read(inputs, at + own, PACKING)
        sums = _multiply(fetched[step], given, sums, own < PIECES, wanted, PACKING, dtype)
    return sums


@triton.jit
def _stored_rows(
    tile: tl.tensor,
    row: tl.tensor,
    half: tl.tensor,
    HEIGHT: tl.constexpr,
    OUTPUTS: tl.constexpr,
    GATE: tl.constexpr,
) -> tl.tensor:
    """Where a tile's HEIGHT upper or lower rows are. With a GATE, they are gates and their ups."""
    if GATE is None:
        stored = tl.minimum(HEIGHT * (2 * tile + half) + row, OUTPUTS - 1)
    else:
        stored = tl.minimum(HEIGHT * tile + row, OUTPUTS // 2 - 1) + half * (OUTPUTS // 2)
    return stored


@triton.jit(do_not_specialize=["tokens"])
def _matvec(
    x: tl.tensor,
    words: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    experts: tl.tensor,
    tokens: int,
    PACKING: tl.constexpr,
    GATE: tl.constexpr,
    LIMIT: tl.constexpr,
    SHARING: tl.constexpr,
    TILING: tl.constexpr,
) -> None:
    """With `experts`, a program has one token, and SHARING adjacent tokens read one row of `x`."""
    outputs: tl.constexpr = PACKING.outputs
    height: tl.constexpr = 8 // TILING.fold
    blocks: tl.constexpr = TILING.blocks
    first = tl.program_id(1) * (8 * blocks)
    if experts is not None:
        wait_for_inputs()
        first, expert = tl.program_id(1), tl.load(experts + tl.program_id(1)).to(tl.int64)
        tokens = first + 1
        words += expert * (outputs * PACKING.inputs // PACKING.per_word)
        scales += expert * (outputs * PACKING.groups)
        if zeros is not None:
            zeros += expert * (outputs * PACKING.groups)
        if bias is not None:
            bias += expert * outputs
    thread = tl.arange(0, 32 * TILING.warps)
    line = thread % 32 // (4 * TILING.fold)
    rows, inputs, sums, nothing = (), (), (), tl.zeros(thread.shape, tl.float32)
    for index in tl.static_range(2 * TILING.tiles):
        tile = tl.program_id(0) * TILING.tiles + index // 2
        rows += (_stored_rows(tile, line, index % 2, height, outputs, GATE),)
    for block in tl.static_range(blocks):
        token = tl.minimum(first + 8 * block + line, tokens - 1)
        inputs += (x + token // SHARING * PACKING.inputs,)
    for _ in tl.static_range(TILING.tiles * blocks):
        sums += ((nothing, nothing, nothing, nothing),)

    pieces: tl.constexpr = PACKING.inputs // (4 * PACKING.per_word)
    each: tl.constexpr = 4 * TILING.fold * TILING.warps * TILING.depth
    rest: tl.constexpr = pieces % each
    for at in range(0, pieces - rest, each):
        waits = experts is None and at == 0
        sums = _round(words, scales, zeros, rows, inputs, sums, at, waits, each, PACKING, TILING)
    if rest:
        at, waits = pieces - rest, experts is None and rest == pieces
        sums = _round(words, scales, zeros, rows, inputs, sums, at, waits, rest, PACKING, TILING)

    row, half = tl.arange(0, height)[:, None, None], tl.arange(0, 2)[None, None, :]
    alone: tl.constexpr = TILING.fold > 1
    for index in tl.static_range(len(sums)):
        tile, c = tl.program_id(0) * TILING.tiles + index // blocks, sums[index]
        token = first + index % blocks * 8 + tl.arange(0, 1 if alone else 8)[None, :, None]
        total = tl.join(tl.join(c[0], c[1]), tl.join(c[2], c[3]))
        total = tl.reshape(total, (TILING.warps, height, 8 * TILING.fold, 2))
        if alone:
            total = tl.sum(total, 2, keep_dims=True)
        total = tl.sum(total, 0)  # [row, token, half]
        stored = _stored_rows(tile, row, half, height, outputs, GATE)
        if PACKING.groups == 1:
            total *= tl.load(scales + stored).to(tl.float32)
        if bias is not None:
            total += tl.load(bias + stored).to(tl.float32)
        if GATE is None:
            width, column = outputs, height * (2 * tile + half) + row
        else:
            gate, up = tl.split(total)
            total = gated(gate, up, GATE, LIMIT)[:, :, None]
            width, column = outputs // 2, height * tile + row
        tl.store(out + token * width + column, total, (token < tokens) & (column < width))


def tiling_for(rows: int, outputs: int, inputs: int, card: Card) -> Tiling:
    """Choose tiles that give every core several warps, and read the input few times."""
    blocks, crowded = 1 + (rows > 8), outputs >= 64 * card.cores
    if rows == 1 and crowded:
        return Tiling(1, 1, 2, 4, fold=2)
    if rows == 1:  # more depth takes more registers, which must leave room for all programs at once
        return Tiling(1, 1, 4, 4 if outputs <= 32 * card.cores else 2, fold=2)
    if crowded:
        return Tiling(2, blocks, 2, 2)
    if inputs > 4096:
        return Tiling(blocks, blocks, 8, 2)
    return Tiling(blocks, blocks, 4, 4 // blocks)


def matvec(
    x: Tensor,
    weight: Quantized,
    bias: Tensor | None,
    gate: str | None,
    card: Card,
    experts: Tensor | None = None,
    limit: float = 0.0,
) -> Tensor:
    """Multiply rows whose columns are in the weight's order. `experts` has one for each result."""
    outputs, inputs = weight.shape[-2:]
    tokens = len(x) if experts is None else experts.numel()
    if experts is None:
        tiling = tiling_for(tokens, outputs, inputs, card)
    else:
        tiling = tiling_for(1, tokens * outputs, inputs, card)
    out = x.new_empty(tokens, outputs // 2 if gate else outputs)
    blocks = -(-tokens // (8 * tiling.blocks)) if experts is None else tokens
    _matvec[(-(-outputs * tiling.fold // (16 * tiling.tiles)), blocks)](
        *(x.contiguous(), weight.words, weight.scales, weight.zeros, bias, out, experts, tokens),
        *(packing_of(weight, x.dtype), gate, limit, tokens // len(x), tiling),
        num_warps=tiling.warps,
        launch_pdl=overlaps(),
    )
    return out
