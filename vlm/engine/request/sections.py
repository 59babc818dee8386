"""Cuts a long video's item into sections, so that the first can run while the rest are decoded."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import accumulate, chain, pairwise

from msgspec.structs import replace

from vlm.inputs import MediaItem, Prompt, Span
from vlm.processors.base import digest_of

_TOKENS = 1024  # the least in a section: fewer would not repay the extra request


class Sections:
    """How one prompt's items are cut. It depends only on each item, so that caches still hit."""

    def __init__(self, prompt: Prompt, cuttable: Iterable[bytes]) -> None:
        """`cuttable` has the digests of the items whose frames are decoded in order."""
        self._prompt, wanted = prompt, set(cuttable)
        self._bounds: dict[bytes, list[int]] = {}  # in slices
        for index, item in enumerate(prompt.items):
            slices, each = item.grid[0], item.tokens // item.grid[0]
            count = slices // -(-_TOKENS // each) if item.digest in wanted else 1
            # A span whose tokens see each other must stay whole.
            long = (x.two_way and x.length > each for x in prompt.spans if x.item == index)
            if count > 1 and not any(long):
                self._bounds[item.digest] = [slices * i // count for i in range(count + 1)]

    def __bool__(self) -> bool:
        return bool(self._bounds)

    def digests(self, digest: bytes) -> list[bytes]:
        """The digests of an item's sections, or its own if it stays whole."""
        bounds = self._bounds.get(digest)
        return [digest_of(digest, "section", at) for at in bounds[:-1]] if bounds else [digest]

    def decoded(self, item: MediaItem) -> float:
        """The share of an item's sections that have all their frames."""
        sections = list(self._cut(item))
        return sum(each.data is not None for each in sections) / len(sections)

    def prompt(self, filled: Mapping[bytes, MediaItem]) -> Prompt:
        """The prompt, with the data of `filled`. A video may so far have only its first frames."""
        sections = [[*self._cut(filled.get(x.digest, x))] for x in self._prompt.items]
        spans = tuple(self._spans(sections)) if self else self._prompt.spans
        return replace(self._prompt, items=tuple(chain(*sections)), spans=spans)

    def _spans(self, sections: list[list[MediaItem]]) -> Iterator[Span]:
        """The prompt's spans, parted where each item's sections meet."""
        offsets = [0, *accumulate(map(len, sections))]
        rows = [[0, *accumulate(each.tokens for each in own)] for own in sections]
        for span in self._prompt.spans:
            for index, (first, end) in enumerate(pairwise(rows[span.item]), offsets[span.item]):
                top, bottom = max(first, span.first_row), min(end, span.first_row + span.length)
                if top < bottom:
                    start = span.start + top - span.first_row
                    yield Span(start, bottom - top, index, top - first, span.two_way)

    def _cut(self, item: MediaItem) -> Iterator[MediaItem]:
        bounds = self._bounds.get(item.digest, [0, item.grid[0]])
        for digest, (first, end) in zip(self.digests(item.digest), pairwise(bounds), strict=True):
            yield replace(item.cut(first, end), digest=digest)


def leading(prompt: Prompt, held: Callable[[bytes], bool]) -> Prompt | None:
    """The start of a prompt, to the end of its last span before any whose item is still lacking."""
    spans = []
    for span in prompt.spans:
        if prompt.items[span.item].data is None and not held(prompt.items[span.item].digest):
            break
        spans.append(span)
    if not spans:
        return None
    end, items = spans[-1].end, prompt.items[: 1 + max(span.item for span in spans)]
    arrays = prompt.token_ids[:end], prompt.keys[:end], prompt.positions[:, :end]
    return Prompt(*arrays, items, tuple(spans), prompt.adapter)
