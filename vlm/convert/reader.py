"""The task of a conversion: has the model read one page, and tries again if that goes wrong."""

import asyncio
import math
from collections.abc import AsyncIterator, Callable, Mapping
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
from vlm.convert import pages
from vlm.convert.markup import READERS
from vlm.processors.media.pictures import Picture
from vlm.processors.syntax.types import PageMarkup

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

    columns = pages.IDENTITY

    @property
    def settings(self) -> dict[str, Any]:
        """What the stored pages were read with."""
        return {"prompt": self.prompt} | {k: v for k, v in self.options.items() if k != "model"}

    async def check(self, model: Model) -> None:
        """Raises InvalidInput for a mistake that would fail every page."""
        await model.check(self._ask({}))

    async def row(self, entry: Entry, model: Model) -> Caption:
        """Returns a page's row. One that still fails keeps what was read of it, with an error."""
        desk = self._desk
        picture = await desk.aside(pages.picture_of, entry)
        async with desk.holding(max(picture.peak, 4 * math.prod(picture.size))):
            sheet = _Sheet(picture, entry.marker and f"{entry.marker}-{entry.columns['page']}")
            if is_suspect(sheet.marker):
                await desk.aside(desk.trials.survive, partial(pages.draw, entry))
            try:
                answer = await self._read(Entry(entry.source, Deferred(sheet.for_model)), model)
            except _Blank:
                answer = Answer(finish_reason="stop")
            found = await desk.aside(partial(self._parse, answer.text), sheet)
        fault = _FAULTS.get(answer.finish_reason or "")
        error = fault and f"{fault.format(answer.completion_tokens)}, in {len(_RETRIES) + 1} tries"
        counts = answer.prompt_tokens, answer.completion_tokens
        columns = {**entry.columns, **found}
        return Caption(entry.source, answer.text, error, answer.finish_reason, *counts, columns)

    async def _read(self, page: Entry, model: Model) -> Answer:
        answers = []
        for changes in ({}, *_RETRIES):
            answers += await model.ask(page, [self._ask(changes)])
            if answers[-1].finish_reason not in _FAULTS:
                return answers[-1]
        return answers[0]  # the others were sampled, and may have more mistakes

    def _ask(self, changes: Mapping[str, Any]) -> Ask:
        return Ask(self.prompt, options={**_DEFAULTS, **self.options, **changes})

    def _parse(self, text: str, sheet: "_Sheet") -> dict[str, Any]:
        blocks, image = READERS[self.markup](text) if text else [], sheet.drawn()
        figures = pages.crop_figures(image, blocks)
        return {"size": list(image.size), "blocks": msgspec.to_builtins(blocks), "figures": figures}

    @cached_property
    def _desk(self) -> "_Desk":
        return _Desk()  # made on first use, so in the process that has the model


class _Blank(Exception):
    """Ends the request for a page that has nothing on it, before the model sees it."""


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

    def for_model(self) -> Image.Image:
        if pages.is_blank(self.drawn()):
            raise _Blank
        return self.drawn()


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
