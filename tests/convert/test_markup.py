"""Each model's markup becomes the same blocks, and a page's own text stays text."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from vlm.convert.markup import READERS, as_markdown, blocks

AT = "<loc_50><loc_100><loc_250><loc_500>"
TABLE = "| Item | Price |\n| --- | --- |\n| Tea \\| milk | $2 |\n| Free |  |"
DOCTAGS = (
    f"<doctag><title>{AT}Menu</title><section_header_level_1>{AT}Drinks</section_header_level_1>"
    f"<paragraph>{AT}Write to <a@b.c></paragraph>"
    f"<ordered_list><list_item>{AT}One</list_item><list_item>{AT}Two</list_item></ordered_list>"
    f"<otsl>{AT}<ched>Item<ched>Price<nl><fcel>Tea | milk<fcel>$2<nl><fcel>Free<lcel><nl></otsl>"
    f"<formula>{AT}a<b</formula><code>{AT}<_C_>#include <stdio.h></code>"
    f"<picture>{AT}<logo><caption>{AT}A cup</caption></picture>"
    f"<list_item>{AT}Alone</list_item><page_footer>{AT}7</page_footer></doctag>"
)
HTML = (
    "<table><tr><td>Item</td><td>Price</td></tr><tr><td>Tea | milk</td><td>$2</td></tr>"
    '<tr><td colspan="2">Free</td></tr></table>'
)


def test_doctags():
    pytest.importorskip("docling_core")
    found = READERS["doctags"](DOCTAGS)
    assert blocks.joined(found).split("\n\n") == [
        "# Menu",
        "## Drinks",
        "Write to \\<a@b.c>",
        "1. One\n2. Two",
        TABLE,
        "$$\na< b\n$$",
        "```c\n#include <stdio.h>\n```",
        "A cup",
        "- Alone",
        "7",
    ]
    (figure,) = [block for block in found if block.is_figure]
    assert figure.box == found[0].box == (0.1, 0.2, 0.5, 1.0)


@pytest.mark.parametrize(
    "stray",
    [
        f"{AT}Lost *",
        f"<picture>{AT}<other><text>{AT}Lost *</text></picture>",
        f"<unordered_list><text>{AT}Lost *</text></unordered_list>",
        f"<section_header_level_7>{AT}Lost *</section_header_level_7>",
    ],
)
def test_text_that_docling_passes_over_is_kept_in_its_place(stray):
    pytest.importorskip("docling_core")
    found = READERS["doctags"](f"<doctag><text>{AT}One</text>{stray}<text>{AT}Two</text></doctag>")
    assert blocks.joined(found) == "One\n\nLost \\*\n\nTwo"
    assert {block.box for block in found} == {(0.1, 0.2, 0.5, 1.0)}


def test_an_item_keeps_its_printed_number_and_gets_no_second_bullet():
    pytest.importorskip("docling_core")
    numbered = f"<ordered_list><list_item>{AT}7. Seven</list_item></ordered_list>"
    page = f"<doctag>{numbered}<list_item>{AT}• Dot</list_item><list_item>{AT}-1</list_item>"
    assert as_markdown(page) == "7. Seven\n- Dot\n- -1"


def test_what_was_placed_but_not_read_keeps_its_box():
    pytest.importorskip("docling_core")
    code, table = READERS["doctags"](f"<doctag><code>{AT}</code><otsl>{AT}<ecel><nl></otsl>")
    assert code.is_figure and table == blocks.Block("table", "", "", (0.1, 0.2, 0.5, 1.0))


def test_doctags_that_are_cut_off_keep_their_text():
    pytest.importorskip("docling_core")
    for end in range(len("<doctag>"), len(DOCTAGS), 3):
        text = as_markdown(DOCTAGS[:end])
        assert "loc_" not in text
        for word in ("Menu", "Write", "Two", "Price", "Free", "include", "Alone"):
            assert (word in text) == (word in DOCTAGS[:end]), DOCTAGS[:end]
    assert as_markdown("<fcel>a<fcel>b<nl><fcel>1<ecel><nl>").endswith("| 1 |  |")


@pytest.mark.parametrize(
    "region",
    [
        "<|ref|>{}<|/ref|><|det|>[[0, 333, 999, 666]]<|/det|>\n",
        "<|det|>{} [0, 333, 999, 666]<|/det|>",
        "<PAGE><|det|>{} [0, 333, 999, 666]<|/det|>",
    ],
)
def test_regions(region):
    parts = {"title": "Menu", "text": r"So \( x^2 \).", "table": HTML, "image": ""}
    parts |= {"image_caption": "<center>A cup </center>", "equation": r"\[ a=b \]"}
    text = "\n\n".join(region.format(label) + part for label, part in parts.items())
    found = READERS["regions"](text + region[:21])
    assert [(block.kind, block.markdown) for block in found] == [
        ("heading", "## Menu"),
        ("text", "So $x^2$."),
        ("table", TABLE),
        ("figure", ""),
        ("caption", "A cup"),
        ("formula", "$$\na=b\n$$"),
    ]
    assert {block.box for block in found} == {(0, 1 / 3, 1, 2 / 3)}
    assert as_markdown(text) == blocks.joined(found)


def test_markdown_loses_only_the_fence_around_it():
    page = f"# Menu\n\n- a\n  - b\n- c\n\n{TABLE}\n\n```py\nx = r'\\(1\\)'\n```\n\n[1]: note"
    found = READERS["markdown"](f"```markdown\n{page}\n```")
    kinds = ["heading", "list_item", "list_item", "table", "code", "text"]
    assert [block.kind for block in found] == kinds
    assert blocks.joined(found) == page == as_markdown(page)


BITS = [*"#*_`[]()<>&|!\\-+=~:a1. \n", "<b>", "![x](y)", "&amp;", "1. ", "--"]


@settings(derandomize=True, deadline=None, max_examples=500)
@given(st.lists(st.sampled_from(BITS), max_size=8).map("".join))
def test_escaped_text_shows_as_it_is(text):
    tokens = MarkdownIt("gfm-like", {"linkify": False}).parse(blocks.escaped(text))
    assert {token.type for token in tokens} <= {"paragraph_open", "inline", "paragraph_close"}
    pieces = [piece for token in tokens for piece in token.children or ()]
    assert {piece.type for piece in pieces} <= {"text", "softbreak", "hardbreak"}
    assert "".join("".join(piece.content for piece in pieces).split()) == "".join(text.split())
