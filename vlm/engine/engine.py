"""One loaded model, for any number of callers on any event loops."""

import asyncio
import dataclasses
import itertools
import logging
import time
import weakref
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, closing, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from threading import Lock
from typing import TypeVar

import numpy as np
from msgspec.structs import replace
from PIL import Image

from vlm.config import EngineConfig
from vlm.engine import hub
from vlm.engine.adapters import adapter_number, model_names
from vlm.engine.frontend import Frontend
from vlm.engine.reply.types import Delta, Embeddings, Reply
from vlm.engine.request.decode import ChatRequest, read_options, read_request
from vlm.engine.request.defaults import RequestDefaults
from vlm.engine.request.intake import Intake, Job
from vlm.engine.request.options import EmbedOptions
from vlm.engine.request.transcriber import Transcript
from vlm.engine.stats import Stats
from vlm.engine.transport.ahead import Ahead
from vlm.engine.transport.link import Link, Mailbox
from vlm.engine.transport.ranks import Ranks, start_link
from vlm.engine.transport.replies import Replies
from vlm.errors import EngineError, FieldPath, InvalidInput, LoadError
from vlm.inputs import Request, Sampling, SeenMedia
from vlm.models.registry import better_model, default_model
from vlm.processors.media.policy import MediaPolicy
from vlm.processors.messages import user_message
from vlm.processors.prompt.tokenizer import Tokenizer, unprintable
from vlm.processors.syntax.types import PageSyntax
from vlm.step import Gauges
from vlm.validate import decode
from vlm.wire import Device, Load, Open, Ready

log = logging.getLogger("vlm")

_EMBEDDING_AT_ONCE = 64  # inputs of one request, which bounds the media that is held decoded
_INPUT_FIELDS = (("messages",), ("prompt",))

Result = TypeVar("Result")


@dataclass(frozen=True)
class ModelInfo:
    """What a loaded model is called, and what it takes."""

    names: tuple[str, ...]  # the served name, then the adapters'
    max_model_len: int
    max_running: int
    modalities: tuple[str, ...]  # of text, image, video and audio
    template_options: tuple[str, ...]  # the `chat_template_kwargs` that its template reads
    generates: bool  # if not, it only embeds
    pages: PageSyntax  # how to ask it for a whole page


class Loaded:
    """The parts of an engine that last as long as one worker. Only tests look inside."""

    def __init__(
        self,
        config: EngineConfig,
        tokenizer: Tokenizer,
        intake: Intake,
        link: Link | Ranks,
        stats: Stats,
    ) -> None:
        self.tokenizer, self.intake, self.link, limits = tokenizer, intake, link, intake.limits
        self.replies = Replies(link, tokenizer, stats, limits.max_running)
        kinds = {"text", *intake.processor.placeholders}
        if config.transcriber.lower() != "none":
            kinds.add("audio")
        limited = {"image": "max_images", "video": "max_videos", "audio": "max_recordings"}
        kinds -= {kind for kind, name in limited.items() if config.media_limits.get(name) == 0}
        self.info = ModelInfo(
            intake.models,
            limits.max_model_len,
            limits.max_running,
            tuple(kind for kind in ("text", "image", "video", "audio") if kind in kinds),
            tuple(intake.chat_format.template_options),
            limits.generates,
            intake.chat_format.pages,
        )


