"""Shares the host's cores and memory between decodes, and stops those that nobody waits for.

The engine runs each decode as a `Work`. Inside it, a decoder calls `reserve` once it has read the
header, runs a long loop within `core`, and calls `checkpoint` between steps. Outside a `Work`, as
in `load_image`, it still shares the cores, but reserves nothing and is never abandoned.
"""

import ctypes
import heapq
import itertools
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TypeVar

from vlm import host

Result = TypeVar("Result")

_SLICE = 0.02  # seconds that a thread keeps its core while others wait
_BRIEF = 1.0  # seconds of decoding. Longer work lets brief work go first
_PATIENCE = 5  # seconds that work waits for smaller work, for each second that it needs itself
_TRIVIAL = 8_000_000  # bytes, which are not worth reserving
_HUGE = 400_000_000  # bytes, which go back to the system as soon as the decode ends
# glibc keeps what a thread frees for that thread's later use, unless it is told otherwise.
_trim = getattr(ctypes.CDLL(None), "malloc_trim", lambda _: 0)


class Abandoned(BaseException):
    """Unwinds a decode whose request has gone. No `except Exception` may take it for damage."""


class Memory:
    """The bytes that decodes may take together, in two lanes.

    The main lane is first come, first served, so a huge picture gets its turn; one that is larger
    than the lane runs alone in it. Meanwhile smaller decodes pass through the express lane, where
    each must leave room for ones that are smaller still.
    """

    def __init__(self, size: int) -> None:
        self._main = size * 3 // 4
        self._free = {"main": self._main, "express": size // 4}
        self._queue: deque[object] = deque()
        self._changed = threading.Condition()

    @contextmanager
    def reserved(self, size: int) -> Iterator[None]:
        """Waits until `size` bytes are free, and holds them until the block ends."""
        with self._changed:
            self._queue.append(ticket := object())
            try:
                while not (lane := self._lane(size, first=self._queue[0] is ticket)):
                    self._changed.wait(0.2)
                    checkpoint()
            finally:
                self._queue.remove(ticket)
                self._changed.notify_all()
            self._free[lane] -= size
        try:
            yield
        finally:
            with self._changed:
                self._free[lane] += size
                self._changed.notify_all()

    def _lane(self, size: int, first: bool) -> str | None:
        if first and self._free["main"] >= min(size, self._main):
            return "main"
        return "express" if 3 * size <= 2 * self._free["express"] else None


@dataclass(eq=False)
class Work:
    """One decode, on however many threads. Setting `abandoned` ends it at its next checkpoint."""

    memory: Memory | None = None
    abandoned: bool = False
    began: float = field(default_factory=time.monotonic)
    expected: float = 0.0  # seconds on a core, by its own estimate
    used: float = 0.0
    reserved: int = 0
    reservation: ExitStack = field(default_factory=ExitStack)

    def run(self, function: Callable[[], Result]) -> Result:
        """Calls `function` as this work, and then frees what it reserved."""
        token = _current.set(self)
        try:
            return function()
        except BaseException as error:
            # Its frames hold the pixels, for as long as anything holds the error.
            for each in (error, error.__context__) if self.reserved else ():
                traceback.clear_frames(each.__traceback__ if each else None)
            raise
        finally:
            _current.reset(token)
            if self.reserved > _HUGE:
                _trim(0)
            self.reservation.close()

    def due(self) -> float:
        """Its place in the queue for a core. Brief work finishes in order; the rest takes turns."""
        if self.expected < _BRIEF and self.used < 2 * self.expected + 0.25:
            return self.began + _PATIENCE * self.expected
        return time.monotonic() + _PATIENCE * _BRIEF


class _Cores:
    """A semaphore that wakes the waiter that is due first."""

    def __init__(self, count: int) -> None:
        self._free, self._lock, self._arrivals = count, threading.Lock(), itertools.count()
        self._waiting: list[tuple[float, int, threading.Event]] = []

    @property
    def idle(self) -> int:
        return self._free

    def exchange(self, give: bool, due: float | None) -> None:
        """Gives a core back if `give`, and waits for one if `due` is set. It may be the same."""
        turn = threading.Event()
        with self._lock:
            self._free += give
            if due is not None:
                heapq.heappush(self._waiting, (due, next(self._arrivals), turn))
            if self._free and self._waiting:
                self._free -= 1
                heapq.heappop(self._waiting)[2].set()
        try:
            if due is not None:
                turn.wait()
        except KeyboardInterrupt:  # the core must not go to a waiter that has left
            with self._lock:
                self._waiting = sorted(each for each in self._waiting if each[2] is not turn)
            if turn.is_set():
                self.exchange(True, None)
            raise


_cores = _Cores(host.cores())
_current: ContextVar[Work | None] = ContextVar("work", default=None)
_on_core_since: ContextVar[float | None] = ContextVar("on_core_since", default=None)


def idle_cores() -> int:
    """Returns how many cores no decode is using just now."""
    return _cores.idle


def reserve(size: int) -> None:
    """Waits until the work may take `size` bytes in all, which it then holds until it ends."""
    work = _current.get()
    if work and work.memory and size > max(work.reserved, _TRIVIAL):
        work.reservation.close()  # two that each held some and waited for more would deadlock
        work.reservation.enter_context(work.memory.reserved(size))
        work.reserved = size


@contextmanager
def core(expected: float = 0.0) -> Iterator[None]:
    """Runs the block in turns with other decodes. The whole work needs about `expected` seconds."""
    work = _current.get() or Work()
    work.expected = expected
    _cores.exchange(False, work.due())
    outer, token = _current.set(work), _on_core_since.set(time.monotonic())
    try:
        checkpoint()
        yield
    finally:
        _current.reset(outer)
        _on_core_since.reset(token)
        _cores.exchange(True, None)


def checkpoint() -> None:
    """Raises `Abandoned` if the request has gone. Within `core`, it lets others have a turn."""
    if not (work := _current.get()):
        return
    if work.abandoned:
        raise Abandoned
    since = _on_core_since.get()
    if since is not None and (spent := time.monotonic() - since) > _SLICE:
        work.used += spent
        _cores.exchange(True, work.due())
        _on_core_since.set(time.monotonic())
