"""Staggers large uploads that arrive together, so that they end one after another.

Read side by side, a burst of photos would all end at once, and the GPU would be idle until then.
Only a burst's start is staggered: in steady traffic the GPU has work, and slow clients would queue.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

_LARGE = 1 << 20  # bytes, by Content-Length
_HEAD_START = 0.02  # seconds: about what the GPU takes for a photo
_BURST = 1.0  # seconds


class Uploads:
    """The line of large bodies. Only the event loop touches it."""

    def __init__(self) -> None:
        self._open, self._burst_ends = 0, 0.0
        self._last = asyncio.Event()  # set when the next one may begin

    @asynccontextmanager
    async def in_turn(self, size: int) -> AsyncIterator[None]:
        """Enters once the large body before this one has been read, or has had its head start."""
        if size <= _LARGE:
            yield
            return
        loop, earlier, own = asyncio.get_running_loop(), self._last, asyncio.Event()
        self._last, self._open = own, self._open + 1
        try:
            if self._open == 1:
                self._burst_ends = loop.time() + _BURST
            else:
                with suppress(TimeoutError):
                    async with asyncio.timeout_at(self._burst_ends):
                        await earlier.wait()
            loop.call_later(_HEAD_START, own.set)
            yield
        finally:
            self._open -= 1
            own.set()
