"""The first half of a gated MLP on many rows, with the gate in the matmul's epilogue.

cuBLAS would write both halves to memory for another kernel to read. This needs Hopper's tensor
memory accelerator (TMA) and its shared memory.
"""

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from vlm.backends.cuda.kernels.activations import activation
from vlm.backends.cuda.kernels.card import Card

_TILE = tl.constexpr(128)  # rows and columns of the result
_DEPTH = tl.constexpr(64)
_BAND = tl.constexpr(16)  # tiles of rows that take turns on the same weights, while L2 has those
_FEWEST_ROWS = 257  # fewer are bound by reading the weights
_LEAST_USE = 0.78  # of the cores' tiles; below it, cuBLAS wins by its choice of tiles


@triton.jit
def _corner(tile: tl.tensor, down: tl.tensor, across: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    band = across * _BAND
    first, within = tile // band * _BAND, tile - tile // band * band
    height = tl.minimum(down - first, _BAND)
    return (first + within % height) * _TILE, within // height * _TILE


@triton.jit(do_not_specialize=["rows"])
def _gated(
    x: tl.tensor_descriptor,
    weight: tl.tensor_descriptor,
    out: tl.tensor_descriptor,
    bias: tl.tensor,
    rows: int,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    GATE: tl.constexpr,
    CORES: tl.constexpr,
) -> None:
    """A persistent kernel: each core takes tiles in turn, and loads one while it stores another."""
    down, across = tl.cdiv(rows, _TILE), tl.cdiv(OUTPUTS, _TILE)
    stored = tl.program_id(0) - CORES  # a count of its own lets the stores lag behind the loads
    for tile in tl.range(tl.program_id(0), down * across, CORES, flatten=True):
        row, column = _corner(tile, down, across)
        sums = tl.zeros((_TILE, 2 * _TILE), tl.float32)
        for step in range(tl.cdiv(INPUTS, _DEPTH)):
            both = weight.load([0, column, step * _DEPTH]).reshape(2 * _TILE, _DEPTH)
            sums = tl.dot(x.load([row, step * _DEPTH]), both.T, sums)
        gate, up = tl.split(tl.permute(tl.reshape(sums, (_TILE, 2, _TILE)), (0, 2, 1)))
        stored += CORES
        row, column = _corner(stored, down, across)
        columns = tl.minimum(column + tl.arange(0, _TILE), OUTPUTS - 1)[None, :]
        if bias is not None:
            gate += tl.load(bias + columns).to(tl.float32)
            up += tl.load(bias + OUTPUTS + columns).to(tl.float32)
        out.store([row, column], (activation(gate, GATE) * up).to(out.dtype))


def suits(rows: int, shape: tuple[int, ...], card: Card) -> bool:
    """Whether `gated_matmul` can take so many rows and weights of this shape, and is faster."""
    outputs, side = shape[0] // 2, _TILE.value
    if not card.is_hopper or rows < _FEWEST_ROWS or outputs % 8 or shape[1] % 8:
        return False
    waves = triton.cdiv(triton.cdiv(rows, side) * triton.cdiv(outputs, side), card.cores)
    return bool(rows * outputs >= _LEAST_USE * waves * card.cores * side**2)


def gated_matmul(x: Tensor, weight: Tensor, bias: Tensor | None, gate: str, card: Card) -> Tensor:
    """`Backend.gated_linear`, in 16 bits. In FP8, cuBLAS and a separate gate are as fast."""
    (rows, inputs), outputs = x.shape, len(weight) // 2
    out = x.new_empty(rows, outputs)
    side, depth = _TILE.value, _DEPTH.value
    _gated[(card.cores,)](
        TensorDescriptor.from_tensor(x.contiguous(), [side, depth]),
        TensorDescriptor.from_tensor(weight.view(2, outputs, inputs), [2, side, depth]),
        TensorDescriptor.from_tensor(out, [side, side]),
        *(bias, rows, inputs, outputs, gate, card.cores),
        num_warps=8,
        num_stages=3,
    )
    return out
