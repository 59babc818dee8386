"""Runs a job on the engine of this process, for callers with and without asyncio."""

import asyncio
import weakref
from collections.abc import AsyncGenerator, AsyncIterable, Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from threading import Thread
from typing import Any, TypeVar

from vlm.batch.rows import Entry
from vlm.batch.runners.captioner import Captioner
from vlm.batch.runners.engine import EngineModel, chosen_model
from vlm.batch.runners.model import Rows, Task
from vlm.batch.store.state import model_settings
from vlm.engine.engine import Engine

Value = TypeVar("Value")


class LocalWorkers:
    """The engine of this process. `loop` must be running in another thread than the job."""

    def __init__(self, engine: Engine, loop: asyncio.AbstractEventLoop) -> None:
        self._engine, self._loop = engine, loop

    def model(self, chosen: str | None) -> tuple[str, dict[str, Any]]:
        """Return the model's name and settings. It is loaded only if nothing else names it."""
        config = self._engine.config
        if config.model is None and config.served_model_name is None:
            self._engine.start()
            return model_settings(self._engine.info.names[0], config, chosen)
        return model_settings(chosen_model(config), config, chosen)

    def start(self, task: Task, in_order: bool = True) -> Callable[[Iterator[Entry]], Rows]:
        """Load the model, and return a function that makes the rows of entries."""
        self._engine.start()
        return Captioner(EngineModel(self._engine), task, self._loop, in_order).each


def background_loop(owner: object) -> asyncio.AbstractEventLoop:
    """Start an event loop in a thread of its own, which ends when `owner` is collected."""
    loop = asyncio.new_event_loop()

    def run() -> None:
        with closing(loop):
            loop.run_forever()

    Thread(target=run, name="vlm-loop", daemon=True).start()
    weakref.finalize(owner, loop.call_soon_threadsafe, loop.stop)
    return loop


class JobThread:
    """Lets asyncio code run a job, which blocks, in a thread of its own."""

    def __init__(self) -> None:
        self.loop = asyncio.get_running_loop()
        self._closing = asyncio.Event()

    async def run(self, values: Generator[Value, None, None]) -> AsyncGenerator[Value, None]:
        """Yield the values of a blocking generator, which must not yield None."""
        thread = ThreadPoolExecutor(1, "vlm-job")
        aside = partial(self.loop.run_in_executor, thread)
        try:
            while (value := await aside(next, values, None)) is not None:
                yield value
        finally:
            self._closing.set()
            closed = aside(values.close)
            thread.shutdown(wait=False)
            await asyncio.shield(closed)  # so that the output is whole and unlocked

    def read(self, values: AsyncIterable[Value]) -> Iterator[Value]:
        """Yield, in the job's thread, the values of an iterable that belongs to the loop."""
        iterator = aiter(values)

        async def step() -> list[Value]:
            coming = asyncio.ensure_future(anext(iterator))
            closing = asyncio.ensure_future(self._closing.wait())
            await asyncio.wait([coming, closing], return_when=asyncio.FIRST_COMPLETED)
            coming.cancel()
            closing.cancel()
            try:
                return [await coming]
            except StopAsyncIteration:
                return []

        while found := asyncio.run_coroutine_threadsafe(step(), self.loop).result():
            yield found[0]
