"""Reads DocTags, the markup of Docling's models, and its tables (OTSL), with docling-core."""

import re
from collections.abc import Iterator
from contextlib import suppress
from importlib.util import find_spec
from itertools import chain
from typing import TYPE_CHECKING

from vlm.convert.markup import blocks
from vlm.convert.markup.blocks import Block, Box
from vlm.errors import LoadError
from vlm.processors.syntax.smolvlm import DOCTAGS

if TYPE_CHECKING:
    from docling_core.types.doc import DocItem, TableData

_LESS = (
    "\ufdd1"  # stands for a "<" of the page's own, as in <stdio.h>, which the library would drop
)
_NO_TAG = re.compile(rf"<(?!/?(?:{DOCTAGS}|inline|document_index)>|_[^<>]*_>)")
_FIGURE_CLASS = re.compile(rf"(<(?:picture|chart)>(?:<loc_\d+>){{4}})(?:<(?!(?:{DOCTAGS})>)\w+>)+")
_PLAIN_TEXT = re.compile(r"(</?)(?:paragraph|references|smiles|document_index)>")
_ELEMENT = re.compile(r"<(/?)(\w+)>")
_EMPTY = re.compile(r"(?:loc|rec|link)_\d+|[felux]cel|ched|rhed|srow|nl|page_break|_.*_")
# The model has placed it, but written nothing in it. Cut out as a figure, it is at least not lost.
_UNREAD = re.compile(r"<(formula|code)>((?:<loc_\d+>){4})\s*</\1>")
# Such a table stays one, since it may be read again. The library needs a cell to keep its box.
_UNREAD_TABLE = re.compile(r"(<otsl>(?:<loc_\d+>){4})(?:<ecel>|<nl>|\s)*</otsl>")
_NOTHING = "\ufdd2"  # the text of that cell
_RUN = re.compile(r">((?:<loc_\d{1,9}>)*)([^<]+)")  # of text, with any box before it
_MARKER = re.compile(r"^\s*(?:(\d{1,3}[.)])|[-·•▪◦])\s+")  # of a list's item, as it is printed
_GRID = 500  # steps across a page
_KINDS = {"title": "heading", "section_header": "heading", "picture": "figure", "chart": "figure"}


def require() -> None:
    """Raises LoadError unless docling-core is installed."""
    if not find_spec("docling_core"):
        raise LoadError("this model's markup needs docling-core: pip install docling-core")


def read_doctags(text: str) -> list[Block]:
    """Returns a page's blocks. The text may have been cut off anywhere."""
    from docling_core.types.doc import ContentLayer, DocItem, DoclingDocument
    from docling_core.types.doc.document import DocTagsDocument

    text = _mended(text)
    pages = DocTagsDocument.from_doctags_and_image_pairs([text], None)
    found: list[Block] = []
    with suppress(IndexError, ValueError):
        document = DoclingDocument.load_from_doctags(pages)
        items = document.iterate_items(included_content_layers=set(ContentLayer))
        found = [each for item, _ in items if isinstance(item, DocItem) for each in _blocks(item)]
    if not any(block.text or block.has_area for block in found):
        # It has no elements, as when one formula was asked for, or is too broken to be parsed.
        bare = " ".join(_own(_ELEMENT.sub(" ", text)).split())
        return [Block("text", bare, blocks.escaped(bare))] if bare else []
    return _with_strays(found, text)


def read_otsl(text: str) -> list[Block]:
    """Returns the table in a reply that is bare OTSL."""
    return read_doctags(f"<otsl>{text}</otsl>")


def _mended(text: str) -> str:
    """Rewrites what the library would drop or misread: some elements, open ones, empty cells."""
    text = _FIGURE_CLASS.sub(r"\1", text)
    text = _PLAIN_TEXT.sub(r"\1text>", _NO_TAG.sub(_LESS, re.sub(r"</?\w*\Z", "", text)))
    opened: list[str] = []
    for closes, name in _ELEMENT.findall(text):
        if closes and name in opened:
            del opened[len(opened) - 1 - opened[::-1].index(name) :]
        elif not closes and not _EMPTY.fullmatch(name):
            opened.append(name)
    text += "".join(f"</{name}>" for name in reversed(opened))
    text = re.sub(r"<(?:fcel|ched|rhed|srow)>\s*(?=<(?!loc_))", "<ecel>", text)
    text = re.sub(r"(?<!<nl>)</otsl>", "<nl></otsl>", text)
    text = _UNREAD.sub(r"<picture>\2</picture>", text)
    text = _UNREAD_TABLE.sub(rf"\1<fcel>{_NOTHING}<nl></otsl>", text)
    lists = re.split(r"(<(?:un)?ordered_list>.*?</(?:un)?ordered_list>)", text, flags=re.DOTALL)
    lists[::2] = [
        re.sub(r"(?s)<list_item>.*?</list_item>", r"<unordered_list>\g<0></unordered_list>", each)
        for each in lists[::2]
    ]
    return "".join(lists)


