"""Turns messages into a job that cannot be refused. All validation ends here."""

import asyncio
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TypeVar

from msgspec.structs import replace

from vlm.engine.media import MediaOpener, blaming
from vlm.engine.options import ChatOptions, SamplingDefaults, stop_strings
from vlm.errors import InvalidInput
from vlm.inputs import MediaItem, Prompt, Sampling, SeenMedia
from vlm.processors.base import LazyItem, Processor, Run, View
from vlm.processors.messages import MediaPart, Message, read_messages
from vlm.processors.options import MediaOptions
from vlm.processors.prompt import build_prompt, lay_out
from vlm.processors.template import Template
from vlm.validate import validate

Result = TypeVar("Result")


@dataclass(frozen=True)
class Job:
    prompt: Prompt  # its items have data, unless the worker was thought to hold it
    sources: list[LazyItem]  # one for each item
    sampling: Sampling
    stops: list[str]
    trim: bool  # the prompt ends just before a space, which the reply should not start with
    media: list[SeenMedia]


class Intake:
    def __init__(
        self,
        template: Template,
        processor: Processor,
        opener: MediaOpener,
        defaults: SamplingDefaults,
        max_model_len: int,
    ) -> None:
        self._template, self._processor, self._opener = template, processor, opener
        self._defaults, self._max_model_len = defaults, max_model_len
        self._pool = ThreadPoolExecutor(min(8, max(2, os.cpu_count() or 1)), "vlm-media")

    async def prepare(self, messages: object, given: object, held: Callable[[bytes], bool]) -> Job:
        """Pixels are decoded last, once the prompt is known to fit, and not if they are `held`."""
        options = validate(given, ChatOptions)
        conversation, shared = read_messages(messages), _media_options(options)
        parts = [part for m in conversation for part in m.parts if isinstance(part, MediaPart)]
        opened = await asyncio.gather(*(self._aside(self._opener.open, p, shared) for p in parts))
        views = dict(zip(parts, opened, strict=True))
        prompt, sources, trim = await self._aside(self._prompt, conversation, views)
        sampling = self._defaults.resolve(options, self._max_model_len - len(prompt))

        owners = {
            piece.source.item.digest: (part, piece.source)
            for part in parts
            for view in views[part]
            for piece in view.layout
            if isinstance(piece, Run) and not held(piece.source.item.digest)
        }
        loaded = await asyncio.gather(*(self._aside(_load, *owner) for owner in owners.values()))
        filled = {item.digest: item for item in loaded}
        prompt = replace(prompt, items=tuple(filled.get(i.digest, i) for i in prompt.items))
        media = [view.seen for part in parts for view in views[part]]
        return Job(prompt, sources, sampling, stop_strings(options), trim, media)

    def close(self) -> None:
        self._pool.shutdown(wait=False)

    def _prompt(
        self, conversation: list[Message], views: dict[MediaPart, list[View]]
    ) -> tuple[Prompt, list[LazyItem], bool]:
        layout = lay_out(conversation, views, self._template, self._processor)
        prompt, sources = build_prompt(layout, self._template)
        if len(prompt) >= self._max_model_len:
            media = sum(item.tokens for item in prompt.items)
            share = f" ({media} for media; max_pixels or detail can lower that)" if media else ""
            raise InvalidInput(
                f"the prompt has {len(prompt)} tokens{share}, but the context holds "
                f"{self._max_model_len}, the reply included",
                "messages",
            )
        for part, its_views in views.items():
            self._opener.check_fits(part, its_views)
        return prompt, sources, str(layout[-1]).endswith(":")

    def _aside(self, work: Callable[..., Result], *arguments: object) -> "asyncio.Future[Result]":
        return asyncio.get_running_loop().run_in_executor(self._pool, work, *arguments)


def _media_options(options: ChatOptions) -> MediaOptions:
    nested = validate(options.get("mm_processor_kwargs", {}), MediaOptions, "mm_processor_kwargs")
    plain = {name: value for name, value in options.items() if name in MediaOptions.__annotations__}
    return nested | validate(plain, MediaOptions)


def _load(part: MediaPart, source: LazyItem) -> MediaItem:
    with blaming(part):
        return replace(source.item, data=source.load())
