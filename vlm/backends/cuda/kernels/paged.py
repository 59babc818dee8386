"""Causal attention over the paged cache. It needs no compiler beyond Triton's own."""

from collections.abc import Callable

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from vlm.backends.cuda.kernels.packed import row_blocks
from vlm.backends.cuda.kernels.softmax import LOG2_E, absorb
from vlm.backends.types import AttentionShape, PagedLayout

_MOST_SPLITS = 32
_PREFILL = 128, 64, 8, 3  # rows and keys in a block; warps; stages
_DECODE = 64, 4, 3
_WAVES = 4  # programs for each of the card's cores


@triton.jit(do_not_specialize=["count"])
def _attend(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    out: tl.tensor,
    logsums: tl.tensor,
    table: tl.tensor,
    count: int,
    query_stride: int,
    scale: float,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    PAGE: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """One block of a sequence's (token, head of the group) pairs, against one KV head.

    `table` has five numbers for each of `count` blocks, then the pages. With `logsums`, the keys
    are shared out along the grid's last axis, and `_merge` joins the parts.
    """
    block, kv_head = table + 5 * (tl.program_id(0) // KV_HEADS), tl.program_id(0) % KV_HEADS
    first_row, tokens, length = tl.load(block), tl.load(block + 1), tl.load(block + 2)
    pages, first_pair = table + 5 * count + tl.load(block + 3), tl.load(block + 4)
    pair = first_pair + tl.arange(0, ROWS)
    token, head = pair // GROUP, kv_head * GROUP + pair % GROUP
    row, column = (first_row + token).to(tl.int64), tl.arange(0, BLOCK_DIM)[None, :]
    present = (token < tokens)[:, None] & (column < DIM)
    q = tl.load(queries + (row * query_stride + head * DIM)[:, None] + column, present, 0.0)

    past = length - tokens
    start, end = 0, tl.minimum(length, past + (first_pair + ROWS - 1) // GROUP + 1)
    if logsums is not None:
        share = tl.cdiv(length, tl.num_programs(1) * KEYS) * KEYS
        start = tl.program_id(1) * share
        end = tl.minimum(end, start + share)
    # All rows see the keys before `plain`, so those need no mask. A decode has one short loop.
    plain = start if ROWS < 64 else tl.maximum(start, (past + first_pair // GROUP) // KEYS * KEYS)
    peak, total = tl.full((ROWS,), -float("inf"), tl.float32), tl.zeros((ROWS,), tl.float32)
    mixed = tl.zeros((ROWS, BLOCK_DIM), tl.float32)
    for masked in tl.static_range(1 if ROWS < 64 else 0, 2):
        for at in range(
            plain if masked else start, end if masked else tl.minimum(plain, end), KEYS
        ):
            index = at + tl.arange(0, KEYS)
            held = tl.minimum(index, length - 1) if masked else index
            slot = tl.load(pages + held // PAGE).to(tl.int64) * PAGE + held % PAGE
            cells = (slot[:, None] * KV_HEADS + kv_head) * DIM + column
            scores = tl.dot(q, tl.load(keys + cells, column < DIM, 0.0).to(q.dtype).T)
            if masked:
                visible = index[None, :] <= past + tl.minimum(token, tokens - 1)[:, None]
                scores = tl.where(visible, scores, -float("inf"))
            weights, shrink, peak, total = absorb(scores, scale, peak, total)
            v = tl.load(values + cells, column < DIM, 0.0).to(q.dtype)
            mixed = tl.dot(weights.to(q.dtype), v, mixed * shrink)

    target = row * KV_HEADS * GROUP + head
    if logsums is not None:
        target = target * tl.num_programs(1) + tl.program_id(1)
        total = tl.maximum(total, 1.0)  # it is 0 for a part with no keys, whose peak is -inf
        tl.store(logsums + target, peak + tl.log2(total), token < tokens)
    tl.store(out + target[:, None] * DIM + column, mixed / total[:, None], present)


@triton.jit(do_not_specialize=["splits"])
def _merge(
    parts: tl.tensor,
    logsums: tl.tensor,
    out: tl.tensor,
    splits: int,
    DIM: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    MOST: tl.constexpr,
) -> None:
    split, column = tl.arange(0, MOST), tl.arange(0, BLOCK_DIM)
    source = tl.program_id(0) * splits + split
    logs = tl.load(logsums + source, split < splits, -float("inf"))
    inside = (split < splits)[:, None] & (column < DIM)[None, :]
    part = tl.load(parts + source[:, None] * DIM + column[None, :], inside, 0.0)
    weights = tl.exp2(logs - tl.max(logs))
    mixed = tl.sum(part * weights[:, None], 0) / tl.sum(weights)
    tl.store(out + tl.program_id(0) * DIM + column, mixed, column < DIM)


class TritonPaged:
    """Attends for a run of sequences that all decode, or all prefill."""

    def __init__(
        self,
        shape: AttentionShape,
        page_size: int,
        upload: Callable[..., Tensor],
        cores: int,
        fixed: tuple[int, int] | None,
    ) -> None:
        self._shape, self._page_size, self._upload, self._cores = shape, page_size, upload, cores
        self._fixed, self._group = fixed is not None, shape.heads // shape.kv_heads
        self._table = upload(np.zeros(5 * fixed[0] + fixed[1] if fixed else 1, np.int32)).clone()

    def plan(self, layout: PagedLayout) -> None:
        if layout.decodes:
            self._tiling = (max(16, 1 << (self._group - 1).bit_length()), *_DECODE)
        else:
            self._tiling = _PREFILL
        tokens = layout.row_bounds[1:] - layout.row_bounds[:-1]
        # Reversed, so that the blocks with the most keys start first.
        owners, firsts = (x[::-1] for x in row_blocks(tokens * self._group, self._tiling[0]))
        columns = (layout.row_bounds, tokens, layout.lengths, layout.page_bounds)
        blocks = np.array([*(column[owners] for column in columns), firsts]).T
        table = np.concatenate([blocks.ravel(), layout.pages], dtype=np.int32)
        if self._fixed:
            self._upload(table, self._table[: len(table)])
        else:
            self._table = self._upload(table)
        self._count, self._splits = len(owners), 1
        if layout.decodes:  # too few of them would leave most of the card idle
            programs = self._count * self._shape.kv_heads
            self._splits = min(max(_WAVES * self._cores // programs, 1), _MOST_SPLITS)

    def run(self, queries: Tensor, cache: Tensor, out: Tensor) -> None:
        shape, splits, (rows, keys, warps, stages) = self._shape, self._splits, self._tiling
        dim, block_dim = shape.head_dim, 1 << (shape.head_dim - 1).bit_length()
        parts, logsums, heads = out, None, len(queries) * shape.heads
        if splits > 1:
            logsums = out.new_empty(heads, splits, dtype=torch.float32)
            parts = logsums.new_empty(heads, splits, dim)
        _attend[(self._count * shape.kv_heads, splits)](
            *(
                queries,
                *cache.unbind(),
                parts,
                logsums,
                self._table,
                self._count,
                queries.stride(0),
            ),
            *(shape.scale * LOG2_E, shape.kv_heads, self._group, dim, block_dim, self._page_size),
            *(rows, keys),
            num_warps=warps,
            num_stages=stages,
        )
        if splits > 1:
            _merge[(heads,)](parts, logsums, out, splits, dim, block_dim, _MOST_SPLITS)