class Engine:
    """The front of one model: all that the Python API, the server and batch jobs call.

    `prepare` checks a request and decodes its media; `generate` or `complete` then runs the job.
    """

    def __init__(self, config: EngineConfig, policy: MediaPolicy) -> None:
        self.config, self.policy = config, replace(policy, **config.media_limits)
        self._defaults = RequestDefaults(config.request_defaults, not config.no_prefix_cache)
        self._starting = Lock()
        self._link: Link | Ranks | None = None
        self._loaded: Loaded | None = None
        self._closed = False
        self._preparing: dict[asyncio.Timeout, asyncio.AbstractEventLoop] = {}
        self.stats = Stats()

    @property
    def problem(self) -> str | None:
        """Why it cannot take a request now, or None if it can."""
        if self._closed:
            return "the model has been closed"
        return self._loaded.link.failure if self._loaded else "the model is still loading"

    @property
    def health_problem(self) -> str | None:
        """As `problem`, but it also reports a worker that takes requests and seems to hang."""
        limit = self.config.tuning.hung_seconds
        if not self.problem and self._loaded and self._loaded.link.silence > limit:
            return f"the worker has finished no step for {limit:g} seconds"
        return self.problem

    @property
    def info(self) -> ModelInfo:
        """The model's names and limits. Raises EngineError while there is a `problem`."""
        return self.loaded.info

    @property
    def gauges(self) -> Gauges:
        """The scheduler's state after its last step; zeros while there is no worker."""
        return self._loaded.link.gauges if self._loaded else Gauges()

    @property
    def loaded(self) -> Loaded:
        """The running worker's parts, for this class and for tests."""
        if self.problem or not self._loaded:
            raise EngineError(self.problem)
        return self._loaded

    def start(self) -> None:
        """Blocks until the model is ready, in a new worker if the last one has died.

        Calls from other threads meanwhile only wait for that.
        """
        with self._starting:
            old = self._loaded
            if self._closed or (old and not old.link.failure):
                return
            self._link = link = start_link(self.config, again=old is not None)
            weakref.finalize(self, link.close)
            try:
                if self._closed:  # since the check above, so `close` may have missed this link
                    raise LoadError("the model has been closed")
                self._loaded = self._load(link)
            except BaseException:
                link.close()
                raise
            if old:
                self.stats.restarts += 1
                old.link.close()
                old.intake.close()

    def wait_for_failure(self) -> str | None:
        """Blocks while the started worker lives. Returns what ended it, unless `close` did."""
        if self._loaded:
            self._loaded.link.ended.wait()
        self._interrupt()
        return None if self._closed else self.problem

    def close(self) -> None:
        """Stops the worker for good. Open requests fail, and so does a `start` under way."""
        self._closed = True
        if self._link:
            self._link.close()
        if self._loaded:
            self._loaded.intake.close()
        self._interrupt()

    async def prepare(self, request: ChatRequest) -> Job:
        """Builds a job, which can be generated from many times, or raises InvalidInput."""
        loaded = self.loaded
        if not loaded.info.generates:
            raise InvalidInput(
                "this checkpoint has no language model head (lm_head), so it cannot write text; "
                "it can only make embeddings",
                "model",
            )
        return await self._prepare(loaded, request)

    def generate(self, job: Job) -> AsyncGenerator[Delta, None]:
        """Runs a job, and yields its replies piece by piece. Closing it aborts the request."""
        return self._replies(job).generate(job)

    async def complete(self, job: Job) -> Reply:
        """Runs a job, and returns its first reply, with the others as `alternatives`."""
        replies = {delta.index: delta.reply async for delta in self.generate(job) if delta.reply}
        others = [replies[index] for index in range(1, job.replies)]
        return dataclasses.replace(replies[0], alternatives=others)

    async def embed(
        self,
        inputs: Sequence[object],
        options: object,
        holding: Callable[[Job], AbstractContextManager[object]] = nullcontext,
    ) -> Embeddings:
        """Embeds texts, token ids or messages, each inside `holding` while its media is in memory.

        A text is taken as a user's message, so that it can be compared with one. So are a text's
        ids; those with a control token are a whole prompt.
        """
        loaded, common = self.loaded, read_options(options, EmbedOptions)
        adapter_number(loaded.info.names, common.model)  # no one input's fault
        if not isinstance(inputs, list | tuple) or not inputs or isinstance(inputs[0], Mapping):
            raise InvalidInput("give a list of inputs, each a text or a list of messages", "input")
        rows: dict[int, tuple[np.ndarray, int]] = {}
        remaining = iter(enumerate(inputs))

        async def work() -> None:
            for i, each in remaining:
                try:
                    job = await self._prepare(loaded, await _about(loaded, common, each))
                except InvalidInput as error:
                    inside = error.path[1:] if error.path[:1] in _INPUT_FIELDS else ()
                    raise error.moved(("input", i, *_within(each, inside))) from None
                with holding(job):
                    vector = await self._replies(job).embed(job)
                rows[i] = _shortened(vector, common.dimensions), len(job.prompt)

        at_once = min(_EMBEDDING_AT_ONCE, loaded.replies.turns.share, len(inputs))
        workers = [asyncio.create_task(work()) for _ in range(at_once)]
        try:
            await asyncio.gather(*workers)
        finally:
            for worker in workers:
                worker.cancel()
        vectors = np.stack([rows[i][0] for i in range(len(rows))])
        return Embeddings(vectors, sum(tokens for _, tokens in rows.values()))

    async def tokenize(
        self, given: ChatRequest | str, add_start: bool = False
    ) -> tuple[list[int], list[SeenMedia]]:
        """Returns the token ids of a request's prompt, or of bare text, and the media in them.

        With `add_start`, bare text gets the BOS that the model wants, if any.
        """
        loaded = self.loaded
        if isinstance(given, str):
            encode = partial(loaded.tokenizer.encode, given)
            start = loaded.tokenizer.start_ids() if add_start else []
            return start + await loaded.intake.opener.aside(encode, slow=True), []
        given = self._defaults.under(given)
        draft = await self._while_alive(loaded.link, loaded.intake.draft(given, bounded=False))
        return draft.prompt.token_ids.tolist(), draft.media

    async def detokenize(self, ids: list[int]) -> str:
        """Returns the text that token ids spell, control tokens included."""
        intake = self.loaded.intake
        return await intake.opener.aside(partial(intake.raw.text, ids))

    async def transcribe(self, file: bytes, language: str | None) -> tuple[Transcript, float]:
        """Returns the transcript of a recording, and the recording's length in seconds."""
        opener = self.loaded.intake.opener
        try:
            sound = await opener.open_sound(file)
        except InvalidInput as error:
            raise error.moved(("file",)) from None
        if sound is None:
            raise InvalidInput("the file has no sound", "file")
        return await opener.transcriber.transcribe(sound, language), sound.seconds

    async def _prepare(self, loaded: Loaded, request: ChatRequest) -> Job:
        link, request = loaded.link, self._defaults.under(request)
        with closing(Ahead(link, loaded.replies.ids, request.priority)) as ahead:
            preparation = loaded.intake.prepare(request, link.holds, ahead.offer)
            job = await self._while_alive(link, preparation)
            await ahead.finish()
        return dataclasses.replace(
            job, prefilled=ahead.prefilled, cached_before=ahead.cached_before
        )

    async def _while_alive(self, link: Link | Ranks, preparation: Awaitable[Result]) -> Result:
        """Awaits work in the front, but fails as soon as the worker is gone."""
        deadline = asyncio.timeout(None)
        try:
            async with deadline:
                self._preparing[deadline] = asyncio.get_running_loop()
                return await preparation
        except TimeoutError:
            if not deadline.expired():
                raise
            raise EngineError(link.failure) from None
        finally:
            self._preparing.pop(deadline, None)

    def _interrupt(self) -> None:
        """Fails the requests that the worker never saw, which may be deep in a download."""

        def expire(deadline: asyncio.Timeout) -> None:
            if deadline in self._preparing and not deadline.expired():
                deadline.reschedule(0)

        for deadline, loop in self._preparing.copy().items():
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(expire, deadline)

    def _replies(self, job: Job) -> Replies:
        loaded = self.loaded
        if job.limits != loaded.intake.limits:
            raise EngineError("the worker was restarted with other limits; send the request again")
        return loaded.replies

    def _load(self, link: Link | Ranks) -> Loaded:
        """Loads the tokenizer and processor while the worker imports torch and reads weights."""
        config, began = self.config, time.monotonic()
        link.tell(Open(config))
        device, model = None, config.model
        if model is None:
            device = link.expect(Device)
            model = default_model(device.gpu_memory(config))
            if advice := better_model(device.gpu_memory(config)):
                log.info("%s", advice)
        names = model_names(model, config)
        log.info("loading %s", model)
        checkpoint = hub.find(model, config.revision, config.overrides)
        frontend = Frontend(checkpoint)
        self._defaults.check(frontend.chat_format)
        tokenizer = frontend.tokenizer
        adapters = {name: str(hub.find_adapter(name, x)) for name, x in config.lora.items()}
        eagle = config.eagle and str(hub.find_head(config.eagle, not config.random_weights))
        muted = []
        if config.random_weights:
            muted = unprintable(tokenizer, checkpoint.text_config.get("vocab_size", tokenizer.size))
        else:
            if not all((checkpoint.folder / name).exists() for name in checkpoint.shards):
                device = device or link.expect(Device)  # a wrong one should not cost a download
            hub.fetch_weights(model, checkpoint)
        device = device or link.expect(Device)
        link.tell(Load(str(checkpoint.folder), muted, eagle, adapters))
        limits = link.expect(Ready)
        link.serve()
        intake = frontend.intake(
            limits,
            self.policy,
            device.is_gpu,
            config.transcriber,
            names,
            self._defaults.pixel_bounds,
            link.photos.decode if limits.decodes_photos else None,
        )
        loaded = Loaded(config, tokenizer, intake, link, self.stats)
        if device.is_gpu:
            with ThreadPoolExecutor(1) as thread:  # this one may be running an event loop
                thread.submit(asyncio.run, _warm_up_all(loaded)).result()
        log.info("ready in %.0f s: %s", time.monotonic() - began, limits.summary)
        return loaded


