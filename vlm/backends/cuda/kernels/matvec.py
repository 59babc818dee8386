"""A linear layer on a single row, which is all a matter of streaming the weights."""

import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def _matvec(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    GATED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    index = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    if GATED:  # rows alternate between the gate's half of the weights and the other
        rows = tl.minimum(index // 2, OUTPUTS - 1) + index % 2 * OUTPUTS
    else:
        rows = tl.minimum(index, OUTPUTS - 1)
    weight += rows.to(tl.int64)[:, None] * INPUTS
    sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    for at in range(0, INPUTS, COLUMNS):
        columns = at + tl.arange(0, COLUMNS)[None, :]
        tile = tl.load(weight + columns, columns < INPUTS, 0.0, eviction_policy="evict_first")
        sums += tile.to(tl.float32) * tl.load(x + columns, columns < INPUTS, 0.0).to(tl.float32)
    result = tl.sum(sums, 1)
    if bias is not None:
        result += tl.load(bias + rows).to(tl.float32)
    if GATED:
        gate, up = tl.split(tl.reshape(result, (ROWS // 2, 2)))
        result = gate * tl.sigmoid(gate) * up
        index = tl.program_id(0) * (ROWS // 2) + tl.arange(0, ROWS // 2)
    tl.store(out + index, result, index < OUTPUTS)


def matvec(x: Tensor, weight: Tensor, bias: Tensor | None, gated: bool) -> Tensor:
    """`x` is [1, inputs], and `weight` is contiguous."""
    count, inputs = weight.shape
    outputs = count // 2 if gated else count
    out = x.new_empty(1, outputs)
    rows, columns = 4, 2048 if 1024 < inputs <= 8192 else 1024
    _matvec[(-(-count // rows),)](
        x.contiguous(),
        weight,
        bias,
        out,
        inputs,
        outputs,
        gated,
        rows,
        columns,
        num_warps=columns // 256,
    )
    return out