def _with_strays(found: list[Block], text: str) -> list[Block]:
    """Adds the text that the library passed over, such as a picture's, or that in no element."""
    whole, kept = list(found), [_letters(block.text) for block in found]
    place = 0  # just after the block that had the latest text
    for locations, run in _RUN.findall(text):
        if not (letters := _letters(_MARKER.sub("", run))):
            continue
        order = chain(range(max(place - 1, 0), len(kept)), range(place))
        if (holder := next((i for i in order if letters in kept[i]), None)) is not None:
            place = max(place, holder + 1)
            continue
        corners = list(map(float, re.findall(r"\d+", locations)))
        box, own = blocks.box_of(corners, _GRID) if len(corners) == 4 else None, _own(run.strip())
        whole.insert(place, Block("text", own, blocks.escaped(own), box))
        kept.insert(place, letters)
        place += 1
    return whole


def _letters(text: str) -> str:
    """What is left of a text however it is escaped."""
    return re.sub(r"[\W_]", "", text)


def _blocks(item: "DocItem") -> Iterator[Block]:
    from docling_core.types import doc

    box: Box | None = None
    if item.prov:
        place = item.prov[0].bbox
        box = blocks.box_of([place.l, place.t, place.r, place.b], 1)
    kind = _KINDS.get(item.label.value, item.label.value)
    text = _own(item.text) if isinstance(item, doc.TextItem) else ""
    markdown = blocks.escaped(text)
    match item:
        case doc.TitleItem():
            markdown = blocks.heading(text, 1)
        case doc.SectionHeaderItem(level=level):
            markdown = blocks.heading(text, level + 1)
        case doc.ListItem():
            marker = item.marker if item.enumerated else "-"
            if printed := _MARKER.match(text):  # the page's own number may go on from the last page
                marker, text = printed[1] or marker, text[printed.end() :]
            markdown = f"{marker} {blocks.escaped(' '.join(text.split()))}"
        case doc.CodeItem(code_language=language):
            markdown = blocks.code(text, language.value.lower().replace("unknown", ""))
        case doc.FormulaItem():
            markdown = blocks.formula(text)
        case doc.TableItem(data=data) if [cell.text for cell in data.table_cells] == [_NOTHING]:
            yield Block(kind, "", "", box)
        case doc.TableItem(data=data):
            text = markdown = _table(data)
        case doc.KeyValueItem(graph=graph):
            kind, text = "text", "\n".join(_own(cell.text) for cell in graph.cells)
            markdown = blocks.escaped(text)
        case doc.TextItem() if kind.startswith("checkbox"):
            markdown = f"- [{'x' if kind == 'checkbox_selected' else ' '}] {markdown}"
    if text or kind == "figure":
        yield Block(kind, text, markdown, box)
    chart = item.meta.tabular_chart if isinstance(item, doc.PictureItem) and item.meta else None
    if chart and (values := _table(chart.chart_data)):
        yield Block("table", values, values, box)


def _table(data: "TableData") -> str:
    """Markdown has no merged cells, so such a cell's text goes in its first place."""
    rows = [[""] * data.num_cols for _ in range(data.num_rows)]
    for cell in data.table_cells:
        row, column = cell.start_row_offset_idx, cell.start_col_offset_idx
        rows += [[] for _ in range(row + 1 - len(rows))]
        rows[row] += [""] * (column + 1 - len(rows[row]))
        rows[row][column] = _own(cell.text)
    return blocks.table(rows)


def _own(text: str) -> str:
    return text.replace(_LESS, "<").replace(_NOTHING, "")
