"""One loaded model, for any number of callers on any event loops."""

import asyncio
import itertools
import logging
import time
import weakref
from collections.abc import AsyncGenerator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from threading import Lock

from msgspec.structs import replace
from PIL import Image

from vlm.config import EngineConfig
from vlm.engine import hub
from vlm.engine.answer import Answer
from vlm.engine.frontend import Frontend
from vlm.engine.intake import Intake, Job
from vlm.engine.link import Link
from vlm.engine.reply import Delta, Reply
from vlm.errors import EngineError, InvalidInput, LoadError
from vlm.inputs import Request
from vlm.models.registry import default_model
from vlm.processors.media.policy import MediaPolicy
from vlm.processors.messages import user_message
from vlm.processors.tokenizer import Tokenizer, unprintable
from vlm.wire import Device, Load, Open, Ready

log = logging.getLogger("vlm")


@dataclass(frozen=True)
class Loaded:
    name: str
    limits: Ready
    tokenizer: Tokenizer
    intake: Intake
    link: Link


class Engine:
    def __init__(self, config: EngineConfig, policy: MediaPolicy) -> None:
        self.config, self.policy = config, replace(policy, **config.media_limits)
        self._starting = Lock()
        self._link: Link | None = None
        self._loaded: Loaded | None = None
        self._closed = False
        self._ids = itertools.count()

    @property
    def problem(self) -> str | None:
        """Why it cannot take a request now."""
        if self._closed:
            return "the model has been closed"
        return self._loaded.link.failure if self._loaded else "the model is still loading"

    @property
    def loaded(self) -> Loaded:
        if self.problem or not self._loaded:
            raise EngineError(self.problem)
        return self._loaded

    def start(self) -> None:
        """Blocks until the model is ready. Further calls, from any thread, only wait for that."""
        with self._starting:
            if self._loaded or self._closed:
                return
            self._link = link = Link()
            weakref.finalize(self, link.close)
            try:
                self._loaded = self._load(link)
            except BaseException:
                link.close()
                raise

    def close(self) -> None:
        """Open requests fail, and so does a `start` under way."""
        self._closed = True
        if self._link:
            self._link.close()
        if self._loaded:
            self._loaded.intake.close()

    async def prepare(self, messages: object, options: object) -> Job:
        """Raises InvalidInput. The job can be generated from any number of times."""
        loaded = self.loaded
        return await loaded.intake.prepare(messages, options, loaded.link.holds)

    async def generate(self, job: Job) -> AsyncGenerator[Delta, None]:
        """Closing or cancelling it aborts the request."""
        loaded = self.loaded
        request = Request(next(self._ids), job.prompt, job.sampling)
        mailbox, answer = loaded.link.submit(request, job.sources), Answer(job, loaded.tokenizer)
        try:
            while not (delta := answer.extend(await mailbox.take())).reply:
                yield delta
        finally:
            loaded.link.abort(request.id)
        yield delta

    async def complete(self, job: Job) -> Reply:
        replies = [delta.reply async for delta in self.generate(job) if delta.reply]
        return replies[0]

    def _load(self, link: Link) -> Loaded:
        """The front's share is done while the worker imports torch and reads the weights."""
        config, began = self.config, time.monotonic()
        link.tell(Open(config))
        device, model = None, config.model
        if model is None:
            device = link.expect(Device)
            model = default_model(device.memory if device.is_gpu else 0, config.max_memory)
        log.info("loading %s", model)
        checkpoint = hub.find(model, config.revision)
        frontend = Frontend(checkpoint)
        tokenizer = frontend.tokenizer
        muted = []
        if config.random_weights:
            muted = unprintable(tokenizer, checkpoint.text_config.get("vocab_size", tokenizer.size))
        else:
            hub.fetch_weights(model, checkpoint)
        device = device or link.expect(Device)
        link.tell(Load(str(checkpoint.folder), muted))
        limits = link.expect(Ready)
        link.serve()
        intake = frontend.intake(limits, self.policy, device.is_gpu, config.transcriber)
        if device.is_gpu:
            with ThreadPoolExecutor(1) as thread:  # this one may be running an event loop
                thread.submit(asyncio.run, _warm_up(intake, link, next(self._ids))).result()
        log.info("ready in %.0f s: %s", time.monotonic() - began, limits.summary)
        return Loaded(config.served_model_name or model, limits, tokenizer, intake, link)


async def _warm_up(intake: Intake, link: Link, request_id: int) -> None:
    """One small request, so that no caller waits for kernels to compile or load."""
    options = {"max_tokens": 2, "temperature": 1, "top_p": 0.9, "repetition_penalty": 1.1}
    for media in ([Image.new("RGB", (300, 300))], []):  # a model may have no room for a picture
        with suppress(InvalidInput):
            job = await intake.prepare([user_message("Hello", media)], options, link.holds)
            mailbox = link.submit(Request(request_id, job.prompt, job.sampling), job.sources)
            while not (last := (await mailbox.take())[-1]).finish_reason:
                if last.error:
                    raise LoadError(f"the model loaded, but cannot run: {last.error}")
            return
