"""A few rows times `Quantized` weights, which is a matter of streaming and unpacking the codes.

Triton's own matmul would pass the unpacked weights through shared memory. So this kernel is written
for single threads: each loads *pieces* of 16 bytes, unpacks them, and hands them to the tensor
cores. The warps of a program take turns along the inputs, and add up their sums at the end.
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


@triton.jit
def _fetch(
    words: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    rows: tl.tuple,
    piece: tl.tensor,
    PACKING: tl.constexpr,
) -> tuple[tuple[tl.tensor, ...], ...]:
    """One piece of each row: its words, then a scale and a zero point for each of its halves."""
    size: tl.constexpr = 4 * PACKING.per_word
    piece, fetched = tl.minimum(piece, PACKING.inputs // size - 1), ()
    for index in tl.static_range(len(rows)):
        row = rows[index]
        own = ptx.load(words + row.to(tl.int64) * (PACKING.inputs // size * 4) + 4 * piece, True)
        group = load_group(scales, zeros, row, piece * size, PACKING)
        own += group
        if PACKING.group % size:
            group = load_group(scales, zeros, row, piece * size + size // 2, PACKING)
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
    piece: tl.tensor,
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
    inside, nothing, added = piece < pieces, tl.zeros(piece.shape, tl.float32), ()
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
def _stored_rows(
    tile: tl.tensor, row: tl.tensor, half: tl.tensor, OUTPUTS: tl.constexpr, GATE: tl.constexpr
) -> tl.tensor:
    """Where a tile's eight upper or lower rows are. With a GATE, they are gates and their ups."""
    if GATE is None:
        stored = tl.minimum(16 * tile + 8 * half + row, OUTPUTS - 1)
    else:
        stored = tl.minimum(8 * tile + row, OUTPUTS // 2 - 1) + half * (OUTPUTS // 2)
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
    ALONE: tl.constexpr,
    TILES: tl.constexpr,
    BLOCKS: tl.constexpr,
    WARPS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """With `experts`, a program has one token, and SHARING adjacent tokens read one row of `x`.

    A token that is ALONE leaves seven of the tensor cores' eight columns free. So each column gets
    the inputs of another step, and a whole round waits for its inputs only once.
    """
    outputs: tl.constexpr = PACKING.outputs
    first = tl.program_id(1) * (8 * BLOCKS)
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
    thread = tl.arange(0, 32 * WARPS)
    line, piece = thread % 32 // 4, thread // 32 * 4 + thread % 4
    rows, inputs, sums, nothing = (), (), (), tl.zeros(thread.shape, tl.float32)
    for index in tl.static_range(2 * TILES):
        tile = tl.program_id(0) * TILES + index // 2
        rows += (_stored_rows(tile, line, index % 2, outputs, GATE),)
    for block in tl.static_range(BLOCKS):
        token = tl.minimum(first + 8 * block + line, tokens - 1)
        inputs += (x + token // SHARING * PACKING.inputs,)
    for _ in tl.static_range(TILES * BLOCKS):
        sums += ((nothing, nothing, nothing, nothing),)

    pieces: tl.constexpr = PACKING.inputs // (4 * PACKING.per_word)
    for at in range(0, pieces, 4 * WARPS * DEPTH):
        fetched = ()
        for step in tl.static_range(DEPTH):
            fetched += (_fetch(words, scales, zeros, rows, piece + at + 4 * WARPS * step, PACKING),)
        if pieces > 4 * WARPS * DEPTH:  # the next round's
            for step in tl.static_range(DEPTH):
                later = tl.minimum(piece + at + 4 * WARPS * (DEPTH + step), pieces - 1)
                for index in tl.static_range(2 * TILES):
                    ptx.prefetch(words + rows[index].to(tl.int64) * (4 * pieces) + 4 * later)
        if experts is None and at == 0:
            wait_for_inputs()  # so far it has read only weights
        if ALONE:
            given = _read(inputs, piece + at + 4 * WARPS * line, PACKING)
        for step in tl.static_range(DEPTH):
            own, wanted = piece + at + 4 * WARPS * step, (thread >= 0, thread >= 0)
            if ALONE:
                wanted = thread % 4 * 2 == step, thread % 4 * 2 + 1 == step
            else:
                given = _read(inputs, own, PACKING)
            sums = _multiply(fetched[step], given, sums, own, wanted, PACKING, x.dtype.element_ty)

    row, half = tl.arange(0, 8)[:, None, None], tl.arange(0, 2)[None, None, :]
    for index in tl.static_range(TILES * BLOCKS):
        tile, c = tl.program_id(0) * TILES + index // BLOCKS, sums[index]
        token = first + index % BLOCKS * 8 + tl.arange(0, 1 if ALONE else 8)[None, :, None]
        total = tl.join(tl.join(c[0], c[1]), tl.join(c[2], c[3]))
        total = tl.sum(tl.reshape(total, (WARPS, 8, 8, 2)), 0)  # [row, token, half]
        if ALONE:
            total = tl.sum(total, 1, keep_dims=True)
        stored = _stored_rows(tile, row, half, outputs, GATE)
        if PACKING.groups == 1:
            total *= tl.load(scales + stored).to(tl.float32)
        if bias is not None:
            total += tl.load(bias + stored).to(tl.float32)
        if GATE is None:
            width, column = outputs, 16 * tile + 8 * half + row
        else:
            gate, up = tl.split(total)
            total = gated(gate, up, GATE, LIMIT)[:, :, None]
            width, column = outputs // 2, 8 * tile + row
        tl.store(out + token * width + column, total, (token < tokens) & (column < width))


def tiling_for(rows: int, outputs: int, inputs: int, card: Card) -> Tiling:
    """Choose tiles that give every core several warps, and read the input few times."""
    crowded = outputs >= 64 * card.cores
    warps = 4 if crowded or inputs <= 4096 else 8
    if rows > 8:
        return Tiling(2, 2, warps, 2)
    if rows > 2:
        return Tiling(2 if crowded else 1, 1, warps, 4)
    return Tiling(1, 1, warps, 8 if warps == 4 else 4)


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
    steps = -(-weight.words.shape[-1] // (16 * tiling.warps))
    tiling = tiling._replace(depth=-(-steps // -(-steps // tiling.depth)))  # in even rounds
    out = x.new_empty(tokens, outputs // 2 if gate else outputs)
    blocks = -(-tokens // (8 * tiling.blocks)) if experts is None else tokens
    _matvec[(-(-outputs // (16 * tiling.tiles)), blocks)](
        *(x.contiguous(), weight.words, weight.scales, weight.zeros, bias, out, experts, tokens),
        *(packing_of(weight, x.dtype), gate, limit, tokens // len(x), tokens == blocks, *tiling),
        num_warps=tiling.warps,
        launch_pdl=overlaps(),
    )
    return out
