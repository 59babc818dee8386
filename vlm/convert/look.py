"""The requests about one page: for all of it, for its tables' places, and for a table alone."""

import logging
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from PIL import Image

from vlm.batch.rows import Deferred, Entry
from vlm.batch.runners.model import Answer, Ask, Model
from vlm.convert import boxes, pages, tables
from vlm.convert.desk import Desk
from vlm.convert.markup import READERS
from vlm.convert.markup.blocks import Block
from vlm.errors import InvalidInput
from vlm.processors.syntax.types import PageMarkup, TablePrompts

log = logging.getLogger("vlm")

FAULTS = {"length": "it was cut off at {} tokens", "repetition": "the model repeated itself"}


def failed(answer: Answer) -> bool:
    """Whether it was cut off, or repeated itself."""
    return answer.finish_reason in FAULTS


@dataclass(frozen=True)
class Look:
    """Asks the model about one page, or parts of it."""

    source: str
    model: Model
    desk: Desk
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
        """Returns the blocks of an answer."""
        return await self.desk.aside(READERS[self.markup], answer.text) if answer.text else []

    async def read_tables(self, page: Image.Image, prompts: TablePrompts) -> list[Block]:
        """Returns those of a page's tables that the model can find, and read from a crop."""
        found: list[Block] = []
        for block in await self.blocks(await self._about_tables(page, prompts.find, {})):
            if block.kind == "table" and block.has_area:
                # Its box may end a few rows too soon.
                box = await self.desk.aside(partial(pages.grown, page), block)
                if not any(boxes.overlap(box, boxes.of(other)) for other in found):
                    found.append(await self._reread(page, Block("table", "", "", box), prompts))
        return [table for table in found if table.text]

    async def with_rows(
        self, page: Image.Image, blocks: Sequence[Block], prompts: TablePrompts
    ) -> list[Block]:
        """Returns the blocks with each table that has no rows read from a crop, once per place."""
        whole, read = list[Block](), list[Block]()
        for block in blocks:
            if not tables.is_bare(block):
                whole.append(block)
            elif not tables.repeats(block, read):
                read.append(await self._reread(page, block, prompts))
                whole.append(read[-1])
        return whole

    async def _reread(self, page: Image.Image, table: Block, prompts: TablePrompts) -> Block:
        """Returns a table as it is read from a crop, if two readings agree and add rows to it.

        One reading is not to be trusted: a few pixels more or less can move amounts to other rows.
        """
        crop = await self.desk.aside(partial(pages.cut_out, page), table)
        sizes, readings = self._sizes(crop, prompts), list[Block]()
        for most in sizes if len(sizes) > 1 else ():
            size = {"min_pixels": None, "max_pixels": most}
            answer = await self._about_tables(crop, prompts.read, size)
            found = [block for block in await self.blocks(answer) if block.kind == "table"]
            if len(found) == 1 and not failed(answer):
                if same := next((x for x in readings if tables.agree(x, found[0])), None):
                    return tables.fuller(table, same)
                readings += found
        return table

    def _sizes(self, crop: Image.Image, prompts: TablePrompts) -> list[int]:
        """Returns the pixels of each reading. No two are equal, as those would always agree."""
        low = self.options.get("detail") == "low"
        limit = prompts.tile**2 if low else self.options.get("max_pixels") or math.inf
        areas = [
            along * math.ceil(along * min(crop.size) / max(crop.size)) * prompts.tile**2
            for along in range(1, max(prompts.tiles) + 1)
        ]
        fitting = [area for area in areas if area <= limit]
        return list(dict.fromkeys(area for along in prompts.tiles for area in fitting[:along][-1:]))

    async def _about_tables(
        self, image: Image.Image, prompt: str, changes: Mapping[str, Any]
    ) -> Answer:
        """A refusal is an empty answer, since it must not cost the rest of the page."""
        try:
            return await self.ask(lambda: image, prompt, changes)
        except InvalidInput as error:
            log.warning("%r: a request about a table was refused: %s", self.source[:200], error)
            return Answer()


class _Blank(Exception):
    """Ends the request for a picture that has nothing on it, before the model sees it."""
