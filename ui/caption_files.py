"""The gallery's rows, and the files that they are downloaded as."""

import csv
import io
import json
import zipfile
from collections.abc import Callable
from pathlib import PureWindowsPath

from msgspec import Struct


class Row(Struct, omit_defaults=True):
    id: str
    source: str
    text: str = ""
    error: str | None = None
    finish_reason: str | None = None
    recipe: str | None = None  # the prompt and settings that it was captioned with, once it is
    edited: bool = False


_COLUMNS = ("source", "text", "error", "finish_reason")


def _values(row: Row) -> tuple[str | None, ...]:
    error = None if row.edited else row.error if row.recipe else "not captioned yet"
    return row.source, row.text, error, row.finish_reason


def _csv(rows: list[Row]) -> bytes:
    writer = csv.writer(file := io.StringIO())
    writer.writerows([_COLUMNS, *([safe_cell(v or "") for v in _values(row)] for row in rows)])
    return file.getvalue().encode("utf-8-sig")  # without the mark, Excel misreads accents


def safe_cell(text: str) -> str:
    return "'" + text if text.startswith(tuple("=+-@\t\r")) else text


def _jsonl(rows: list[Row]) -> bytes:
    records = (dict(zip(_COLUMNS, _values(row), strict=True)) for row in rows)
    return "".join(json.dumps(record) + "\n" for record in records).encode()


def _zip(rows: list[Row]) -> bytes:
    """`a.txt` for `a.jpg`. A later `a.png` gets `a.png.txt`, and then a number, so none is lost."""
    taken: set[str] = set()
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for number, row in enumerate(rows, 1):
            if row.text:
                path = PureWindowsPath(row.source)  # drops folders, whichever their separator
                stems = (path.stem, path.name, f"{path.name} ({number})")
                stem = next((s for s in stems if s.casefold() not in taken), row.id)
                taken.add(stem.casefold())
                archive.writestr(f"{stem}.txt", row.text)
    return file.getvalue()


WRITERS: dict[str, Callable[[list[Row]], bytes]] = {"csv": _csv, "jsonl": _jsonl, "zip": _zip}
