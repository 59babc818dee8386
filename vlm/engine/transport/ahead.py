"""Has an idle worker prefill the start of a prompt, while the rest of its video is decoded.

Each such start is a request of its own, whose reply nobody reads. The real request then finds it
in the prefix cache.
"""

import asyncio
from collections.abc import Callable, Iterator

from vlm.engine.request.sections import leading
from vlm.engine.transport.link import Link, Mailbox
from vlm.engine.transport.ranks import Ranks
from vlm.inputs import Prompt, Request, Sampling


class Ahead:
    """Runs the starts of one prompt, one at a time."""

    def __init__(self, link: Link | Ranks, ids: Iterator[int], priority: int) -> None:
        self._link, self._ids, self._priority = link, ids, priority
        self._latest: Callable[[], Prompt] | None = None
        self._running: asyncio.Task[None] | None = None
        self._length, self._closed = 0, False
        self.prefilled = 0  # tokens that the starts computed
        self.cached_before = 0  # those that the first start found in the prefix cache

    def offer(self, prompt: Callable[[], Prompt]) -> None:
        """Takes what builds the prompt, with the data that there is so far."""
        self._latest = prompt
        if not self._closed and (not self._running or self._running.done()):
            self._running = asyncio.create_task(self._run())

    async def finish(self) -> None:
        """Waits for the start that is running, which the real request would compute again."""
        self._closed = True
        if self._running:
            await self._running

    def close(self) -> None:
        """Aborts whatever is running."""
        self._closed = True
        if self._running:
            self._running.cancel()

    async def _run(self) -> None:
        link = self._link
        while self._latest and not (self._closed or link.open_requests or link.failure):
            start, self._latest = leading(self._latest(), link.holds), None
            if start is None or len(start) <= self._length:
                return
            sampling, mailbox = Sampling(max_tokens=1, embeds=True), Mailbox()
            request = Request(next(self._ids), start, sampling, self._priority)
            if not link.submit(request, mailbox):
                return
            try:
                step = (await mailbox.take())[0]
            finally:
                link.abort(request.id)
            if step.error:  # the real request meets it again, and reports it
                self._closed = True
                return
            if not self._length:
                self.cached_before = step.cached_tokens
            self.prefilled += len(start) - max(self._length, step.cached_tokens)
            self._length = len(start)
