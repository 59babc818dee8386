"""What a row is: several media, its own options, a page, or a window of time."""

import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.batch.stand_in import run, stored, write
from tests.processors.media.drawn import coloured_pages, movie, recording, tone
from tests.support.pictures import scene
from vlm import InvalidInput
from vlm.batch.sources.row_options import seconds
from vlm_api.cli.dispatch import parse

SHORT = {"max_tokens": 3, "temperature": 0}
PDF = coloured_pages(["red", "green", "blue"], "PDF")


def test_a_list_in_a_cell_is_several_media_and_other_text_is_one_path():
    write({"d/a.jpg": "A", "d/b.jpg": "B", "d/[1].jpg": "C", "d/a.jpg,b.jpg": "D"})
    cells = ['"[""a.jpg"", ""b.jpg""]"', "[1].jpg", '"a.jpg,b.jpg"', "[]"]
    write({"d/m.csv": "images,n\n" + "".join(f"{cell},{i}\n" for i, cell in enumerate(cells))})
    rows = run("d/m.csv", " {filename}", output="o.csv")
    assert [row.text for row in rows[:3]] == ["A+B a.jpg, b.jpg", "C [1].jpg", "D a.jpg,b.jpg"]
    assert rows[0].source == '["a.jpg", "b.jpg"]' and "missing" in rows[3].error
    assert run("d/m.csv", " {filename}", output="o.csv") == []

    inside = [{"bytes": b"1", "path": None}, {"bytes": None, "path": "b.jpg"}]
    pq.write_table(pa.table({"frames": [inside], "tags": [["x", "y"]]}), "d/m.parquet")
    write({"d/m.jsonl": json.dumps({"asset": "a.jpg", "related": ["b.jpg"]})})
    inputs = ["d/m.parquet", "d/m.jsonl", ["d/b.jpg", b"2"]]
    assert [row.text for row in run(inputs)] == ["1+B", "A", "B+2"]


def test_several_media_go_into_one_prompt(qwen):
    pictures = [scene(56, 56, i) for i in range(2)]
    (row,) = qwen.caption([pictures], "Compare.", **SHORT)
    reply = qwen.ask("Compare.", *pictures, **SHORT)
    assert (row.text, row.prompt_tokens) == (reply.text, reply.usage.prompt_tokens)


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        ("16:30", 990),
        ("1:02:03.5", 3723.5),
        ("90:00", 5400),
        ("1h 2m", 3720),
        ("30s", 30),
        (".5", 0.5),
    ],
)
def test_times(text, wanted):
    assert seconds(text) == wanted


def test_a_flags_time_may_be_any_number():
    flags = parse(["caption", "a.mp4", "--start", "5e-05", "--end", "1:30"])[1]
    assert (flags.start, flags.end) == (5e-05, 90)


@pytest.mark.parametrize("text", ["", "1:99", "1:2", "-3", "5ms", "nan"])
def test_what_is_no_time(text):
    with pytest.raises(InvalidInput, match="is not a time"):
        seconds(text)


def test_columns_are_options_only_when_named(qwen, caplog):
    write({"a.pdf": PDF, "v.mp4": movie(range(12))})
    lines = ["path,Pages,start,end", "a.pdf,2.0,,", "a.pdf,1-2,,", "v.mp4,,0:04,8", "v.mp4,,x,"]
    write({"m.csv": "\n".join(lines)})
    job = {"option_columns": "pages,start,end", "output": "o.csv", **SHORT}
    rows = list(qwen.caption("m.csv", "?", **job))
    wanted = [
        ("a.pdf", {"pages": 2}),
        ("a.pdf", {"pages": "1-2"}),
        ("v.mp4", {"start": 4, "end": 8}),
    ]
    for row, (name, options) in zip(rows, wanted, strict=False):
        reply = qwen.ask("?", name, **options, **SHORT)
        assert (row.text, row.prompt_tokens) == (reply.text, reply.usage.prompt_tokens)
    assert "column 'start': 'x' is not a time" in rows[3].error and not caplog.messages

    write({"m.csv": "\n".join([lines[0], "a.pdf,3,,", *lines[1:]])})
    assert [row.columns["Pages"] for row in qwen.caption("m.csv", "?", **job)] == ["3"]
    list(qwen.caption("m.csv", limit=2, **SHORT))
    (warning,) = caplog.messages
    assert "--option-columns pages,start,end" in warning


@pytest.mark.parametrize("out", ["o.jsonl", "o.csv", "o.parquet"])
def test_a_row_for_each_page_and_window(qwen, out):
    write({"p/a.pdf": PDF, "p/b.pdf": b"%PDF-1.7 damaged", "p/v.mp4": movie(range(10))})
    scene(56, 56).save("p/c.png")
    job = {"per_page": True, "every": "4s", "output": out, "report": "r.html", **SHORT}
    first = qwen.caption("p", "{page}?", **job)
    rows = [next(first), next(first)]
    first.close()
    rows += qwen.caption("p", "{page}?", **job)
    assert [(row.source[2], *row.columns.values()) for row in rows] == [
        *(("a", page, None, None) for page in (1, 2, 3)),
        ("b", None, None, None),
        ("c", 1, None, None),
        *(("v", None, *window) for window in ((0, 4), (4, 8), (8, 10))),
    ]
    assert [bool(row.error) for row in rows] == [i == 3 for i in range(8)]
    for row, reply in (
        (rows[1], qwen.ask("2?", "p/a.pdf", pages=2, **SHORT)),
        (rows[6], qwen.ask("?", "p/v.mp4", start=4, end=8, **SHORT)),
    ):
        assert (row.text, row.prompt_tokens) == (reply.text, reply.usage.prompt_tokens)
    assert Path("r.html").read_text().count("<img") == 7

    write({"p/b.pdf": PDF})
    assert len(list(qwen.caption("p", "{page}?", **job))) == 3
    assert [bool(row["error"]) for row in stored(out)] == [False] * 10


def test_windows_of_a_recording_keep_to_start_and_end():
    write({"a.wav": recording(tone(6.05))})

    def windows(**options):
        rows = run("a.wav", **options)
        return [tuple(row.columns.values()) for row in rows]

    assert windows(every=3) == [(0, 3), (3, 6.05)]  # no row for the sliver
    assert windows(every="0:02", start="0:01", end=4) == [(1, 3), (3, 4)]
    assert "runs for 6.05 seconds" in run("a.wav", every=2, start=7)[0].error
