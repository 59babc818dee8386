"""Rotary in place, fused with the write of keys and values to the cache."""

import triton
import triton.language as tl
from torch import Tensor

from vlm.backends.types import Angles


@triton.jit
def pairs(index: tl.tensor, HALF: tl.constexpr, PAIRWISE: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Where in a head the two values are that each frequency turns."""
    if PAIRWISE:
        first, second = 2 * index, 2 * index + 1
    else:
        first, second = index, index + HALF
    return first, second


@triton.jit(do_not_specialize_on_alignment=["slots"])
def _rotate(
    qkv: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    slots: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    HALF: tl.constexpr,
    PAIRWISE: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_HALF: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
    source = qkv + (row * (HEADS + 2 * KV_HEADS) + head) * DIM
    index = tl.arange(0, BLOCK_HALF)[None, :]
    first, second = pairs(index, HALF, PAIRWISE)
    c = tl.load(cos + row * HALF + index, index < HALF)
    s = tl.load(sin + row * HALF + index, index < HALF)
    turns = (head < HEADS + KV_HEADS) & (index < HALF)
    a = tl.load(source + first, turns).to(tl.float32)
    b = tl.load(source + second, turns).to(tl.float32)
    a, b = a * c - b * s, b * c + a * s
    if keys is not None:
        is_key = (head >= HEADS) & (head < HEADS + KV_HEADS)
        target = (tl.load(slots + row) * KV_HEADS + head - HEADS) * DIM
        tl.store(keys + target + first, a, turns & is_key)
        tl.store(keys + target + second, b, turns & is_key)
        column = tl.arange(0, BLOCK_DIM)[None, :]
        whole = is_key & (column < DIM)
        tl.store(values + target + column, tl.load(source + KV_HEADS * DIM + column, whole), whole)
        if 2 * HALF < DIM:
            rest = whole & (column >= 2 * HALF)
            tl.store(keys + target + column, tl.load(source + column, rest), rest)
        turns &= head < HEADS
    tl.store(source + first, a, turns)
    tl.store(source + second, b, turns)


def rotate(
    qkv: Tensor, kv_heads: int, angles: Angles, store: tuple[Tensor, Tensor] | None = None
) -> None:
    """`qkv` is contiguous. With `store` (a cache and slots) the keys go there, and not back."""
    rows, total, dim = qkv.shape
    half = angles.cos.shape[1]
    keys, values, slots = (*store[0].unbind(), store[1]) if store else (None, None, None)
    _rotate[(rows, -(-(total - kv_heads) // 16))](
        qkv,
        angles.cos,
        angles.sin,
        keys,
        values,
        slots,
        total - 2 * kv_heads,
        kv_heads,
        dim,
        half,
        angles.pairwise,
        16,
        1 << (half - 1).bit_length(),
        1 << (dim - 1).bit_length(),
    )
