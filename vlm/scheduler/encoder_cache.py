"""Decides which items' features the runtime keeps."""

from collections import Counter, OrderedDict

from vlm.inputs import MediaItem


class EncoderCache:
    """An LRU cache, bounded in tokens. Items that no sequence pins stay until room is needed."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.available = capacity  # tokens that are free or idle
        self._free = capacity
        self._tokens: dict[bytes, int] = {}
        self._pins: Counter[bytes] = Counter()
        self._idle: OrderedDict[bytes, None] = OrderedDict()
        self._spoiled: set[bytes] = set()  # pinned still
        self._dropped: list[bytes] = []  # spoiled ones that the runtime has yet to be told of

    def __contains__(self, item: MediaItem) -> bool:
        return item.digest in self._tokens

    def can_pin(self, item: MediaItem) -> bool:
        """Whether the item is held and sound, or there is room to make it."""
        return item.digest not in self._spoiled if item in self else item.tokens <= self.available

    def pin(self, item: MediaItem) -> list[bytes]:
        """Keep an item, if `can_pin` allows. Returns the digests that were evicted for it."""
        evicted, self._dropped = self._dropped, []
        if item not in self:
            while self._free < item.tokens:
                evicted.append(next(iter(self._idle)))
                self.forget(evicted[-1])
            self._free -= item.tokens
            self._tokens[item.digest] = item.tokens
        if not self._pins[item.digest]:
            self.available -= item.tokens
            self._idle.pop(item.digest, None)
        self._pins[item.digest] += 1
        return evicted

    def unpin(self, item: MediaItem) -> None:
        """Undo one `pin`."""
        self._pins[item.digest] -= 1
        if not self._pins[item.digest]:
            del self._pins[item.digest]
            self.available += item.tokens
            self._idle[item.digest] = None
            if item.digest in self._spoiled:
                self._spoiled.remove(item.digest)
                self._dropped.append(item.digest)
                self.forget(item.digest)

    def spoil(self, digest: bytes) -> None:
        """Mark a pinned item's features as wrong. They go with their last pin."""
        self._spoiled.add(digest)

    def forget(self, digest: bytes) -> None:
        """Drop an idle item."""
        del self._idle[digest]
        self._free += self._tokens.pop(digest)
