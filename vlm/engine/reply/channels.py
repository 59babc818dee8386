"""Splits a reply that is a run of messages, by the channel and recipient in each one's header."""

import re
from dataclasses import replace

from vlm.engine.reply.calls import CallReader
from vlm.engine.reply.parser import Parsed, ReplyFormat
from vlm.engine.reply.text import first_doubt
from vlm.engine.reply.types import ToolCall, ToolCallDelta
from vlm.processors.syntax.types import Channels, JsonArguments, NamedCall

_LONGEST_HEADER = 256  # characters


class ChannelParser:
    """`ReplyParser`'s counterpart for `Channels`. How the text is cut into pieces changes nothing.

    Several messages of one kind are joined as paragraphs. Text that has no header goes on with the
    message before it, or else is the answer. A call that cannot be read or made stays text.
    """

    def __init__(self, form: ReplyFormat, channels: Channels) -> None:
        self._form, self._channels = form, channels
        recipient = f" {channels.before_recipient}"
        self._header_starts = channels.start, channels.before_name, recipient, channels.end
        self._in_header, self._channel = True, channels.answer
        self._held = ""  # the text that is not certain yet
        self._reader: CallReader | None = None
        self._written: set[bool] = set()  # the values of `_thinks` for which there has been text
        self._fresh = True  # the open message has no text yet
        self._parsed = Parsed()
        self.calls: list[ToolCall] = []

    @property
    def thinking(self) -> bool:
        """Whether the reply is inside its thinking."""
        return self._thinks and not (self._in_header or self._reader)

    @property
    def done(self) -> bool:
        """Whether the reply has made its call, and so must end."""
        return bool(self.calls)

    def awaits(self, token: str) -> bool:
        """Whether a special token could be part of a marker here. If not, it stays hidden."""
        return self._in_header or token in self._closer

    def feed(self, piece: str, last: bool = False) -> Parsed:
        """Takes the next piece of the reply, and returns what is now certain."""
        self._held += piece
        self._parsed = Parsed()
        while not self.done and (
            self._header if self._in_header else self._call if self._reader else self._text
        )(last):
            pass
        return self._parsed

    @property
    def _thinks(self) -> bool:
        return self._channel == self._channels.thinking

    @property
    def _closer(self) -> str:
        """An answer is the last message, so it may well quote the end marker alone."""
        channels = self._channels
        return channels.between if self._channel == channels.answer else channels.end

    # Each of these returns whether it changed the state.

    def _header(self, last: bool) -> bool:
        held, starts = self._held, self._header_starts
        header, found, rest = held.partition(self._channels.before_text)
        if held.startswith(starts) and len(header) <= _LONGEST_HEADER and found:
            self._held = rest
            self._open(header)
        elif held.startswith(starts):
            if first_doubt(header, [self._channels.before_text]) <= _LONGEST_HEADER:
                return False
        elif not (last and held) and any(each.startswith(held) for each in starts):
            return False
        self._in_header = False
        return True

    def _open(self, header: str) -> None:
        channels, tools = self._channels, self._form.tools
        names = re.findall(rf"{re.escape(channels.before_name)}(\w+)", header)
        self._channel, self._fresh = names[-1] if names else channels.answer, True
        if not (to := re.search(rf" {re.escape(channels.before_recipient)}([\w.-]+)", header)):
            return
        self._held = f"{to[1]} {self._held}"
        if tools and to[1].startswith(channels.before_function):
            call = NamedCall("", "", JsonArguments())
            spelling = replace(self._form.calls[0], opener=channels.before_function, call=call)
            self._reader = CallReader([spelling], tools, self._emit)

    def _text(self, last: bool) -> bool:
        text, found, self._held = self._held.partition(self._closer)
        if found:
            self._held = found.removeprefix(self._channels.end) + self._held
        elif last:
            text = text.removesuffix(self._channels.end)
        else:
            certain = first_doubt(text, [self._closer])
            text, self._held = text[:certain], text[certain:]
        if text:
            text = "\n\n" * (self._fresh and self._thinks in self._written) + text
            self._written.add(self._thinks)
            self._fresh = False
            if self._thinks:
                self._parsed.thinking += text
            else:
                self._parsed.answer += text
        self._in_header = bool(found)
        return self._in_header

    def _call(self, last: bool) -> bool:
        assert self._reader
        rest, self._held = self._reader.feed(self._held, last), ""
        if rest is not None:
            self._reader, self._held, self._channel = None, rest, self._channels.remarks
        return rest is not None

    def _emit(self, delta: ToolCallDelta, call: ToolCall | None) -> None:
        self._parsed.calls.append(delta)
        if call:
            self.calls.append(call)
