"""The towers' attention, over segments of any length and heads of any size from 16 up."""

from collections.abc import Callable

import numpy as np
import triton
import triton.language as tl
from torch import Tensor

from vlm.backends.cuda.kernels.launch import Launch
from vlm.backends.cuda.kernels.rotary import pairs, rotation
from vlm.backends.cuda.kernels.softmax import LOG2_E, softmax_step
from vlm.backends.types import Angles

_WINDOW = 64
_KEYS = 64
_PAIRS = 1 << 30  # of a query and a key, in one launch: about 12 ms on a large card


@triton.jit
def _attend(
    qkv: tl.tensor,
    out: tl.tensor,
    blocks: tl.tensor,
    scale: float,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    MAIN: tl.constexpr,
    REST: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """A head is taken in two parts, MAIN and REST wide, so that 80 need not be padded to 128."""
    block, head = blocks + 3 * tl.program_id(0), tl.program_id(1)
    start, length, first = tl.load(block).to(tl.int64), tl.load(block + 1), tl.load(block + 2)
    stride: tl.constexpr = 3 * HEADS * DIM
    qkv += start * stride + head * DIM
    rows = first + tl.arange(0, ROWS)[:, None]
    main = tl.arange(0, MAIN)[None, :]
    q = tl.load(qkv + rows * stride + main, rows < length, 0.0)
    mixed = tl.zeros((ROWS, MAIN), tl.float32)
    if REST:
        rest = MAIN + tl.arange(0, REST)[None, :]
        q_rest = tl.load(qkv + rows * stride + rest, (rows < length) & (rest < DIM), 0.0)
        mixed_rest = tl.zeros((ROWS, REST), tl.float32)
    peak, total = tl.full((ROWS,), -float("inf"), tl.float32), tl.zeros((ROWS,), tl.float32)

    whole = length // KEYS * KEYS
    for ragged in tl.static_range(2):  # only the last block of keys needs a mask
        for at in range(whole if ragged else 0, length if ragged else whole, KEYS):
            index = at + tl.arange(0, KEYS)
            inside = (index < length)[:, None] if ragged else tl.full((KEYS, 1), 1, tl.int1)
            keys = qkv + index[:, None] * stride + HEADS * DIM
            scores = tl.dot(q, tl.load(keys + main, inside, 0.0).T)
            if REST:
                scores = tl.dot(q_rest, tl.load(keys + rest, inside & (rest < DIM), 0.0).T, scores)
            if ragged:
                scores = tl.where(index[None, :] < length, scores, -float("inf"))
            weights, shrink, peak, total = softmax_step(scores, scale, peak, total)
            weights, values = weights.to(q.dtype), keys + HEADS * DIM
            mixed = tl.dot(weights, tl.load(values + main, inside, 0.0), mixed * shrink)
            if REST:
                v_rest = tl.load(values + rest, inside & (rest < DIM), 0.0)
                mixed_rest = tl.dot(weights, v_rest, mixed_rest * shrink)

    out += ((start + rows) * HEADS + head) * DIM
    tl.store(out + main, mixed / total[:, None], rows < length)
    if REST:
        tl.store(out + rest, mixed_rest / total[:, None], (rows < length) & (rest < DIM))


@triton.jit
def _attend_window(
    qkv: tl.tensor,
    out: tl.tensor,
    blocks: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    scale: float,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PAIRWISE: tl.constexpr,
    PART: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """A whole segment at once. Each key is read only once, so rotary comes free.

    A head is taken in parts, which keeps few values in registers and many programs on a core.
    """
    block, head = blocks + 3 * (tl.program_id(0) // HEADS), tl.program_id(0) % HEADS
    start, index = tl.load(block).to(tl.int64), tl.arange(0, ROWS)
    rows, inside = index[:, None], index < tl.load(block + 1)
    half: tl.constexpr = DIM // 2
    q = qkv + (start * 3 * HEADS + head) * DIM + rows * (3 * HEADS * DIM)
    k, v = q + HEADS * DIM, q + 2 * HEADS * DIM
    cos, sin = cos + start * half + rows * half, sin + start * half + rows * half
    scores = tl.zeros((ROWS, ROWS), tl.float32)
    for at in tl.static_range(0, half, PART):
        frequency = at + tl.arange(0, PART)[None, :]
        first, second = pairs(frequency, half, PAIRWISE)
        mask = inside[:, None] & (frequency < half)
        c, s = tl.load(cos + frequency, mask, 0.0), tl.load(sin + frequency, mask, 0.0)
        qa, qb = tl.load(q + first, mask, 0.0), tl.load(q + second, mask, 0.0)
        ka, kb = tl.load(k + first, mask, 0.0), tl.load(k + second, mask, 0.0)
        scores = tl.dot((qa * c - qb * s).to(qa.dtype), (ka * c - kb * s).to(qa.dtype).T, scores)
        scores = tl.dot((qb * c + qa * s).to(qa.dtype), (kb * c + ka * s).to(qa.dtype).T, scores)
    scores = tl.where(inside[None, :], scores * scale, -float("inf"))
    weights = tl.exp2(scores - tl.max(scores, 1)[:, None])
    total, weights = tl.sum(weights, 1)[:, None], weights.to(qkv.dtype.element_ty)
    out += (start * HEADS + head) * DIM + rows * (HEADS * DIM)
    for at in tl.static_range(0, DIM, 2 * PART):
        column = at + tl.arange(0, 2 * PART)[None, :]
        mask = inside[:, None] & (column < DIM)
        tl.store(out + column, tl.dot(weights, tl.load(v + column, mask, 0.0)) / total, mask)


def row_blocks(lengths: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
    """Cuts segments into blocks. Returns each block's segment, and its first row in that."""
    counts = -(-lengths // size)
    owners = np.arange(len(lengths)).repeat(counts)
    return owners, (np.arange(len(owners)) - (counts.cumsum() - counts)[owners]) * size


class Packed:
    """Attention within segments of these `lengths`, in both directions.

    That of a huge picture takes several launches, and calls `pause(rows)` between them.
    """

    def __init__(
        self,
        lengths: np.ndarray,
        upload: Callable[[np.ndarray], Tensor],
        pause: Callable[[int], None],
    ) -> None:
        self._lengths, self._upload, self._pause = lengths, upload, pause
        self._prepared: tuple[object, ...] = None, None

    def __call__(self, qkv: Tensor, angles: Angles | None, out: Tensor | None = None) -> Tensor:
        rows, _, heads, dim = shape = qkv.shape
        qkv, out = qkv.contiguous(), qkv.new_empty(rows, heads, dim) if out is None else out
        if self._prepared[0] is not angles or self._prepared[1] != shape:
            self._rotate, self._parts = self._prepare(qkv, angles)
            self._prepared = angles, shape
        if self._rotate:
            self._rotate(qkv)
        for index, attend in enumerate(self._parts):
            if index:
                self._pause(rows)
            attend(qkv, out)
        return out

    def _prepare(self, qkv: Tensor, angles: Angles | None) -> tuple[Launch | None, list[Launch]]:
        rows, _, heads, dim = qkv.shape
        lengths, height, scale = self._lengths, 64 if dim < 80 else 128, dim**-0.5 * LOG2_E
        owners, firsts = row_blocks(lengths, height)
        starts, count = np.cumsum(lengths) - lengths, len(owners)
        blocks = self._upload(
            np.stack([starts[owners], lengths[owners], firsts], 1, dtype=np.int32)
        )
        if angles and lengths.max() <= _WINDOW and 2 * angles.cos.shape[1] == dim:
            given = blocks, angles.cos, angles.sin, scale, heads, dim, angles.pairwise, 16, _WINDOW
            return None, [Launch(_attend_window, (count * heads,), *given, num_warps=4)]
        main = 1 << (dim.bit_length() - 1)
        rest = _dot_width(dim - main) if dim > main else 0
        sizes = heads, dim, main, rest, height, _KEYS
        launches = -(-int(np.square(lengths, dtype=np.int64).sum()) // _PAIRS)
        # In fours, each part's address is aligned as the first's, so one compiled kernel serves.
        parts = [
            Launch(_attend, (len(x), heads), x, scale, *sizes, num_warps=height // 16, num_stages=3)
            for x in blocks.split(4 * -(-count // (4 * launches)))
        ]
        return rotation(qkv.view(rows, -1, dim), heads, angles) if angles else None, parts


def _dot_width(width: int) -> int:
    return max(16, 1 << (width - 1).bit_length())
