"""Layouts of a step, made up for tests of the backends."""

from dataclasses import replace

import numpy as np

from vlm.backends.types import CONTINUES, NO_SLOT, PagedLayout, StateLayout


def paged_layout(decodes, prefills, pages, window=0, spans=(), page_size=16):
    """Sequences on shuffled pages. A decode is a length; a prefill is a start and an end.

    With a `window` or two-way `spans` (each a start and an end), it has key ranges.
    """
    starts, lengths = np.array([(n - 1, n) for n in decodes] + list(prefills), np.int32).T
    row_bounds = np.cumsum([0, *(lengths - starts)], dtype=np.int32)
    page_bounds = np.cumsum([0, *-(-lengths // page_size)], dtype=np.int32)
    shuffled = np.random.default_rng(0).permutation(pages)[: page_bounds[-1]].astype(np.int32)
    ranges = None
    if window or spans:
        tokens = np.concatenate([np.arange(*each) for each in zip(starts, lengths, strict=True)])
        ranges = np.stack([(tokens + 1 - window).clip(0) * bool(window), tokens + 1], 1)
        for start, end in spans:
            ranges[(start <= tokens) & (tokens < end), 1] = end
        ranges = ranges.astype(np.int32)
    return PagedLayout(row_bounds, page_bounds, shuffled, lengths, len(decodes), ranges)


def with_gaps(layout, prompts, window):
    """Rows see their sequence's prompt, of these lengths, and the last `window` keys after it."""
    starts = np.repeat(prompts, np.diff(layout.row_bounds))
    ends = np.maximum(layout.ranges()[:, 1] - window, starts)
    return replace(layout, gaps=np.stack([starts, ends], 1).astype(np.int32))


def state_layout(runs, decodes=0):
    """Each run is its source, its length, and the targets of some of its rows."""
    sources, targets = [], []
    for source, length, saved in runs:
        sources += [source] + [CONTINUES] * (length - 1)
        targets += [saved.get(row, NO_SLOT) for row in range(length)]
    return StateLayout(np.array(sources, np.int32), np.array(targets, np.int32), decodes)
