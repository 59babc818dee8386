"""Lays a step's chunks out as arrays, on the host."""

from itertools import chain

import numpy as np

from vlm.backends.types import PagedLayout
from vlm.step import SCRATCH_PAGE, Chunk

# The rows of `inputs`. For a decode, TOKEN holds its seat, where the token is on the device.
TOKEN, SLOT, POSITIONS, INPUT_ROWS = 0, 1, slice(2, 5), 5

PADDING = Chunk(id=-1, seat=0, start=0, end=1, pages=(SCRATCH_PAGE,), positions=0, sampling=None)


def lay_out(
    decodes: list[Chunk], prefills: list[Chunk], page_size: int
) -> tuple[np.ndarray, PagedLayout]:
    """Returns int64 inputs, [INPUT_ROWS, rows], and what attention needs."""
    chunks, count = decodes + prefills, len(decodes)
    row_bounds = _bounds([chunk.end - chunk.start for chunk in chunks])
    page_bounds = _bounds([len(chunk.pages) for chunk in chunks])
    pages = np.fromiter(chain.from_iterable(c.pages for c in chunks), np.int32, page_bounds[-1])
    lengths = np.array([chunk.end for chunk in chunks], np.int32)

    inputs = np.empty((INPUT_ROWS, row_bounds[-1]), np.int64)
    inputs[TOKEN, :count] = [chunk.seat for chunk in decodes]
    inputs[POSITIONS, :count] = [chunk.positions for chunk in decodes]
    for chunk, first in zip(prefills, row_bounds[count:], strict=False):
        rows = slice(first, first + chunk.end - chunk.start)
        inputs[TOKEN, rows], inputs[POSITIONS, rows] = chunk.token_ids, chunk.positions
    owner = np.repeat(np.arange(len(chunks)), np.diff(row_bounds))
    index = np.arange(len(owner)) + (lengths - row_bounds[1:])[owner]  # within its sequence
    inputs[SLOT] = pages[page_bounds[owner] + index // page_size] * page_size + index % page_size
    return inputs, PagedLayout(row_bounds, page_bounds, pages, lengths, count)


def _bounds(sizes: list[int]) -> np.ndarray:
    return np.cumsum([0, *sizes], dtype=np.int32)
