"""The pages of sliding-window layers, which a sequence gives up as they fall behind its window."""

from dataclasses import dataclass

from vlm.scheduler.cache.radix import Node, SidePool
from vlm.scheduler.sequence import Sequence
from vlm.step import WindowPages


@dataclass
class _Held:
    """One sequence's pages. All counts are of pages, from the start of the sequence."""

    first: int
    pages: list[int]
    offered: int  # those before this have been offered to the prefix cache
    likely: list[range]  # the windows that a later request is likely to start from

    @property
    def end(self) -> int:
        return self.first + len(self.pages)


class WindowManager:
    """Allocates window pages chunk by chunk, so that a long prompt never holds all of its own.

    A page that is given up stays in the prefix cache until its room is needed. A hit needs only one
    window, so the windows at a sequence's branches and at its end outlast the pages between them.
    """

    def __init__(self, pool: SidePool, page_size: int, window: int, step_tokens: int) -> None:
        self.pool, self._page_size, self._window = pool, page_size, window
        self._working_set = min(-(-(window + step_tokens) // page_size), pool.capacity)
        self._held: dict[Sequence, _Held] = {}

    def can_resume(self, path: list[Node], count: int) -> bool:
        """Whether the window before the end of the path's first `count` nodes is all cached."""
        return all(path[i] in self.pool.attached for i in reversed(self._pages_before(count)))

    def can_admit(self, sequence: Sequence, path: list[Node], spare: int) -> bool:
        """Whether there is room for a window and a full chunk, and `spare` pages more."""
        hit = path[self._pages_before(len(path)).start :]
        fresh = min(
            -(-sequence.length // self._page_size) - len(path), self._working_set - len(hit)
        )
        return fresh + sum(map(self.pool.is_idle, hit)) + spare <= self.pool.available

    def admit(self, sequence: Sequence, path: list[Node]) -> None:
        """Hold the cached pages that the sequence's first chunk will read."""
        size, hit = self._page_size, self._pages_before(len(path))
        likely = [hit, *(self._pages_before(end // size) for end in sequence.branches(size))]
        pages = [*map(self.pool.hold, path[hit.start :])]
        self._held[sequence] = _Held(hit.start, pages, len(path), likely)

    def covered(self, sequence: Sequence) -> int:
        """The number of tokens that the sequence has pages for."""
        return self._held[sequence].end * self._page_size

    def grow(self, sequence: Sequence, tokens: int) -> None:
        """Allocate pages until they cover so many tokens."""
        while self.covered(sequence) < tokens:
            self._held[sequence].pages.append(self.pool.take())

    def pages(self, sequence: Sequence) -> WindowPages:
        """List the pages for the sequence's next chunk."""
        held = self._held[sequence]
        return WindowPages(held.first, tuple(held.pages))

    def commit(self, sequence: Sequence) -> None:
        """Cache the pages that are full, and release those behind the window."""
        held = self._held[sequence]
        for i in range(held.offered, len(sequence.path)):
            self.pool.attach(sequence.path[i], held.pages[i - held.first])
        behind = self._first_page(sequence.committed) - held.first
        for i, page in enumerate(held.pages[:behind], held.first):
            self.pool.release(page, any(i in window for window in held.likely))
        del held.pages[:behind]
        held.first, held.offered = held.first + behind, len(sequence.path)

    def release(self, sequence: Sequence) -> None:
        """Give up all of the sequence's pages."""
        held, path, pool = self._held.pop(sequence), sequence.path, self.pool
        # A hit ends with a full page, so its window may start a page before the held ones.
        passed = path[self._pages_before(len(path)).start : held.first]
        for page in [*(pool.hold(node) for node in passed if node in pool.attached), *held.pages]:
            pool.release(page)

    def _pages_before(self, count: int) -> range:
        """The pages that a hit of so many pages needs."""
        return range(self._first_page(count * self._page_size), count)

    def _first_page(self, token: int) -> int:
        """The first page that the token at this index attends to."""
        return max(token + 1 - self._window, 0) // self._page_size
