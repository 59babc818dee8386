"""Staggers large uploads that arrive together, so that they end one after another.

Read side by side, a burst of photos would all end at once, and the GPU would be idle until then.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

_LARGE = 1 << 20  # bytes
_HEAD_START = 0.02  # seconds. About a photo's prefill, so a burst of slow clients loses nothing
_LONGEST_WAIT = 1.0  # seconds


class Uploads:
    """The line of large bodies. Only the event loop touches it."""

    def __init__(self) -> None:
        self._last: asyncio.Event | None = None  # set when the next one may begin

    @asynccontextmanager
    async def in_turn(self, size: int) -> AsyncIterator[None]:
        """Enters once the large body before this one has been read, or has had its head start."""
        if size <= _LARGE:
            yield
            return
        earlier, own = self._last, asyncio.Event()
        self._last = own
        try:
            if earlier:
                with suppress(TimeoutError):
                    async with asyncio.timeout(_LONGEST_WAIT):
                        await earlier.wait()
            asyncio.get_running_loop().call_later(_HEAD_START, own.set)
            yield
        finally:
            own.set()
