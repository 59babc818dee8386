"""The threads and the memory that pages share while they are read."""

import asyncio
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import TypeVar

from PIL import Image

from vlm import host
from vlm.batch.trial import Trials, marked
from vlm.processors.media.pictures import Picture

Given = TypeVar("Given")
Made = TypeVar("Made")


@dataclass
class Sheet:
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


class Desk:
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
