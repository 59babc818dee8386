import io
import json
import os
import tarfile
import unicodedata
from datetime import date
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.batch.stand_in import run, stored, write
from vlm import InvalidInput
from vlm.batch.scratch import sorted_names


def sources(*arguments, **options):
    return [row.source for row in run(*arguments, **options)]


def shard(name, members):
    with tarfile.open(name, "w:gz" if name.endswith("gz") else "w") as tar:
        for member, content in members.items():
            header = tarfile.TarInfo(member)
            header.size = len(content)
            tar.addfile(header, io.BytesIO(content))


def test_a_folder_gives_its_media_in_order(caplog):
    write(["p/b.JPG", "p/a.png", "p/z/c.Mp4", "p/._a.png", "p/.git/d.png", "p/notes.md"])
    Path("p/z/loop").symlink_to("..")
    with caplog.at_level("INFO", "vlm"):
        assert sources("./p/") == ["./p/a.png", "./p/b.JPG", "./p/z/c.Mp4"]
    assert "not media: 1 (.md)" in caplog.text


def test_names_too_many_for_memory_are_sorted_on_disk():
    names = [f"{i * 7919 % 12007}é" for i in range(12007)]
    assert list(sorted_names(names)) == sorted(names)


def test_patterns():
    write(["p/a.jpg", "p/b.JPG", "p/c.png", "p/s/d.jpg", "p/._e.jpg", "q[1].jpg", "p/f.txt"])
    assert sources("p/*.jpg") == ["p/a.jpg", "p/b.JPG"]
    assert sources("p/**/*.jpg") == ["p/a.jpg", "p/b.JPG", "p/s/d.jpg"]
    assert sources("p/**") == sources("p/*") == sources("p")
    assert sources("q[1].jpg") == ["q[1].jpg"]


def test_a_name_that_is_not_utf8_is_captioned_once():
    write({os.fsdecode(b"p/caf\xe9.jpg"): "x"})
    assert [(r.source, r.text) for r in run("p", output="o.csv")] == [("p/caf\\xe9.jpg", "x")]
    assert run("p", output="o.csv") == []


@pytest.mark.parametrize(
    ("given", "cause"),
    [("photso", "no file or folder"), ("*.gif", "nothing to caption"), ("p", "nothing to caption")],
)
def test_a_mistyped_input_is_refused_and_nothing_is_written(given, cause):
    write(["p/notes.md"])
    with pytest.raises(InvalidInput, match=cause):
        run(given, output="out.jsonl")
    assert [path.name for path in Path().iterdir()] == ["p"]


@pytest.mark.parametrize("name", ["s.tar", "s.tar.gz"])
def test_a_shard_gives_its_media_with_the_rest_of_the_sample(name):
    members = {"./1.jpg": b"one", "./1.txt": b"cat\n", "./._1.jpg": b"x", "2.json": b'{"n": 2}'}
    shard(name, members | {"2.txt": b"dog", "2.PNG": b"two"})
    assert [(row.source, row.text, row.columns) for row in run(name, " {txt} {filename}")] == [
        (f"{name}::./1.jpg", "one cat 1.jpg", {"txt": "cat"}),
        (f"{name}::2.PNG", "two dog 2.PNG", {"n": 2, "txt": "dog"}),
    ]


@pytest.mark.parametrize("size", [1024, 1100, 1600])
def test_a_cut_shard_is_noticed_and_the_next_is_read(size):
    for name in ("s-09.tar", "s-10.tar"):
        shard(name, {"1.jpg": b"one", "2.jpg": b"two" * 100})
    os.truncate("s-09.tar", size)
    rows = run("s-{09..10}.tar")
    assert rows[0].text == "one" and rows[-1].text == "two" * 100
    assert "cut short" in next(row.error for row in rows if row.source == "s-09.tar")


CLEAN = 'path,label\né t.jpg,"a, b"\nsub/b.png,c\n'
SAVED = {
    "clean": CLEAN,
    "mark and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "UTF-16 with tabs": "path\tlabel\r\né t.jpg\ta, b\r\nsub/b.png\tc".encode("utf-16"),
    "semicolons": "sep=;\npath;label\né t.jpg;a, b\nsub/b.png;c\n",
    "header case": CLEAN.replace("path", " File Name "),
    "title": "Photos, spring\n\n" + CLEAN,
    "padded title": "Image,,\n,,\n" + CLEAN.replace("\n", ",\n"),
    "blank rows": CLEAN.replace("\n", "\n\n , \n"),
    "joined": CLEAN.replace("sub/", "path,label\nsub/"),
    "spaces": 'path, label\n é t.jpg , "a, b"\nsub/b.png, c\n',
    "unusual column": 'label,asset\n"a, b",é t.jpg\nc,sub/b.png\n',
    "backslashes": CLEAN.replace("/", "\\"),
    "decomposed": unicodedata.normalize("NFD", CLEAN),
}


@pytest.mark.parametrize("saved", SAVED.values(), ids=SAVED)
def test_a_table_reads_the_same_however_it_was_saved(saved):
    write({"d/é t.jpg": "1", "d/sub/b.png": "2", "d/m.CSV": saved})
    rows = run("d/m.CSV", " {Label}")
    assert [(row.text, row.columns) for row in rows] == [
        ("1 a, b", {"label": "a, b"}),
        ("2 c", {"label": "c"}),
    ]


