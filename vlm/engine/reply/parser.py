"""Splits a reply's text into thinking, answer and tool calls, as it comes."""

from dataclasses import dataclass, field
from typing import Literal

from vlm.engine.reply.calls import CallReader
from vlm.engine.reply.text import first_doubt
from vlm.engine.reply.tools import Toolbox
from vlm.engine.reply.types import ToolCall, ToolCallDelta
from vlm.processors.syntax.types import Block, CallSyntax, Channels


@dataclass(frozen=True)
class ReplyFormat:
    """The parts that one reply may have, in their order. Its parser and grammar both follow it.

    Where there are several spellings, the first is the model's own. A grammar has only that one.
    """

    thinking: tuple[Block, ...] = ()  # it may start with one of these
    in_thinking: bool = False  # the prompt has opened the first of those already
    answer: Block | None = None  # its answer may stand in this
    tools: Toolbox | None = None
    calls: tuple[CallSyntax, ...] = ()  # none without tools
    channels: Channels | None = None  # if set, each part is a message with a header


@dataclass
class Parsed:
    """What one piece of text has made certain."""

    thinking: str = ""
    answer: str = ""
    calls: list[ToolCallDelta] = field(default_factory=list)


class ReplyParser:
    """The state machine for one reply. How the text is cut into pieces changes nothing.

    White space beside a marker belongs to the marker. A call that cannot be read stays text.
    """

    def __init__(self, form: ReplyFormat) -> None:
        self._form = form
        self._state: Literal["start", "thinking", "answer", "call", "done"] = "start"
        self._blocks = [*form.thinking, *filter(None, [form.answer])]  # those that may open next
        self._call_openers = tuple(dict.fromkeys(each.opener for each in form.calls))
        self._enders = (*self._call_openers, *([form.answer.closer] if form.answer else []))
        self._bare = tuple(each.bare_start for each in form.calls if each.bare)
        self._closer = ""  # of the thinking
        self._held = ""  # the text that is not certain yet
        self._after_marker = False
        self._reader: CallReader | None = None
        self._gap = ""  # the white space before the open call
        self._parsed = Parsed()
        self.calls: list[ToolCall] = []
        if form.in_thinking:
            self._open(form.thinking[0])

    @property
    def thinking(self) -> bool:
        """Whether the reply is inside its thinking."""
        return self._state == "thinking"

    @property
    def done(self) -> bool:
        """Whether the reply has made the one call that it may make, and so must end."""
        return self._state == "done"

    def awaits(self, token: str) -> bool:
        """Whether a special token could be part of a marker here. If not, it stays hidden."""
        if self._state == "thinking":
            return token in self._closer
        openers = [each.opener for each in self._blocks] if self._state == "start" else []
        return self._state == "call" or any(token in x for x in (*openers, *self._enders))

    def feed(self, piece: str, last: bool = False) -> Parsed:
        """Takes the next piece of the reply, and returns what is now certain."""
        if self._state == "answer" and not self._enders and not self._after_marker:
            return Parsed(answer=piece)
        self._held += piece
        self._parsed = Parsed()
        while self._step(last):
            pass
        return self._parsed

    def _step(self, last: bool) -> bool:
        """Returns whether it passed a marker, or changed its state in another way."""
        if self._after_marker:
            self._held = self._held.lstrip()
            self._after_marker = not self._held
        match self._state:
            case "start":
                return self._start(last)
            case "thinking":
                return self._think(last)
            case "answer":
                return self._answer(last)
            case "call":
                return self._call(last)
        return False

    def _start(self, last: bool) -> bool:
        text = self._held.lstrip()
        if block := next((each for each in self._blocks if text.startswith(each.opener)), None):
            self._held = text[len(block.opener) :]
            self._open(block)
        elif text.startswith(self._bare):
            self._gap, self._held = self._held.removesuffix(text), text
            self._state = "call"
        elif last or not (
            any(each.opener.startswith(text) for each in self._blocks) or (self._bare and not text)
        ):
            self._state = "answer"
        return self._state != "start"

    def _open(self, block: Block) -> None:
        self._state = "answer" if block == self._form.answer else "thinking"
        self._closer, self._after_marker = block.closer, True
        self._blocks = [*filter(None, [self._form.answer])]

    def _think(self, last: bool) -> bool:
        text, marker = self._until((self._closer,), last)
        self._parsed.thinking += text.rstrip() if marker else text
        if marker:
            self._state, self._after_marker = "start", True
        return bool(marker)

    def _answer(self, last: bool) -> bool:
        text, marker = self._until(self._enders, last)
        self._parsed.answer += text.rstrip() if marker else text
        if marker in self._call_openers:
            self._gap, self._held = text[len(text.rstrip()) :], marker + self._held
            self._state = "call"
        return bool(marker)

    def _until(self, markers: tuple[str, ...], last: bool) -> tuple[str, str]:
        """Takes the text up to the first marker, and that. Else it keeps what may lead to one."""
        held = self._held
        if found := [(at, marker) for marker in markers if (at := held.find(marker)) >= 0]:
            at, marker = min(found)
            self._held = held[at + len(marker) :]
            return held[:at], marker
        certain = len(held)
        if markers and not last:
            certain = len(held[: first_doubt(held, markers)].rstrip())
        self._held = held[certain:]
        return held[:certain], ""

    def _call(self, last: bool) -> bool:
        tools = self._form.tools
        assert tools
        reader = self._reader = self._reader or CallReader(self._form.calls, tools, self._emit)
        rest, self._held = reader.feed(self._held, last), ""
        if self.calls and not tools.several:
            self._state = "done"
        elif rest is not None:
            self._state, self._reader = "answer", None
            if reader.count:
                self._held, self._after_marker = rest, True
            else:  # only the opener is certain to be text: a good call may follow it
                opener = next(filter(rest.startswith, self._call_openers), rest[0])
                self._parsed.answer += self._gap + opener
                self._held = rest[len(opener) :]
        return self._state == "answer"

    def _emit(self, delta: ToolCallDelta, call: ToolCall | None) -> None:
        self._parsed.calls.append(delta)
        if call:
            self.calls.append(call)
