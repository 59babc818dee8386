"""The task of a conversion: has the model read one page, and tries again if that goes wrong."""

import asyncio
import math
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, TypeVar

import msgspec
from PIL import Image

from vlm import host
from vlm.batch.rows import Caption, Deferred, Entry
from vlm.batch.runners.model import Answer, Ask, Model
from vlm.batch.trial import Trials, is_suspect, marked
from vlm.convert import pages, tables
from vlm.convert.markup import READERS
from vlm.convert.markup.blocks import Block
from vlm.processors.media.pictures import Picture
from vlm.processors.syntax.types import PageMarkup, TablePrompts

Given = TypeVar("Given")
Made = TypeVar("Made")

# A run of empty cells is no loop, so it takes 512 tokens of repetition to be one.
_LOOP = {"min_pattern_size": 128, "max_pattern_size": 512, "min_count": 4}
_DEFAULTS = {"temperature": 0, "max_tokens": 8192, "detail": "high", "repetition_detection": _LOOP}
_RETRIES = ({"temperature": 0.3, "seed": 1}, {"temperature": 0.7, "top_p": 0.9, "seed": 2})
_FAULTS = {"length": "it was cut off at {} tokens", "repetition": "the model repeated itself"}


@dataclass(frozen=True)
class PageReader:
    """A `Task` whose row holds the model's text, and in its columns the page's size and blocks.

    The column `figures` holds their PNG files, and is taken out before the row is stored.
    """

    prompt: str
    markup: PageMarkup
    options: Mapping[str, Any]  # the family's, and over those the caller's
    tables: TablePrompts | None = None

    columns = pages.IDENTITY

    @property
    def settings(self) -> dict[str, Any]:
        """What the stored pages were read with."""
        return {"prompt": self.prompt} | {k: v for k, v in self.options.items() if k != "model"}

    async def check(self, model: Model) -> None:
        """Raises InvalidInput for a mistake that would fail every page."""
        await model.check(Ask(self.prompt, options={**_DEFAULTS, **self.options}))

    async def row(self, entry: Entry, model: Model) -> Caption:
        """Returns a page's row. One that still fails keeps what was read of it, with an error."""
        desk = self._desk
        picture = await desk.aside(pages.picture_of, entry)
        async with desk.holding(max(picture.peak, 4 * math.prod(picture.size))):
            sheet = _Sheet(picture, entry.marker and f"{entry.marker}-{entry.columns['page']}")
            if is_suspect(sheet.marker):
                await desk.aside(desk.trials.survive, partial(pages.draw, entry))
            answers, blocks = await self._read(entry.source, sheet, model)
            found = await desk.aside(partial(_columns, blocks), sheet)
        answer = _best(answers)
        fault = _FAULTS.get(answer.finish_reason or "")
        error = fault and f"{fault.format(answer.completion_tokens)}, in {len(answers)} tries"
        counts = answer.prompt_tokens, answer.completion_tokens
        columns = {**entry.columns, **found}
        return Caption(entry.source, answer.text, error, answer.finish_reason, *counts, columns)

    async def _read(
        self, source: str, sheet: "_Sheet", model: Model
    ) -> tuple[list[Answer], list[Block]]:
        """Returns the tries at a page, and its blocks."""
        look = _Look(source, model, self._desk, self.markup, {**_DEFAULTS, **self.options})
        answers = [await look.ask(sheet.drawn, self.prompt)]
        page, retries, apart = sheet.drawn, list(_RETRIES), list[Block]()
        if _failed(answers[0]) and self.tables:
            # A model that takes a table for loose texts goes astray, but may read each part alone.
            apart = await look.read_tables(sheet.drawn(), self.tables)
        if apart:
            page, retries = partial(pages.without, sheet.drawn(), apart), [{}, *retries]
        for changes in retries:
            if _failed(answers[-1]):
                answers.append(await look.ask(page, self.prompt, changes))
        blocks = await look.blocks(_best(answers))
        if self.tables:
            for i, block in enumerate(blocks):
                if tables.is_bare(block):
                    blocks[i] = await look.reread(sheet.drawn(), block, self.tables)
            if not _failed(answers[-1]):
                blocks = await self._desk.aside(tables.with_amounts_paired, blocks)
                blocks = tables.placed(blocks, apart)
        return answers, tables.unread_as_figures(blocks)

    @cached_property
    def _desk(self) -> "_Desk":
        return _Desk()  # made on first use, so in the process that has the model