@pytest.mark.parametrize(
    ("saved", "cause"),
    [
        (CLEAN.encode("cp1252"), "line 2 is not valid UTF-8"),
        (CLEAN.encode("utf-16-le"), "UTF-16 without"),
        ('path,label\na.jpg,"open\nb.jpg,c\n', "line 2 has a stray or unclosed quote"),
        ("left,right\na.jpg,b.jpg\n", r"which column names the media \(left, right\)"),
        ("path,label\n", "nothing to caption"),
    ],
)
def test_a_table_that_cannot_be_read_says_why(saved, cause):
    write({"m.csv": saved})
    with pytest.raises(InvalidInput, match=cause):
        run("m.csv")


def test_bad_rows_are_error_rows():
    write({"a.jpg": "1", "m.csv": "path,label\n,x\na.jpg,y,z\na.jpg\ngone.jpg,w\n"})
    empty, long, short, gone = run("m.csv")
    assert (empty.source, empty.columns) == ("m.csv::2", {"label": "x"}) and empty.error
    assert "line 3 has more cells" in long.error and gone.error
    assert (short.text, short.columns) == ("1", {"label": ""})
    write({"m.jsonl": '{"image": "a.jpg"}\n{"ima\n\n{"url": "a.jpg"}\n'})
    assert [row.error for row in run("m.jsonl")] == [None, "line 2 is not a JSON object", None]
    write({"m.jsonl": '{"label": "x"}\n{"label": "y", "image": "a.jpg"}\n'})
    assert [(row.source, row.text) for row in run("m.jsonl")] == [
        ("m.jsonl::1", None),
        ("a.jpg", "1"),
    ]
    write({"m.jsonl": '[{"image": "a.jpg"}]'})
    with pytest.raises(InvalidInput, match="no line is a JSON object"):
        run("m.jsonl")


def test_the_column_of_media():
    write({"a.jpg": "1", "b.jpg": "2", "m.tsv": 'source\tleft\tright\n"flickr\ta.jpg\tb.jpg\n'})
    (row,) = run("m.tsv", column="Right")
    assert (row.text, row.columns) == ("2", {"source": '"flickr', "left": "a.jpg"})
    write({"bare.csv": "a.jpg,cat\nb.jpg,dog\n"})
    assert [row.text for row in run("bare.csv", "{column_2}")] == ["1cat", "2dog"]


def test_a_list():
    write(
        {"d/a, b.jpg": "1", "d/#2.jpg": "2", "d/m.txt": '\ufeff# mine\r\n"a, b.jpg"\r\n\r\n#2.jpg'}
    )
    assert [(row.source, row.text) for row in run("d/m.txt")] == [
        ("a, b.jpg", "1"),
        ("#2.jpg", "2"),
    ]


def test_parquet_with_paths_or_with_pictures_inside():
    write({"d/a.jpg": "1"})
    pq.write_table(
        pa.table({"id": [7], "image": ["a.jpg"], "day": [date(2020, 1, 2)]}), "d/m.parquet"
    )
    (row,) = run("d/m.parquet")
    assert (row.source, row.text, row.columns) == ("a.jpg", "1", {"id": 7, "day": "2020-01-02"})
    pq.write_table(pa.table({"image": [{"bytes": b"2", "path": None}]}), "hub.parquet")
    assert [(row.source, row.text) for row in run("hub.parquet")] == [("hub.parquet::1", "2")]


def test_the_prompt_takes_columns_and_leaves_other_braces():
    write({"a.jpg": ">", "m.jsonl": json.dumps({"path": "a.jpg", "text": "{filename}", "n": 2})})
    (row,) = run("m.jsonl", '{text} {n} {filename} {{n}} {"a": {"b": 1}}', output="o.jsonl")
    assert row.text == '>{filename} 2 a.jpg {n} {"a": {"b": 1}}'
    assert stored("o.jsonl")[0]["input_text"] == "{filename}"
    with pytest.raises(InvalidInput, match=r"uses \{txet\}, but the columns are .*text"):
        run("m.jsonl", "{txet}")


def test_a_first_row_without_media_is_not_the_header():
    write({"1.jpg": "1", "m.csv": "sku,thumbnail\n7,N/A\n8,1.jpg\n"})
    assert [row.columns for row in run("m.csv")] == [{"sku": "7"}, {"sku": "8"}]


def test_patterns_that_match_folders_or_nothing():
    write(["p/s/cats/cat.jpg", "p/s/cats/x.jpg"])
    assert sources("p/**/cat*") == sources("p/**/") == ["p/s/cats/cat.jpg", "p/s/cats/x.jpg"]
    assert "no such file" in run(iter(["gone[1].jpg"]))[0].error


def test_a_header_with_a_year_in_it_is_not_passed_over_for_the_title():
    write({"a.jpg": "1", "m.csv": "Sales\nasset,2020\na.jpg,7\n"})
    assert [(row.text, row.columns) for row in run("m.csv")] == [("1", {"2020": "7"})]
