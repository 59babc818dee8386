"""Turns tokens into text as they come."""

import codecs
from collections.abc import Sequence


class TextStream:
    """Holds back a part of a character, and whatever may be the start of a stop string."""

    def __init__(self, stops: Sequence[str], trim: bool) -> None:
        """With `trim`, a first space belongs to the prompt, as after "Assistant:"."""
        self._stops, self._trim = stops, trim
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._held = ""
        self.stopped = False

    def feed(self, piece: bytes, last: bool = False) -> str:
        """Returns the text that is now certain. A stop string, and all after it, never is."""
        text = self._held + self._decoder.decode(piece, last)
        if self._trim and text:
            text, self._trim = text.removeprefix(" "), False
        if found := [(at + len(s), at) for s in self._stops if (at := text.find(s)) >= 0]:
            self.stopped = True
            return text[: min(found)[1]]
        certain = len(text) if last or not self._stops else self._first_doubt(text)
        self._held = text[certain:]
        return text[:certain]

    def _first_doubt(self, text: str) -> int:
        tails = range(len(text))
        return next(
            (i for i in tails if any(s.startswith(text[i:]) for s in self._stops)), len(text)
        )
