"""Gives a batch's decodes and its prefills each to the kernel that suits them."""

from typing import Protocol

import numpy as np
from torch import Tensor

from vlm.backends.types import AttendPaged, PagedLayout

# So few, as in a follow-up question, fill the card only if their keys are split among its cores.
FEW_ROWS = 64


class Kernel(Protocol):
    """Paged attention for sequences that all decode, or all prefill."""

    def plan(self, layout: PagedLayout) -> None:
        """Prepare for these sequences."""

    def run(self, queries: Tensor, cache: Tensor, out: Tensor, sinks: Tensor | None) -> None:
        """Attend as last planned, into `out`."""


class SplitPaged:
    """Paged attention. `causal`, if given, takes longer prefills with no ranges or gaps."""

    def __init__(self, decode: Kernel, prefill: Kernel, causal: Kernel | None = None) -> None:
        self._decode, self._ranged, self._causal = decode, prefill, causal or prefill
        self._decodes = self._prefills = 0

    def plan(self, layout: PagedLayout) -> AttendPaged:
        self._decodes, self._prefills = layout.decodes, len(layout.lengths) - layout.decodes
        if self._decodes:
            self._decode.plan(_part(layout, 0, layout.decodes))
        if self._prefills:
            part = _part(layout, layout.decodes, len(layout.lengths))
            plain = part.key_ranges is None and (part.gaps is None or not np.diff(part.gaps).any())
            many = part.row_bounds[-1] > FEW_ROWS
            self._prefill = self._causal if plain and many else self._ranged
            self._prefill.plan(part)
        return self._attend

    def _attend(
        self, queries: Tensor, cache: Tensor, sinks: Tensor | None = None, out: Tensor | None = None
    ) -> Tensor:
        out, split = queries.new_empty(queries.shape) if out is None else out, self._decodes
        if split and self._prefills:
            self._decode.run(queries[:split], cache, out[:split], sinks)
            self._prefill.run(queries[split:], cache, out[split:], sinks)
        else:
            (self._decode if split else self._prefill).run(queries, cache, out, sinks)
        return out


def _part(layout: PagedLayout, first: int, last: int) -> PagedLayout:
    if last - first == len(layout.lengths):
        return layout
    rows, pages = layout.row_bounds[first : last + 1], layout.page_bounds[first : last + 1]
    return PagedLayout(
        rows - rows[0],
        pages - pages[0],
        layout.pages[pages[0] : pages[-1]],
        layout.lengths[first:last],
        layout.decodes - first,
        None if layout.key_ranges is None else layout.key_ranges[rows[0] : rows[-1]],
        None if layout.gaps is None else layout.gaps[rows[0] : rows[-1]],
    )
