"""Checks a request against one model, and turns it into a job that cannot be refused."""

import asyncio
import json
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial

from msgspec.structs import replace

from vlm.engine.adapters import adapter_number
from vlm.engine.grammar.check import check_grammar
from vlm.engine.grammar.reply import answer_form, write_grammar
from vlm.engine.reply.chat_format import ChatFormat
from vlm.engine.reply.parser import ReplyFormat
from vlm.engine.reply.tools import Toolbox
from vlm.engine.request.budget import Built, Parts, Views
from vlm.engine.request.decode import ChatRequest
from vlm.engine.request.media import MediaOpener
from vlm.engine.request.options import Repetition
from vlm.engine.request.raw import RawPrompts
from vlm.engine.request.sampling import SamplingDefaults
from vlm.engine.request.sections import Sections
from vlm.engine.request.truncation import truncated
from vlm.errors import InvalidInput, TooLong
from vlm.inputs import MediaItem, Prompt, Sampling, SeenMedia, ThinkingBudget
from vlm.processors.base import Processor, digest_of
from vlm.processors.messages import Conversation
from vlm.processors.prompt.layout import build_prompt, lay_out
from vlm.processors.prompt.template import Template
from vlm.processors.syntax.types import Boxes
from vlm.wire import Ready

_REPLY_TOKENS = 512  # what media leaves free where the request sets no max_tokens
_SLICE = 32_768  # characters that are counted at a time, in a text that may be far too long

# Takes what builds the prompt, with the data that has been decoded so far
Offer = Callable[[Callable[[], Prompt]], None]


@dataclass(frozen=True)
class Job:
    """A validated request: what the worker runs, and how its tokens become replies."""

    prompt: Prompt  # its items have data, unless the worker was thought to hold it
    reload: Callable[[], Awaitable[Prompt]]  # gives the prompt with data in every item
    sampling: Sampling
    replies: int
    stops: list[str]
    trim: bool  # the prompt ends just before a space, which the reply should not start with
    form: ReplyFormat
    repetition: Repetition | None
    coordinates: Boxes | None  # set where regions are wanted
    media: list[SeenMedia]
    limits: Ready  # those that it was checked against
    began: float
    priority: int = 0
    stop_ids: frozenset[int] = frozenset()  # the caller's own, of those in `sampling`
    keep_stop: bool = False  # the text ends with the string or token that stopped it
    keep_special: bool = False  # the text shows special tokens
    truncated: int = 0  # messages that were left out
    ignored: tuple[str, ...] = ()  # the names of hints that this model cannot follow
    prefilled: int = 0  # tokens of its start that were computed ahead of it
    cached_before: int = 0  # those that were in the prefix cache before that

    def cached(self, hit: int) -> int:
        """The tokens of a prefix hit that are not the job's own work."""
        return min(hit, max(hit - self.prefilled, self.cached_before))

    @property
    def media_bytes(self) -> int:
        """The size of the decoded media that it holds."""
        return sum(item.data.nbytes for item in self.prompt.items if item.data is not None)


@dataclass(frozen=True)
class Draft:
    """A request whose prompt is built, and of whose media only the headers have been read."""

    request: ChatRequest
    adapter: int
    conversation: Conversation
    tools: Toolbox | None
    views: Views
    prompt: Prompt
    ending: str  # the prompt's text, from its last media on

    @property
    def media(self) -> list[SeenMedia]:
        """What the model is shown for each picture, page, video and recording."""
        return [view.seen for views in self.views.values() for view in views]


