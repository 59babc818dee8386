"""Threads that finish what has been begun before they begin more."""

import asyncio
import itertools
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from enum import IntEnum
from queue import PriorityQueue
from typing import Any, TypeVar

Result = TypeVar("Result")


class Stage(IntEnum):
    """Later stages go first. In a burst, the device then starts on the first request while the
    last has not been opened, where a plain queue would decode nothing until all had been."""

    DECODE = 0
    PROMPT = 1
    OPEN = 2


class Pool:
    def __init__(self, threads: int, name: str) -> None:
        self._threads = ThreadPoolExecutor(threads, name)
        self._waiting: PriorityQueue[tuple[Stage, int, Callable[[], Any], Future[Any]]]
        self._waiting, self._arrivals = PriorityQueue(), itertools.count()

    async def run(self, work: Callable[[], Result], stage: Stage) -> Result:
        future: Future[Result] = Future()
        self._waiting.put((stage, next(self._arrivals), work, future))
        self._threads.submit(self._run_first)
        return await asyncio.wrap_future(future)

    def close(self) -> None:
        self._threads.shutdown(wait=False)

    def _run_first(self) -> None:
        _, _, work, future = self._waiting.get_nowait()
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(work())
            except BaseException as error:
                future.set_exception(error)
