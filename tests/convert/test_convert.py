"""Conversion jobs: their files, their failures, and how they resume."""

import asyncio
import gc
import json
import re
import signal
import subprocess
import tarfile
from pathlib import Path

import pytest
from PIL import Image, ImageDraw

from tests.api.scripted import scripted_server
from tests.batch.stand_in import python
from tests.convert.stand_in import Reader, convert, document
from tests.processors.media.drawn import numbered
from vlm import InvalidInput, RemoteVLM
from vlm.batch.runners.model import Answer
from vlm.convert.pages import is_blank
from vlm.processors.media import pdf
from vlm_api.cli import main

REGION = "<|ref|>{}<|/ref|><|det|>[[{}, 0, {}, 999]]<|/det|>\n"
FIGURE = REGION.format("image", 0, 333) + REGION.format("text", 333, 999) + "Hello"


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def files(folder="out"):
    found = (path.relative_to(folder) for path in Path(folder).rglob("*") if path.is_file())
    return sorted(str(path) for path in found if path.parts[0] != ".vlm-convert")


def numbers(path):
    return list(map(int, re.findall(r"^Page (\d+)$", Path(path).read_text(), re.MULTILINE)))


def test_the_tree_is_mirrored_and_a_blank_page_gives_nothing(caplog):
    caplog.set_level("INFO", "vlm")
    document("in/report.pdf", 1, 0, 2)
    document("in/report.png", 3)
    document("in/a/b.v2.tif", 4, 5)
    Path("in/talk.mp4").write_bytes(b"")
    Path("in/broken.pdf").write_bytes(b"%PDF-1.7")
    found = convert(["in", "in/report.pdf"], reader := Reader())
    assert files() == ["a/b.v2.md", "report.md", "report.png.md"]
    assert "3 written to out" in caplog.text and "1 blank or only" in caplog.text
    expected = "<!-- page 1 -->\n\nPage 1\n\n<!-- page 3 -->\n\nPage 2\n"
    assert found["in/report.pdf"].path.read_text() == expected
    assert sorted(reader.read) == [1, 2, 3, 4, 5] and "PDF" in found["in/broken.pdf"].error
    assert convert("in/report.png")["in/report.png"].path.name == "report.png.md"


def test_a_page_is_drawn_only_when_the_model_asks_for_it_and_once(monkeypatch):
    drawn, render = [], pdf.render
    monkeypatch.setattr(pdf, "render", lambda *page: drawn.append(page[1]) or render(*page))

    class OneAtATime(Reader):
        turn = asyncio.Lock()

        async def ask(self, entry, asks):
            async with self.turn:
                answers = await super().ask(entry, asks)
                assert len(drawn) == len(set(self.read))
                return answers

    document("a.pdf", 1, 2, 3, 4)
    reader = OneAtATime(lambda _, options: not options["temperature"] and Answer("", "length"))
    assert numbers(convert("a.pdf", reader)["a.pdf"].path) == [1, 2, 3, 4]
    assert len(reader.read) == 8


def test_pages_are_stored_while_an_earlier_one_is_still_being_read():
    class SlowAtFirst(Reader):
        async def ask(self, entry, asks):
            answers = await super().ask(entry, asks)
            async with asyncio.timeout(30):
                while answers[0].text == "Page 1" and not Path("out/b.md").exists():
                    await asyncio.sleep(0.01)
            return answers

    document("in/a.pdf", 1, 2, 3, 4, 5)
    document("in/b.png", 6)
    assert [*convert("in", SlowAtFirst())] == ["in/a.pdf", "in/b.png"]
    assert numbers("out/a.md") == [1, 2, 3, 4, 5]


def test_only_new_and_changed_pages_are_read():
    document("in/a.pdf", 1, 2, 3)
    document("in/b.png", 4)
    convert("in/a.pdf", pages="3,1,1")
    assert numbers("out/a.md") == [1, 3]
    convert("in", reader := Reader())
    assert (sorted(reader.read), numbers("out/a.md")) == ([2, 4], [1, 2, 3])
    document("in/b.png", 5)
    Path("out/a.md").unlink()
    convert("in", reader := Reader())
    assert (reader.read, numbers("out/a.md"), numbers("out/b.md")) == ([5], [1, 2, 3], [5])
    with pytest.raises(InvalidInput, match="another prompt"):
        convert("in", prompt="Other")


def test_figures_are_cut_out_and_json_has_the_boxes():
    document("my report.png", 5)
    convert(".", Reader(lambda *_: Answer(FIGURE, "stop")))
    assert "![Figure](my%20report_figures/page-1-1.png)" in Path("out/my report.md").read_text()
    (figure := Path("out/my report_figures/page-1-1.png")).unlink()
    convert(".", reader := Reader(), format="json")
    assert Image.open(figure).tobytes() == numbered(5).crop((0, 0, 32, 64)).tobytes()
    (page,) = json.loads(Path("out/my report.json").read_text())["pages"]
    assert (page["page"], page["width"], page["height"]) == (1, 96, 64)
    assert [(x["kind"], x["text"], x["box"], x["file"]) for x in page["blocks"]] == [
        ("figure", "", [0, 0, 32, 64], "my report_figures/page-1-1.png"),
        ("text", "Hello", [32, 0, 96, 64], None),
    ]
    assert len(convert(".", reader)) == 1 and not reader.read  # a figure is no input


