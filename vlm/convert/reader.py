"""The task of a conversion: has the model read one page, and tries again if that goes wrong."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import msgspec

from vlm.batch.rows import Caption, Entry
from vlm.batch.runners.model import Answer, Ask, Model
from vlm.batch.trial import is_suspect
from vlm.convert import pages, tables
from vlm.convert.amounts import with_amounts_paired
from vlm.convert.desk import Desk, Sheet
from vlm.convert.look import FAULTS, Look, failed
from vlm.convert.markup.blocks import Block
from vlm.processors.syntax.types import PageMarkup, TablePrompts

# A run of empty cells is no loop, so it takes 512 tokens of repetition to be one.
_LOOP = {"min_pattern_size": 128, "max_pattern_size": 512, "min_count": 4}
_DEFAULTS = {"temperature": 0, "max_tokens": 8192, "detail": "high", "repetition_detection": _LOOP}
_RETRIES = ({"temperature": 0.3, "seed": 1}, {"temperature": 0.7, "top_p": 0.9, "seed": 2})


@dataclass(frozen=True)
class PageReader:
    """A `Task` whose row holds the model's text, and in its columns the page's size and blocks.

    The column `sampled` says that the text is from a sampled retry, and so is less to be trusted.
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
            sheet = Sheet(picture, entry.marker and f"{entry.marker}-{entry.columns['page']}")
            if is_suspect(sheet.marker):
                await desk.aside(desk.trials.survive, partial(pages.draw, entry))
            look = Look(entry.source, model, desk, self.markup, {**_DEFAULTS, **self.options})
            tries = await self._try(look, sheet)
            found = await desk.aside(
                partial(_columns, await self._blocks(look, sheet, tries)), sheet
            )
        answer = tries.best
        fault = FAULTS.get(answer.finish_reason or "")
        error = fault and f"{fault.format(answer.completion_tokens)}, in {len(tries.answers)} tries"
        counts = answer.prompt_tokens, answer.completion_tokens
        columns = {**entry.columns, **found, "sampled": tries.sampled}
        return Caption(entry.source, answer.text, error, answer.finish_reason, *counts, columns)

    async def _try(self, look: Look, sheet: Sheet) -> "_Tries":
        answers = [await look.ask(sheet.drawn, self.prompt)]
        page, retries, apart = sheet.drawn, list(_RETRIES), list[Block]()
        if not failed(answers[0]):
            return _Tries(answers, apart)
        if self.tables:
            # A model that takes a table for loose texts goes astray, but may read each part alone.
            apart = await look.read_tables(sheet.drawn(), self.tables)
        if apart:
            page, retries = partial(pages.without, sheet.drawn(), apart), [{}, *retries]
        for changes in retries:
            answers.append(await look.ask(page, self.prompt, changes))
            if not failed(answers[-1]):
                return _Tries(answers, apart, sampled=changes in _RETRIES)
        return _Tries(answers, apart)

    async def _blocks(self, look: Look, sheet: Sheet, tries: "_Tries") -> list[Block]:
        blocks, apart = await look.blocks(tries.best), tries.apart
        if failed(tries.best):
            apart = tables.not_among(apart, blocks)
        elif apart:
            apart = apart + tables.hidden_prose(await look.blocks(tries.answers[0]), apart, blocks)
        if self.tables:
            blocks = [block for block in blocks if not tables.repeats(block, apart)]
            blocks = await look.with_rows(sheet.drawn(), blocks, self.tables)
            in_place = [block for block in blocks if block.kind == "table"]
            apart = [block for block in apart if not tables.repeats(block, in_place)]
            if not failed(tries.best):
                blocks = await self._desk.aside(with_amounts_paired, blocks)
        return tables.unread_as_figures(tables.placed(blocks, apart))

    @cached_property
    def _desk(self) -> Desk:
        return Desk()  # made on first use, so in the process that has the model


@dataclass(frozen=True)
class _Tries:
    """The tries at a page, up to the first that did not fail."""

    answers: list[Answer]
    apart: list[Block]  # the tables that were read alone, and painted out for all but the first
    sampled: bool = False

    @property
    def best(self) -> Answer:
        """If all have failed it is the first, which was greedy and saw the whole page."""
        return self.answers[0] if failed(self.answers[-1]) else self.answers[-1]


def _columns(blocks: Sequence[Block], sheet: Sheet) -> dict[str, Any]:
    image = sheet.drawn()
    figures = pages.crop_figures(image, blocks)
    return {"size": list(image.size), "blocks": msgspec.to_builtins(blocks), "figures": figures}
