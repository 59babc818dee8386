"""A cursor for reading tool calls while they are being written.

The readers are generators that yield whenever they need more text. So each is written as a plain
recursive descent, and yet runs a token at a time.
"""

import re
from collections.abc import Callable, Generator
from typing import TypeVar

T = TypeVar("T")
Reader = Generator[None, None, T]
Sink = Callable[[str], None]

SPACE, SCALAR = re.compile(r"\s*"), re.compile(r"[\w.+-]*")
DEEPEST = 100  # brackets within brackets


class UnreadableError(Exception):
    """The text is not a call in the spelling that is being tried."""


class Scanner:
    """A cursor in a text that is still being written."""

    def __init__(self) -> None:
        self.text, self.at, self.ended = "", 0, False

    def peek(self) -> Reader[str]:
        """The next character, or none at the end."""
        while self.at >= len(self.text) and not self.ended:
            yield
        return self.text[self.at : self.at + 1]

    def take(self, count: int = 1) -> Reader[str]:
        """Takes so many characters, which must be there."""
        for _ in range(count):
            if not (yield from self.peek()):
                raise UnreadableError
            self.at += 1
        return self.text[self.at - count : self.at]

    def span(self, characters: re.Pattern[str], sink: Sink | None = None) -> Reader[str]:
        """Takes the longest run of these characters."""
        start = self.at
        while (yield from self.peek()):
            run = characters.match(self.text, self.at)
            assert run
            self.at = run.end()
            if sink:
                sink(run[0])
            if self.at < len(self.text):
                break
        return self.text[start : self.at]

    def accept(self, marker: str, spaces: bool = True) -> Reader[bool]:
        """Takes the marker if it comes next, with any white space before each of its words."""
        start = self.at
        for word in marker.split() if spaces else [marker]:
            if spaces:
                yield from self.span(SPACE)
            for character in word:
                if (yield from self.peek()) != character:
                    self.at = start
                    return False
                self.at += 1
        return True

    def expect(self, marker: str) -> Reader[None]:
        """Takes a marker that must come next."""
        if not (yield from self.accept(marker)):
            raise UnreadableError

    def until(self, marker: str, sink: Sink | None = None, gap: str = "") -> Reader[str]:
        """Takes the text up to the marker, and drops the marker and a `gap` just before it."""
        start = self.at
        while (found := self.text.find(marker, self.at)) < 0:
            if self.ended:
                raise UnreadableError
            certain = max(self.at, len(self.text) - len(gap + marker) + 1)
            if sink:
                sink(self.text[self.at : certain])
            self.at = certain
            yield
        if sink:
            sink(self.text[self.at : found].removesuffix(gap))
        self.at = found + len(marker)
        return self.text[start:found].removesuffix(gap)
