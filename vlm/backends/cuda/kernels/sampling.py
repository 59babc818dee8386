"""Penalties, grammar masks, temperature, top-k, top-p and min-p in one kernel, with no sort.

It draws the same tokens as `reference/sampling.py`. The k-th best score is found by bisection.
For top-p, the race is run again among the tokens that are better than the winner, until a winner
lies inside the nucleus. That one has beaten the whole nucleus, so the draw is exact.
"""

from functools import partial

import torch
import triton
import triton.language as tl
from torch import Tensor

from vlm.backends.types import Draw

_INF = tl.constexpr(float("inf"))


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 16)) * tl.full([], 0x85EBCA6B, tl.uint32)
    x = (x ^ (x >> 13)) * tl.full([], 0xC2B2AE35, tl.uint32)
    return x ^ (x >> 16)


@triton.jit
def _gumbel(ids: tl.tensor, key_low: tl.tensor, key_high: tl.tensor) -> tl.tensor:
    bits = _mix(_mix(ids.to(tl.uint32) ^ key_low) + key_high)
    u = tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
    # The smallest times win, and for them 1 - u would lose most of u's digits.
    series = u * (1 + u * (1 / 2 + u * (1 / 3 + u * (1 / 4))))
    return -tl.log(tl.where(u < 1 / 32, series, -tl.log(1 - u)))


@triton.jit
def _first_best(values: tl.tensor, ids: tl.tensor, WORDS: tl.constexpr) -> tl.tensor:
    return tl.min(tl.where(values == tl.max(values), ids, WORDS - 1))


