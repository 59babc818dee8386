"""The front's end of the worker: its process, and a thread for each direction of the socket."""

import asyncio
import contextlib
import time
from collections import OrderedDict
from collections.abc import Callable
from queue import SimpleQueue
from threading import Event, Lock, Thread
from typing import TypeVar

from msgspec import Struct
from msgspec.structs import replace

from vlm.engine.transport.pacer import Pacer
from vlm.engine.transport.photos import Photos
from vlm.engine.transport.processes import LocalProcess, Process
from vlm.errors import EngineError, LoadError
from vlm.inputs import Request
from vlm.step import Gauges, Progress
from vlm.wire import (
    Abort,
    Channel,
    Failed,
    Photo,
    Pixels,
    Stepped,
    Submit,
    ToFront,
    Wake,
)

_HELD_BYTES = 512 << 20  # of decoded media that the worker keeps for repeated requests
_HELD_ITEMS = 2048  # or the records of tiny pictures would outgrow their bytes
_MOST_TAKEN = 128  # steps: with 20 logprobs each, their text takes about 10 ms to make

CLOSED = "the model has been closed"

Answer = TypeVar("Answer")


class Mailbox:
    """Collects a request's progress on the event loop that made it."""

    def __init__(self) -> None:
        self.loop = asyncio.get_running_loop()
        self._progress: list[Progress] = []
        self._arrived = asyncio.Event()

    def put(self, progress: Progress) -> None:
        """Adds one step's progress. Call it on `loop`."""
        self._progress.append(progress)
        self._arrived.set()

    async def take(self) -> list[Progress]:
        """Waits for progress, and returns what has come: a busy front catches up in large pieces.

        A long backlog, as behind a client that stopped reading, comes a part at each turn of the
        event loop.
        """
        await self._arrived.wait()
        if len(self._progress) > _MOST_TAKEN:
            await asyncio.sleep(0)
        taken, self._progress = self._progress[:_MOST_TAKEN], self._progress[_MOST_TAKEN:]
        if not self._progress:
            self._arrived.clear()
        return taken