def test_a_page_is_tried_again_and_marked_if_it_still_fails():
    def script(number, options):
        if number == 2 and not options["temperature"]:
            return Answer("la la", "repetition")
        return Answer("Begun", "length", 1, 9) if number == 3 else None

    document("a.pdf", 1, 2, 3)
    found = convert("a.pdf", reader := Reader(script))["a.pdf"]
    assert sorted(reader.read) == [1, 2, 2, 3, 3, 3] and [*found.failed_pages] == [3]
    assert numbers(found.path) == [1, 2]
    assert re.search(r"Page 3 is incomplete.*cut off.*\n\nBegun\n$", found.path.read_text())
    assert convert("a.pdf")["a.pdf"] == found
    convert("a.pdf", reader := Reader(), retry_errors=True, max_tokens=99)
    assert (reader.read, numbers(found.path)) == ([3], [1, 2, 3])


def test_a_page_from_a_sampled_try_is_said_to_be_worth_checking(caplog):
    caplog.set_level("INFO", "vlm")
    document("a.pdf", 1, 2)
    looping = Reader(lambda n, asked: n == 2 and not asked["temperature"] and Answer("", "length"))
    note = "> **Page 2 is worth checking:** it was read on a second, sampled try"
    for reader in (looping, resumed := Reader()):
        caplog.clear()
        found = convert("a.pdf", reader)["a.pdf"]
        assert (found.sampled_pages, found.failed_pages) == ((2,), {})
        assert found.path.read_text().endswith(f"Page 1\n\n<!-- page 2 -->\n\n{note}\n\nPage 2\n")
        assert "'a.pdf': page 2: read on a" in caplog.text and "1 read on a" in caplog.text

    def sampled():
        path = convert("a.pdf", resumed, format="json")["a.pdf"].path
        return [page.get("sampled") for page in json.loads(path.read_text())["pages"]]

    assert sampled() == [False, True]
    rows = Path("out/.vlm-convert/pages.jsonl")
    rows.write_text(re.sub(r', ?"sampled": ?\w+', "", rows.read_text()))
    assert sampled() == [None, None] and not resumed.read


def test_no_other_file_is_replaced():
    for name in ("theirs", "edited"):
        document(f"in/{name}.png", 1)
    Path("out").mkdir()
    Path("out/theirs.md").write_text("Mine")
    found = convert("in", reader := Reader(), overwrite=True)
    assert "did not write it" in found["in/theirs.png"].error and len(reader.read) == 1
    Path("out/edited.md").write_text("Better")
    assert not convert("in")["in/edited.png"].error
    document("in/edited.png", 2)
    assert "has been edited" in convert("in", overwrite=True)["in/edited.png"].error
    assert [Path("out", name).read_text() for name in files()] == ["Better", "Mine"]


def test_no_path_leaves_the_folder_and_names_stay_text():
    document("far.png", 1)
    document("in/linked/a.png", 2)
    document("in/<b>.png", 3)
    Path("in/list.csv").write_text("path\n../far.png\nlinked/a.png\n<b>.png\n.vlm-convert/y.png\n")
    document("in/.vlm-convert/y.png", 4)
    with tarfile.open("in/s.tar", "w") as shard:
        shard.add("far.png", "a/x.png")
    Path("out").mkdir()
    Path("out/linked").symlink_to("../in/linked")
    reader = Reader(lambda *_: Answer("<script>x</script>", "stop"))
    found = convert(["in/list.csv", "in/s.tar"], reader, report="report.html")
    assert "leaves the output folder" in found["linked/a.png"].error
    assert files() == ["<b>.md", "_vlm-convert/y.md", "far.md", "s.tar/a/x.md"]
    assert files("in/linked") == ["a.png"]
    report = Path("report.html").read_text()
    assert report.count("data:image/jpeg") == 4 and "&lt;b&gt;.png, page 1" in report
    assert "<script>" not in report and "leaves the output folder" in report


def test_one_faint_character_is_not_blank_but_a_speck_is():
    page = Image.new("RGB", (600, 800), (246, 244, 238))
    page.putpixel((9, 9), (0, 0, 0))
    assert is_blank(page)
    ImageDraw.Draw(page).text((301, 702), "1", fill=(150, 150, 150), font_size=14)
    assert not is_blank(page)


def test_after_kills_every_page_is_there_once_and_in_order():
    document("in/long.pdf", *range(1, 41))
    for number in range(41, 61):
        document(f"in/short/{number}.png", number)
    done = set()
    for pages in (25, 9, 99):
        run = python("-m", "tests.convert.stand_in", pages, stdout=subprocess.PIPE)
        assert done.isdisjoint(f"Page {number}" for number in run.communicate()[0].split())
        assert run.returncode == (0 if pages == 99 else -9)
        done = set(re.findall(r"Page \d+", Path("out/.vlm-convert/pages.jsonl").read_text()))
    assert [n for name in files() for n in numbers(f"out/{name}")] == [*range(1, 61)]


def test_a_general_model_converts_from_python(qwen):
    document("a.pdf", 1, 0)
    (found,) = qwen.convert("a.pdf", "out", max_tokens=3, ignore_eos=True)
    assert found.pages == 2 and "cut off at 3 tokens" in found.failed_pages[1]
    assert "Page 1 is" in found.path.read_text() and "page 2" not in found.path.read_text()


def test_the_command_converts_through_a_server(tiny_qwen, monkeypatch):
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    monkeypatch.setattr(gc, "freeze", lambda: None)
    document("a.pdf", 1, 2)
    with scripted_server(tiny_qwen) as server:
        server.script = "```markdown\nPage 7\n```"
        command = ["convert", "a.pdf", "--url", str(server.http.base_url), "--no-progress"]
        assert main([*command, "-o", "out"]) == 0
        assert "Transcribe this page" in server.prompt and numbers("out/a.md") == [7, 7]
        assert main([*command, "-o", "cut", "--max-tokens", "2"]) == 3
        (found,) = RemoteVLM(str(server.http.base_url)).convert("a.pdf", "again", pages=2)
        assert numbers(found.path) == [7]
