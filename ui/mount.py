"""Puts the web chat on the API's port, while it runs in a process of its own.

Importing Gradio takes seconds and drawing answers takes the interpreter, so neither happens beside
the API's streams. This side only passes bytes along. The first visit starts the process, so a
server that only programs use never pays for it.
"""

import asyncio
import contextlib
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import httpx
from starlette.requests import ClientDisconnect, Request
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from vlm_ui.gate import is_page

# Of one connection, or added again by the server in front.
_NOT_PASSED = {b"connection", b"keep-alive", b"transfer-encoding", b"expect", b"date", b"server"}


class WebChat:
    """An ASGI app: the page's paths go to the chat, and all else to `api`."""

    def __init__(self, api: ASGIApp, address: tuple[str, int], api_key: str | None) -> None:
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(address[0], address[0])
        self._url = f"http://{f'[{host}]' if ':' in host else host}:{address[1]}"
        self._api, self._key = api, api_key
        self._child: _Child | None = None
        self._lock = threading.RLock()

    def start(self) -> "_Child":
        """Returns at once; visitors wait on the child's socket. Replaces a child that has died."""
        with self._lock:
            if not self._child or self._child.process.poll() is not None:
                self.close()
                self._child = _Child(self._url, self._key)
            return self._child

    def close(self) -> None:
        with self._lock:
            if self._child:
                self._child.close()
                self._child = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or not is_page(scope["path"]):
            return await self._api(scope, receive, send)
        request = Request(scope, receive)
        target = scope["raw_path"] + (b"?" + scope["query_string"]) * bool(scope["query_string"])
        outgoing = httpx.Request(
            request.method,
            "http://chat",
            headers=[pair for pair in scope["headers"] if pair[0] not in _NOT_PASSED],
            content=request.stream() if request.method == "POST" else None,
            extensions={"target": target},
        )
        try:
            response = await self.start().transport.handle_async_request(outgoing)
        except ClientDisconnect:
            return None
        except httpx.TransportError:
            problem = "The web chat is not running; the server's log says why. Reload to try again."
            return await PlainTextResponse(problem, 502)(scope, receive, send)
        # The chat ends an answer when its reader goes, so a disconnect must reach it.
        tasks = [asyncio.create_task(_relay(response, send)), asyncio.create_task(_gone(receive))]
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
            await response.aclose()


class _Child:
    def __init__(self, url: str, key: str | None) -> None:
        self._folder = Path(tempfile.mkdtemp(prefix="vlm-chat-"))  # only its owner may enter
        path = str(self._folder / "socket")
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(path)
            listener.listen(1024)
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", "vlm_ui", url, self._folder, str(listener.fileno())],
                env=os.environ | {"VLM_API_KEY": key or ""},
                stdin=subprocess.PIPE,  # it ends when this closes, however we end
                pass_fds=[listener.fileno()],
                start_new_session=True,  # Ctrl-C is for us
            )
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=8)
        self.transport = httpx.AsyncHTTPTransport(uds=path, verify=False, limits=limits)  # no TLS

    def close(self) -> None:
        self.process.kill()
        self.process.communicate()
        shutil.rmtree(self._folder, ignore_errors=True)


async def _relay(response: httpx.Response, send: Send) -> None:
    headers = [(k.lower(), v) for k, v in response.headers.raw if k.lower() not in _NOT_PASSED]
    await send({"type": "http.response.start", "status": response.status_code, "headers": headers})
    with contextlib.suppress(httpx.TransportError):  # the child died; the visitor is cut off too
        async for chunk in response.aiter_raw():
            await send({"type": "http.response.body", "body": chunk, "more_body": True})
        await send({"type": "http.response.body"})


async def _gone(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
