"""The blocks that a page is made of, and how each kind is spelled in Markdown."""

import re
from collections.abc import Sequence

from msgspec import Struct

Box = tuple[float, float, float, float]  # left, top, right, bottom, as fractions of the page

# Dollars enclose a formula only as Pandoc has it, so that two prices are not one.
_INLINE_MATH = re.compile(r"(\$[^\s$](?:[^$\n]*[^\s$\\])?\$)(?!\d)")
_ACTIVE = re.compile(r"[\\`*~]|(?<!\w)_|_(?![^\W_])|<(?=\S)|&(?=#?\w+;)|(?<=\])[(:]")
_LINE_START = re.compile(r"^[ \t]*(\d+(?=[.)](?:\s|$))|(?=[#>=|]|[-+](?:\s|$|-)))", re.MULTILINE)


class Block(Struct, frozen=True):
    """One part of a page, in reading order."""

    kind: str  # heading, text, list_item, table, formula, code, figure, caption, footnote, ...
    text: str  # as the model read it; a table is in Markdown
    markdown: str
    box: Box | None = None

    @property
    def has_area(self) -> bool:
        """Whether its box covers any of the page."""
        box = self.box
        return box is not None and box[0] < box[2] and box[1] < box[3]

    @property
    def is_figure(self) -> bool:
        """Whether it is a picture that can be cut out of its page."""
        return self.kind == "figure" and self.has_area


def box_of(numbers: Sequence[float], full: float) -> Box:
    """Returns the box that holds some corners, whose numbers run from 0 to `full`."""
    xs, ys = ([min(max(n / full, 0.0), 1.0) for n in numbers[axis::2]] for axis in (0, 1))
    return min(xs), min(ys), max(xs), max(ys)


def joined(blocks: Sequence[Block]) -> str:
    """Returns the Markdown of a page."""
    text, before = "", ""
    for block in blocks:
        if block.markdown:
            gap = "\n" if before == block.kind == "list_item" else "\n\n"
            text, before = text + gap * bool(text) + block.markdown, block.kind
    return text


def escaped(text: str) -> str:
    """Returns Markdown that shows this text, in which only inline formulas have a meaning."""
    return _LINE_START.sub(r"\1\\", _inline(text))


def heading(text: str, level: int) -> str:
    """Returns a heading of plain text."""
    return f"{'#' * min(level, 6)} {_inline(' '.join(text.split()))}"


def formula(latex: str) -> str:
    """Returns a displayed formula."""
    return f"$$\n{_inert(' '.join(latex.split()))}\n$$"


def code(text: str, language: str = "") -> str:
    """Returns a fenced block, whose fence is longer than any inside it."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text}\n{fence}"


def table(rows: Sequence[Sequence[str]]) -> str:
    """Returns a table of plain cells. Markdown makes the first row its header."""
    if not (width := max(map(len, rows), default=0)):
        return ""
    cells = [[_inline(" ".join(x.split())).replace("|", r"\|") for x in row] for row in rows]
    cells.insert(1, ["---"] * width)
    return "\n".join(f"| {' | '.join(row + [''] * (width - len(row)))} |" for row in cells)


def _inline(text: str) -> str:
    pieces = _INLINE_MATH.split(text)
    pieces[::2] = [_ACTIVE.sub(r"\\\g<0>", piece) for piece in pieces[::2]]
    pieces[1::2] = map(_inert, pieces[1::2])
    return "".join(pieces)


def _inert(latex: str) -> str:
    """Spaces mean nothing in LaTeX, and keep a viewer without formulas from seeing tags in one."""
    return re.sub(r"<(?=\S)|\](?=[(:])", r"\g<0> ", latex)