class Link:
    """Passes messages to and from a worker process. Any thread may use it."""

    def __init__(
        self, process: Process | None = None, on_wake: Callable[[Wake], None] = lambda _: None
    ) -> None:
        """Without a `process`, it starts one."""
        self._process, self._on_wake = process or LocalProcess(), on_wake
        self._channel: Channel[ToFront] = Channel(self._process.connection, ToFront)
        self._outbox: SimpleQueue[Submit | Abort | Photo | Wake | None] = SimpleQueue()
        self.photos = Photos(self._outbox.put)
        self._lock = Lock()  # orders submissions, among themselves and with the worker's death
        self._open: dict[int, Mailbox] = {}
        self._held: OrderedDict[bytes, int] = OrderedDict()  # sizes, least recently used first
        self._held_bytes = 0
        self._heard_at = 0.0
        self.failure: str | None = None
        self.ended = Event()  # set once open requests have been told of the failure
        self.gauges = Gauges()

    @property
    def leaders(self) -> list["Link"]:
        """The links that take requests: only this one."""
        return [self]

    @property
    def open_requests(self) -> int:
        """The number that are running in the worker, or waiting there."""
        return len(self._open)

    @property
    def silence(self) -> float:
        """The seconds for which the worker has had work, and said nothing."""
        return time.monotonic() - self._heard_at if self._open else 0.0

    def tell(self, message: Struct) -> None:
        """Sends a start-up message, before `serve`. If the worker is gone, `expect` says why."""
        with contextlib.suppress(OSError):
            self._channel.send(message)

    def expect(self, kind: type[Answer]) -> Answer:
        """Waits for a start-up answer. Raises LoadError if the worker fails instead."""
        try:
            answer = self._channel.receive()
        except EOFError:
            cause = self._process.cause_of_death()
            raise LoadError(f"{cause} while the model was loading") from None
        if isinstance(answer, Failed):
            raise LoadError(answer.reason)
        assert isinstance(answer, kind)
        return answer

    def serve(self) -> None:
        """Ends start-up, and starts the threads that carry requests and progress."""
        Thread(target=self._read, name="vlm-read", daemon=True).start()
        Thread(target=self._write, name="vlm-write", daemon=True).start()

    def holds(self, digest: bytes) -> bool:
        """Whether the worker has that item's decoded data. It may drop it at any time."""
        return digest in self._held

    def submit(self, request: Request, mailbox: Mailbox) -> bool:
        """Sends a request, unless an item has no data and the worker has dropped its own."""
        with self._lock:
            if self.failure:
                raise EngineError(self.failure)
            if any(i.data is None and i.digest not in self._held for i in request.prompt.items):
                return False
            if not self._open:
                self._heard_at = time.monotonic()
            self._open[request.id] = mailbox
            self._outbox.put(self._without_held(request))
        return True

    def abort(self, request_id: int) -> None:
        """Stops a request, unless it has finished."""
        if self._open.pop(request_id, None):
            self._outbox.put(Abort(request_id))

    def wake(self, call: Wake) -> None:
        """Passes on another data-parallel group's call to take a step."""
        self._outbox.put(call)

    def close(self) -> None:
        """Kills the worker. Open requests fail."""
        self.failure = self.failure or CLOSED
        self._channel.close()
        self._process.kill()

    def _write(self) -> None:
        with contextlib.suppress(OSError):  # the reader reports it
            while (message := self._outbox.get()) is not None:
                self._channel.send(message)
                message = None  # or its pixels would stay until the next one comes

    def _without_held(self, request: Request) -> Submit:
        """Leaves data in exactly the items that the worker lacks, and names what it should drop."""
        items, fresh = [], {}
        for item in request.prompt.items:
            data = None
            if item.digest in self._held:
                self._held.move_to_end(item.digest)
            elif item.digest not in fresh and item.data is not None:
                data = item.data
                fresh[item.digest] = data.nbytes
            items.append(replace(item, data=data))
        self._held.update(fresh)
        self._held_bytes += sum(fresh.values())
        drop = []
        while self._held_bytes > _HELD_BYTES or len(self._held) > _HELD_ITEMS:
            digest, size = self._held.popitem(last=False)
            self._held_bytes -= size
            drop.append(digest)
        return Submit(replace(request, prompt=replace(request.prompt, items=tuple(items))), drop)

    def _read(self) -> None:
        pacer = Pacer()
        try:
            while isinstance(message := self._channel.receive(), Stepped | Pixels | Wake):
                if isinstance(message, Stepped):
                    self.gauges, self._heard_at = message.gauges, time.monotonic()
                    self._deliver(pacer.due(message.progress, self._heard_at))
                elif isinstance(message, Pixels):
                    self.photos.deliver(message)
                else:
                    self._on_wake(message)
            if isinstance(message, Failed):
                self.failure = self.failure or message.reason
        except EOFError:
            pass
        finally:
            failure = self.failure or self._process.cause_of_death()
            with self._lock:
                self.failure = failure
            self._outbox.put(None)
            self.photos.close()
            self._deliver([Progress(i, [], error=failure) for i in list(self._open)])
            self.gauges = Gauges()
            self.ended.set()

    def _deliver(self, progress: list[Progress]) -> None:
        """Wakes each event loop once, however many of its requests moved."""
        by_loop: dict[asyncio.AbstractEventLoop, list[tuple[Mailbox, Progress]]] = {}
        for each in progress:
            last = each.finish_reason or each.error
            if mailbox := (self._open.pop(each.id, None) if last else self._open.get(each.id)):
                by_loop.setdefault(mailbox.loop, []).append((mailbox, each))
        for loop, mail in by_loop.items():
            try:
                loop.call_soon_threadsafe(_put_all, mail)
            except RuntimeError:  # the loop has closed, so nobody is listening
                for _, each in mail:
                    self.abort(each.id)


def _put_all(mail: list[tuple[Mailbox, Progress]]) -> None:
    for mailbox, progress in mail:
        mailbox.put(progress)