@dataclass(frozen=True)
class Intake:
    """The steps from a request to a job, with all that they need of one loaded model."""

    template: Template
    processor: Processor
    opener: MediaOpener
    defaults: SamplingDefaults
    chat_format: ChatFormat
    limits: Ready
    models: tuple[str, ...]  # as `model_names` gives them
    raw: RawPrompts

    async def draft(self, request: ChatRequest, bounded: bool = True) -> Draft:
        """Builds the prompt. Unless `bounded`, it may be somewhat too long for the context."""
        context = self.limits.max_model_len
        if (given := request.prompt) is not None:
            adapter = adapter_number(self.models, request.model)
            build = partial(self.raw.build, given, request.add_special_tokens, context)
            prompt = build() if len(given) < 1000 else await self.opener.aside(build)
            return Draft(request, adapter, Conversation([], continues=True), None, {}, prompt, "")
        if request.truncation == "disabled":
            return await self._draft_chat(request, bounded)
        longest = context - min(request.max_tokens or _REPLY_TOKENS, context // 2)
        return await truncated(
            request.messages,
            lambda kept: self._draft_chat(replace(request, messages=kept), bounded),
            lambda draft: len(draft.prompt) <= longest,
        )

    async def _draft_chat(self, request: ChatRequest, bounded: bool) -> Draft:
        messages, context = request.messages, self.limits.max_model_len
        adapter = adapter_number(self.models, request.model)
        if len(messages) > context:
            raise TooLong(
                f"there are {len(messages)} messages, but the context holds {context} tokens"
            )
        tools = self.chat_format.tools(request)
        conversation = self.chat_format.conversation(request, tools)
        parts = await self.opener.open(conversation.media, request.media)
        reply, build = request.max_tokens or _REPLY_TOKENS, partial(self._prompt, conversation)
        fit = partial(self.opener.budget.fit, parts, reply, build, bounded)
        views, built = fit() if _is_brief(conversation, parts) else await self.opener.aside(fit)
        if pruned := await self.opener.prune(parts, views, request.cache_salt):
            views, built = pruned, await self.opener.aside(partial(build, pruned))
        adapter = adapter or self.processor.adapter({item.modality for item in built[0].items})
        return Draft(request, adapter, conversation, tools, views, *built)

    async def prepare(
        self, request: ChatRequest, held: Callable[[bytes], bool], offer: Offer | None = None
    ) -> Job:
        """Builds the job. Media is decoded last, once the request is good, and not if `held`.

        With `offer`, long videos are cut into sections, and it is told as their frames come.
        """
        began = time.monotonic()
        return await self.job(request, await self.draft(request), held, began, offer)

    async def job(
        self,
        request: ChatRequest,
        draft: Draft,
        held: Callable[[bytes], bool],
        began: float,
        offer: Offer | None = None,
    ) -> Job:
        """Builds the job from the request's draft, whose media is open already."""
        if (token := int(draft.prompt.token_ids.max())) >= self.limits.vocab_size:
            problem = f"the tokenizer has {self.raw.text([token])}, but the model has no row for it"
            raise InvalidInput(problem, "messages" if request.prompt is None else "prompt")
        room = self.limits.max_model_len - len(draft.prompt)
        sampling = self.defaults.resolve(request.sampling, min(request.max_tokens or room, room))
        if request.grounding and not any(each.size for each in draft.media):
            raise InvalidInput("grounding needs a picture or a video in messages", "grounding")
        spaced = draft.ending.endswith(":") or self.chat_format.adds_space
        trim = spaced and not draft.conversation.continues
        form, grammar = await self._form(draft, trim)
        settings = self.chat_format.settings(request)
        if grammar:  # the ban could leave it no token
            sampling = replace(sampling, ngram_ban=None)
        budget = _budget(settings.thinking_budget, form, sampling.max_tokens)
        sources = (each for views in draft.views.values() for x in views for each in x.sources)
        sections = Sections(draft.prompt, (x.item.digest for x in sources if offer and x.stream))
        if not sections or sampling.prompt_logprobs is not None:  # which takes no prefix hit
            offer = None
        return Job(
            prompt=await self._with_media(draft, sections, held, offer),
            reload=partial(self._with_media, draft, sections, lambda _: False, None),
            sampling=replace(sampling, grammar=grammar, thinking_budget=budget),
            replies=request.n,
            stops=request.stop,
            trim=trim,
            form=form,
            ignored=tuple(settings.unused),
            repetition=request.repetition_detection,
            coordinates=self.chat_format.syntax.boxes if request.grounding else None,
            media=draft.media,
            limits=self.limits,
            began=began,
            priority=request.priority,
            stop_ids=frozenset(request.sampling.get("stop_token_ids") or ()),
            keep_stop=request.include_stop_str_in_output,
            keep_special=not request.skip_special_tokens,
            truncated=len(request.messages) - len(draft.request.messages),
        )

    def close(self) -> None:
        """Stops the threads and the process that open media."""
        self.opener.close()

    async def _with_media(
        self, draft: Draft, sections: Sections, held: Callable[[bytes], bool], offer: Offer | None
    ) -> Prompt:
        salt = _salt(draft.adapter, draft.request.cache_salt)

        def is_held(digest: bytes) -> bool:
            return all(held(_salted(each, salt)) for each in sections.digests(digest))

        def prompt(filled: dict[bytes, MediaItem]) -> Prompt:
            whole = sections.prompt(filled)
            return _set_apart(whole, salt, draft.adapter) if salt else whole

        so_far, shares = dict[bytes, MediaItem](), dict[bytes, float]()

        def progress(item: MediaItem) -> None:
            if (share := sections.decoded(item)) > shares.get(item.digest, 0):
                so_far[item.digest], shares[item.digest] = item, share
                if offer and min(shares.values()) < 1:
                    offer(partial(prompt, so_far))

        return prompt(await self.opener.load(draft.views, is_held, progress if offer else None))

    async def _form(self, draft: Draft, trim: bool) -> tuple[ReplyFormat, str | None]:
        request, tools, answer = draft.request, draft.tools, answer_form(draft.request)
        form = ReplyFormat()  # the reply to a raw prompt is plain text
        if request.prompt is None:
            form = self.chat_format.reply_format(
                draft.conversation, draft.ending, tools, bool(answer)
            )
        if not (answer or (tools and tools.enforced)):
            return form, None
        param = "structured_outputs" if request.structured_outputs else "response_format"
        param = param if answer else "tools"
        if not self.defaults.has_end_token:
            raise InvalidInput(
                f"{param} needs a token that ends the reply, and this checkpoint names none that "
                "the model can write; set eos_token_id in its generation_config.json",
                param,
            )
        for name in ("ignore_eos", "min_tokens", "vllm_xargs"):
            if request.sampling.get(name):
                raise InvalidInput(
                    f"{name} cannot go with {param}, whose form it could break", name
                )
        grammar = await asyncio.to_thread(write_grammar, answer, form, trim, param)
        await check_grammar(grammar, param)
        return form, grammar

    def _prompt(self, conversation: Conversation, views: Views) -> Built:
        self._refuse_floods(conversation)
        layout = lay_out(conversation, views, self.template, self.processor)
        prompt = self.processor.positioned(build_prompt(layout, self.template))
        if not len(prompt):
            raise InvalidInput("the messages make an empty prompt", "messages")
        return prompt, str(layout[-1])

    def _refuse_floods(self, conversation: Conversation) -> None:
        """Stops counting once the text is far too long. Short of that, its length is told."""
        messages, context = conversation.messages, self.limits.max_model_len
        texts = [part for each in messages for part in each.parts if isinstance(part, str)]
        rest = filter(None, [conversation.variables, *(each.fields for each in messages)])
        try:
            texts += [json.dumps(each, ensure_ascii=False) for each in rest]
        except (TypeError, ValueError, RecursionError) as error:
            raise InvalidInput(f"tools and their calls must be JSON: {error}") from None
        most, count = 2 * context + _SLICE, 0
        if sum(map(len, texts)) <= 3 * most:  # a token of ordinary text has more characters
            return
        for piece in (text[i : i + _SLICE] for text in texts for i in range(0, len(text), _SLICE)):
            count += len(self.template.token_ids(self.template.protect(piece)))
            if count > most:
                raise TooLong(f"the prompt has over {most} tokens, but the context holds {context}")


def _budget(tokens: int | None, form: ReplyFormat, max_tokens: int) -> ThinkingBudget | None:
    """Returns None for a budget that cannot run out, which spares the worker its masks."""
    if tokens is None or tokens >= max_tokens or not form.thinking:
        return None
    block = form.thinking[0]
    closer = block.closer
    if form.channels and not form.tools:  # or the next message could be more thinking
        closer += form.channels.header(form.channels.answer)
    return ThinkingBudget(tokens, "" if form.in_thinking else block.opener, closer)


def _is_brief(conversation: Conversation, media: Parts) -> bool:
    """Whether its prompt is built in less time than a trip to another thread takes."""
    messages, opened = conversation.messages, [found.opened for found in media.values()]
    if (
        len(messages) > 4
        or sum(len(each.pictures) for each in opened) > 2
        or conversation.variables
    ):
        return False
    parts = [part for message in messages for part in message.parts]
    letters = sum(len(part) + 20 for part in parts if isinstance(part, str))
    plain = all(each.pictures for each in opened) and not any(m.fields for m in messages)
    return plain and letters < 1000


def _salt(adapter: int, given: str) -> bytes:
    """The number always comes first, at one width, so no caller's salt can pass for an adapter."""
    return adapter.to_bytes(4) + given.encode(errors="surrogatepass") if adapter or given else b""


def _salted(digest: bytes, salt: bytes) -> bytes:
    return digest_of(digest, salt) if salt else digest


def _set_apart(prompt: Prompt, salt: bytes, adapter: int) -> Prompt:
    """It then shares pages, features and decoded media only with prompts of the same salt."""
    keys = prompt.keys.copy()
    keys[0] = -1 - (int.from_bytes(digest_of(salt, int(keys[0]))[:8]) >> 1)
    items = tuple(replace(i, digest=_salted(i.digest, salt), adapter=adapter) for i in prompt.items)
    return replace(prompt, keys=keys, items=items, adapter=adapter)
