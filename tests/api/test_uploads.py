"""The order in which bodies that arrive together are read. Nothing here is timed."""

import asyncio

import pytest
from starlette.responses import Response

from vlm.processors.media.policy import MediaPolicy
from vlm_api.server import uploads
from vlm_api.server.callers import Callers
from vlm_api.server.gate import Gate
from vlm_api.server.queue import Queue

LARGE, FOR_EVER = 5_000_000, 3600


@pytest.fixture(autouse=True)
def no_time_limits(monkeypatch):
    monkeypatch.setattr(uploads, "_HEAD_START", FOR_EVER)
    monkeypatch.setattr(uploads, "_BURST", FOR_EVER)


class Senders:
    """Clients of one gate, whose bodies come in three pieces."""

    def __init__(self):
        self.queue, self.read, self.answered = Queue(99, 10**9), "", {}
        self._gate = Gate(Response(), [], self.queue, MediaPolicy(), Callers([], [], []))

    async def send(self, name, size=LARGE, then=None):
        """After its first piece, it may "stall" or "leave"."""

        async def receive():
            await asyncio.sleep(0)
            pieces = self.read.count(name)
            if pieces == 3 or (pieces and then == "stall"):
                await asyncio.Event().wait()
            if pieces and then == "leave":
                return {"type": "http.disconnect"}
            self.read += name
            return {"type": "http.request", "body": b"x", "more_body": pieces < 2}

        async def answer(message):
            self.answered.setdefault(name, message.get("status"))

        headers = [(b"host", b"localhost"), (b"content-length", str(size).encode())]
        scope = {"type": "http", "method": "POST", "path": "/", "headers": headers}
        await asyncio.wait_for(self._gate(scope, receive, answer), 60)

    def together(self, *sending):
        async def run():
            await asyncio.gather(*sending)

        asyncio.run(run())


def test_large_bodies_are_read_in_order_and_small_ones_at_once():
    clients = Senders()
    clients.together(*map(clients.send, "abc"), clients.send("s", 1000))
    assert clients.read.replace("s", "") == "aaabbbccc"
    assert clients.read.rindex("s") < clients.read.index("b")
    assert clients.answered == dict.fromkeys("abcs", 200)


def test_a_body_that_breaks_off_or_is_refused_passes_its_turn_on():
    clients = Senders()
    clients.queue.max_bytes = clients.queue.bytes = 1  # others hold it all
    clients.together(*map(clients.send, "ab"))
    clients.queue.bytes, clients.queue.max_bytes = 0, 99
    clients.together(clients.send("c", then="leave"), clients.send("d"))
    assert clients.answered == {"a": 429, "b": 429, "d": 200}
    assert clients.queue.requests == clients.queue.bytes == 0


@pytest.mark.parametrize("limit", ["_HEAD_START", "_BURST"])
def test_the_wait_for_a_stalled_upload_ends(monkeypatch, limit):
    monkeypatch.setattr(uploads, limit, 0.001)
    clients = Senders()

    async def run():
        stalled = asyncio.create_task(clients.send("a", then="stall"))
        while not clients.read:
            await asyncio.sleep(0)
        await clients.send("b")
        assert not stalled.done()

    asyncio.run(run())
    assert clients.answered == {"b": 200}


async def turns(count=50):
    for _ in range(count):
        await asyncio.sleep(0)


def test_a_head_start_begins_with_the_turn_and_a_cancelled_upload_leaves_the_line(monkeypatch):
    clients = Senders()

    async def run():
        first = asyncio.create_task(clients.send("a", then="stall"))
        await turns()
        monkeypatch.setattr(uploads, "_HEAD_START", 0)
        waiting, last = (asyncio.create_task(clients.send(name)) for name in "bc")
        await turns()
        assert clients.read == "a"
        waiting.cancel()
        await last
        first.cancel()

    asyncio.run(run())
    assert clients.answered == {"c": 200} and not clients.queue.requests


def test_steady_traffic_does_not_wait_but_the_next_burst_does(monkeypatch):
    clients = Senders()

    async def run():
        monkeypatch.setattr(uploads, "_BURST", 0)
        stalled = asyncio.create_task(clients.send("a", then="stall"))
        await turns()
        monkeypatch.setattr(uploads, "_BURST", FOR_EVER)  # too late for the one that has begun
        await clients.send("b")
        assert not stalled.done()
        stalled.cancel()
        await turns()
        await asyncio.gather(*map(clients.send, "cd"))

    asyncio.run(run())
    assert clients.read == "abbbcccddd"
