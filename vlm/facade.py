"""The Python interface."""

import asyncio
import os
from collections.abc import AsyncGenerator, AsyncIterable, Awaitable, Generator, Sequence
from contextlib import ExitStack, aclosing
from typing import Any, Self, TypeVar, Unpack, cast, overload

import numpy as np

from vlm.batch.job import CaptionJob, CaptionOptions
from vlm.batch.rows import Caption
from vlm.batch.runners.local import JobThread, LocalWorkers, background_loop
from vlm.batch.runners.model import Workers
from vlm.batch.sources.listing import Input, Inputs
from vlm.config import EngineOptions, engine_config
from vlm.convert.binder import Document
from vlm.convert.job import ConvertJob, ConvertOptions
from vlm.engine.chat import BatchOptions, ReplyOptions, chat
from vlm.engine.engine import Engine
from vlm.engine.reply.types import Delta, Reply
from vlm.engine.request.decode import read_request
from vlm.engine.request.intake import Job
from vlm.engine.request.options import ChatOptions, EmbedOptions
from vlm.processors.media.policy import MediaPolicy
from vlm.processors.media.sources import Source
from vlm.processors.messages import Messages, user_message

Result = TypeVar("Result")


class AsyncVLM:
    """A model for asyncio programs. It loads on `async with`, or else on first use.

    `model` is a hub id or a folder. Calls made at the same time share the device's batch.
    """

    def __init__(
        self, model: str | os.PathLike[str] | None = None, **options: Unpack[EngineOptions]
    ) -> None:
        self._engine = Engine(engine_config(model, options), MediaPolicy())

    async def __aenter__(self) -> Self:
        try:
            await self._started()
        except BaseException:
            self._engine.close()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        """Frees the device. Requests still open fail."""
        await asyncio.to_thread(self._engine.close)

    async def ask(self, question: str, *media: Source, **options: Unpack[ReplyOptions]) -> Reply:
        """One question about any media: paths, URLs, bytes, PIL images or HWC uint8 arrays."""
        return await self.chat([user_message(question, media)], **options)

    @overload
    async def chat(self, messages: Messages, **options: Unpack[ReplyOptions]) -> Reply: ...

    @overload
    async def chat(
        self, messages: Sequence[Messages], **options: Unpack[BatchOptions]
    ) -> list[Reply]: ...

    async def chat(
        self, messages: Messages | Sequence[Messages], **options: Unpack[BatchOptions]
    ) -> Reply | list[Reply]:
        """Takes OpenAI's messages and option names. Raises InvalidInput for a bad request.

        A list of conversations runs as a batch, and gives their replies in order.
        """
        await self._started()
        return await chat(self._engine, messages, options)

    async def stream(
        self, messages: Messages, **options: Unpack[ChatOptions]
    ) -> AsyncGenerator[Delta, None]:
        """As `chat`, piece by piece. Closing it stops the model."""
        async with aclosing(
            self._engine.generate(await self._prepare(messages, options))
        ) as deltas:
            async for delta in deltas:
                yield delta

    async def caption(
        self,
        inputs: Inputs | AsyncIterable[Input],
        prompt: str | None = None,
        **options: Unpack[CaptionOptions],
    ) -> AsyncGenerator[Caption, None]:
        """As `VLM.caption`. The inputs may also come from an async iterable."""
        thread = JobThread()
        given = thread.read(inputs) if isinstance(inputs, AsyncIterable) else inputs
        job = CaptionJob(given, prompt, options)
        async with aclosing(thread.run(job.run(LocalWorkers(self._engine, thread.loop)))) as rows:
            async for row in rows:
                yield row

    async def convert(
        self, inputs: Inputs, output: str | os.PathLike[str], **options: Unpack[ConvertOptions]
    ) -> list[Document]:
        """As `VLM.convert`."""
        documents: dict[int, Document] = {}
        job, thread = ConvertJob(inputs, output, options, documents.__setitem__), JobThread()
        work = job.run(LocalWorkers(self._engine, thread.loop), self._engine.config)
        async with aclosing(thread.run(work)) as pages:
            async for _ in pages:
                pass
        return [documents[place] for place in sorted(documents)]

    async def embed(
        self, inputs: Sequence[str | list[int] | Messages], **options: Unpack[EmbedOptions]
    ) -> np.ndarray:
        """A float32 row of length 1 for each text or list of messages: its last token's state."""
        await self._started()
        return (await self._engine.embed(inputs, options)).vectors

    async def _prepare(self, messages: Messages, options: ChatOptions) -> Job:
        await self._started()
        return await self._engine.prepare(read_request(messages, options))

    async def _started(self) -> None:
        if self._engine.problem:
            await asyncio.to_thread(self._engine.start)


