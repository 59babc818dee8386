"""The rows of a job: an `Entry` goes in, a `Caption` comes out, and a `Record` is stored."""

import hashlib
import json
import os
import re
import unicodedata
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from threading import Lock
from typing import Any, NamedTuple

import msgspec
import numpy as np
from msgspec import Struct
from PIL import Image

from vlm.batch import objects
from vlm.errors import InvalidInput
from vlm.processors.media.policy import MediaPolicy
from vlm.processors.media.sources import Source, has_scheme, is_remote, read

Record = dict[str, Any]  # a row as it is stored: FIELDS, then the carried columns

FIELDS = ("source", "text", "error", "finish_reason", "prompt_tokens", "completion_tokens")
_HALF = "\ud800-\udc7f\udd00-\udfff"  # surrogates, but for those that stand for a name's bytes
_UNUSABLE = re.compile(f"[\0{_HALF}]")


@dataclass(frozen=True)
class Caption:
    """The row of one input. `error` is None unless it failed."""

    source: str
    text: str | None = None
    error: str | None = None
    finish_reason: str | None = None
    prompt_tokens: int = 0
    completion_tokens: int = 0
    columns: Mapping[str, Any] = field(default_factory=dict)  # the manifest's, then the job's own
    parsed: Any = None  # the answer to a `schema`; with `ask`, all the answers by their columns


class Member(Struct, frozen=True):
    """A file inside an uncompressed tar. It is read only if it has to be captioned."""

    shard: str
    offset: int
    size: int


class Download:
    """A remote file that several rows are parts of. Each process fetches it once for them all."""

    def __init__(self, url: str) -> None:
        self.url, self.size, self._lock = url, 0, Lock()
        self._content: Source | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Download, (self.url,)

    def content(self) -> Source:
        """Return the file's bytes. It blocks."""
        with self._lock:
            if self._content is None:
                self._content = fetched(self.url)
            return self._content

    def share(self, rows: int) -> None:
        """Set `size` to each row's part of the memory that it holds."""
        self.size = len(self._content) // rows if isinstance(self._content, bytes) else 0


class Deferred(Struct, frozen=True):
    """Media that are made only once the model has a turn to read them, so never far ahead of it."""

    make: Callable[[], Source]  # it may block


Media = Source | Member | Download | Deferred


class Replaced(NamedTuple):
    """A stored row that an input is to be captioned again for, with its number from 0."""

    number: int
    record: Record


class Entry(Struct, frozen=True):
    """One input. Its paths are absolute, so that any machine with the same mounts can open it."""

    source: str
    media: Media | tuple[Media, ...] = b""  # several go into one prompt
    columns: Mapping[str, Any] = {}  # JSON values
    source_column: str | None = None  # in its manifest, if it comes from one
    error: str | None = None  # why it cannot be captioned, where that is known already
    replaces: Replaced | None = None
    marker: str | None = None  # a file that exists while it is decoded, and so after a crash there
    options: Mapping[str, Any] = {}  # its own request options, which win over the job's

    def failure(self, error: str) -> Caption:
        """Return its error row."""
        return Caption(self.source, error=printable(" ".join(error.split())), columns=self.columns)

    @property
    def path(self) -> str | None:
        """Its path, if it is a local file. Manifests from Windows or a Mac spell it otherwise."""
        return self._path(self.media)

    @property
    def is_at_hand(self) -> bool:
        """Whether `contents` returns without touching a disk or the network."""
        plain = not isinstance(self.media, Member | Download | Deferred | tuple)
        return plain and self.source_column is None and not objects.is_object(self.media)

    @property
    def digest(self) -> str:
        """A short name for its source and options that is fit for a file."""
        name = f"{self.source}{self.options or ''}"
        return hashlib.sha256(name.encode(errors="replace")).hexdigest()[:32]

    @property
    def size(self) -> int:
        """About how many bytes of memory its media hold."""
        return sum(map(_size, self._each))

    def contents(self) -> list[Source]:
        """Return its media as the engine takes them. It blocks, and may raise Unreachable."""
        return [self._path(each) or _content(each) for each in self._each]

    @property
    def _each(self) -> tuple[Media, ...]:
        return self.media if isinstance(self.media, tuple) else (self.media,)

    def _path(self, path: object) -> str | None:
        if not isinstance(path, str) or has_scheme(path) or _UNUSABLE.search(path):
            return None
        if self.source_column is None or os.path.exists(path):  # noqa: PTH110
            return path
        spellings = (unicodedata.normalize(f, path.replace("\\", "/")) for f in ("NFC", "NFD"))
        return next(filter(os.path.exists, spellings), path)


def fetched(source: Source) -> Source:
    """Return the bytes behind the URL of an object or a web page, and any other source as it is."""
    if isinstance(source, str) and objects.is_object(source):
        try:
            return objects.read(source)
        except OSError as error:
            raise InvalidInput(f"cannot read {source!r:.200}: {error.strerror}") from None
    return read(source, MediaPolicy()) if is_remote(source) else source


def _content(media: Media) -> Source:
    if isinstance(media, Download):
        return media.content()
    if isinstance(media, Deferred):
        return media.make()
    if not isinstance(media, Member):
        return fetched(media) if objects.is_object(media) else media
    try:
        with Path(media.shard).open("rb") as file:
            file.seek(media.offset)
            return file.read(media.size)
    except OSError as error:
        raise InvalidInput(f"cannot read {media.shard}: {error.strerror}") from None


def _size(media: Media) -> int:
    if isinstance(media, Image.Image):
        return 4 * media.width * media.height
    if isinstance(media, np.ndarray):
        return media.nbytes
    if isinstance(media, Download):
        return media.size
    return len(media) if isinstance(media, bytes | bytearray | str) else 0


def to_record(row: Caption) -> Record:
    """Return a row as it is stored."""
    record = {name: getattr(row, name) for name in FIELDS}
    return record | {stored_name(name, row.columns): value for name, value in row.columns.items()}


def stored_name(column: str, columns: Mapping[str, Any]) -> str:
    """Return a carried column's name in the output: `text` is `input_text`, as for all FIELDS."""
    if column.lower() in FIELDS:
        while (column := f"input_{column}") in columns:
            pass
    return column


def as_text(value: object) -> str:
    """Return a column's value as text, for a prompt or a cell."""
    if isinstance(value, str):
        return value
    return "" if value is None else json.dumps(value, ensure_ascii=False, default=str)


def settled(value: object) -> str:
    """Return a value in a form that a trip through CSV or Parquet leaves as it is.

    Parquet makes a column's whole numbers floats, and gives all its objects the same keys.
    """
    if isinstance(value, str) and value[:1] in ("[", "{"):
        try:
            value = msgspec.json.decode(value)
        except (msgspec.DecodeError, RecursionError):
            return str(value)
    if isinstance(value, dict):
        return str(sorted((k, settled(v)) for k, v in value.items() if v is not None))
    if isinstance(value, list):
        return str([settled(each) for each in value])
    return as_text(value).removesuffix(".0")


def printable(name: str) -> str:
    """Return a name as valid Unicode. A file's name need not be UTF-8, but every output is."""
    if name.isascii():
        return name
    raw = re.sub(f"[{_HALF}]", "\ufffd", name).encode(errors="surrogateescape")
    return raw.decode(errors="backslashreplace")
