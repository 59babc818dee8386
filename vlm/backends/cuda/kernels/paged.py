"""Attention over the paged KV cache, where each row sees one range of its sequence's keys.

Causal attention, sliding windows and two-way spans differ only in those ranges, so they share one
compiled kernel. It needs no compiler beyond Triton's own. Sinks, a soft cap and gaps in the ranges
are compiled in only for the shapes that have them.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from vlm.backends.cuda.kernels.activations import tanh
from vlm.backends.cuda.kernels.card import Card
from vlm.backends.cuda.kernels.launch import Launch
from vlm.backends.cuda.kernels.overlap import overlaps, wait_for_inputs
from vlm.backends.cuda.kernels.packed import row_blocks
from vlm.backends.cuda.kernels.softmax import (
    LOG2_E,
    MOST_SPLITS,
    merge_splits,
    softmax_step,
    split_buffers,
)
from vlm.backends.types import AttentionShape, PagedLayout


class Tiling(NamedTuple):
    """The work of one program, and how it is compiled."""

    rows: int  # (token, query head) pairs
    keys: int  # in each turn of its loop
    values: int  # output columns; 512 would not fit in registers, so two programs share them
    warps: int
    stages: int


# By the largest head size that they serve: on cards that take large tiles, and on the others.
PREFILL_TILINGS = {
    128: (Tiling(128, 64, 128, 8, 3), Tiling(128, 64, 128, 8, 3)),
    256: (Tiling(128, 64, 256, 8, 3), Tiling(64, 32, 256, 4, 3)),
    512: (Tiling(128, 32, 256, 8, 3), Tiling(32, 32, 512, 4, 2)),
}
DECODE_TILINGS = {
    128: (Tiling(16, 64, 128, 4, 3), Tiling(16, 64, 128, 4, 3)),
    256: (Tiling(16, 64, 256, 4, 3), Tiling(16, 32, 256, 4, 3)),
    512: (Tiling(16, 32, 512, 4, 3), Tiling(16, 32, 512, 4, 2)),
}
WAVES = 4  # decode programs for each of the card's cores; half as many with larger heads
_LEAST_SPLIT = 256  # a prefill's keys are not split more finely than this
_FIELDS = tl.constexpr(10)  # of a block in the table
_LOG2_E = tl.constexpr(LOG2_E)


@triton.jit(do_not_specialize=["count"])
def _attend(
    queries: tl.tensor,
    keys: tl.tensor,
    out: tl.tensor,
    sinks: tl.tensor,
    parts: tl.tensor,
    logsums: tl.tensor,
    table: tl.tensor,
    count: int,
    query_stride: int,
    to_values: int,
    scale: float,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    PAGE: tl.constexpr,
    DECODE: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
    SINKS: tl.constexpr,
    CAP: tl.constexpr,
    SHARPENS_FROM: tl.constexpr,
    GAPS: tl.constexpr,
) -> None:
    """One block of a sequence's (token, head of the GQA group) pairs, against one KV head.

    `table` has `count` blocks, then each prefill row's key range, then the pages. If the grid has
    a second axis, the keys are split along it, and the results go to `parts` and `logsums`.

    With GAPS, a row's entry has the end of its gap where the range's start would be. A block counts
    its keys as if those that none of its rows sees were cut out. With a CAP, a score becomes
    tanh(CAP * score) before it is scaled.
    """
    wait_for_inputs()
    values = keys + to_values
    slices: tl.constexpr = BLOCK_DIM // VALUES
    program, splits = tl.program_id(0) // slices, tl.num_programs(1)
    block, kv_head = table + _FIELDS * (program // KV_HEADS), program % KV_HEADS
    first_row, tokens, pages = tl.load(block), tl.load(block + 1), table + tl.load(block + 2)
    pair = tl.load(block + 3) + tl.arange(0, ROWS)
    token, head = pair // GROUP, kv_head * GROUP + pair % GROUP
    row, column = (first_row + token).to(tl.int64), tl.arange(0, BLOCK_DIM)[None, :]
    value_column = tl.program_id(0) % slices * VALUES + tl.arange(0, VALUES)[None, :]
    present = (token < tokens)[:, None]
    queries += (row * query_stride + head * DIM)[:, None]
    q = tl.load(queries + column, present & (column < DIM), 0.0)

    # Some row sees each key from `start` to `end`, and this split takes a share of them.
    start, end = tl.load(block + 4), tl.load(block + 5)
    share = tl.cdiv(end - start, splits * KEYS) * KEYS
    start += tl.program_id(1) * share
    end = tl.minimum(end, start + share)
    # Every row sees the `plain` keys from `plain_start` on, so those need no mask.
    plain_start, plain = start, 0
    if not DECODE:
        plain_start += tl.cdiv(tl.maximum(tl.load(block + 6) - start, 0), KEYS) * KEYS
        plain = tl.maximum(tl.minimum(tl.load(block + 7), end) - plain_start, 0) // KEYS * KEYS

    # The peak starts finite because a row may see no key of a block, or of a whole split.
    peak, total = tl.full((ROWS,), -1e30, tl.float32), tl.zeros((ROWS,), tl.float32)
    mixed = tl.zeros((ROWS, VALUES), tl.float32)
    if SINKS:  # the first split starts as if it had seen one key, whose value is zero
        counted = (token < tokens) & (tl.program_id(1) == 0)
        peak = tl.where(counted, tl.load(sinks + head) * _LOG2_E, peak)
        total = counted.to(tl.float32)
    if SHARPENS_FROM > 0:  # ranges are causal, so the first row's end tells each row's index
        own = tl.load(block + 7) - 1 + token - tl.load(block + 3) // GROUP
        gain = tl.log2(tl.maximum(own, SHARPENS_FROM).to(tl.float32))
        gain = (gain / tl.log2(tl.full((ROWS,), SHARPENS_FROM, tl.float32)))[:, None]
    if GAPS:
        gap_start, skipped = tl.load(block + 8), tl.load(block + 9)
    for masked in tl.static_range(1 if DECODE else 0, 2):
        if masked and not DECODE:
            ranges = table + _FIELDS * count + 2 * (first_row + tl.minimum(token, tokens - 1))
            row_start, row_end = tl.load(ranges)[:, None], tl.load(ranges + 1)[:, None]
        for at in range(
            start if masked else plain_start, end - plain if masked else plain_start + plain, KEYS
        ):
            index = at + tl.arange(0, KEYS)
            if masked and not DECODE:  # one loop takes the keys on both sides of the plain ones
                index += tl.where(at < plain_start, 0, plain)
            held = tl.minimum(index, end - 1) if masked else index
            if GAPS:
                held += tl.where(held < gap_start, 0, skipped)
            slot = tl.load(pages + held // PAGE).to(tl.int64) * PAGE + held % PAGE
            offsets = (slot[:, None] * KV_HEADS + kv_head) * DIM
            scores = tl.dot(q, tl.load(keys + offsets + column, column < DIM, 0.0).to(q.dtype).T)
            if CAP > 0:
                scores = tanh(CAP * scores)
            if SHARPENS_FROM > 0:
                scores *= gain
            if DECODE:
                scores = tl.where(index[None, :] < end, scores, -float("inf"))
            elif masked and GAPS:
                key = (index + tl.where(index < gap_start, 0, skipped))[None, :]
                visible = ((key < gap_start) | (row_start <= key)) & (key < row_end)
                scores = tl.where(visible, scores, -float("inf"))
            elif masked:
                visible = (row_start <= index[None, :]) & (index[None, :] < row_end)
                scores = tl.where(visible, scores, -float("inf"))
            weights, shrink, peak, total = softmax_step(scores, scale, peak, total)
            v = tl.load(values + offsets + value_column, value_column < DIM, 0.0).to(q.dtype)
            mixed = tl.dot(weights.to(q.dtype), v, mixed * shrink)

    total = tl.maximum(total, 1e-30)  # it is 0 where a row saw no key
    mixed, present = mixed / total[:, None], present & (value_column < DIM)
    target = (row * KV_HEADS * GROUP + head) * splits + tl.program_id(1)
    if splits == 1:
        tl.store(out + target[:, None] * DIM + value_column, mixed, present)
    else:
        tl.store(logsums + target, peak + tl.log2(total), token < tokens)
        tl.store(parts + target[:, None] * DIM + value_column, mixed, present)


class TritonPaged:
    """Paged attention for sequences that all decode, or all prefill."""

    def __init__(
        self,
        shape: AttentionShape,
        page_size: int,
        upload: Callable[..., Tensor],
        card: Card,
        fixed: tuple[int, int] | None,
    ) -> None:
        self._shape, self._page_size, self._upload, self._card = shape, page_size, upload, card
        self._fixed, self._group = fixed is not None, shape.heads // shape.kv_heads
        self._block_dim = 1 << (shape.head_dim - 1).bit_length()
        size = _FIELDS.value * -(-self._group // 16) * fixed[0] + fixed[1] if fixed else 1
        self._table = upload(np.zeros(size, np.int32)).clone()
        self._unsplit = (self._table.new_empty(1, dtype=torch.float32),) * 2  # never used

    def plan(self, layout: PagedLayout) -> None:
        """Uploads the table of blocks. With fixed buffers, the grid depends only on the rows."""
        self._decode = layout.decodes > 0
        tilings = (DECODE_TILINGS if self._decode else PREFILL_TILINGS)[max(self._block_dim, 128)]
        tiling = tilings[0 if self._card.takes_large_tiles else 1]
        self._tiling = tiling._replace(values=min(tiling.values, self._block_dim))
        ranges = layout.ranges()
        blocks = self._blocks(layout, ranges)
        row_ranges = ranges[:0] if self._decode else ranges  # a decode's block has its range
        if layout.gaps is not None and not self._decode:
            row_ranges = np.stack([layout.gaps[:, 1], ranges[:, 1]], 1)
        blocks[:, 2] += blocks.size + row_ranges.size
        table = np.concatenate([blocks.ravel(), row_ranges.ravel(), layout.pages], dtype=np.int32)
        if self._fixed:
            self._upload(table, self._table[: len(table)])
        else:
            self._table = self._upload(table)

        # Too few programs would leave most of the card idle, so the keys are split as well.
        self._count, slices = len(blocks), self._block_dim // self._tiling.values
        self._programs = self._count * self._shape.kv_heads * slices
        if self._decode:
            useful = -(-self._shape.window // tiling.keys) or MOST_SPLITS
            waves = WAVES if self._block_dim <= 128 else WAVES // 2
            splits = min(waves * self._card.cores // self._programs, useful)
        else:
            longest = int((blocks[:, 5] - blocks[:, 4]).max())
            splits = min(self._card.cores // self._programs, longest // _LEAST_SPLIT)
        self._splits = min(max(splits, 1), MOST_SPLITS)
        self._launches: dict[tuple[int, int], tuple[Launch, Launch | None]] = {}

    def _blocks(self, layout: PagedLayout, ranges: np.ndarray) -> np.ndarray:
        """[blocks, _FIELDS], in the order in which `_attend` reads them."""
        tokens, size = layout.row_bounds[1:] - layout.row_bounds[:-1], self._tiling.rows
        # Reversed, so that the blocks with the most keys start first.
        owners, pairs = (x[::-1] for x in row_blocks(tokens * self._group, size))
        rows, tokens = layout.row_bounds[owners], tokens[owners]
        top = rows + pairs // self._group
        bottom = rows + np.minimum((pairs + size - 1) // self._group, tokens - 1)
        first, last = ranges[top], ranges[bottom]
        gap_start = skipped = np.zeros_like(rows)
        if (gaps := layout.gaps) is not None:
            gap_start, skipped = gaps[top, 0], gaps[top, 1] - gaps[top, 0]
            last[:, 1] -= skipped
            before_gap = np.minimum(first[:, 1], gap_start)
            first[:, 1] = np.where(gaps[bottom, 1] > gap_start, before_gap, first[:, 1])
        seen_by_any, seen_by_all = (first[:, 0], last[:, 1]), (last[:, 0], first[:, 1])
        place = rows, tokens, layout.page_bounds[owners], pairs
        return np.array([*place, *seen_by_any, *seen_by_all, gap_start, skipped]).T

    def run(self, queries: Tensor, cache: Tensor, out: Tensor, sinks: Tensor | None) -> None:
        """Attends as last planned, into `out`."""
        strides = queries.stride(0), cache.stride(0)
        if strides not in self._launches:
            self._launches[strides] = self._prepare(out, strides)
        # Each layer of a graph takes its own buffers, from the graph's memory.
        attend, merge = self._launches.pop(strides) if self._fixed else self._launches[strides]
        attend(queries, cache, out, self._unsplit[0] if sinks is None else sinks)
        if merge:
            merge(out)

    def _prepare(self, out: Tensor, strides: tuple[int, int]) -> tuple[Launch, Launch | None]:
        shape, splits, tiling = self._shape, self._splits, self._tiling
        parts, logsums = split_buffers(out, splits) if splits > 1 else self._unsplit
        attend = Launch(
            *(_attend, (self._programs, splits), parts, logsums, self._table, self._count),
            *(*strides, (shape.cap or shape.scale) * LOG2_E, shape.kv_heads, self._group),
            *(shape.head_dim, self._block_dim, self._page_size, self._decode),
            *(tiling.rows, tiling.keys, tiling.values),
            *(shape.sinks, shape.cap and shape.scale / shape.cap),
            *(shape.sharpens_from, shape.reply_window > 0),
            num_warps=tiling.warps,
            num_stages=tiling.stages,
            launch_pdl=overlaps(),
        )
        return attend, merge_splits(parts, logsums) if splits > 1 else None
