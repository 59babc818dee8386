"""Norms fused with the residual addition, and the gated activation."""

import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def _norm(
    x: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    eps: float,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    cells = tl.program_id(0).to(tl.int64) * WIDTH + columns
    gain = tl.load(weight + columns, inside).to(tl.float32)
    row = tl.load(x + cells, inside, 0.0).to(tl.float32)
    if residual is not None:
        row += tl.load(residual + cells, inside, 0.0).to(tl.float32)
        tl.store(residual + cells, row, inside)
    if bias is not None:
        row = tl.where(inside, row - tl.sum(row) / WIDTH, 0.0)
    row *= tl.rsqrt(tl.sum(row * row) / WIDTH + eps) * gain
    if bias is not None:
        row += tl.load(bias + columns, inside).to(tl.float32)
    tl.store(out + cells, row, inside)


def norm(
    x: Tensor, residual: Tensor | None, weight: Tensor, bias: Tensor | None, eps: float
) -> tuple[Tensor, Tensor]:
    x = x.contiguous()
    residual = None if residual is None else residual.contiguous()
    out, width = torch.empty_like(x), x.shape[-1]
    block = 1 << (width - 1).bit_length()
    warps = min(max(block // 512, 1), 16)
    _norm[(x.numel() // width,)](x, residual, weight, bias, out, eps, width, block, num_warps=warps)
    return out, x if residual is None else residual


@triton.jit
def _gate(x: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> None:
    blocks: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    row = (tl.program_id(0) // blocks).to(tl.int64)
    columns = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    gate = tl.load(x + row * 2 * WIDTH + columns, inside).to(tl.float32)
    up = tl.load(x + row * 2 * WIDTH + WIDTH + columns, inside).to(tl.float32)
    tl.store(out + row * WIDTH + columns, gate * tl.sigmoid(gate) * up, inside)


def gate(x: Tensor) -> Tensor:
    rows, width = x.shape[0], x.shape[1] // 2
    out = x.new_empty(rows, width)
    _gate[(rows * -(-width // 2048),)](x.contiguous(), out, width, 2048)
    return out
