"""Page ranges, as a print dialog takes them."""

import re
from collections.abc import Sequence
from typing import TypeAlias

from vlm.errors import InvalidInput
from vlm.processors.media.policy import MediaPolicy

Pages: TypeAlias = str | int | Sequence[int]

_RANGE = re.compile(r"\s*(\d{1,9})?\s*(?:([-–])\s*(\d{1,9})?)?\s*")


def select(pages: Pages | None, count: int, policy: MediaPolicy) -> list[int]:
    """The indices, from 0, of `pages` such as `"1-3,7,10-"`, which count from 1.

    A range may run past the end, so that one range can serve documents of any length.
    """
    if pages is None:
        pages = "1-"
    pieces = str(pages).split(",") if isinstance(pages, str | int) else list(map(str, pages))
    chosen: list[int] = []
    for piece in pieces or [""]:
        match = _RANGE.fullmatch(piece[:64])
        if not match or len(piece) > 64 or not (match[1] or match[3]):
            raise InvalidInput('pages must be numbers and ranges, such as "1-3,7,10-"', "pages")
        first = int(match[1] or 1)
        last = min(int(match[3] or count), count) if match[2] else first
        if not 1 <= first <= last <= count:
            raise InvalidInput(
                f"pages {piece.strip()} is not a range within the file's pages, 1-{count}", "pages"
            )
        policy.check_items(len(chosen) + last - first + 1)
        chosen += range(first - 1, last)
    return chosen
