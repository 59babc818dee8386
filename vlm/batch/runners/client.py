"""An HTTP client of OpenAI's API that suits a long job."""

import asyncio
import io
import time
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any

import aiohttp
import msgspec
from msgspec import Struct

from vlm.batch.outage import PATIENCE, Stopped, Unreachable, patiently_async
from vlm.errors import EngineError, InvalidInput

_STRIKES = 3  # failures of a server that is otherwise well, after which a request is to blame
_TIMEOUT = aiohttp.ClientTimeout(sock_connect=20, sock_read=3600)  # a reply may queue for long


class Usage(Struct):
    """The token counts of a response."""

    prompt_tokens: int = 0
    completion_tokens: int = 0


class _Token(Struct):
    """A token of an answer, with its log probability."""

    token: str
    logprob: float
    raw: list[int] | None = msgspec.field(default=None, name="bytes")


class _Logprobs(Struct):
    """The scored tokens of an answer."""

    content: list[_Token] | None = None


class _Message(Struct):
    """An answer's text."""

    content: str | None = None


class _Choice(Struct):
    """One answer of a completion."""

    message: _Message
    finish_reason: str | None = None
    logprobs: _Logprobs | None = None


class _Datum(Struct):
    """A model's card, or an embedding."""

    id: str = ""
    owned_by: str | None = None
    root: str | None = None  # the names of one model share it
    parent: str | None = None
    pages: Any = None  # how our server's model reads a page
    embedding: list[float] = []


class Response(Struct):
    """What is read of a completion, of embeddings, or of the list of models."""

    choices: list[_Choice] = []
    data: list[_Datum] = []
    usage: Usage | None = None


class Client:
    """Sends requests until they are answered. It waits as told, and outlasts a restart."""

    def __init__(self, url: str, key: str | None) -> None:
        self.url, self._key = url, key
        self._session: aiohttp.ClientSession | None = None
        self._not_before = 0.0  # for all requests, since Retry-After speaks of the client
        self._answered = 0
        self._answered_at = time.monotonic()

    async def call(self, route: str, body: bytes | None = None) -> Response:
        """Raises Stopped if the server is at fault, and another VLMError if the request is."""
        strikes, answered = 0, self._answered

        async def attempt() -> Response:
            nonlocal strikes, answered
            try:
                return await self._send(route, body)
            except _Broke as error:
                if not self._answered:
                    raise Stopped(str(error)) from None
                # A proxy before a dead server breaks every request. That is no one's strike.
                strikes += error.alive or (error.reached and self._answered > answered)
                answered = self._answered
                if strikes == _STRIKES:
                    raise EngineError(str(error)) from None
                raise

        return await patiently_async(attempt)

    async def close(self) -> None:
        """Close the connections."""
        if self._session:
            await self._session.close()

    async def _send(self, route: str, body: bytes | None) -> Response:
        began, told = time.monotonic(), 0.0
        while True:
            while (wait := self._not_before - time.monotonic()) > 0:
                await asyncio.sleep(wait)
            status, headers, content = await self._exchange(route, body)
            asked = _retry_after(headers.get("Retry-After", ""))
            if status != 429 and (status != 503 or asked is None):
                break
            if (now := time.monotonic()) > max(began, self._answered_at) + PATIENCE + told:
                raise Stopped(f"{self.url} has been busy for too long: {_message(content)}")
            told = max(1 if asked is None else asked, 0.1)
            self._not_before = max(self._not_before, now + told)
        if status == 200:
            try:
                response = msgspec.json.decode(content, type=Response)
            except msgspec.DecodeError as error:
                raise Stopped(f"{self.url} does not answer as OpenAI's API does: {error}") from None
            self._answered, self._answered_at = self._answered + 1, time.monotonic()
            return response
        if status in (400, 413, 415, 422):
            raise InvalidInput(_message(content))
        problem = f"{self.url}/{route} answered {status}: {_message(content)}"
        if status >= 500 or status == 408:
            raise _Broke(problem, reached=status != 503, alive=status == 500)
        raise Stopped(problem + "; give --api-key, or set VLM_API_KEY" * (status == 401))

    async def _exchange(self, route: str, body: bytes | None) -> tuple[int, Any, bytes]:
        headers = {"Content-Type": "application/json"}
        headers |= {"Authorization": f"Bearer {self._key}"} if self._key else {}
        self._session = self._session or aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0), timeout=_TIMEOUT
        )
        data = None if body is None else aiohttp.BytesIOPayload(io.BytesIO(body))
        try:
            async with self._session.request(
                "GET" if body is None else "POST",
                f"{self.url}/{route}",
                data=data,
                headers=headers,
                allow_redirects=False,  # media and the key go only where the user said
            ) as response:
                return response.status, response.headers, await response.read()
        except (aiohttp.ClientError, OSError) as error:
            unmet = aiohttp.ClientConnectorError | aiohttp.ConnectionTimeoutError
            problem = f"cannot reach {self.url}: {str(error) or type(error).__name__}"
            raise _Broke(problem, reached=not isinstance(error, unmet)) from None


class _Broke(Unreachable):
    """A failed exchange. The server was `reached` by the request, and may be `alive` after it."""

    def __init__(self, problem: str, reached: bool, alive: bool = False) -> None:
        super().__init__(problem)
        self.reached, self.alive = reached, alive


def _retry_after(value: str) -> float | None:
    """Read the header, which holds seconds or a date."""
    with suppress(ValueError):
        return min(float(value), 86400)
    with suppress(ValueError):
        return parsedate_to_datetime(value).timestamp() - time.time()
    return None


def _message(content: bytes) -> str:
    with suppress(msgspec.DecodeError, KeyError, TypeError, AttributeError):
        found = msgspec.json.decode(content)
        error = found.get("error", found)
        message, param = str(error["message"]), str(error.get("param"))
        return message.removeprefix(f"{param}: ") if param.startswith("messages") else message
    return " ".join(content[:300].decode(errors="replace").split())
