"""RoPE in place, fused with the heads' RMSNorm before it and the KV cache write after it."""

import triton
import triton.language as tl
from torch import Tensor

from vlm.backends.cuda.kernels.launch import Launch
from vlm.backends.cuda.kernels.overlap import overlaps, wait_for_inputs
from vlm.backends.types import Angles, HeadNorm


@triton.jit
def pairs(index: tl.tensor, HALF: tl.constexpr, PAIRWISE: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The columns of a head's two values that each frequency rotates."""
    if PAIRWISE:
        first, second = 2 * index, 2 * index + 1
    else:
        first, second = index, index + HALF
    return first, second


@triton.jit
def _inverse_rms(x: tl.tensor, normed: tl.tensor, eps: float, DIM: tl.constexpr) -> tl.tensor:
    return tl.where(normed, tl.rsqrt(tl.sum(x * x, 1)[:, None] / DIM + eps), 1.0)


@triton.jit(do_not_specialize_on_alignment=["slots"])
def _rotate(
    qkv: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    slots: tl.tensor,
    gains: tl.tensor,
    query_gains: tl.tensor,
    eps: float,
    STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    NORMED: tl.constexpr,
    DIM: tl.constexpr,
    HALF: tl.constexpr,
    PAIRWISE: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_HALF: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
) -> None:
    """A block of one row's query and key heads. A key head also moves its value head."""
    wait_for_inputs()
    row = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
    source = qkv + row * STRIDE + head * DIM
    index, column = tl.arange(0, BLOCK_HALF)[None, :], tl.arange(0, BLOCK_DIM)[None, :]
    first, second = pairs(index, HALF, PAIRWISE)
    c = tl.load(cos + row * HALF + index, index < HALF)
    s = tl.load(sin + row * HALF + index, index < HALF)
    rotates = (head < HEADS + KV_HEADS) & (index < HALF)
    whole = (head < HEADS + KV_HEADS) & (column < DIM)
    rest = whole & (column >= 2 * HALF)  # what partial RoPE leaves alone
    a = tl.load(source + first, rotates).to(tl.float32)
    b = tl.load(source + second, rotates).to(tl.float32)
    if gains is not None:
        x = tl.load(source + column, whole, 0.0).to(tl.float32)
        normed, gains = head < NORMED, gains + head * DIM
        factor = _inverse_rms(x, normed, eps, DIM)
        a *= factor * tl.load(gains + first, rotates & normed, 1.0)
        b *= factor * tl.load(gains + second, rotates & normed, 1.0)
        if 2 * HALF < DIM:
            x *= factor * tl.load(gains + column, rest & normed, 1.0)
    elif 2 * HALF < DIM:
        x = tl.load(source + column, rest).to(tl.float32)
    if query_gains is not None:
        factor = tl.where(head < HEADS, tl.load(query_gains + row), 1.0)
        a, b = a * factor, b * factor
        if 2 * HALF < DIM:
            x *= factor
    if 2 * HALF < DIM and (gains is not None or query_gains is not None):
        tl.store(source + column, x, rest)
    a, b = a * c - b * s, b * c + a * s
    if keys is not None:
        is_key = head >= HEADS
        target = (tl.load(slots + row) * KV_HEADS + head - HEADS) * DIM
        v = tl.load(source + KV_HEADS * DIM + column, whole & is_key, 0.0).to(tl.float32)
        if NORMED > HEADS + KV_HEADS:
            normed = head + KV_HEADS < NORMED
            gain = tl.load(gains + KV_HEADS * DIM + column, whole & is_key & normed, 1.0)
            v *= _inverse_rms(v, normed, eps, DIM) * gain
        tl.store(keys + target + first, a, rotates & is_key)
        tl.store(keys + target + second, b, rotates & is_key)
        tl.store(values + target + column, v, whole & is_key)
        if 2 * HALF < DIM:
            tl.store(keys + target + column, x, rest & is_key)
        rotates &= head < HEADS
    tl.store(source + first, a, rotates)
    tl.store(source + second, b, rotates)


def rotation(
    qkv: Tensor,
    kv_heads: int,
    angles: Angles,
    store: tuple[Tensor, Tensor] | None = None,
    norm: HeadNorm | None = None,
) -> Launch:
    """Return what rotates queries and keys in place, in [rows, heads + 2 * kv_heads, head_dim].

    With `store` (a cache and slots), the keys go there instead, and so do the values.
    """
    (rows, total, dim), half = qkv.shape, angles.cos.shape[1]
    keys, values, slots = (*store[0].unbind(), store[1]) if store else (None, None, None)
    gains, eps, normed = (norm.weight, norm.eps, len(norm.weight)) if norm else (None, 0.0, 0)
    block_dim = 1 << (dim - 1).bit_length()
    block_heads = min(2048 // block_dim, 16)
    return Launch(
        *(_rotate, (rows, -(-(total - kv_heads) // block_heads))),
        *(
            angles.cos,
            angles.sin,
            keys,
            values,
            slots,
            gains,
            angles.query_gains,
            eps,
            qkv.stride(0),
        ),
        *(total - 2 * kv_heads, kv_heads, normed, dim, half, angles.pairwise),
        *(block_heads, 1 << (half - 1).bit_length(), block_dim),
        launch_pdl=overlaps(),
    )
