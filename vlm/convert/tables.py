"""Compares the readings of a page's tables, and puts those read from a crop among its blocks."""

import re
from collections.abc import Sequence

from msgspec.structs import replace

from vlm.convert import boxes
from vlm.convert.markup.blocks import Block

_LEAST_WORDS = 3  # of prose; fewer may be a cell that was misread


def is_bare(block: Block) -> bool:
    """Whether it is a table that has a place on the page, but no text below its first row."""
    return block.kind == "table" and block.has_area and len(_rows(block)) < 2


def agree(one: Block, other: Block) -> bool:
    """Whether two readings of a table have the same text in each row, in whichever columns."""
    return _rows(one) == _rows(other)


def fuller(first: Block, second: Block) -> Block:
    """Returns the second reading of a table if it has the first's rows and more, else the first."""
    before, now = _rows(first), _rows(second)
    adds = len(now) > len(before) and all(row in now for row in before)
    return replace(second, box=first.box) if adds else first


def repeats(block: Block, tables: Sequence[Block]) -> bool:
    """Whether it is a text or a table that lies in one of these, and says nothing more."""
    return block.kind in ("text", "table") and any(
        boxes.lies_in(block, table) and _words(block) <= _words(table) for table in tables
    )


def not_among(tables: Sequence[Block], blocks: Sequence[Block]) -> list[Block]:
    """Returns the tables in whose place the blocks have no table with as many different rows."""

    def stands_for(block: Block, table: Block) -> bool:
        has_rows = block.kind == "table" and not is_bare(block)
        as_full = has_rows and len({*_rows(block)}) >= len({*_rows(table)})
        return as_full and boxes.lies_in(table, block)

    return [table for table in tables if not any(stands_for(block, table) for block in blocks)]


def hidden_prose(
    first: Sequence[Block], tables: Sequence[Block], rest: Sequence[Block]
) -> list[Block]:
    """Returns the first try's prose that was painted out with a table, but is no part of it.

    A table's box grows to the nearest blank strips, which in a frame may lie beyond other text.
    """
    known, found = {word for block in (*tables, *rest) for word in _words(block)}, []
    for block in first:
        if block.kind != "table" and any(boxes.lies_in(block, table) for table in tables):
            words = _words(block)
            if len(words) >= _LEAST_WORDS and 2 * len(words - known) > len(words):
                found.append(block)
                known |= words
    return found


def placed(blocks: Sequence[Block], others: Sequence[Block]) -> list[Block]:
    """Returns the blocks with each of the others after the nearest one above it in its column."""
    whole = list(blocks)
    for new in sorted(others, key=lambda block: boxes.of(block)[1]):
        box = boxes.of(new)
        above = [
            (block.box[3], i)
            for i, block in enumerate(whole)
            if block.box and boxes.shared(block.box, box, 0) and boxes.middle(block) < box[1]
        ]
        whole.insert(max(above)[1] + 1 if above else 0, new)
    return whole


def unread_as_figures(blocks: Sequence[Block]) -> list[Block]:
    """Returns the blocks with a figure for each table that has no text, so that it is not lost."""
    return [replace(b, kind="figure") if b.kind == "table" and not b.text else b for b in blocks]


def _rows(block: Block) -> list[str]:
    """Returns the text of each row that has any, without its spaces and the bars between cells."""
    lines = block.text.splitlines()
    return [row for line in lines[:1] + lines[2:] if (row := re.sub(r"[\s|]", "", line))]


def _words(block: Block) -> set[str]:
    return {word for word in block.text.replace("\\", "").split() if any(map(str.isalnum, word))}
