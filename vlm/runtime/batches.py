"""Lays a step's chunks out as arrays, on the host: the rows' inputs, and cache groups' layouts."""

from dataclasses import replace
from itertools import accumulate, chain
from typing import TypeVar

import numpy as np
from msgspec import structs
from torch import Tensor

from vlm.backends.types import CONTINUES, FRESH, NO_SLOT, PagedLayout, StateLayout
from vlm.step import MOST_DRAFTS, Chunk

# The rows of `inputs`. For a decode, TOKEN holds the token's index in the token buffer.
TOKEN, SLOT, WINDOW_SLOT, POSITIONS, ADAPTER, INPUT_ROWS = 0, 1, 2, slice(3, 6), 6, 7
RING = MOST_DRAFTS + 1

Number = TypeVar("Number", int, np.ndarray, Tensor)


def buffer_index(request_slot: Number, index: Number) -> Number:
    """Return where a sequence's token is in the token buffer, which is on the device.

    Each request slot has a ring there, for its latest tokens and drafts. A token's place follows
    from its index, so nothing has to move when drafts are rejected.
    """
    place: Number = request_slot * RING + index % RING
    return place


def row_of(chunk: Chunk, index: int, page_size: int) -> Chunk:
    """Return one token of a decode chunk, as if it were a sequence of its own."""
    pages, state = chunk.pages[: index // page_size + 1], chunk.state
    if state and index > chunk.start:
        state = structs.replace(state, source=CONTINUES)
    return structs.replace(chunk, start=index, end=index + 1, pages=pages, state=state)


def lay_out(
    decodes: list[Chunk], prefills: list[Chunk], page_size: int
) -> tuple[np.ndarray, PagedLayout]:
    """Return the int64 inputs, [INPUT_ROWS, rows], and the layout of full attention."""
    chunks, count = decodes + prefills, len(decodes)
    row_bounds = _bounds([chunk.end - chunk.start for chunk in chunks])
    single = count if row_bounds[count] == count else 0  # with drafts, they attend as prefills do
    lengths = np.array([chunk.end for chunk in chunks], np.int32)
    layout = PagedLayout(row_bounds, *_join([chunk.pages for chunk in chunks]), lengths, single)
    owner, index = _rows(layout)
    columns = (
        [c.request_slot for c in chunks],
        [c.mrope_delta for c in chunks],
        [c.adapter for c in chunks],
    )
    request_slots, deltas, adapters = np.array(columns)[:, owner]

    inputs = np.zeros((INPUT_ROWS, row_bounds[-1]), np.int64)
    inputs[TOKEN], inputs[POSITIONS] = buffer_index(request_slots, index), index + deltas
    inputs[SLOT], inputs[ADAPTER] = _slots(layout, owner, index, page_size), adapters
    for chunk, first in zip(prefills, row_bounds[count:], strict=False):
        rows = slice(first, first + chunk.end - chunk.start)
        inputs[TOKEN, rows], inputs[POSITIONS, rows] = chunk.token_ids, chunk.positions
    return inputs, layout


def window_layout(
    chunks: list[Chunk], full: PagedLayout, window: int, page_size: int, chunked: bool = False
) -> tuple[np.ndarray, PagedLayout]:
    """Return each row's slot in the window pages, and a layout of only the pages in view."""
    firsts = [max(chunk.start + 1 - window, 0) // page_size for chunk in chunks]
    listed = [
        held.pages[first - held.first : (chunk.end - 1) // page_size + 1 - held.first]
        for chunk, first in zip(chunks, firsts, strict=True)
        if (held := chunk.window)
    ]
    page_bounds, pages = _join(listed)
    lengths = full.lengths - np.array(firsts, np.int32) * page_size
    layout = replace(full, page_bounds=page_bounds, pages=pages, lengths=lengths)
    owner, index = _rows(layout)
    behind = (index + np.array(firsts)[owner] * page_size) % window if chunked else window - 1
    ranges = np.stack([(index - behind).clip(0), index + 1], 1).astype(np.int32)
    return _slots(layout, owner, index, page_size), replace(layout, key_ranges=ranges)


def with_two_way_spans(chunks: list[Chunk], layout: PagedLayout) -> PagedLayout:
    """Let each row of a two-way span attend as far as that span's end."""
    spans = [(i, rows) for i, chunk in enumerate(chunks) for rows in chunk.features if rows.two_way]
    if not spans:
        return layout
    if (ranges := layout.key_ranges) is None:
        index = _rows(layout)[1]
        ranges = np.stack([np.zeros_like(index), index + 1], 1)
    ranges = ranges.astype(np.int32)
    for i, rows in spans:
        first = layout.row_bounds[i] + rows.offset
        ranges[first : first + rows.length, 1] = ranges[first + rows.length - 1, 1]
    return replace(layout, key_ranges=ranges)


def with_reply_window(chunks: list[Chunk], layout: PagedLayout, window: int) -> PagedLayout:
    """Hide from each row the generated tokens that are not among the last `window`."""
    owner, index = _rows(layout)
    starts = np.array([chunk.prompt_length for chunk in chunks])[owner]
    gaps = np.stack([starts, np.maximum(index + 1 - window, starts)], 1)
    return replace(layout, gaps=gaps.astype(np.int32))


def state_layout(decodes: list[Chunk], prefills: list[Chunk]) -> StateLayout:
    """Return the slot of recurrent state that each row starts from, and the one it is saved to."""
    sources: list[int] = []
    targets: list[int] = []
    for chunk in decodes + prefills:
        assert chunk.state is not None
        first, rows = len(sources), chunk.end - chunk.start
        sources.append(FRESH if chunk.state.source is None else chunk.state.source)
        sources += [CONTINUES] * (rows - 1)
        targets += [NO_SLOT] * rows
        for length, slot in chunk.state.saves:
            if chunk.start < length <= chunk.end:
                targets[first + length - 1 - chunk.start] = slot
    decoded = len(sources) - sum(chunk.end - chunk.start for chunk in prefills)
    return StateLayout(np.array(sources, np.int32), np.array(targets, np.int32), decoded)


def _rows(layout: PagedLayout) -> tuple[np.ndarray, np.ndarray]:
    """Each row's sequence, and its index counted from that sequence's first listed page."""
    owner = np.arange(len(layout.lengths)).repeat(np.diff(layout.row_bounds))
    return owner, np.arange(len(owner)) + (layout.lengths - layout.row_bounds[1:])[owner]


def _slots(layout: PagedLayout, owner: np.ndarray, index: np.ndarray, size: int) -> np.ndarray:
    slots: np.ndarray = (
        layout.pages[layout.page_bounds[owner] + index // size] * size + index % size
    )
    return slots


def _join(pages: list[tuple[int, ...]]) -> tuple[np.ndarray, np.ndarray]:
    bounds = _bounds([len(each) for each in pages])
    return bounds, np.fromiter(chain.from_iterable(pages), np.int32, bounds[-1])


def _bounds(sizes: list[int]) -> np.ndarray:
    return np.array([0, *accumulate(sizes)], np.int32)
