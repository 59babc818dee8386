"""Makes the rows of entries on one model, enough of them at once to keep it full."""

import asyncio
import logging
from collections import OrderedDict
from collections.abc import Coroutine, Iterator
from concurrent.futures import Future
from queue import SimpleQueue
from threading import Semaphore
from typing import Any, TypeVar

from vlm.batch.outage import Stopped
from vlm.batch.rows import Caption, Entry
from vlm.batch.runners.model import Model, Rows, Task
from vlm.errors import InvalidInput, VLMError

log = logging.getLogger("vlm")

_WAITING = 16  # times the entries at work: the finished ones that may wait for a slow one
_HELD_BYTES = 1 << 30  # of inputs that are in memory


Result = TypeVar("Result")


def wait_for(work: Coroutine[Any, Any, Result], loop: asyncio.AbstractEventLoop) -> Result:
    """Run a coroutine on a loop in another thread, and return its result."""
    future = asyncio.run_coroutine_threadsafe(work, loop)
    try:
        return future.result()
    finally:
        future.cancel()  # on Ctrl-C


class Captioner:
    """Runs a task on a model. `loop` must be running in another thread than the caller's."""

    def __init__(
        self, model: Model, task: Task, loop: asyncio.AbstractEventLoop, in_order: bool = True
    ) -> None:
        """Raises InvalidInput for options that would fail every row."""
        self._model, self._task, self._loop, self._in_order = model, task, loop, in_order
        wait_for(task.check(model), loop)

    def each(self, entries: Iterator[Entry]) -> Rows:
        """Yield the entries with their rows. Several threads may do so at once."""
        pending, failure = _Pending(self._in_order), None
        free = Semaphore(self._model.width)
        try:
            while True:
                free.acquire()
                while pending and (
                    pending.is_due()
                    or len(pending) >= _WAITING * self._model.width
                    or pending.size > _HELD_BYTES
                ):
                    yield pending.take()
                try:
                    entry = next(entries)
                except StopIteration:
                    break
                except Exception as error:  # the rows before it are still owed
                    failure = error
                    break
                future = asyncio.run_coroutine_threadsafe(self._row(entry), self._loop)
                pending.add(entry, future)
                future.add_done_callback(lambda _: free.release())
            while pending:
                yield pending.take()
            if failure:
                raise failure
        finally:
            pending.cancel()

    async def _row(self, entry: Entry) -> Caption:
        if entry.error:
            return entry.failure(entry.error)
        try:
            return await self._task.row(entry, self._model)
        except Stopped:
            raise
        except VLMError as error:
            if isinstance(error, InvalidInput) and error.path[:1] in (("messages",), ("input",)):
                return entry.failure(error.problem)  # the row names the input itself
            return entry.failure(str(error))
        except Exception as error:
            log.exception("%s could not be captioned", entry.source)
            return entry.failure(f"an internal error: {error!r}")


class _Pending:
    """The entries whose rows are still owed, to be taken in their order or as they finish."""

    def __init__(self, in_order: bool) -> None:
        self._in_order, self.size = in_order, 0  # the bytes that their media hold
        self._entries: OrderedDict[Future[Caption], Entry] = OrderedDict()
        self._finished: SimpleQueue[Future[Caption]] = SimpleQueue()

    def __len__(self) -> int:
        return len(self._entries)

    def add(self, entry: Entry, row: Future[Caption]) -> None:
        self._entries[row] = entry
        self.size += entry.size
        if not self._in_order:
            row.add_done_callback(self._finished.put)

    def is_due(self) -> bool:
        """Whether `take` would return at once."""
        return next(iter(self._entries)).done() if self._in_order else not self._finished.empty()

    def take(self) -> tuple[Entry, Caption]:
        future = next(iter(self._entries)) if self._in_order else self._finished.get()
        row, entry = future.result(), self._entries.pop(future)
        self.size -= entry.size
        return entry, row

    def cancel(self) -> None:
        for future in self._entries:
            future.cancel()
