"""A job's model behind a running server: ours, or any that speaks OpenAI's API."""

import asyncio
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import cached_property, partial
from typing import Any
from urllib.parse import urlsplit

import msgspec

from vlm.batch.outage import Stopped
from vlm.batch.rows import Entry
from vlm.batch.runners.captioner import Captioner, wait_for
from vlm.batch.runners.client import Client, Response, Usage
from vlm.batch.runners.local import background_loop
from vlm.batch.runners.model import Answer, Ask, Rows, Task
from vlm.batch.runners.reading import Reader
from vlm.batch.runners.uploads import content_parts
from vlm.batch.trial import Trials, is_suspect, marked
from vlm.errors import InvalidInput
from vlm.processors.options import MediaOptions
from vlm.processors.syntax.types import GENERIC_PAGES, PageSyntax

WIDTH = 384  # one and a half times what a server on a GPU runs at once


class ServerWorkers:
    """A server. It is first reached once the job needs it, and left when `stack` closes."""

    def __init__(
        self, url: str, name: str | None, key: str | None, width: int | None, stack: ExitStack
    ) -> None:
        """`name` is the model to ask for, which may be left out if the server has only one."""
        if width is not None and width < 1:
            raise InvalidInput("--concurrency must be at least 1", "concurrency")
        key = (os.environ.get("VLM_API_KEY", "") if key is None else key).strip()
        if not (key.isascii() and key.isprintable()):
            raise InvalidInput("the API key must be printable ASCII", "api_key")
        self._client, self._name, self._width = Client(_base(url), key), name, width or WIDTH
        self._loop = background_loop(self)
        stack.callback(lambda: wait_for(self._client.close(), self._loop))

    def model(self, chosen: str | None) -> tuple[str, dict[str, Any]]:
        """Return the model's name, which is all that a server tells. Its address may change."""
        name = self._find(chosen or self._name)
        self._name = name
        return f"{name} on a server", {"model": f"served:{name}"}

    def start(self, task: Task, in_order: bool = True) -> Callable[[Iterator[Entry]], Rows]:
        """Return a function that makes the rows of entries."""
        ours = any(card.owned_by == "vlm" for card in self._cards.data)
        model = ServerModel(self._client, self._find(self._name), ours, self._width)
        return Captioner(model, task, self._loop, in_order).each

    def page_syntax(self) -> PageSyntax:
        """Return how the model reads a page. Only our own server says."""
        name = self._find(self._name)
        card = next(card for card in self._cards.data if card.id == name)
        ours = card.owned_by == "vlm" and card.pages
        return msgspec.convert(card.pages, PageSyntax) if ours else GENERIC_PAGES

    @cached_property
    def _cards(self) -> Response:
        return wait_for(self._client.call("models"), self._loop)

    def _find(self, name: str | None) -> str:
        names = [card.id for card in self._cards.data]
        bases = [card for card in self._cards.data if not card.parent]
        if name in names or (name is None and len({card.root or card.id for card in bases}) == 1):
            return name or bases[0].id
        problem = "say which model with --model" if name is None else f"there is no model {name!r}"
        raise InvalidInput(f"{problem}; {self._client.url} has: {', '.join(names):.500}", "model")


class ServerModel:
    """A `Model` behind a server. Media are read here and sent in each request."""

    def __init__(self, client: Client, name: str, ours: bool, width: int) -> None:
        self._client, self._name, self._ours, self.width = client, name, ours, width
        self._reader, self._trials = Reader(), Trials()
        self._requests = asyncio.Semaphore(width)

    async def check(self, ask: Ask) -> None:
        """Raise InvalidInput if a request of this form would fail whatever its media."""
        brief = {n: 1 for n in ("max_tokens", "max_completion_tokens") if n in ask.options}
        hello = Ask(ask.text, ask.system, {**ask.options, **brief})
        await self._answer(hello, Entry(""), [{"type": "text", "text": "Hello"}])

    async def ask(self, entry: Entry, asks: Sequence[Ask]) -> list[Answer]:
        """Answer each request about an entry. The first goes ahead, so the rest hit its prefix."""
        options = asks[0].options_for(entry)
        with ExitStack() as holding:
            with await self._reader.turn():
                media = await self._reader.contents(entry)
                encode = partial(content_parts, media, options, self._ours)
                if is_suspect(entry.marker):
                    await asyncio.to_thread(self._trials.survive, encode)
                with marked(entry.marker):
                    parts, size = await self._reader.aside(encode)
                holding.enter_context(self._reader.holding(size * len(asks)))
            first = await self._answer(asks[0], entry, parts)
            others = [asyncio.create_task(self._answer(ask, entry, parts)) for ask in asks[1:]]
            try:
                return [first, *await asyncio.gather(*others)]
            finally:
                for task in others:
                    task.cancel()

    async def _answer(self, ask: Ask, entry: Entry, parts: Sequence[Any]) -> Answer:
        options = {n: v for n, v in ask.options_for(entry).items() if n != "pages"}  # drawn here
        if not self._ours:
            options.pop("detail", None)  # it is in each part
            if unknown := sorted(options.keys() & MediaOptions.__annotations__):
                problem = f"{unknown[0]} needs a vlm server; another would ignore it or refuse it"
                raise Stopped(problem)
        route = "embeddings" if ask.text is None else "chat/completions"
        async with self._requests:
            body = options | {"model": self._name, "messages": ask.around(parts)}
            response = await self._client.call(route, msgspec.json.encode(body))
        usage = response.usage or Usage()
        if not (response.data if ask.text is None else response.choices):
            raise InvalidInput("the server's response holds no answer")
        if ask.text is None:
            return Answer(prompt_tokens=usage.prompt_tokens, vector=response.data[0].embedding)
        choice, counts = response.choices[0], (usage.prompt_tokens, usage.completion_tokens)
        tokens = (choice.logprobs.content if choice.logprobs else None) or []
        logprobs = [(bytes(t.raw or t.token.encode()), t.logprob) for t in tokens]
        return Answer(choice.message.content or "", choice.finish_reason, *counts, logprobs)


def _base(url: str) -> str:
    """Return the URL that the routes hang from. A bare address means its `/v1`."""
    url = url if "://" in url else f"http://{url}"
    try:
        parts = urlsplit(url)
        good = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        good = False
    if not good or parts.query or parts.username:
        raise InvalidInput("--url must be like http://localhost:8000, with no key in it", "url")
    base = url.rstrip("/").removesuffix("/chat/completions")
    return base if parts.path.strip("/") else f"{base}/v1"
