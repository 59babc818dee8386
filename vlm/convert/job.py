"""A conversion: split the inputs into pages, read those not yet stored, and write the files."""

import logging
import os
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import ExitStack, closing, suppress
from dataclasses import fields
from dataclasses import replace as replace_fields
from itertools import chain, islice, repeat
from pathlib import Path
from typing import Annotated, Any

from msgspec import Meta
from msgspec.structs import replace

from vlm.batch.files import writing
from vlm.batch.progress import Progress
from vlm.batch.rows import Caption, Entry, Record, to_record
from vlm.batch.runners.engine import chosen_model
from vlm.batch.runners.model import Workers
from vlm.batch.sources.kinds import extension
from vlm.batch.sources.listing import Input, Inputs, Listing, as_iterable, home_of, local_name
from vlm.batch.sources.manifests import Reading
from vlm.batch.store.store import Destination, Store
from vlm.config import EngineConfig
from vlm.convert import pages
from vlm.convert.binder import SAMPLED, Binder, Document, Format
from vlm.convert.folder import FIGURES, STATE, Folder
from vlm.convert.markup import doctags
from vlm.convert.reader import PageReader
from vlm.convert.report import PageReport
from vlm.engine import hub
from vlm.engine.request.decode import read_options
from vlm.engine.request.options import EmbedOptions, SamplingOptions
from vlm.errors import InvalidInput, VLMError
from vlm.models.registry import family_of
from vlm.processors.media.formats import DEMUXERS
from vlm.processors.media.sources import has_scheme
from vlm.processors.prompt.tokenizer_files import open_tokenizer
from vlm.processors.syntax.types import GENERIC_PAGES, PageSyntax
from vlm.validate import validate

log = logging.getLogger("vlm")

_CLIPS = {name for names in DEMUXERS.values() for name in names.split()}
_NAMED = 20  # failures in the summary, and as many sampled pages; the files mark them all


class ConvertOptions(EmbedOptions, SamplingOptions, total=False):
    """The keywords of `VLM.convert`."""

    format: Format
    prompt: str | None  # in place of the family's; the answer must be in the family's markup
    max_tokens: Annotated[int, Meta(ge=1, le=2**31)] | None
    overwrite: bool
    retry_errors: bool
    limit: Annotated[int, Meta(ge=0, le=2**62)] | None
    report: Any  # a path
    progress: bool
    column: str | None
    header: Annotated[int, Meta(ge=0, le=2**62)] | None
    quotes: bool | None
    encoding: str | None


