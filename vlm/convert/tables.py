"""Mends the tables of a page: those read again from a crop, and those that came as loose texts."""

import re
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from vlm.convert.markup.blocks import Block, Box, box_of, table

_AMOUNT = re.compile(r"[-−+]?[$€£¥₹]? ?\d[\d.,' ]*[$€£¥₹%]?")
_LEAST_ROWS = 3  # fewer amounts may line up by chance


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


def placed(blocks: Sequence[Block], tables: Sequence[Block]) -> list[Block]:
    """Returns the blocks with each table after the nearest one above it in its column."""
    whole = list(blocks)
    for new in sorted(tables, key=lambda block: _box(block)[1]):
        above = [
            (block.box[3], i)
            for i, block in enumerate(whole)
            if block.box and _shared(block.box, _box(new), 0) and _middle(block) < _box(new)[1]
        ]
        whole.insert(max(above)[1] + 1 if above else 0, new)
    return whole


def unread_as_figures(blocks: Sequence[Block]) -> list[Block]:
    """Returns the blocks with a figure for each table that has no text, so that it is not lost."""
    return [replace(b, kind="figure") if b.kind == "table" and not b.text else b for b in blocks]


def with_amounts_paired(blocks: Sequence[Block]) -> list[Block]:
    """Returns the blocks with a table for each column of amounts that has labels to its left.

    A model may give a receipt as all its labels and then all its prices. Their boxes say which
    belong together, so no text is changed.
    """
    whole = list(blocks)
    for rows in _columns(blocks):
        parts = [block for row in rows for block in row]
        text = table([[block.text for block in row] for row in rows])
        first = min(map(whole.index, parts))
        whole = [block for block in whole if block not in parts]
        whole.insert(first, Block("table", text, text, _hull(parts)))
    return whole


def overlap(one: Box, other: Box) -> bool:
    """Whether two boxes share any area."""
    return bool(_shared(one, other, 0) and _shared(one, other, 1))


def _columns(blocks: Sequence[Block]) -> Iterator[list[list[Block]]]:
    """Yields the rows of each table. A row is a label and its amount, or a label alone."""
    free = sorted((block for block in blocks if block.has_area), key=_middle)
    for start in list(free):
        if start not in free or not (label := _label(start, free)):
            continue
        rows = [[label, start]]
        for amount in free[free.index(start) + 1 :]:
            if _shared(_box(amount), _box(start), 0) and (label := _label(amount, free)):
                if (more := _rows_down_to(rows[-1], [label, amount], free)) is None:
                    break
                rows += more
        if sum(len(row) == 2 for row in rows) >= _LEAST_ROWS:
            free = [block for block in free if not any(block in row for row in rows)]
            yield rows


def _label(amount: Block, blocks: Sequence[Block]) -> Block | None:
    """Returns the words next to an amount on its left, unless its line has other amounts too."""
    if not _is_amount(amount):
        return None
    line = [b for b in blocks if b != amount and _box(b)[1] < _middle(amount) < _box(b)[3]]
    if any(map(_is_amount, line)):
        return None
    left = [block for block in line if _box(block)[2] <= _box(amount)[0]]
    nearest = max(left, key=lambda block: _box(block)[2], default=None)
    return nearest if nearest and _is_line(nearest, amount) else None


def _rows_down_to(
    last: list[Block], row: list[Block], blocks: Sequence[Block]
) -> list[list[Block]] | None:
    """Returns the rows after `last`, up to `row`, or None if anything but labels lies between."""
    ends = last + row
    between = [b for b in blocks if b not in ends and overlap(_box(b), _hull(ends))]
    fits = all(
        _is_line(block, row[1]) and _middle(last[0]) < _middle(block) < _middle(row[0])
        for block in between
    )
    return [*([block] for block in between), row] if fits and row[0] != last[0] else None


def _is_amount(block: Block) -> bool:
    return block.kind == "text" and bool(_AMOUNT.fullmatch(block.text))


def _is_line(block: Block, amount: Block) -> bool:
    """Whether it is words, on less than two lines of an amount's height."""
    own, line = (_box(each)[3] - _box(each)[1] for each in (block, amount))
    return block.kind == "text" and own < 2 * line and any(map(str.isalpha, block.text))


def _rows(block: Block) -> list[str]:
    """Returns the text of each row that has any, without its spaces and the bars between cells."""
    lines = block.text.splitlines()
    return [row for line in lines[:1] + lines[2:] if (row := re.sub(r"[\s|]", "", line))]


def _box(block: Block) -> Box:
    assert block.box is not None
    return block.box


def _hull(blocks: Sequence[Block]) -> Box:
    return box_of([number for block in blocks for number in _box(block)], 1)


def _middle(block: Block) -> float:
    return (_box(block)[1] + _box(block)[3]) / 2


def _shared(one: Box, other: Box, axis: int) -> float:
    """Returns the length that two boxes share across the page (0) or down it (1)."""
    return max(min(one[axis + 2], other[axis + 2]) - max(one[axis], other[axis]), 0)