class VLM:
    """A loaded model. `model` is a hub id or a folder.

    Calls from several threads share the device's batch.
    """

    def __init__(
        self, model: str | os.PathLike[str] | None = None, **options: Unpack[EngineOptions]
    ) -> None:
        self._model = AsyncVLM(model, **options)
        self._model._engine.start()
        # A loop of its own, so that it also works where the caller's is running, as in a notebook.
        # It outlives `close`, so that calls under way end with an error and do not hang.
        self._loop = background_loop(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Frees the device. Requests still open fail."""
        self._model._engine.close()

    def ask(self, question: str, *media: Source, **options: Unpack[ReplyOptions]) -> Reply:
        """One question about any media: paths, URLs, bytes, PIL images or HWC uint8 arrays."""
        return self._wait(self._model.ask(question, *media, **options))

    @overload
    def chat(self, messages: Messages, **options: Unpack[ReplyOptions]) -> Reply: ...

    @overload
    def chat(
        self, messages: Sequence[Messages], **options: Unpack[BatchOptions]
    ) -> list[Reply]: ...

    def chat(
        self, messages: Messages | Sequence[Messages], **options: Unpack[BatchOptions]
    ) -> Reply | list[Reply]:
        """Takes OpenAI's messages and option names. Raises InvalidInput for a bad request.

        A list of conversations runs as a batch, and gives their replies in order.
        """
        return self._wait(self._model.chat(cast(Any, messages), **options))

    def stream(
        self, messages: Messages, **options: Unpack[ChatOptions]
    ) -> Generator[Delta, None, None]:
        """As `chat`, piece by piece. Leaving the loop stops the model."""
        return self._each(self._model.stream(messages, **options))

    def caption(
        self, inputs: Inputs, prompt: str | None = None, **options: Unpack[CaptionOptions]
    ) -> Generator[Caption, None, None]:
        """A row for each input, lazily and in order. A bad input gives a row with an `error`.

        `inputs` is a file, folder, pattern, tar shard, manifest, URL or picture, or any iterable
        of them. With `output` or `sidecar` each row is stored before it is yielded, and inputs
        that an earlier call has done are passed over.
        """
        job = CaptionJob(inputs, prompt, options)

        def rows() -> Generator[Caption, None, None]:  # it keeps `self`, and so the loop, alive
            yield from job.run(LocalWorkers(self._model._engine, self._loop))

        return rows()

    def convert(
        self, inputs: Inputs, output: str | os.PathLike[str], **options: Unpack[ConvertOptions]
    ) -> list[Document]:
        """Writes each document as Markdown in the folder `output`, and says what came of it.

        `inputs` are as for `caption`. Pages that an earlier call has read are not read again.
        """
        return self._wait(self._model.convert(inputs, output, **options))

    def embed(
        self, inputs: Sequence[str | list[int] | Messages], **options: Unpack[EmbedOptions]
    ) -> np.ndarray:
        """A float32 row of length 1 for each text or list of messages: its last token's state."""
        return self._wait(self._model.embed(inputs, **options))

    def _wait(self, work: Awaitable[Result]) -> Result:
        async def run() -> Result:
            return await work

        future = asyncio.run_coroutine_threadsafe(run(), self._loop)
        try:
            return future.result()
        finally:
            future.cancel()  # on Ctrl-C

    def _each(self, source: AsyncGenerator[Result, None]) -> Generator[Result, None, None]:
        """Once `source` is dropped, the loop closes it."""
        while (value := self._wait(anext(source, None))) is not None:
            yield value


class RemoteVLM:
    """A running server, ours or any with OpenAI's API, for jobs that load no model.

    `model` is a name that it serves. `api_key` defaults to VLM_API_KEY.
    """

    def __init__(
        self,
        url: str,
        model: str | None = None,
        *,
        api_key: str | None = None,
        concurrency: int | None = None,
    ) -> None:
        self._url, self._model, self._key, self._width = url, model, api_key, concurrency

    def caption(
        self, inputs: Inputs, prompt: str | None = None, **options: Unpack[CaptionOptions]
    ) -> Generator[Caption, None, None]:
        """As `VLM.caption`."""
        job = CaptionJob(inputs, prompt, options)

        def rows() -> Generator[Caption, None, None]:
            with ExitStack() as stack:
                yield from job.run(self._workers(options.get("model"), stack))

        return rows()

    def convert(
        self, inputs: Inputs, output: str | os.PathLike[str], **options: Unpack[ConvertOptions]
    ) -> list[Document]:
        """As `VLM.convert`."""
        documents: dict[int, Document] = {}
        job = ConvertJob(inputs, output, options, documents.__setitem__)
        with ExitStack() as stack:
            for _ in job.run(self._workers(options.get("model"), stack), engine_config(None, {})):
                pass
        return [documents[place] for place in sorted(documents)]

    def _workers(self, model: str | None, stack: ExitStack) -> Workers:
        from vlm.batch.runners.server import ServerWorkers

        return ServerWorkers(self._url, model or self._model, self._key, self._width, stack)