class ConvertJob:
    """One run of `vlm convert`, from its options to its summary."""

    def __init__(
        self,
        inputs: Inputs,
        output: str | os.PathLike[str],
        given: Mapping[str, Any],
        on_document: Callable[[int, Document], object] = lambda place, document: None,
    ) -> None:
        """Raises InvalidInput for a mistake in the options. It reads no input yet.

        `on_document` is told of each as it ends, with its place among the inputs.
        """
        options: dict[str, Any] = dict(validate(given, ConvertOptions))
        self._inputs, self._output = as_iterable(inputs), _path(output, "output")
        if self._output.exists() and not self._output.is_dir():
            raise InvalidInput(f"the output {self._output} is not a folder", "output")
        self._reading = Reading(**{f.name: options.pop(f.name, None) for f in fields(Reading)})
        self._format, self._prompt = options.pop("format", "markdown"), options.pop("prompt", None)
        self._limit, self._show = options.pop("limit", None), options.pop("progress", False)
        self._report_path = (page := options.pop("report", None)) and _path(page, "report")
        redo = {name: options.pop(name, False) for name in ("overwrite", "retry_errors")}
        self._to = Destination(self._output / STATE / "pages.jsonl", **redo)
        self._media = read_options(options).media
        self._options = {name: value for name, value in options.items() if name != "pages"}
        self._progress, self._counts = Progress("read", "pages"), Counter[str]()
        self._on_document = on_document
        self._places: dict[str, int] = {}  # of the unfinished documents, by their names
        self._failures: list[str] = []
        self._doubts: list[str] = []
        self._textless = self._sampled = 0  # pages

    @property
    def failed(self) -> bool:
        """Whether any document or page has failed, in this run or an earlier one."""
        return bool(self._failures)

    def run(self, workers: Workers, config: EngineConfig) -> Generator[Caption, None, None]:
        """Yields each new page's row, once it is stored. All refusals come first.

        `config` is that of the workers' engines, unless they are a server.
        """
        inputs, listing = iter(self._inputs), Listing(self._reading)
        first = list(islice(inputs, 1))
        listed = self._inputs if isinstance(self._inputs, list | tuple) else None
        listing.check(listed or (), "convert")
        model = workers.model(self._options.get("model"))
        reader = self._reader(_page_syntax(workers, config))
        with ExitStack() as stack:
            self._report = None
            if page := self._report_path:
                with writing(page):
                    self._report = PageReport(page, self._to.overwrite)
            self._store = store = Store(self._to, ".", stack)
            store.open(reader, {}, *model)
            stack.enter_context(writing(self._output))
            folder = Folder(self._output, _root(listed or first))
            self._folder = stack.enter_context(closing(folder))
            self._binder = stack.enter_context(closing(Binder(folder, self._format)))
            listing = Listing(self._reading)
            undone = self._undone(self._documents(listing, chain(first, inputs), self._counts))
            try:
                with closing(self._progress):
                    yield from self._read(undone, workers, reader, listed)
            except BaseException:
                with suppress(VLMError):  # what stopped the job is what to tell
                    store.finish(complete=False)
                    self._summarize(listing, reader, complete=False)
                raise
            store.finish(complete=True)
            self._summarize(listing, reader, complete=True)

    def _reader(self, syntax: PageSyntax) -> PageReader:
        if syntax.markup == "doctags":
            doctags.require()
        options = {**syntax.options, **self._options}
        if self._prompt is not None:  # it may ask for something other than the page's tables
            return PageReader(self._prompt, syntax.markup, options)
        return PageReader(syntax.prompt, syntax.markup, options, syntax.tables)

    def _read(
        self,
        undone: Iterator[Entry],
        workers: Workers,
        reader: PageReader,
        listed: Iterable[Input] | None,
    ) -> Iterator[Caption]:
        if (first := next(undone, None)) is not None:  # else the model need not be loaded
            read = workers.start(reader, in_order=False)  # or a kill would lose those that wait
            self._progress.start(self._show, self._counted(listed) if listed else None)
            with closing(read(chain([first], undone))) as rows:
                for entry, row in rows:
                    columns = dict(row.columns)
                    self._binder.keep_figures(entry, columns.pop("figures", ()))
                    row = self._store.write(entry, replace_fields(row, columns=columns))
                    self._progress.add(row)
                    self._add(entry, to_record(row))
                    yield row

    def _documents(
        self, listing: Listing, inputs: Iterable[Input], counts: Counter[str]
    ) -> Iterator[Entry]:
        """Leaves out videos and recordings, and the figures that an earlier run cut out."""
        output = self._output.resolve()

        def wanted(entry: Entry) -> bool:
            folder = Path(entry.path or "").parent
            if folder.name.endswith(FIGURES) and folder.resolve().is_relative_to(output):
                return False
            clip = not entry.error and extension(entry.source).lstrip(".") in _CLIPS
            counts["videos and recordings passed over"] += clip
            return not clip

        return islice(filter(wanted, listing.entries(inputs)), self._limit)

    def _undone(self, documents: Iterator[Entry]) -> Iterator[Entry]:
        for place, document in enumerate(documents):
            try:
                if document.error:
                    raise InvalidInput(document.error)
                entries = pages.split(document, self._media)
                if (name := self._folder.claim(entries[0])) is None:
                    self._counts["listed twice"] += 1
                    continue
                self._binder.begin(name, document.source, len(entries))
            except InvalidInput as error:
                self._finish(place, Document(document.source, error=str(error)), new=True)
                continue
            self._places[name] = place
            for entry in entries:
                entry = replace(entry, columns={**entry.columns, "output": name})
                if isinstance(found := self._store.sort(entry), Entry):
                    yield found
                else:
                    self._progress.skip(bool(found["error"]))
                    self._add(entry, found)

    def _counted(self, inputs: Iterable[Input]) -> Iterator[Entry]:
        """The pages, for the progress bar. It has no total if that would take downloads."""
        for document in self._documents(Listing(self._reading), inputs, Counter()):
            if has_scheme(document.source):
                raise VLMError("a download")
            with suppress(InvalidInput):
                yield from repeat(document, pages.count(document, self._media))

    def _add(self, entry: Entry, record: Record) -> None:
        if not (record["error"] or any(block["text"] for block in record["blocks"])):
            self._textless += 1
        if self._report:
            self._report.add_page(entry, record)
        if finished := self._binder.add(entry, record):
            self._finish(self._places.pop(entry.columns["output"]), *finished)

    def _finish(self, place: int, document: Document, new: bool) -> None:
        self._counts["failed" if document.error else "written" if new else "unchanged"] += 1
        problems = [f"page {n}: {error}" for n, error in document.failed_pages.items()]
        for problem in [document.error] if document.error else problems:
            if len(self._failures) < _NAMED:
                self._failures.append(f"{document.source[:200]!r}: {problem}")
        self._sampled += len(document.sampled_pages)
        for n in document.sampled_pages[: _NAMED - len(self._doubts)]:
            self._doubts.append(
                f"{document.source[:200]!r}: page {n}: {SAMPLED}, and worth checking"
            )
        if document.error and self._report:
            self._report.add(Entry(""), {"source": document.source, "error": document.error})
        self._on_document(place, document)

    def _summarize(self, listing: Listing, reader: PageReader, complete: bool) -> None:
        counts, progress = self._counts.copy(), self._progress
        failed = counts["failed"] + progress.failed + progress.failed_earlier
        files = f"{counts.pop('written', 0):,} written to {self._output}"
        files += "".join(f", {count:,} {what}" for what, count in counts.items() if count)
        kinds = {"blank or only pictures": self._textless, SAMPLED: self._sampled}
        notes = [f"{count:,} {what}" for what, count in kinds.items() if count]
        summary = f"documents: {files}; pages: {progress.summary(notes + listing.summary())}"
        if not complete:
            summary = f"stopped early: {summary}; the same command resumes"
        for line in self._doubts + self._failures:
            log.warning("%s", line)
        log.info("%s", summary)
        if self._report:
            with writing(self._report.path):
                self._report.write(summary, reader.prompt, failed)


def _page_syntax(workers: Workers, config: EngineConfig) -> PageSyntax:
    """Returns how the workers' model reads a page, without loading it."""
    from vlm.batch.runners.server import ServerWorkers

    if isinstance(workers, ServerWorkers):
        return workers.page_syntax()
    checkpoint = hub.find(chosen_model(config), config.revision)
    syntax = family_of(checkpoint).syntax.pages
    fits = not syntax.sign or open_tokenizer(checkpoint).token_to_id(syntax.sign) is not None
    return syntax if fits else GENERIC_PAGES


def _root(inputs: Iterable[Input]) -> str:
    """Returns the deepest folder that holds all the local inputs."""
    homes = [os.path.realpath(home_of(each)) for each in inputs if local_name(each) is not None]
    return os.path.commonpath(homes or [str(Path.cwd())])


def _path(given: object, name: str) -> Path:
    if not isinstance(given, str | os.PathLike) or not os.fspath(given):
        raise InvalidInput(f"{name} must be a path", name)
    return Path(given).expanduser()
