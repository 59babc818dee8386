"""The front's end of a model that has several ranks. They start together, and end together."""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from functools import partial
from threading import Event, Lock, Thread
from typing import Any, TypeVar, cast

from msgspec import Struct
from msgspec.structs import astuple, replace

from vlm import peers
from vlm.config import EngineConfig
from vlm.engine.transport.link import CLOSED, Link, Mailbox
from vlm.engine.transport.processes import LocalProcess, Process
from vlm.engine.transport.routing import Router
from vlm.errors import EngineError
from vlm.inputs import Request
from vlm.step import Gauges
from vlm.wire import Device, Join, Load, Open, Ready, Seat, Wake

_GLANCE = 2  # seconds between looks at whether a leader has fallen silent

Answer = TypeVar("Answer")


class Ranks:
    """A Link to each rank, with the methods of one. Requests go to the groups' leaders.

    A rank cannot leave a step without the others waiting for it for ever. So when one ends, or a
    leader falls silent, all are killed and every open request fails with the reason.
    """

    def __init__(self, config: EngineConfig, started: Sequence[tuple[Process, Seat]]) -> None:
        self._config, self._lock = config, Lock()
        self._processes, self._seats = zip(*started, strict=True)
        self.links = [Link(process, self._wake) for process in self._processes]
        self.leaders = [self.links[rank] for rank in config.layout.leaders]
        self.photos = self.leaders[0].photos
        self._router = Router(len(self.leaders), 0, 0)
        self._failure: str | None = None
        self.ended = Event()

    @property
    def failure(self) -> str | None:
        """What ended the first rank to end."""
        return self._failure or next((x.failure for x in self.links if x.failure), None)

    @property
    def gauges(self) -> Gauges:
        """The sums of all groups' gauges."""
        return Gauges(*map(sum, zip(*(astuple(x.gauges) for x in self.leaders), strict=True)))

    @property
    def open_requests(self) -> int:
        """The number that are running in any group, or waiting there."""
        return sum(link.open_requests for link in self.leaders)

    @property
    def silence(self) -> float:
        """The longest for which a leader has had work, and said nothing."""
        return max(link.silence for link in self.leaders)

    def tell(self, message: Struct) -> None:
        """Sends each rank a start-up message, as it applies to that rank."""
        own: Iterable[Struct] = [message] * len(self.links)
        if isinstance(message, Open):
            own = [replace(message, seat=seat) for seat in self._seats]
        if isinstance(message, Load):
            own = self._on_each([partial(x.localize, message) for x in self._processes])
        for link, each in zip(self.links, own, strict=True):
            link.tell(each)

    def expect(self, kind: type[Answer]) -> Answer:
        """Waits for all ranks' start-up answers, and returns the one that stands for them all."""
        answer: Any = self._on_each([partial(link.expect, kind) for link in self.links])[0]
        if isinstance(answer, Device) and len(self.links) > 1:
            self.tell(Join(self._seats[0].address, answer.port))
        if isinstance(answer, Ready):
            groups = len(self.leaders)
            self._router = Router(groups, answer.kv_tokens, max(8, answer.max_running // 4))
            answer = replace(answer, max_running=groups * answer.max_running)
        return cast(Answer, answer)

    def serve(self) -> None:
        """Ends start-up, and starts to watch the ranks."""
        for link in self.links:
            link.serve()
            Thread(target=self._watch, args=(link,), name="vlm-watch", daemon=True).start()

    def holds(self, digest: bytes) -> bool:
        """Whether any group has that item's decoded data."""
        return any(link.holds(digest) for link in self.leaders)

    def submit(self, request: Request, mailbox: Mailbox) -> bool:
        """Sends a request to a group, unless an item has no data and that group lacks it too."""
        if failure := self.failure:
            raise EngineError(failure)
        with self._lock:
            loads = [link.open_requests for link in self.leaders]
            group = self._router.choose(request.prompt, loads) if loads[1:] else 0
            return self.leaders[group].submit(request, mailbox)

    def abort(self, request_id: int) -> None:
        """Stops a request, unless it has finished."""
        for link in self.leaders:
            link.abort(request_id)

    def close(self, reason: str = CLOSED) -> None:
        """Kills all ranks. Open requests fail with the first reason that was given."""
        with self._lock:
            self._failure = self._failure or reason
            for link in self.links:  # before any rank can fail for want of another
                link.failure = link.failure or self._failure
        for link in self.links:
            link.close()

    def _on_each(self, calls: list[Callable[[], Answer]]) -> list[Answer]:
        """Makes blocking calls side by side. The first to fail ends all ranks, and so the rest."""
        with ThreadPoolExecutor(len(calls), "vlm-start") as threads:
            waits = [threads.submit(call) for call in calls]
            try:
                for wait in as_completed(waits):
                    wait.result()
            except BaseException:
                self.close()
                raise
        return [wait.result() for wait in waits]

    def _wake(self, call: Wake) -> None:
        for link in self.leaders:
            link.wake(call)

    def _watch(self, link: Link) -> None:
        limit = self._config.tuning.hung_seconds
        while not link.ended.wait(_GLANCE):
            if link.silence > limit:
                self.close(f"the ranks finished no step for {limit:g} seconds, and were stopped")
        self.close(link.failure or CLOSED)
        if all(each.ended.is_set() for each in self.links):
            self.ended.set()


def start_link(config: EngineConfig, again: bool = False) -> Link | Ranks:
    """Start a model's processes. If it starts `again`, a cluster gets time to replace a node."""
    count, secret = config.layout.ranks, peers.new_secret()
    if config.ray:
        from vlm.engine.transport.hosts import start_on_ray

        return Ranks(config, start_on_ray(config, secret, again))
    if count == 1:
        return Link()
    seats = [Seat(rank, "127.0.0.1", secret, rank, count) for rank in range(count)]
    return Ranks(config, [(LocalProcess(f"rank {seat.rank}"), seat) for seat in seats])
