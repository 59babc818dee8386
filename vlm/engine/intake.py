"""Turns messages into a job that cannot be refused. All validation ends here."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from msgspec.structs import replace

from vlm.engine.media import MediaOpener, Views
from vlm.engine.options import ChatOptions, SamplingDefaults, stop_strings
from vlm.errors import InvalidInput
from vlm.inputs import Prompt, Sampling, SeenMedia
from vlm.processors.base import LazyItem, Processor, Room
from vlm.processors.messages import Conversation, read_messages
from vlm.processors.options import request_media_options
from vlm.processors.prompt import build_prompt, lay_out
from vlm.processors.template import Template
from vlm.validate import validate

_REPLY_TOKENS = 512  # what a video leaves free where the request sets no max_tokens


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
        self._template, self._processor, self.opener = template, processor, opener
        self._defaults, self._max_model_len = defaults, max_model_len

    async def prepare(self, messages: object, given: object, held: Callable[[bytes], bool]) -> Job:
        """Pixels are decoded last, once the prompt is known to fit, and not if they are `held`."""
        options = validate(given, ChatOptions)
        conversation = Conversation(read_messages(messages))
        reply = options.get("max_tokens") or options.get("max_completion_tokens") or _REPLY_TOKENS
        spare = partial(self._spare, conversation, reply)
        views = await self.opener.show(conversation.media, request_media_options(options), spare)
        prompt, sources, trim = await self.opener.aside(partial(self._prompt, conversation, views))
        sampling = self._defaults.resolve(options, self._max_model_len - len(prompt))

        filled = await self.opener.load(views, held)
        prompt = replace(prompt, items=tuple(filled.get(i.digest, i) for i in prompt.items))
        media = [view.seen for part in views for view in views[part]]
        return Job(prompt, sources, sampling, stop_strings(options), trim, media)

    def close(self) -> None:
        self.opener.close()

    def _spare(self, conversation: Conversation, reply: int, views: Views) -> Room:
        """What all else leaves for the videos. They yield at most half of it to the reply."""
        left = self._max_model_len - len(self._prompt(conversation, views)[0])
        return Room(max(left // 2, left - reply - 16 * len(views)), left)

    def _prompt(
        self, conversation: Conversation, views: Views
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
        self.opener.check_fits(views)
        return prompt, sources, str(layout[-1]).endswith(":") and not conversation.continues