@triton.jit
def _kth_best(
    scores: tl.tensor,
    k: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    WORDS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """`low` and `high` are scores that enclose it. Each pass moves one to another score."""
    while low < high:
        middle = low / 2 + high / 2
        middle = tl.where((middle > low) & (middle <= high), middle, high)
        count = tl.zeros([BLOCK], tl.int32)
        above, below = tl.full([BLOCK], _INF, tl.float32), tl.full([BLOCK], -_INF, tl.float32)
        for first in range(0, WORDS, BLOCK):
            ids = first + tl.arange(0, BLOCK)
            x = tl.load(scores + ids, ids < WORDS, -_INF)
            count += (x >= middle).to(tl.int32)
            above = tl.minimum(above, tl.where(x >= middle, x, _INF))
            below = tl.maximum(below, tl.where(x >= middle, -_INF, x))
        reached = tl.sum(count)
        low = tl.where(reached >= k, tl.min(above), low)
        high = tl.where(reached > k, high, tl.where(reached == k, low, tl.max(below)))
    return low


@triton.jit
def _sample(
    logits: tl.tensor,
    table: tl.tensor,
    counts: tl.tensor,
    masks: tl.tensor,
    scores: tl.tensor,
    tokens: tl.tensor,
    best: tl.tensor,
    logits_stride: int,
    masks_stride: int,
    FIELDS: tl.constexpr,
    WORDS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    draw, scores = table + row * FIELDS, scores + row * WORDS
    temperature, top_k = tl.load(draw).to(tl.float32), tl.load(draw + 1).to(tl.int32)
    top_p, min_p = tl.load(draw + 2).to(tl.float32), tl.load(draw + 3).to(tl.float32)
    repetition, presence = tl.load(draw + 4).to(tl.float32), tl.load(draw + 5).to(tl.float32)
    frequency = tl.load(draw + 6).to(tl.float32)
    counts_row, mask_row = tl.load(draw + 7).to(tl.int64), tl.load(draw + 8).to(tl.int64)
    key_low = tl.load(draw + 9).to(tl.int64).to(tl.uint32)
    key_high = tl.load(draw + 10).to(tl.int64).to(tl.uint32)

    highest, leaders = tl.full([BLOCK], -_INF, tl.float32), tl.zeros([BLOCK], tl.int32)
    lowest = tl.full([BLOCK], _INF, tl.float32)
    for first in range(0, WORDS, BLOCK):
        ids = first + tl.arange(0, BLOCK)
        inside = ids < WORDS
        x = tl.load(logits + row * logits_stride + ids, inside, -_INF).to(tl.float32)
        if counts_row >= 0:
            seen = tl.load(counts + counts_row * WORDS + ids, inside, 0)
            factor = tl.where(seen > 0, repetition, 1.0)
            x = tl.where(x > 0, x / factor, x * factor)
            x -= frequency * (seen >> 1) + tl.where(seen > 1, presence, 0.0)
        if mask_row >= 0:
            byte = tl.load(masks + mask_row * masks_stride + (ids >> 3), inside, 0).to(tl.int32)
            x = tl.where(((byte >> (ids & 7)) & 1) == 1, x, -_INF)
        x = tl.where(x == x, x, _INF)  # so that NaN shows in the best score
        if temperature > 0:
            tl.store(scores + ids, x, inside)
        leaders, highest = tl.where(x > highest, ids, leaders), tl.maximum(highest, x)
        lowest = tl.minimum(lowest, tl.where(x > -_INF, x, _INF))
    top, token = tl.max(highest), _first_best(highest, leaders, WORDS)
    tl.debug_barrier()

    racing = (temperature > 0) & (tl.abs(top) < _INF)
    kth = tl.min(lowest)
    if racing & (top_k > 0):
        kth = _kth_best(scores, top_k, kth, top, WORDS, BLOCK)
    rejected = tl.full([], -_INF, tl.float32)  # the score of `token`, once it was not good enough
    while racing:
        highest, leaders = tl.full([BLOCK], -_INF, tl.float32), tl.zeros([BLOCK], tl.int32)
        for first in range(0, WORDS, BLOCK):
            ids = first + tl.arange(0, BLOCK)
            x = tl.load(scores + ids, ids < WORDS, -_INF)
            odds = (x - top) * (1 / temperature)
            runs = (x > rejected) | ((x == rejected) & (ids < token))
            runs &= (x >= kth) & (odds >= tl.log(min_p))
            x = tl.where(runs, odds + _gumbel(ids, key_low, key_high), -_INF)
            leaders, highest = tl.where(x > highest, ids, leaders), tl.maximum(highest, x)
        token = _first_best(highest, leaders, WORDS)
        racing = top_p < 1
        if racing:
            rejected = tl.load(scores + token)
            total, better = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32)
            for first in range(0, WORDS, BLOCK):
                ids = first + tl.arange(0, BLOCK)
                x = tl.load(scores + ids, ids < WORDS, -_INF)
                share = tl.where(x >= kth, tl.exp((x - top) * (1 / temperature)), 0.0)
                total += share
                better += tl.where((x > rejected) | ((x == rejected) & (ids < token)), share, 0.0)
            before = tl.sum(better)
            racing = (before >= top_p * tl.sum(total)) & (before > 0)
    tl.store(tokens + row, token)
    tl.store(best + row, top)


def sample(
    logits: Tensor, table: Tensor, counts: Tensor, masks: Tensor | None, launch: bool = True
) -> tuple[Tensor, Tensor]:
    """See `Backend.sample`. `table` has a `Draw` in each row, in float64.

    Unless `launch`, it only compiles the kernel, which any thread may do.
    """
    rows, words = logits.shape
    scores = torch.empty_like(logits, dtype=torch.float32, memory_format=torch.contiguous_format)
    tokens, best = scores.new_empty(rows, dtype=torch.int64), scores.new_empty(rows)
    if masks is None:  # one compiled form serves both cases
        masks = scores.new_empty(1, -(-words // 32) * 4, dtype=torch.uint8)
    run = _sample[(rows,)] if launch else partial(_sample.warmup, grid=(rows,))
    run(
        *(logits, table, counts, masks, scores, tokens, best, logits.stride(0), masks.stride(0)),
        *(len(Draw._fields), words, min(8192, triton.next_power_of_2(words))),
        num_warps=32,
    )
    return tokens, best
