"""Latent attention over the paged cache, for machines without FlashInfer."""

from collections.abc import Callable

import numpy as np
import triton
import triton.language as tl
from torch import Tensor

from vlm.backends.cuda.kernels.card import Card
from vlm.backends.cuda.kernels.overlap import overlaps, wait_for_inputs
from vlm.backends.cuda.kernels.packed import row_blocks
from vlm.backends.cuda.kernels.softmax import (
    LOG2_E,
    MOST_SPLITS,
    merge_splits,
    softmax_step,
    split_buffers,
)
from vlm.backends.types import AttendPaged, AttentionShape, PagedLayout

KEYS = 32  # more would not fit in an Ada card's shared memory, at 576 values each


@triton.jit(do_not_specialize=["count"])
def _attend(
    queries: tl.tensor,
    cache: tl.tensor,
    out: tl.tensor,
    logsums: tl.tensor,
    table: tl.tensor,
    count: int,
    scale: float,
    HEADS: tl.constexpr,
    RANK: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_RANK: tl.constexpr,
    BLOCK_REST: tl.constexpr,
    PAGE: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """As in `paged`, but with one KV head, whose latents are read once as both keys and values."""
    wait_for_inputs()
    block = table + 5 * tl.program_id(0)
    first_row, tokens, length = tl.load(block), tl.load(block + 1), tl.load(block + 2)
    pages, first_pair = table + 5 * count + tl.load(block + 3), tl.load(block + 4)
    pair = first_pair + tl.arange(0, ROWS)
    target, present = first_row.to(tl.int64) * HEADS + pair, pair < tokens * HEADS
    main, rest = tl.arange(0, BLOCK_RANK)[None, :], RANK + tl.arange(0, BLOCK_REST)[None, :]
    queries += target[:, None] * DIM
    q = tl.load(queries + main, present[:, None] & (main < RANK), 0.0)
    q_rest = tl.load(queries + rest, present[:, None] & (rest < DIM), 0.0)

    newest = tl.minimum(length - tokens + pair // HEADS, length - 1)
    share = tl.cdiv(length, tl.num_programs(1) * KEYS) * KEYS
    start = tl.program_id(1) * share
    peak, total = tl.full((ROWS,), -float("inf"), tl.float32), tl.zeros((ROWS,), tl.float32)
    mixed = tl.zeros((ROWS, BLOCK_RANK), tl.float32)
    for at in range(start, tl.minimum(start + share, tl.max(newest) + 1), KEYS):
        index = at + tl.arange(0, KEYS)
        held = tl.minimum(index, length - 1)
        slot = tl.load(pages + held // PAGE).to(tl.int64) * PAGE + held % PAGE
        keys = cache + slot[:, None] * DIM
        latents = tl.load(keys + main, main < RANK, 0.0).to(q.dtype)
        scores = tl.dot(q_rest, tl.load(keys + rest, rest < DIM, 0.0).to(q.dtype).T)
        scores = tl.dot(q, latents.T, scores)
        scores = tl.where(index[None, :] <= newest[:, None], scores, -float("inf"))
        weights, shrink, peak, total = softmax_step(scores, scale, peak, total)
        mixed = tl.dot(weights.to(q.dtype), latents, mixed * shrink)

    if logsums is not None:
        target = target * tl.num_programs(1) + tl.program_id(1)
        total = tl.maximum(total, 1.0)
        tl.store(logsums + target, peak + tl.log2(total), present)
    out += target[:, None] * RANK + main
    tl.store(out, mixed / total[:, None], present[:, None] & (main < RANK))


class TritonLatent:
    """MLA in one kernel, for decodes and prefills alike."""

    def __init__(
        self,
        shape: AttentionShape,
        page_size: int,
        upload: Callable[..., Tensor],
        card: Card,
        fixed: tuple[int, int] | None,
    ) -> None:
        self._shape, self._page_size, self._upload, self._card = shape, page_size, upload, card
        self._fixed = fixed is not None
        size = 5 * -(-shape.heads // 16) * fixed[0] + fixed[1] if fixed else 1
        self._table = upload(np.zeros(size, np.int32)).clone()

    def plan(self, layout: PagedLayout) -> AttendPaged:
        """Upload the table of blocks. A plan lasts until the next."""
        tokens, decoding = np.diff(layout.row_bounds), layout.decodes == len(layout.lengths)
        self._rows = 16 if decoding else 32
        owners, firsts = (x[::-1] for x in row_blocks(tokens * self._shape.heads, self._rows))
        columns = (layout.row_bounds, tokens, layout.lengths, layout.page_bounds)
        blocks = np.stack([*(column[owners] for column in columns), firsts], 1)
        table = np.concatenate([blocks.ravel(), layout.pages], dtype=np.int32)
        if self._fixed:
            self._upload(table, self._table[: len(table)])
        else:
            self._table = self._upload(table)
        self._count = len(owners)
        self._splits = min(-(-self._card.cores // self._count), MOST_SPLITS) if decoding else 1
        return self._attend

    def _attend(self, queries: Tensor, cache: Tensor, out: Tensor | None = None) -> Tensor:
        (rows, heads, dim), rank, splits = queries.shape, self._shape.latent, self._splits
        blocks = [max(16, 1 << (size - 1).bit_length()) for size in (rank, dim - rank)]
        out = queries.new_empty(rows, heads, rank) if out is None else out
        parts, logsums = split_buffers(out, splits) if splits > 1 else (out, None)
        _attend[(self._count, splits)](
            *(queries, cache, parts, logsums, self._table, self._count),
            *(self._shape.scale * LOG2_E, heads, rank, dim, *blocks),
            *(self._page_size, self._rows, KEYS),
            num_warps=self._rows // 4,
            num_stages=2,
            launch_pdl=overlaps(),
        )
        if logsums is not None:
            merge_splits(parts, logsums)(out)
        return out
