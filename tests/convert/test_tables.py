"""Tables that are read again from a crop, or put together from loose texts."""

import asyncio
import json
from dataclasses import replace
from pathlib import Path

import pytest
from PIL import Image, ImageDraw

from tests.api.scripted import scripted_server
from tests.convert.stand_in import Reader, convert
from vlm import InvalidInput, RemoteVLM
from vlm.batch.runners.model import Answer
from vlm.convert.amounts import with_amounts_paired
from vlm.convert.markup.blocks import Block
from vlm.models.registry import FAMILIES
from vlm.processors.syntax.smolvlm import SMOLVLM

SYNTAX = replace(SMOLVLM.pages, sign=None)
PAGE, FIND, READ = SYNTAX.prompt, SYNTAX.tables.find, SYNTAX.tables.read
PAPER, CROP = (250, 245, 235), (406, 106)
HEAD, BODY = "<ched>Item<ched>Cost<nl>", "<fcel>Tea<fcel>3<nl>"
BARE = "| Item | Cost |\n| --- | --- |"
WHOLE = BARE + "\n| Tea | 3 |"


def element(name, content, top=200, bottom=300):
    return f"<{name}><loc_50><loc_{top}><loc_450><loc_{bottom}>{content}</{name}>"


def done(*elements):
    return Answer("".join(elements), "stop")


ABOVE, BELOW = element("text", "Above", 50, 60), element("text", "Below", 400, 410)
LOOPED = Answer(element("text", "Item"), "repetition")


class Scripted(Reader):
    """Gives its answers in turn, and keeps what it was asked and shown."""

    def __init__(self, *answers):
        self.answers, self.prompts, self.pictures, self.tiles = list(answers), [], [], []

    async def ask(self, entry, asks):
        self.pictures += await asyncio.to_thread(entry.contents)
        self.prompts.append(asks[0].text)
        self.tiles.append(asks[0].options.get("max_pixels", 0) / 512**2)
        if isinstance(answer := self.answers.pop(0), Exception):
            raise answer
        return [answer]


@pytest.fixture
def read(tmp_path, monkeypatch):
    """Converts a page that has a ruled table between two lines, and returns its blocks."""
    pytest.importorskip("docling_core")
    monkeypatch.chdir(tmp_path)
    page = Image.new("RGB", (500, 500), PAPER)
    for box in (50, 50, 449, 59), (50, 200, 449, 299), (50, 400, 449, 409):
        ImageDraw.Draw(page).rectangle(box, outline="black")
    page.save("a.png")

    def blocks(model, **options):
        convert("a.png", model, syntax=SYNTAX, format="json", **options)
        (stored,) = json.loads(Path("out/a.json").read_text())["pages"]
        return [block["text"] or block["kind"] for block in stored["blocks"]]

    return blocks


def test_a_page_whose_table_has_rows_is_asked_about_once(read):
    assert read(model := Scripted(done(ABOVE, element("otsl", HEAD + BODY)))) == ["Above", WHOLE]
    assert model.prompts == [PAGE]


RIGHT, WRONG = (done(element("otsl", HEAD + BODY.replace("3", n))) for n in ("3", "-3"))
SHIFTED = done(element("otsl", HEAD + "<ecel><fcel>Tea 3<nl>"))


@pytest.mark.parametrize(
    ("first", "readings", "kept"),
    [
        (HEAD, [RIGHT, SHIFTED], WHOLE),
        ("", [WRONG, RIGHT, RIGHT], WHOLE),
        (HEAD, [done(element("otsl", BODY + BODY))] * 2, BARE),
        (HEAD, [Answer(RIGHT.text, "length")] * 3, BARE),
        ("", [RIGHT, WRONG, done(ABOVE)], "figure"),
    ],
    ids=["agreed", "outvoted", "another header", "cut off", "no agreement"],
)
def test_a_table_without_rows_is_read_from_a_crop(read, first, readings, kept):
    model = Scripted(done(ABOVE, element("otsl", first), BELOW), *readings)
    assert read(model) == ["Above", kept, "Below"]
    assert model.prompts == [PAGE] + [READ] * len(readings) and model.pictures[1].size == CROP
    assert model.tiles[1:] == [3, 2, 8][: len(readings)]
    assert Path("out/a_figures/page-1-1.png").exists() == (kept == "figure")
    assert read(Scripted()) == ["Above", kept, "Below"]  # from the store


def test_a_page_that_fails_is_read_apart_from_its_tables(read):
    found = done(element("otsl", HEAD, 220, 250), element("otsl", HEAD, 260, 280), BELOW)
    model = Scripted(LOOPED, found, RIGHT, RIGHT, done(ABOVE, BELOW))
    assert read(model) == ["Above", WHOLE, "Below"]
    assert model.prompts == [PAGE, FIND, READ, READ, PAGE]
    page, _, crop, _, rest = model.pictures
    assert crop.tobytes() == page.crop((47, 197, 453, 303)).tobytes()
    page.paste(PAPER, (0, 100, 500, 350))
    assert rest.tobytes() == page.tobytes()
    assert '"sampled":false' in Path("out/a.json").read_text()


EMPTY = element("otsl", "")


@pytest.mark.parametrize(
    "answers",
    [
        [done(ABOVE, EMPTY, element("otsl", HEAD, 201, 301), BELOW), RIGHT, RIGHT],
        [LOOPED, RIGHT, RIGHT, RIGHT, done(ABOVE, EMPTY, BELOW)],
    ],
    ids=["placed twice", "placed where it was painted out"],
)
def test_a_table_is_given_once(read, answers):
    assert read(Scripted(*answers)) == ["Above", WHOLE, "Below"]


