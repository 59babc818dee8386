"""Quantizing rows to FP8 on the way out of a norm or a gate, and FP8 weights on a single row."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from vlm.backends.cuda.kernels.activations import activation
from vlm.backends.cuda.kernels.overlap import overlaps, wait_for_inputs
from vlm.backends.types import FP8, FP8_MAX, Quantized, Scaled

_MOST = tl.constexpr(FP8_MAX)


@triton.jit
def _scale(largest: tl.tensor, scales: tl.tensor) -> tl.tensor:
    """Stores this row's scale, and returns its inverse."""
    scale = tl.maximum(largest, 1e-12) / _MOST
    tl.store(scales + tl.program_id(0), scale)
    return 1 / scale


@triton.jit
def _norm(
    x: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    scales: tl.tensor,
    eps: float,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    wait_for_inputs()
    columns = tl.arange(0, BLOCK)
    cells, inside = tl.program_id(0).to(tl.int64) * WIDTH + columns, columns < WIDTH
    row = tl.load(x + cells, inside, 0.0).to(tl.float32)
    if residual is not None:
        row += tl.load(residual + cells, inside, 0.0).to(tl.float32)
        tl.store(residual + cells, row, inside)
    row *= tl.rsqrt(tl.sum(row * row) / WIDTH + eps) * tl.load(weight + columns, inside, 0.0)
    tl.store(out + cells, row * _scale(tl.max(tl.abs(row)), scales), inside)


def norm(x: Tensor, residual: Tensor | None, weight: Tensor, eps: float) -> tuple[Scaled, Tensor]:
    """Return RMSNorm of x + residual in FP8, and that sum."""
    x = x.contiguous()
    residual = None if residual is None else residual.contiguous()
    out, width = _empty(x, x.shape[1]), x.shape[1]
    block = 1 << (width - 1).bit_length()
    _norm[(len(x),)](
        x,
        residual,
        weight,
        out.values,
        out.scales,
        eps,
        width,
        block,
        num_warps=_warps(block),
        launch_pdl=overlaps(),
    )
    return out, x if residual is None else residual


@triton.jit
def _read(x: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr, GATE: tl.constexpr) -> tl.tensor:
    part = tl.load(x + columns, columns < WIDTH, 0.0).to(tl.float32)
    if GATE is not None:
        part = activation(part, GATE) * tl.load(x + WIDTH + columns, columns < WIDTH, 0.0)
    return part


@triton.jit
def _quantize(
    x: tl.tensor,
    out: tl.tensor,
    scales: tl.tensor,
    WIDTH: tl.constexpr,
    GATE: tl.constexpr,
    MAIN: tl.constexpr,
    REST: tl.constexpr,
) -> None:
    """A row stays in registers, in two parts, so that 18944 need not be padded to 32768."""
    wait_for_inputs()
    row = tl.program_id(0).to(tl.int64)
    x += row * WIDTH * (2 if GATE is not None else 1)
    out += row * WIDTH
    main, rest = tl.arange(0, MAIN), MAIN + tl.arange(0, REST)
    first, second = _read(x, main, WIDTH, GATE), _read(x, rest, WIDTH, GATE)
    inverse = _scale(tl.maximum(tl.max(tl.abs(first)), tl.max(tl.abs(second))), scales)
    tl.store(out + main, first * inverse)
    tl.store(out + rest, second * inverse, rest < WIDTH)


def quantize(x: Tensor, gate: str | None) -> Scaled:
    """Round rows to FP8. With a `gate`, its activation of one half first multiplies the other."""
    width = x.shape[-1] // 2 if gate else x.shape[-1]
    out, main = _empty(x, width), 1 << ((width - 1).bit_length() - 1)
    rest = 1 << (width - main - 1).bit_length()
    _quantize[(out.scales.numel(),)](
        x.contiguous(),
        out.values,
        out.scales,
        width,
        gate,
        main,
        rest,
        num_warps=_warps(main),
        launch_pdl=overlaps(),
    )
    return out


def _empty(x: Tensor, width: int) -> Scaled:
    rows = x.shape[:-1]
    return Scaled(x.new_empty(*rows, width, dtype=FP8), x.new_empty(*rows, 1, dtype=torch.float32))


def _warps(block: int) -> int:
    return min(max(block // 512, 1), 16)


@triton.jit
def _matvec(
    x: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    GATE: tl.constexpr,
    GROUP: tl.constexpr,
    STRIDE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A row has one scale, or one for each GROUP of its inputs, with a STRIDE between them."""
    index = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    rows = index // 2 + index % 2 * OUTPUTS if GATE is not None else index
    weight += rows.to(tl.int64)[:, None] * INPUTS
    sums = tl.zeros((ROWS, COLUMNS // 8 if GROUP else COLUMNS), tl.float32)
    for at in range(0, INPUTS, COLUMNS):
        # A thread takes as many weights as inputs, or a tile would go through shared memory.
        columns = tl.max_contiguous(at + tl.arange(0, COLUMNS), 8)[None, :]
        tile = tl.load(weight + columns, columns < INPUTS, 0.0, eviction_policy="evict_first")
        if at == 0:
            wait_for_inputs()  # so far it has read only weights
        made = tile.to(tl.float32) * tl.load(x + columns, columns < INPUTS, 0.0).to(tl.float32)
        if GROUP:
            first = at + 8 * tl.arange(0, COLUMNS // 8)[None, :]
            own = tl.load(scales + rows[:, None] + first // GROUP * STRIDE, first < INPUTS, 0.0)
            made = tl.sum(tl.reshape(made, (ROWS, COLUMNS // 8, 8)), 2) * own.to(tl.float32)
        sums += made
    result = tl.sum(sums, 1)
    if not GROUP:
        result *= tl.load(scales + rows).to(tl.float32)
    if bias is not None:
        result += tl.load(bias + rows).to(tl.float32)
    if GATE is not None:
        gate, up = tl.split(tl.reshape(result, (ROWS // 2, 2)))
        result = activation(gate, GATE) * up
        index = tl.program_id(0) * (ROWS // 2) + tl.arange(0, ROWS // 2)
    tl.store(out + index, result)


def matvec(x: Tensor, weight: Scaled | Quantized, bias: Tensor | None, gate: str | None) -> Tensor:
    """Both of the weight's sizes are multiples of 16."""
    count, inputs = weight.shape
    if isinstance(weight, Quantized):
        values, group = weight.words.view(FP8), weight.group * (weight.scales.shape[1] > 1)
    else:
        values, group = weight.values, 0
    rows, columns = 4, 512 if count > inputs else 1024
    out = x.new_empty(1, count // 2 if gate else count)
    _matvec[(count // rows,)](
        *(x.contiguous(), values, weight.scales, bias, out),
        *(inputs, out.shape[1], gate, group, weight.scales.stride(1), rows, columns),
        num_warps=columns // 256,
        launch_pdl=overlaps(),
    )
    return out
