"""Turns the codes of `Quantized` weights into 16-bit floats, in registers.

A card reads 4-bit codes about as fast as it can spend three instructions on each. So they are
converted by moving bits, and two at a time.
"""

from functools import cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from vlm.backends.cuda.kernels import ptx
from vlm.backends.reference.quantized import TABLES
from vlm.backends.types import Quantized

_SIGNS = tl.constexpr(-0x7FFF8000)  # of both floats in a pair; by itself, it is twice minus zero


class Packing(NamedTuple):
    """All of a `Quantized` matrix that a kernel is compiled for."""

    code: str
    per_word: int
    outputs: int
    inputs: int
    group: int
    groups: int
    stride: int  # from one group's scales to the next one's
    table: tuple[int, ...]  # for NF4: the low bytes of its sixteen values, then their high bytes


def packing_of(weight: Quantized, dtype: torch.dtype) -> Packing:
    """Describe a matrix to the kernels, for inputs in `dtype`."""
    outputs, inputs = weight.shape[-2:]
    sizes = outputs, inputs, weight.group, weight.scales.shape[-1], weight.scales.stride(-1)
    table = _nf4_table(dtype) if weight.code == "nf4" else ()
    return Packing(weight.code, 32 // weight.bits, *sizes, table)


@cache
def _nf4_table(dtype: torch.dtype) -> tuple[int, ...]:
    values = torch.tensor(TABLES["nf4"], dtype=dtype).view(torch.uint8).view(16, 2)
    return tuple(values.T.flatten().view(torch.int32).tolist())


@triton.jit
def _twice(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    return tl.cast(x, dtype).to(tl.uint16, bitcast=True).to(tl.int32) * 0x10001


@triton.jit
def _power(EXPONENT: tl.constexpr, dtype: tl.constexpr) -> tl.tensor:
    return (dtype.exponent_bias + EXPONENT << dtype.fp_mantissa_width) * 0x10001


@triton.jit
def _nibbles(words: tl.tensor, zero: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """The lowest nibble of each half, less `zero`. Put in a mantissa, a number is added to it."""
    base = _power(dtype.fp_mantissa_width, dtype)
    less = zero * 0x10001 | base | _SIGNS
    return ptx.fma(ptx.and_or(words, 0x000F000F, base), _power(0, dtype), less, dtype)


@triton.jit
def _widened(
    both: tl.tensor, MASK: tl.constexpr, EXPONENT: tl.constexpr, dtype: tl.constexpr
) -> tl.tensor:
    """The small float at the top of each half, with so many bits of EXPONENT, under the MASK.

    Its sign stays, the rest moves down, and a product makes up for the two exponents' biases.
    """
    rest = (both & MASK) >> 15 - EXPONENT - dtype.fp_mantissa_width
    factor = _power(dtype.exponent_bias + 1 - (1 << EXPONENT - 1), dtype)
    return ptx.fma(ptx.and_or(both, _SIGNS, rest), factor, _SIGNS, dtype)


@triton.jit
def _look_up(codes: tl.tensor, PACKING: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The values of the four lowest codes, as two pairs."""
    within, half, planes = codes & 0x7777, ptx.and_or(codes >> 1, 0x4444, 0x3210), ()
    for at in tl.static_range(0, 8, 4):
        lower = ptx.permute(PACKING.table[at], PACKING.table[at + 1], within)
        planes += (
            ptx.permute(
                lower, ptx.permute(PACKING.table[at + 2], PACKING.table[at + 3], within), half
            ),
        )
    return ptx.permute(planes[0], planes[1], 0x5140), ptx.permute(planes[0], planes[1], 0x7362)


@triton.jit
def decode(
    words: tl.tensor, scale: tl.tensor, zero: tl.tensor, PACKING: tl.constexpr, dtype: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Each word's weights, as pairs in the order of their inputs. `scale` may be None."""
    pairs = ()  # type: tuple[tl.tensor, ...]
    if PACKING.code == "nf4":
        even, odd = _look_up(words, PACKING), _look_up(words >> 16, PACKING)
    for index in tl.static_range(PACKING.per_word // 2):
        if PACKING.code == "int4":
            pair = _nibbles(words >> 4 * index, zero, dtype)
        elif PACKING.code == "int8":  # bfloat16's mantissa is too short for a whole code
            both = ptx.permute(words, 0, 0x4140 + 0x0202 * index)
            high, low = _nibbles(both >> 4, zero >> 4, dtype), _nibbles(both, zero & 15, dtype)
            pair = ptx.fma(high, _power(4, dtype), low, dtype)
        elif PACKING.code == "fp8":  # Ampere cannot convert it
            pair = _widened(ptx.permute(words, 0, 0x1404 + 0x2020 * index), 0x7F007F00, 4, dtype)
        elif PACKING.code == "fp4":
            pair = _widened(words << 12 - 4 * index, 0x70007000, 2, dtype)
        else:
            pair = ptx.permute(even[index // 2], odd[index // 2], 0x5410 + 0x2222 * (index % 2))
        if scale is not None:
            pair = ptx.fma(pair, _twice(scale, dtype), _SIGNS, dtype)
        pairs += (pair,)
    return pairs


@triton.jit
def load_group(
    scales: tl.tensor, zeros: tl.tensor, row: tl.tensor, column: tl.tensor, PACKING: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """The scale and the zero point of a weight. Past the row's end they are its last ones."""
    at = row + tl.minimum(column // PACKING.group, PACKING.groups - 1) * PACKING.stride
    if zeros is None:
        zero = tl.full(at.shape, 1 << 32 // PACKING.per_word - 1, tl.int32)
    else:
        zero = tl.load(zeros + at).to(tl.int32)
    return tl.load(scales + at), zero


@triton.jit
def load_tile(
    words: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    rows: tl.tensor,
    first: tl.tensor,
    PACKING: tl.constexpr,
    DEPTH: tl.constexpr,
    dtype: tl.constexpr,
) -> tl.tensor:
    """These `rows` of a matrix, and DEPTH of its columns. Any past its end are finite."""
    length: tl.constexpr = PACKING.inputs // PACKING.per_word
    span: tl.constexpr = (
        DEPTH if PACKING.groups == 1 else min(PACKING.group & -PACKING.group, DEPTH)
    )
    rows, column = rows[:, None, None], first + span * tl.arange(0, DEPTH // span)[None, :, None]
    word = column // PACKING.per_word + tl.arange(0, span // PACKING.per_word)[None, None, :]
    word = tl.multiple_of(word, (1, 1, span // PACKING.per_word))
    words += rows.to(tl.int64) * length + word
    tile = tl.load(words, word < length, 0) if PACKING.inputs % DEPTH else tl.load(words)
    scale, zero = load_group(scales, zeros, rows, column, PACKING)
    pairs = decode(tile, scale, zero, PACKING, dtype)
    if PACKING.per_word == 8:
        both = tl.join(tl.join(pairs[0], pairs[2]), tl.join(pairs[1], pairs[3]))
    else:
        both = tl.join(pairs[0], pairs[1])
    values = tl.join(both.to(tl.int16), (both >> 16).to(tl.int16))
    # The cast comes last, or Triton 3.6 would try to reshape in shared memory, and fail.
    return tl.reshape(values, (rows.shape[0], DEPTH)).to(dtype, bitcast=True)
