"""Makes tables of the labels and amounts that a model gave as loose texts."""

import re
from collections.abc import Iterator, Sequence

from vlm.convert import boxes
from vlm.convert.markup.blocks import Block, table

_AMOUNT = re.compile(r"[-−+]?[$€£¥₹]? ?\d[\d.,' ]*[$€£¥₹%]?")
_WORD = re.compile(r"[^\W\d_]{4}")  # longer than a currency, a unit or a tax code
_LEAST_ROWS = 3  # fewer amounts may line up by chance


def with_amounts_paired(blocks: Sequence[Block]) -> list[Block]:
    """Returns the blocks with a table for each column of amounts that has labels to its left.

    A model may give a receipt as all its labels and then all its prices. Their boxes say which
    belong together, so no text is changed.
    """
    whole = list(blocks)
    for rows in _columns(blocks):
        parts = [block for row in rows for block in row]
        text = table([[block.text for block in row] for row in rows])
        taken = set(parts)
        first = next(i for i, block in enumerate(whole) if block in taken)
        whole = [block for block in whole if block not in taken]
        whole.insert(first, Block("table", text, text, boxes.hull(parts)))
    return whole


def _columns(blocks: Sequence[Block]) -> Iterator[list[list[Block]]]:
    """Yields the rows of each table. A row is a label and its amount, or a label alone."""
    boxed = sorted((block for block in dict.fromkeys(blocks) if block.has_area), key=boxes.middle)
    pairs = [[label, block] for block in boxed if (label := _label(block, boxed))]
    taken: set[Block] = set()
    for i, start in enumerate(pairs):
        if not taken.isdisjoint(start):
            continue
        rows = [start]
        for pair in pairs[i + 1 :]:
            if boxes.shared(boxes.of(pair[1]), boxes.of(start[1]), 0):
                more = _rows_down_to(rows[-1], pair, boxed)
                if more is None or not all(map(taken.isdisjoint, more)):
                    break
                rows += more
        if sum(len(row) == 2 for row in rows) >= _LEAST_ROWS:
            taken.update(*rows)
            yield rows


def _label(amount: Block, blocks: Sequence[Block]) -> Block | None:
    """Returns the words next to an amount on its left, unless its line has other amounts too.

    A number that is nearer to words on its right is theirs, as in a list in a second column.
    """
    if not _is_amount(amount):
        return None
    (start, _, end, _), height = boxes.of(amount), boxes.middle(amount)
    line = [b for b in blocks if b.box and b.box[1] < height < b.box[3] and b is not amount]
    if any(map(_is_amount, line)):
        return None
    left = [block for block in line if boxes.of(block)[2] <= start]
    nearest = max(left, key=lambda block: boxes.of(block)[2], default=None)
    if not (nearest and _is_line(nearest, amount)):
        return None
    gap = start - boxes.of(nearest)[2]
    claimed = any(start < boxes.of(b)[0] < end + gap and _WORD.search(b.text) for b in line)
    return None if claimed else nearest


def _rows_down_to(
    last: list[Block], row: list[Block], blocks: Sequence[Block]
) -> list[list[Block]] | None:
    """Returns the rows after `last`, up to `row`, or None if anything but labels lies between."""
    hull = boxes.hull(ends := last + row)
    between = [b for b in blocks if boxes.overlap(boxes.of(b), hull) and b not in ends]
    fits = all(
        _is_line(block, row[1])
        and boxes.middle(last[0]) < boxes.middle(block) < boxes.middle(row[0])
        for block in between
    )
    return [*([block] for block in between), row] if fits and row[0] != last[0] else None


def _is_amount(block: Block) -> bool:
    return block.kind == "text" and bool(_AMOUNT.fullmatch(block.text))


def _is_line(block: Block, amount: Block) -> bool:
    """Whether it is words, on less than two lines of an amount's height."""
    own, line = (boxes.of(each)[3] - boxes.of(each)[1] for each in (block, amount))
    return block.kind == "text" and own < 2 * line and any(map(str.isalpha, block.text))