def _failed(answer: Answer) -> bool:
    return answer.finish_reason in _FAULTS


def _best(answers: Sequence[Answer]) -> Answer:
    """If all tries have failed it is the first, which was greedy and saw the whole page."""
    return answers[0] if _failed(answers[-1]) else answers[-1]


def _columns(blocks: Sequence[Block], sheet: "_Sheet") -> dict[str, Any]:
    image = sheet.drawn()
    figures = pages.crop_figures(image, blocks)
    return {"size": list(image.size), "blocks": msgspec.to_builtins(blocks), "figures": figures}


@dataclass(frozen=True)
class _Look:
    """Asks the model about one page, or parts of it."""

    source: str
    model: Model
    desk: "_Desk"
    markup: PageMarkup
    options: Mapping[str, Any]

    async def ask(
        self, draw: Callable[[], Image.Image], prompt: str, changes: Mapping[str, Any] = {}
    ) -> Answer:
        """Returns the answer about a picture, which is empty if that is blank."""

        def for_model() -> Image.Image:
            if pages.is_blank(image := draw()):
                raise _Blank
            return image

        ask = Ask(prompt, options={**self.options, **changes})
        try:
            (answer,) = await self.model.ask(Entry(self.source, Deferred(for_model)), [ask])
        except _Blank:
            return Answer(finish_reason="stop")
        return answer

    async def blocks(self, answer: Answer) -> list[Block]:
        return await self.desk.aside(READERS[self.markup], answer.text) if answer.text else []

    async def read_tables(self, page: Image.Image, prompts: TablePrompts) -> list[Block]:
        """Returns those of a page's tables that the model can find, and read from a crop."""
        found: list[Block] = []
        for block in await self.blocks(await self.ask(lambda: page, prompts.find)):
            if block.kind == "table" and block.has_area:
                # Its box may end a few rows too soon.
                box = await self.desk.aside(partial(pages.grown, page), block)
                if not any(other.box and tables.overlap(box, other.box) for other in found):
                    found.append(await self.reread(page, Block("table", "", "", box), prompts))
        return [table for table in found if table.text]

    async def reread(self, page: Image.Image, table: Block, prompts: TablePrompts) -> Block:
        """Returns a table as it is read from a crop, if two readings agree and add rows to it.

        One reading is not to be trusted: a few pixels more or less can move amounts to other rows.
        """
        crop = await self.desk.aside(partial(pages.cut_out, page), table)
        readings: list[Block] = []
        for along in prompts.tiles:
            across = math.ceil(along * min(crop.size) / max(crop.size))
            most = min(along * across * prompts.tile**2, self.options.get("max_pixels") or math.inf)
            answer = await self.ask(
                lambda: crop, prompts.read, {"min_pixels": None, "max_pixels": most}
            )
            found = [block for block in await self.blocks(answer) if block.kind == "table"]
            if len(found) == 1 and not _failed(answer):
                if same := next((x for x in readings if tables.agree(x, found[0])), None):
                    return tables.fuller(table, same)
                readings += found
        return table


class _Blank(Exception):
    """Ends the request for a picture that has nothing on it, before the model sees it."""


@dataclass
class _Sheet:
    """A page that is drawn when the model first asks for it, and kept for retries and figures.

    Drawn any sooner, hundreds of pages would take the cores from the first, and the model would
    wait for them all.
    """

    picture: Picture
    marker: str | None
    image: Image.Image | None = None

    def drawn(self) -> Image.Image:
        if self.image is None:
            with marked(self.marker):
                self.image = self.picture.decode()
        return self.image


class _Desk:
    """The threads that open and parse pages, and the memory for those that the model is reading."""

    def __init__(self) -> None:
        self.trials = Trials()
        self._threads = ThreadPoolExecutor(32, "vlm-page")  # opening may wait for a download
        self._room = self._whole = min(host.total_memory() // 8, 8 << 30)
        self._turn, self._freed = asyncio.Lock(), asyncio.Event()

    async def aside(self, work: Callable[[Given], Made], given: Given) -> Made:
        return await asyncio.get_running_loop().run_in_executor(self._threads, work, given)

    @asynccontextmanager
    async def holding(self, size: int) -> AsyncIterator[None]:
        """Waits, in turn, until there is room for a page of so many bytes."""
        needed = min(size, self._whole)
        async with self._turn:
            while self._room < needed:
                self._freed.clear()
                await self._freed.wait()
            self._room -= needed
        try:
            yield
        finally:
            self._room += needed
            self._freed.set()
