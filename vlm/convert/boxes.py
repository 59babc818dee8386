"""Where blocks lie on their page, and beside each other."""

from collections.abc import Sequence

from vlm.convert.markup.blocks import Block, Box, box_of

_MOSTLY = 0.8  # of an area; a model's boxes for one thing differ a little


def of(block: Block) -> Box:
    """Returns the box of a block that has one."""
    assert block.box is not None
    return block.box


def hull(blocks: Sequence[Block]) -> Box:
    """Returns the box that holds some blocks."""
    return box_of([number for block in blocks for number in of(block)], 1)


def middle(block: Block) -> float:
    """Returns how far down the page a block's centre is."""
    return (of(block)[1] + of(block)[3]) / 2


def shared(one: Box, other: Box, axis: int) -> float:
    """Returns the length that two boxes share across the page (0) or down it (1)."""
    return max(min(one[axis + 2], other[axis + 2]) - max(one[axis], other[axis]), 0)


def overlap(one: Box, other: Box) -> bool:
    """Whether two boxes share any area."""
    return bool(shared(one, other, 1) and shared(one, other, 0))


def lies_in(block: Block, other: Block) -> bool:
    """Whether nearly all of a block is inside another."""
    if not (block.box and other.box):
        return False
    inside, own = (
        shared(block.box, x, 0) * shared(block.box, x, 1) for x in (other.box, block.box)
    )
    return inside > _MOSTLY * own