def test_prose_that_is_painted_out_with_a_table_is_kept_from_the_first_try(read):
    lines = [element("text", text, 280, 290) for text in ("Item Cost Tea", "Pay by May")]
    first = Answer("".join(lines * 2), "repetition")
    model = Scripted(first, RIGHT, RIGHT, RIGHT, done(ABOVE, BELOW))
    assert read(model) == ["Above", WHOLE, "Pay by May", "Below"]


@pytest.mark.parametrize(
    ("options", "tiles"),
    [({"detail": "low"}, []), ({"max_pixels": 2 * 512**2}, []), ({"max_pixels": 2**20}, [3, 2])],
)
def test_a_crop_is_never_read_twice_at_one_size(read, options, tiles):
    model = Scripted(done(EMPTY), WRONG, RIGHT, WRONG)
    assert read(model, **options) == ["figure"] and model.tiles[1:] == tiles


def test_a_refused_crop_does_not_cost_the_page(read, caplog):
    assert read(Scripted(done(ABOVE, EMPTY), *[InvalidInput("too long")] * 3)) == [
        "Above",
        "figure",
    ]
    assert "refused: too long" in caplog.text


@pytest.mark.parametrize(
    ("asides", "tries", "kept"),
    [
        ([done(BELOW)], 3, "Item"),
        ([RIGHT, RIGHT, WRONG, LOOPED], 3, "Item"),
        ([RIGHT] * 3, 4, WHOLE),
    ],
    ids=["no table", "a table that cannot be read stays on the page", "a table"],
)
def test_a_page_that_always_fails_keeps_its_first_try(read, asides, tries, kept):
    assert read(Scripted(LOOPED, *asides, *[Answer(BELOW, "length")] * (tries - 1))) == [kept]
    assert f"repeated itself, in {tries} tries" in Path("out/a.json").read_text()


MILK = "<fcel>Milk<fcel>4<nl>"


@pytest.mark.parametrize(
    ("first", "kept"),
    [
        (element("otsl", HEAD + BODY), "4"),
        (element("otsl", HEAD + BODY * 9).removesuffix("</otsl>"), "4"),
        (element("otsl", "", 150, 350), "4"),
        (element("otsl", HEAD + BODY + MILK.replace("4", "5")), "5"),
    ],
    ids=["lacks a row", "loops in it", "empty, in a larger box", "has as many rows"],
)
def test_a_page_that_always_fails_has_the_fuller_reading_of_a_table_once(read, first, kept):
    crop, first = done(element("otsl", HEAD + BODY + MILK)), Answer(first, "length")
    model = Scripted(first, *[crop] * 3, *[LOOPED] * 3, crop, crop)
    assert read(model) == [f"{WHOLE}\n| Milk | {kept} |"]


def test_a_prompt_of_the_users_is_the_only_one(read):
    assert read(Scripted(done(element("otsl", HEAD))), prompt="Other") == [BARE]


@pytest.mark.usefixtures("read")
def test_a_server_tells_how_its_model_reads_tables(tiny_qwen, monkeypatch):
    name = json.loads(Path(tiny_qwen, "config.json").read_text())["model_type"]
    syntax = replace(FAMILIES[name].syntax, pages=SYNTAX)
    monkeypatch.setitem(FAMILIES, name, replace(FAMILIES[name], syntax=syntax))
    with scripted_server(tiny_qwen) as server:
        server.script = element("otsl", HEAD)
        (found,) = RemoteVLM(str(server.http.base_url)).convert("a.png", "out")
        assert READ in server.prompt and BARE in found.path.read_text()


def line(text, left, top, height=2, kind="text"):
    return Block(kind, text, text, (left / 100, top / 100, (left + 20) / 100, (top + height) / 100))


LABELS = [
    line("Tea", 10, 20),
    line("Cake", 10, 24),
    line("with cream", 15, 28),
    line("Sum", 10, 40),
]
PRICES = [line("$2.50", 70, 20.5), line("4,10 €", 72, 28), line("-6", 70, 39.5)]


def test_amounts_are_paired_with_the_labels_on_their_lines():
    shop, thanks = line("Shop", 10, 5), line("Thanks", 10, 50)
    first, table, last = with_amounts_paired([shop, *LABELS, thanks, *reversed(PRICES)])
    assert (first, table.kind, table.box, last) == (shop, "table", (0.1, 0.2, 0.92, 0.42), thanks)
    rows = "| Tea | $2.50 |\n| --- | --- |\n| Cake |  |\n| with cream | 4,10 € |\n| Sum | -6 |"
    assert table.markdown == rows


@pytest.mark.parametrize(
    "blocks",
    [
        [*LABELS, *PRICES[:2]],
        [*LABELS, *PRICES, line("Totals", 10, 34, kind="heading")],
        [*LABELS, *PRICES[:2], line("6", 40, 40)],
        [*LABELS, *PRICES, *(line("1", 40, top) for top in (20, 28, 40))],
        [*(line("A paragraph", 10, top, 7) for top in (20, 28, 39)), *PRICES],
        [*LABELS, *(line("Other words", 70, top) for top in (20, 28, 40))],
        [
            *LABELS,
            *(line(x, left, top) for x, left in (("1", 50), ("Step", 72)) for top in (20, 28, 40)),
        ],
    ],
    ids=["few", "parted", "unaligned", "more columns", "line numbers", "prose", "a list beside"],
)
def test_other_layouts_stay_as_they_are(blocks):
    assert with_amounts_paired(blocks) == blocks
