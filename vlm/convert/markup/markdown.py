"""Reads the Markdown that models write, with its HTML tables, and any boxes that they give."""

import re
from collections.abc import Iterator
from functools import cache
from html.parser import HTMLParser

from markdown_it import MarkdownIt
from msgspec.structs import replace

from vlm.convert.markup import blocks
from vlm.convert.markup.blocks import Block

_WRAPPED = re.compile(r"\s*(`{3,})(?:markdown|md)[ \t]*\n(.*?)(?:\n\1\s*)?", re.DOTALL)
_FORMULA = re.compile(r"\$\$((?:(?!\$\$).)+)\$\$|\\\[((?:(?!\\\]).)+)\\\]", re.DOTALL)
_CODE_OR_MATH = re.compile(r"(`+).*?\1|\\\(\s*(.+?)\s*\\\)")
_MOST_SPAN = 100  # rows or columns that one cell may cover
_KINDS = {"heading_open": "heading", "table_open": "table", "list_item_open": "list_item"}
_KINDS |= {"fence": "code", "code_block": "code"}

# A label stands before its box's markers, or inside them. <PAGE> opens each of several pages.
REGION = re.compile(
    r"(?:<PAGE>\s*)?(?:<\|ref\|>(?P<label>[^<]*)<\|/ref\|>\s*)?"
    r"<\|det\|>(?P<inner>[a-z_]*+)(?P<box>[^<]*)<\|/det\|>"
)
_CUT_REGION = re.compile(
    r"(?:<PAGE>\s*)?(?:<\|(?:ref|det)\|>(?:(?!<\|/det\|>).)*|<[|a-z]*|<PA?G?E?>?)\Z", re.DOTALL
)
_LABELS = {"title": "heading", "sub_title": "heading", "image": "figure", "equation": "formula"}


def read_markdown(text: str) -> list[Block]:
    """Returns the top-level blocks, and each item of a list."""
    text = re.sub(r"\r\n?", "\n", text)
    if wrapped := _WRAPPED.fullmatch(text):  # general models put the whole page in a fence
        text = wrapped[2]
    lines, found, done = text.split("\n"), list[Block](), 0
    for token in _parser().parse(text):
        top = token.level == (token.type == "list_item_open") and "_list_" not in token.type
        if token.map and top:
            start, end = token.map
            found += _block("text", "\n".join(lines[done:start]))  # such as a link's definition
            source, done = "\n".join(lines[start:end]), end
            if token.type == "fence":
                content = token.content.removesuffix("\n")
                language = "".join(re.findall(r"^[\w+#-]+", token.info))
                found.append(Block("code", content, blocks.code(content, language)))
            else:
                found += _block(_KINDS.get(token.type, "text"), source)
    return [*found, *_block("text", "\n".join(lines[done:]))]


def read_regions(text: str) -> list[Block]:
    """Returns the blocks of Markdown in which a label and a box precede each region."""
    text = _CUT_REGION.sub("", text)
    regions = list(REGION.finditer(text))
    starts = [*(region.start() for region in regions), len(text)]
    found = read_markdown(text[: starts[0]])
    for region, end in zip(regions, starts[1:], strict=True):
        label = (region["label"] or region["inner"]).strip()
        numbers = list(map(float, re.findall(r"\d{1,9}(?:\.\d+)?", region["box"])))
        box = blocks.box_of(numbers, 999) if len(numbers) >= 4 else None
        kind = _LABELS.get(label, re.sub(r"^\w+_(?=caption|footnote)", "", label))
        inside = read_markdown(text[region.end() : end])
        if kind == "figure":
            found.append(Block(kind, "", "", box))
        elif not inside and not re.fullmatch("[a-z_]*", label):  # asked to spot, it labels by text
            inside, kind = [Block("text", label, blocks.escaped(label))], "text"
        for block in inside:
            if block.kind == "text" and kind == "heading":
                block = replace(block, kind=kind, markdown=blocks.heading(block.text, 2))
            elif block.kind == "text" and re.fullmatch(r"caption|footnote|formula", kind):
                block = replace(block, kind=kind)
            found.append(replace(block, box=box))
    return found


def _block(kind: str, source: str) -> Iterator[Block]:
    if not (source := source.strip("\n").rstrip()):
        return
    if kind == "code":
        yield Block(kind, source, source)
    elif math := _FORMULA.fullmatch(source):
        latex = (math[1] or math[2]).strip()
        yield Block("formula", latex, blocks.formula(latex))
    elif kind == "text" and (html := re.search(r"(?is)<table\b.*?(?:</table>|\Z)", source)):
        yield from _block(kind, source[: html.start()])
        (reader := _TableReader()).feed(html[0])
        reader.close()
        if markdown := blocks.table([[*map(_with_dollars, row)] for row in reader.rows]):
            yield Block("table", markdown, markdown)
        yield from _block(kind, source[html.end() :])
    else:
        source = re.sub(r"</?center>", "", _with_dollars(source)).rstrip()
        marker = {"heading": r"^#+\s*", "list_item": r"^\s*(?:[-+*]|\d+[.)])\s*"}.get(kind, "^")
        yield Block(kind, re.sub(marker, "", source), source)


def _with_dollars(text: str) -> str:
    """Few viewers of Markdown know LaTeX's own brackets around a formula."""
    return _CODE_OR_MATH.sub(lambda match: f"${match[2]}$" if match[2] else match[0], text)


@cache
def _parser() -> MarkdownIt:
    return MarkdownIt("commonmark").enable("table").disable("lheading")  # "=" alone is a formula's


class _TableReader(HTMLParser):
    """Lays an HTML table out as a grid. A merged cell's text goes in its first place."""

    def __init__(self) -> None:
        super().__init__()
        self._cells: dict[tuple[int, int], str] = {}
        self._row = self._column = -1

    @property
    def rows(self) -> list[list[str]]:
        width = 1 + max((column for _, column in self._cells), default=-1)
        rows = range(self._row + 1)
        return [[self._cells.get((row, column), "") for column in range(width)] for row in rows]

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        if tag == "tr" or (tag in ("td", "th") and self._row < 0):
            self._row, self._column = self._row + 1, -1
        if tag in ("td", "th"):
            self._column = 0
            while (self._row, self._column) in self._cells:
                self._column += 1
            spans = {k: min(int(v), _MOST_SPAN) for k, v in attrs if v and v.isdecimal()}
            for down in range(spans.get("rowspan") or 1):
                for across in range(spans.get("colspan") or 1):
                    self._cells[self._row + down, self._column + across] = ""
        elif tag in ("br", "p", "li"):
            self.handle_data(" ")

    def handle_data(self, data: str) -> None:
        if self._column < 0 and data.strip():  # a caption, which becomes a cell
            self.handle_starttag("td", [])
        if self._column >= 0:
            self._cells[self._row, self._column] += data
