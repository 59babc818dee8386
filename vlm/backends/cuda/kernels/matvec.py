"""A linear layer on one row or a few, which is all a matter of streaming the weights."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from vlm.backends.cuda.kernels.activations import gated
from vlm.backends.cuda.kernels.overlap import overlaps, wait_for_inputs

FEW = 16  # the rows of one tile of the tensor cores
_FEW_OUTPUTS = 256  # these leave cores idle, so a program reads its rows in one go
_COLUMNS = {1024: 1024, 4096: 2048, 8192: 512, float("inf"): 1024}  # for one row, by most inputs


@triton.jit(do_not_specialize=["tokens"])
def _matvec(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    experts: tl.tensor,
    tokens: int,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    GATE: tl.constexpr,
    LIMIT: tl.constexpr,
    SHARING: tl.constexpr,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """With `experts`, a program has one token, and SHARING adjacent tokens read one row of `x`."""
    index, token = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.arange(0, TOKENS)[:, None]
    if GATE is not None:  # rows alternate between the gate's half of the weights and the other
        rows = tl.minimum(index // 2, OUTPUTS - 1) + index % 2 * OUTPUTS
    else:
        rows = tl.minimum(index, OUTPUTS - 1)
    weight += rows.to(tl.int64)[:, None] * INPUTS
    wait_for_inputs()
    if experts is not None:
        pair, height = tl.program_id(1), OUTPUTS if GATE is None else 2 * OUTPUTS
        first = tl.load(experts + pair).to(tl.int64) * height
        x, weight, out = x + pair // SHARING * INPUTS, weight + first * INPUTS, out + pair * OUTPUTS
        if bias is not None:
            bias += first
    if TOKENS == 1:
        sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    else:
        sums = tl.zeros((TOKENS, ROWS), tl.float32)
    for at in range(0, INPUTS, COLUMNS):
        columns = at + tl.arange(0, COLUMNS)[None, :]
        inside = columns < INPUTS
        tile = tl.load(weight + columns, inside, 0.0, eviction_policy="evict_first")
        if TOKENS == 1:
            sums += tile.to(tl.float32) * tl.load(x + columns, inside, 0.0).to(tl.float32)
        else:
            given = tl.load(x + token * INPUTS + columns, inside & (token < tokens), 0.0)
            sums = tl.dot(given, tile.T, sums)
    result = tl.sum(sums, 1)[None, :] if TOKENS == 1 else sums
    if bias is not None:
        result += tl.load(bias + rows[None, :]).to(tl.float32)
    if GATE is not None:
        gate, up = tl.split(tl.reshape(result, (TOKENS, ROWS // 2, 2)))
        result = gated(gate, up, GATE, LIMIT)
        index = tl.program_id(0) * (ROWS // 2) + tl.arange(0, ROWS // 2)
    index = index[None, :]
    tl.store(out + token * OUTPUTS + index, result, (index < OUTPUTS) & (token < tokens))


def tiling_for(tokens: int, outputs: int, inputs: int) -> tuple[int, int]:
    """The rows and columns of the weights that a program has in flight."""
    if tokens > 1:
        return FEW, 512
    if outputs <= _FEW_OUTPUTS:
        return 2, min(max(triton.next_power_of_2(inputs), 256), 8192)
    return 4, next(columns for most, columns in _COLUMNS.items() if inputs <= most)


def matvec(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    gate: str | None,
    dtype: torch.dtype | None = None,
    experts: Tensor | None = None,
    limit: float = 0.0,
) -> Tensor:
    """`x` has at most FEW rows, and `weight` is contiguous. `experts` has one for each result."""
    count, inputs = weight.shape[-2:]
    outputs = count // 2 if gate else count
    tokens, pairs = (len(x), 1) if experts is None else (1, experts.numel())
    out = x.new_empty(tokens * pairs, outputs, dtype=dtype)
    rows, columns = tiling_for(tokens, count * pairs, inputs)
    _matvec[(-(-count // rows), pairs)](
        *(x.contiguous(), weight, bias, out, experts, tokens, inputs, outputs),
        *(gate, limit, len(out) // len(x), 1 if tokens == 1 else FEW, rows, columns),
        num_warps=min(columns // 256, 16),
        launch_pdl=overlaps(),
    )
    return out