async def _about(loaded: Loaded, options: ChatRequest, given: object) -> ChatRequest:
    """Returns the request that embeds one input."""
    if isinstance(given, list) and given and type(given[0]) is int:
        ids, intake = decode(given, list[int], ("prompt",)), loaded.intake
        if intake.raw.is_templated(ids):
            return replace(options, prompt=ids)
        given = await intake.opener.aside(partial(intake.raw.text, ids, ("prompt",)))
    return options.about([{"role": "user", "content": given}] if isinstance(given, str) else given)


def _within(given: object, path: FieldPath) -> FieldPath:
    """A text has no fields, whatever the message that it was put in has."""
    return () if isinstance(given, str) else path


def _shortened(vector: np.ndarray, dimensions: int | None) -> np.ndarray:
    if dimensions is None or dimensions == len(vector):
        return vector
    if dimensions > len(vector):
        raise InvalidInput.at(("dimensions",), f"this model's embeddings have {len(vector)}")
    kept = vector[:dimensions]
    return np.asarray(kept / max(float(np.linalg.norm(kept)), 1e-12))


async def _warm_up_all(loaded: Loaded) -> None:
    await asyncio.gather(*(_warm_up(loaded, link) for link in loaded.link.leaders))


async def _warm_up(loaded: Loaded, link: Link) -> None:
    """Runs a small request of text and one with a picture, so that no caller waits for kernels.

    The text goes first, so that the kernels for short prefills are compiled beside all the others.
    Each adapter gets both, since it may have a vision encoder with graphs of its own.
    """
    info = loaded.info
    options = {"max_tokens": 2, "temperature": 1, "top_p": 0.9, "repetition_penalty": 1.1}
    pairs = itertools.product(info.names, ([], [Image.new("RGB", (300, 300))]))
    for model, media in pairs:
        with suppress(InvalidInput):  # a model may have no room for a picture
            request = read_request([user_message("Hello", media)], options | {"model": model})
            job, mailbox = await loaded.intake.prepare(request, lambda _: False), Mailbox()
            sampling = job.sampling if info.generates else Sampling(max_tokens=1, embeds=True)
            link.submit(Request(next(loaded.replies.ids), job.prompt, sampling), mailbox)
            while not (last := (await mailbox.take())[-1]).finish_reason:
                if last.error:
                    raise LoadError(f"the model loaded, but cannot run: {last.error}")
