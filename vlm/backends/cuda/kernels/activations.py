"""Activation functions: for other kernels to fuse, and as an elementwise kernel of their own."""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from vlm.backends.cuda.kernels.overlap import overlaps, wait_for_inputs
from vlm.backends.types import Bounds


@triton.jit
def activation(x: tl.tensor, NAME: tl.constexpr) -> tl.tensor:
    """The reference backend's `ACTIVATIONS[NAME]`, on float32."""
    if NAME == "silu":
        y = x * tl.sigmoid(x)
    elif NAME == "gelu_pytorch_tanh":  # (1 + tanh(u)) / 2 is sigmoid(2u)
        y = x * tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    elif NAME == "gelu":
        y = 0.5 * x * (1 + tl.erf(0.7071067811865476 * x))
    elif NAME == "quick_gelu":
        y = x * tl.sigmoid(1.702 * x)
    else:
        tl.static_assert(NAME == "sigmoid")
        y = tl.sigmoid(x)
    return y


@triton.jit
def gated(gate: tl.tensor, up: tl.tensor, NAME: tl.constexpr, LIMIT: tl.constexpr) -> tl.tensor:
    """The gate of `Experts` with this activation and limit, on float32."""
    if LIMIT > 0:
        gate, up = tl.where(gate > LIMIT, LIMIT, gate), _within(up, -LIMIT, LIMIT) + 1
    return activation(gate, NAME) * up


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    """Good to about 1e-7 absolute, which suits soft caps. The card's own is good to 5e-4."""
    return 2 * tl.sigmoid(2 * x) - 1


@triton.jit
def _activate(
    x: tl.tensor,
    factor: tl.tensor,
    out: tl.tensor,
    STRIDE: tl.constexpr,
    STEP: tl.constexpr,
    FACTOR_STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    NAME: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    wait_for_inputs()
    blocks: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    row = (tl.program_id(0) // blocks).to(tl.int64)
    columns = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    y = activation(tl.load(x + row * STRIDE + columns * STEP, inside).to(tl.float32), NAME)
    if factor is not None:
        y *= tl.load(factor + row * FACTOR_STRIDE + columns, inside).to(tl.float32)
    tl.store(out + row * WIDTH + columns, y, inside)


def activate(x: Tensor, name: str, factor: Tensor | None = None) -> Tensor:
    """The activation of `x`, times any `factor`. Both are [rows, width]; `x` may be a view."""
    (rows, width), out = x.shape, x.new_empty(x.shape)
    strides = *x.stride(), 0 if factor is None else factor.stride(0)
    block = 1024 if factor is None else 2048
    _activate[(rows * -(-width // block),)](
        x, factor, out, *strides, width, name, block, launch_pdl=overlaps()
    )
    return out


@triton.jit
def _within(x: tl.tensor, least: float, most: float) -> tl.tensor:
    """A clamp that, like torch's, lets NaN through."""
    return tl.where(x < least, least, tl.where(x > most, most, x))


@triton.jit
def _clamp(
    x: tl.tensor,
    out: tl.tensor,
    bounds: tl.tuple,
    WIDTH: tl.constexpr,
    GATE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Some columns of each of a row's parts. With a GATE, the last bounds are its result's."""
    wait_for_inputs()
    parts: tl.constexpr = len(bounds) if GATE is None else 2
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    x, inside, held = x + row * (parts * WIDTH) + columns, columns < WIDTH, ()
    for part in tl.static_range(parts):
        y = tl.load(x + part * WIDTH, inside).to(tl.float32)
        held += (_within(y, bounds[part][0], bounds[part][1]),)
    if GATE is None:
        for part in tl.static_range(parts):
            tl.store(x + part * WIDTH, held[part], inside)
    else:
        y = _within(activation(held[0], GATE) * held[1], bounds[2][0], bounds[2][1])
        tl.store(out + row * WIDTH + columns, y, inside)


def clamp_parts(x: Tensor, bounds: Sequence[Bounds]) -> Tensor:
    """`Backend.clamp_parts` in one pass."""
    width = x.shape[1] // len(bounds)
    _clamp[(len(x), -(-width // 1024))](
        x, None, tuple(bounds), width, None, 1024, launch_pdl=overlaps()
    )
    return x


def clamped_gate(x: Tensor, activation: str, bounds: Sequence[Bounds]) -> Tensor:
    """`Backend.clamped_gate` in one pass."""
    out = x.new_empty(len(x), width := x.shape[1] // 2)
    _clamp[(len(x), -(-width // 1024))](
        x, out, tuple(bounds), width, activation, 1024, launch_pdl=overlaps()
    )
    return out
