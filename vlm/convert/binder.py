"""Gathers each document's pages, in whatever order they come, and writes its file."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Literal
from urllib.parse import quote

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from vlm.batch.rows import Entry, Record
from vlm.batch.scratch import scratch
from vlm.convert import pages
from vlm.convert.folder import FIGURES, Folder
from vlm.convert.markup.blocks import Block, escaped, joined
from vlm.errors import InvalidInput

Format = Literal["markdown", "json"]

SAMPLED = "read on a second, sampled try"


@dataclass(frozen=True)
class Document:
    """What came of one input. `path` is None, and `error` says why, if no file could be made."""

    source: str
    path: Path | None = None
    pages: int = 0
    failed_pages: dict[int, str] = field(default_factory=dict)  # each is marked in the file
    error: str | None = None
    sampled_pages: tuple[int, ...] = ()  # read on a second, sampled try, and so worth checking


class Page(Struct, frozen=True):
    """The part of a stored row that a file is made from."""

    page: int
    error: str | None
    size: tuple[int, int] | None = None
    blocks: list[Block] = []
    sampled: bool | None = None  # None if the row does not say


@dataclass
class _Open:
    """A document that still lacks some pages."""

    source: str
    pages: int
    missing: int
    failed: dict[int, str] = field(default_factory=dict)
    sampled: list[int] = field(default_factory=list)
    error: str | None = None


class Binder:
    """Keeps the pages of unfinished documents on disk, so long ones take no more memory."""

    def __init__(self, folder: Folder, form: Format) -> None:
        self._folder, self._form = folder, form
        self._open: dict[str, _Open] = {}
        self._pages = scratch("name, number, page, primary key (name, number)")

    def close(self) -> None:
        """Frees the pages."""
        self._pages.close()

    def begin(self, name: str, source: str, count: int) -> None:
        """Expects so many pages. Raises InvalidInput if their file could not be written."""
        self._folder.check(self._file(name))
        self._open[name] = _Open(source, count, count)

    def keep_figures(self, entry: Entry, files: Sequence[bytes]) -> None:
        """Writes a page's figures."""
        name = entry.columns["output"]
        try:
            for i, content in enumerate(files, 1):
                path = _figure(name, entry.columns["page"], i)
                self._folder.write(path, [content].__iter__)
        except InvalidInput as error:
            self._open[name].error = str(error)

    def add(self, entry: Entry, record: Record) -> tuple[Document, bool] | None:
        """Takes a stored page. After a document's last, returns it, and whether its file is new."""
        name, page = entry.columns["output"], msgspec.convert(record, Page)
        document = self._open[name]
        self._restore_figures(entry, page)
        self._pages.execute(
            "insert into t values (?, ?, ?)", [name, page.page, msgspec.json.encode(page)]
        )
        if page.error:
            document.failed[page.page] = page.error
        if page.sampled:
            document.sampled.append(page.page)
        document.missing -= 1
        return None if document.missing else self._finish(name)

    def _restore_figures(self, entry: Entry, page: Page) -> None:
        name, count = entry.columns["output"], sum(block.is_figure for block in page.blocks)
        paths = (self._folder.path / _figure(name, page.page, i + 1) for i in range(count))
        if not all(map(Path.exists, paths)):
            try:
                self.keep_figures(entry, pages.crop_figures(pages.draw(entry), page.blocks))
            except InvalidInput as error:
                self._open[name].error = str(error)

    def _finish(self, name: str) -> tuple[Document, bool]:
        done, file = self._open.pop(name), self._file(name)
        spell = _json if self._form == "json" else _markdown
        try:
            if done.error:
                raise InvalidInput(done.error)
            new = self._folder.write(file, lambda: spell(name, done.source, self._in_order(name)))
        except InvalidInput as error:
            return Document(done.source, error=str(error)), True
        finally:
            self._pages.execute("delete from t where name = ?", [name])
        failed, sampled = dict(sorted(done.failed.items())), tuple(sorted(done.sampled))
        return Document(
            done.source, self._folder.path / file, done.pages, failed, None, sampled
        ), new

    def _in_order(self, name: str) -> Iterator[Page]:
        query = "select page from t where name = ? order by number"
        for (page,) in self._pages.execute(query, [name]):
            yield msgspec.json.decode(page, type=Page)

    def _file(self, name: str) -> str:
        return name + (".json" if self._form == "json" else ".md")


def _figure(name: str, page: int, number: int) -> str:
    return f"{name}{FIGURES}/page-{page}-{number}.png"


def linked(name: str, page: Page) -> Iterator[tuple[Block, str | None]]:
    """Yields each block, and a figure's file as seen from its document."""
    count = 0
    for block in page.blocks:
        count += block.is_figure
        file = _figure(PurePosixPath(name).name, page.page, count) if block.is_figure else None
        yield (replace(block, markdown=f"![Figure]({quote(file)})") if file else block), file


def page_markdown(name: str, page: Page) -> str:
    """Returns a page as it stands in the document `name`, or nothing if it is blank."""
    parts = [joined([block for block, _ in linked(name, page)])]
    if page.error:
        state = "is incomplete" if page.blocks else "is missing"
        parts.insert(0, f"> **Page {page.page} {state}:** {escaped(page.error)}")
    if page.sampled:
        parts.insert(0, f"> **Page {page.page} is worth checking:** it was {SAMPLED}")
    if not any(parts):
        return ""
    return "\n\n".join([f"<!-- page {page.page} -->", *filter(None, parts)]) + "\n"


def _markdown(name: str, source: str, stored: Iterator[Page]) -> Iterator[bytes]:
    for i, text in enumerate(filter(None, (page_markdown(name, page) for page in stored))):
        yield b"\n" * bool(i) + text.encode()


def _json(name: str, source: str, stored: Iterator[Page]) -> Iterator[bytes]:
    """One page a line, so that it can be written as they are read."""
    yield b'{"source":%b,"pages":[' % msgspec.json.encode(source)
    for i, page in enumerate(stored):
        width, height = page.size or (None, None)
        blocks = [
            {"kind": block.kind, "text": block.text, "markdown": block.markdown}
            | {"box": page.size and pages.in_pixels(block, page.size), "file": file}
            for block, file in linked(name, page)
        ]
        fields = {"page": page.page, "width": width, "height": height, "error": page.error}
        if page.sampled is not None:
            fields["sampled"] = page.sampled
        yield b"," * bool(i) + b"\n" + msgspec.json.encode(fields | {"blocks": blocks})
    yield b"\n]}\n"
