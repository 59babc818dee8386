"""What every request passes first: its id, the key, the queue, its body, and the log."""

import asyncio
import logging
import re
import secrets
import time
import traceback
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field

import msgspec
from starlette.exceptions import HTTPException
from starlette.routing import Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from vlm.config import format_bytes
from vlm.processors.media.policy import MediaPolicy
from vlm_api.server.callers import Callers
from vlm_api.server.errors import error_response
from vlm_api.server.exchange import GONE, Exchange
from vlm_api.server.queue import Queue, Ticket
from vlm_api.server.uploads import Uploads

log = logging.getLogger("vlm")

IGNORED_HEADER = "x-ignored-fields"
_PATIENCE = 60  # seconds between two pieces of a body
_OWN_ID = re.compile(rb"[\w.:-]{1,128}")
_PROBES = ("/health", "/ping", "/metrics")
_NAME = re.compile(r"[\w.\[\]-]{1,128}", re.ASCII)  # of a field, if it may go in a header or a log
_UNPRINTED = re.compile(r"[0-9a-f]{32}|[^\w./:-]", re.ASCII)  # of a path: ids, and odd characters


@dataclass(frozen=True)
class Gate:
    """ASGI middleware that authenticates, bounds and logs requests, and cancels abandoned ones."""

    app: ASGIApp
    routes: Sequence[Route]
    queue: Queue
    policy: MediaPolicy
    callers: Callers
    _uploads: Uploads = field(default_factory=Uploads)
    _turnstile: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(4))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        headers, began = dict(scope["headers"]), time.monotonic()
        own_id = _OWN_ID.fullmatch(headers.get(b"x-request-id", b""))
        id = own_id[0].decode() if own_id else f"req_{secrets.token_hex(12)}"
        exchange = scope["exchange"] = Exchange(id, self.policy.max_json_depth)
        exchange.foreign_host = self.callers.is_foreign_host(headers)

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                exchange.status = message["status"]
                message["headers"] = [*message["headers"], *_own_headers(exchange)]
            elif 400 <= exchange.status < GONE and not exchange.fault:
                exchange.fault = _field_at_fault(message.get("body", b""))
            await send(message)

        try:
            self.callers.check(scope, headers)
            if scope["method"] != "POST" or scope["path"] in _PROBES:
                await self.app(scope, receive, send_with_id)
            elif await self._read(exchange, headers, receive):
                await self._take_turn()
                await self._while_connected(scope, receive, send_with_id)
        except HTTPException as error:
            await error_response(error, scope)(scope, receive, send_with_id)
        except asyncio.CancelledError:  # by the server's shutdown, which answers for us
            exchange.status = 503
            raise
        except Exception as error:  # the app has answered 500; the message may quote the prompt
            frames = "".join(traceback.format_tb(error.__traceback__))
            log.error("%s failed with %s\n%s", exchange.id, type(error).__name__, frames)
        finally:
            if exchange.ticket:
                exchange.ticket.release()
            self._record(scope, exchange, time.monotonic() - began)

    async def _read(
        self, exchange: Exchange, headers: dict[bytes, bytes], receive: Receive
    ) -> bool:
        """Takes a place in the queue and reads the body. Returns False if the client left."""
        self._check_size(announced := int(headers.get(b"content-length", 0)))
        exchange.ticket = Ticket(self.queue)
        async with self._uploads.in_turn(announced):
            return await self._read_pieces(exchange, receive)

    async def _read_pieces(self, exchange: Exchange, receive: Receive) -> bool:
        size, more = 0, True
        while more:
            try:
                async with asyncio.timeout(_PATIENCE):
                    message = await receive()
            except TimeoutError:
                raise HTTPException(408, f"no more of the body came for {_PATIENCE} s") from None
            if message["type"] == "http.disconnect":
                return False
            piece, more = message.get("body", b""), message.get("more_body", False)
            self._check_size(size := size + len(piece))
            exchange.hold(len(piece))
            exchange.pieces.append(piece)
        return True

    async def _take_turn(self) -> None:
        """Lets a burst in a few at each turn of the loop.

        Otherwise the first request, and every open stream, would wait until the last was parsed.
        """
        async with self._turnstile:
            await asyncio.sleep(0)

    def _check_size(self, size: int) -> None:
        if size > (most := self.policy.max_body_bytes):
            limit = format_bytes(most) if most >= 10**7 else f"{most} bytes"
            raise HTTPException(413, f"the body is over the limit of {limit} (--max-body-size)")

    async def _while_connected(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Cancels the route, wherever it is, the moment that its client leaves."""

        async def watch() -> None:
            await receive()  # the body has been read, so only word of that can come
            deadline.reschedule(0)

        try:
            async with asyncio.timeout(None) as deadline:
                watcher = asyncio.create_task(watch())
                try:
                    await self.app(scope, receive, send)
                finally:
                    watcher.cancel()
        except TimeoutError:
            if not deadline.expired():
                raise
            scope["exchange"].status = GONE

    def _record(self, scope: Scope, exchange: Exchange, seconds: float) -> None:
        # By its pattern, since an id gives access, and a metric's labels must be few.
        path = scope["path"]
        route = next((each.path_format for each in self.routes if each.path_regex.match(path)), "")
        self.queue.answered[route or "other", exchange.status] += 1
        level = logging.DEBUG if route in _PROBES and exchange.status != 401 else logging.INFO
        shown = route or _UNPRINTED.sub("_", path[:1000])[:100]
        note = f" field={exchange.fault}" if exchange.fault else exchange.note
        facts = exchange.id, scope["method"], shown, exchange.status, seconds, note
        names = "request_id", "method", "path", "status", "seconds"
        fields = dict(zip(names, facts, strict=False))  # for JSON logs
        fields |= {"field": exchange.fault} if exchange.fault else {}
        log.log(level, "%s %s %s %d %.3fs%s", *facts, extra={"fields": fields})


def _own_headers(exchange: Exchange) -> list[tuple[bytes, bytes]]:
    headers = [(b"x-request-id", exchange.id.encode())]
    if names := [name for name in dict.fromkeys(exchange.ignored) if _NAME.fullmatch(name)]:
        headers.append((IGNORED_HEADER.encode(), ", ".join(names[:32]).encode()))
    return headers


def _field_at_fault(body: bytes) -> str:
    """Reads it from the response, which a replica may have made. The message may quote content."""
    with suppress(msgspec.DecodeError, LookupError, TypeError):
        if _NAME.fullmatch(param := msgspec.json.decode(body)["error"]["param"]):
            return str(param)
    return ""
