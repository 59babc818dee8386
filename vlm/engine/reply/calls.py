"""Reads tool calls in any declared spelling, and turns their arguments into JSON as they come."""

import json
import re
import secrets
from collections.abc import Callable, Sequence

import msgspec

from vlm.engine.grammar.schema import PYTHON_CONSTANTS, argument_types, types_of
from vlm.engine.reply.literals import keyword_arguments
from vlm.engine.reply.scanner import DEEPEST, SCALAR, SPACE, Reader, Scanner, Sink, UnreadableError
from vlm.engine.reply.tools import Toolbox
from vlm.engine.reply.types import ToolCall, ToolCallDelta
from vlm.processors.syntax.types import (
    CallSyntax,
    JsonCall,
    NamedCall,
    PythonArguments,
    QuotedArguments,
    TaggedArguments,
)

_NAME, _PLAIN = re.compile(r"[\w.-]*"), re.compile(r'[^"\\]*')
_BARE_KEY = re.compile(r"[^:{}\[\],<]*")


class CallReader:
    """Reads one run of calls, from its opener on, in the first of the spellings that fits.

    A call's last brace is held back until the call is whole. So a call that is cut off or broken
    never streams arguments that parse.
    """

    def __init__(
        self,
        spellings: Sequence[CallSyntax],
        tools: Toolbox,
        emit: Callable[[ToolCallDelta, ToolCall | None], None],
    ) -> None:
        """`emit` is given each delta, and with a call's last delta also the whole call."""
        self._schemas = {name: each.get("parameters") for name, each in tools.functions.items()}
        self._several, self._emit = tools.several, emit
        self._source = Scanner()
        self._read = 0  # the text up to here is that of whole calls
        self._id = self._name = self._held = ""  # of the open call
        self._sent: list[str] = []
        self._reader = self._any(spellings)
        self.count = 0  # of whole calls

    def feed(self, piece: str, last: bool) -> str | None:
        """Returns None while it reads on, and then all the text that was no part of a call."""
        source = self._source
        source.text += piece
        source.ended = last
        return None if next(self._reader, True) is None else source.text[self._read :]

    def _any(self, spellings: Sequence[CallSyntax]) -> Reader[None]:
        for spelling in spellings:
            self._source.at, self._name, self._held = 0, "", ""
            try:
                return (yield from self._calls(spelling))
            except UnreadableError:
                if self._sent or self.count:
                    return

    def _calls(self, spelling: CallSyntax) -> Reader[None]:
        source = self._source
        bare = not (yield from source.accept(spelling.opener))
        if bare and not spelling.bare:
            raise UnreadableError
        yield from source.expect(spelling.lead)
        while True:
            if isinstance(spelling.call, JsonCall):
                yield from self._json_call(spelling.call, bare)
            else:
                yield from self._named_call(spelling.call, bare and not self.count)
            open_ended = isinstance(spelling.arguments, TaggedArguments | PythonArguments)
            yield from self._closer(spelling.after_call, optional=not open_ended)
            self._finish()
            # Where `between` holds the opener, the next call starts a run of its own.
            listed = spelling.end and self._several
            if not (listed and (yield from source.accept(spelling.between or ""))):
                yield from source.expect(spelling.end)
                break
            if (yield from source.accept(spelling.end)):  # the last call may have a comma too
                break
        yield from source.accept(spelling.closer)
        self._read = source.at

    def _closer(self, closer: str, optional: bool) -> Reader[None]:
        """A reply may end without the closer, if its arguments show that they are whole."""
        source = self._source
        for i, word in enumerate(closer.split()):
            if not (yield from source.accept(word)):
                yield from source.span(SPACE)
                if (yield from source.peek()) or not (optional or i):
                    raise UnreadableError

    def _json_call(self, form: JsonCall, bare: bool) -> Reader[None]:
        """Without an opener, only a known name followed by arguments tells a call from JSON."""
        source, found = self._source, False
        yield from source.expect("{")
        while True:
            key = yield from self._json_string()
            yield from source.expect(":")
            if key == "name" and not self._name:
                self._name = yield from self._json_string()
                if bare and self._name not in self._schemas:
                    raise UnreadableError
            elif key in (form.arguments_key, "arguments") and not found:
                if bare and not self._name:
                    raise UnreadableError
                found = True
                yield from self._json_arguments()
            elif bare and not found and (self._name or key != "type"):
                raise UnreadableError
            else:
                yield from self._json(lambda text: None)
            if not (yield from source.accept(",")):
                break
        yield from source.expect("}")
        if not self._name or (bare and not found):
            raise UnreadableError

    def _named_call(self, form: NamedCall, bare: bool) -> Reader[None]:
        """Without an opener, only a known name tells a call from text."""
        source = self._source
        yield from source.expect(form.before_name)
        yield from source.span(SPACE)
        self._name = yield from source.span(_NAME)
        if not self._name or (bare and self._name not in self._schemas):
            raise UnreadableError
        if form.before_id and (yield from source.accept(form.before_id)):
            yield from source.span(_NAME)
        yield from source.expect(form.after_name)
        if isinstance(form.arguments, TaggedArguments):
            yield from self._tagged(form.arguments)
        elif isinstance(form.arguments, QuotedArguments):
            yield from source.expect("{")
            yield from self._quoted_members(form.arguments.quote, "}", 0)
        elif isinstance(form.arguments, PythonArguments):
            yield from keyword_arguments(source, self._write)
        else:
            yield from self._json_arguments()

    def _json_arguments(self) -> Reader[None]:
        source = self._source
        yield from source.span(SPACE)
        if (first := (yield from source.peek())) == '"':  # some models quote the object
            self._held = (yield from self._json_string()).strip()
        elif first == "{":
            yield from self._json(self._write)
        else:
            raise UnreadableError

    def _json_string(self) -> Reader[str]:
        pieces: list[str] = []
        yield from self._json(pieces.append)
        if not isinstance(text := _decoded("".join(pieces)), str):
            raise UnreadableError
        return text

    def _json(self, sink: Sink) -> Reader[None]:
        """Copies one JSON value as it is written. Only its strings and brackets are followed."""
        source, depth, quoted = self._source, 0, False
        yield from source.span(SPACE)
        if (yield from source.peek()) not in ("{", "[", '"'):
            yield from source.span(SCALAR, sink)
            return
        while True:
            if quoted:
                yield from source.span(_PLAIN, sink)
            character = yield from source.peek()
            source.at += 1
            if quoted and character == "\\":
                character += yield from source.peek()
                source.at += 1
            elif character == '"':
                quoted = not quoted
            elif character in ("", "<"):  # a marker: the value was never closed
                raise UnreadableError
            else:
                depth += (character in "{[") - (character in "}]")
            sink(character)
            if not (depth or quoted):
                return

    def _tagged(self, tags: TaggedArguments) -> Reader[None]:
        source, closer, before = self._source, tags.after_value.strip(), "{"
        key_end, *value_opener = tags.after_key.split()
        gap = tags.after_value.partition(closer)[0]
        while (yield from source.accept(tags.before_key)):
            key = (yield from source.until(key_end)).strip()
            yield from source.expect(" ".join(value_opener))
            yield from source.accept(gap, spaces=False)
            self._write(f"{before}{json.dumps(key, ensure_ascii=False)}: ")
            before = ", "
            types = argument_types(self._schemas.get(self._name), key)
            if "string" not in types or not types <= {"string", "null"}:
                text = None if "string" in types else (yield from self._json_before(closer))
                self._write(text or _typed((yield from source.until(closer, gap=gap)), types))
            elif "null" in types and (
                (yield from source.accept(f"null {closer}"))
                or (yield from source.accept(f"None {closer}"))
            ):
                self._write("null")
            else:
                yield from self._bare_string(closer, gap)
        if before != "{":
            self._write("}")

    def _json_before(self, closer: str) -> Reader[str | None]:
        """Takes a JSON value and its closer, which a string in it may hold too. Else nothing."""
        start, pieces = self._source.at, list[str]()
        try:
            yield from self._json(pieces.append)
            yield from self._source.expect(closer)
            _decoded(text := "".join(pieces))
        except UnreadableError:
            self._source.at = start
            return None
        return text

    def _bare_string(self, closer: str, gap: str = "") -> Reader[None]:
        self._write('"')
        yield from self._source.until(
            closer, lambda text: self._write(json.dumps(text, ensure_ascii=False)[1:-1]), gap
        )
        self._write('"')

    def _quoted_members(self, quote: str, closer: str, depth: int) -> Reader[None]:
        """Reads an object or an array, after its opening bracket."""
        source, before = self._source, ""
        if depth > DEEPEST:
            raise UnreadableError
        self._write("{" if closer == "}" else "[")
        while not (yield from source.accept(closer)):
            yield from source.expect(before)
            self._write(before)
            before = ", "
            if closer == "}":
                if (yield from source.accept(quote)):
                    key = yield from source.until(quote)
                else:
                    key = (yield from source.span(_BARE_KEY)).strip()
                yield from source.expect(":")
                self._write(f"{json.dumps(key, ensure_ascii=False)}: ")
            if (yield from source.accept(quote)):
                yield from self._bare_string(quote)
            elif (yield from source.accept("{")):
                yield from self._quoted_members(quote, "}", depth + 1)
            elif (yield from source.accept("[")):
                yield from self._quoted_members(quote, "]", depth + 1)
            else:
                pieces: list[str] = []
                yield from self._json(pieces.append)
                self._write(PYTHON_CONSTANTS.get(text := "".join(pieces), text))
        self._write(closer)

    def _write(self, text: str) -> None:
        """Streams more of the arguments, once the name is known."""
        self._held += text
        if self._name and (certain := self._held.removesuffix("}")):
            self._held = self._held[len(certain) :]
            self._emit(self._delta(certain), None)

    def _delta(self, text: str) -> ToolCallDelta:
        if not self._sent:
            self._id = f"call_{secrets.token_hex(12)}"
        self._sent.append(text)
        return ToolCallDelta(self._id, self._name, text)

    def _finish(self) -> None:
        rest = self._held or "{}"
        arguments = "".join(self._sent) + rest
        if not isinstance(_decoded(arguments), dict):
            raise UnreadableError
        delta = self._delta(rest)
        self._emit(delta, ToolCall(self._id, self._name, arguments))
        self._name, self._held, self._sent = "", "", []
        self._read, self.count = self._source.at, self.count + 1


def _decoded(text: str) -> object:
    try:
        msgspec.json.decode(text, type=msgspec.Raw)  # unlike `json`, it refuses NaN
        return json.loads(text)
    except (ValueError, RecursionError, msgspec.DecodeError):
        raise UnreadableError from None


def _typed(text: str, types: set[str]) -> str:
    """Returns a bare value as JSON. It is a string unless it reads as another of its `types`."""
    spelled = text.strip()
    spelled = PYTHON_CONSTANTS.get(spelled, spelled)
    try:
        kinds = types_of(_decoded(spelled)) - {"string"}
    except UnreadableError:
        return json.dumps(text, ensure_ascii=False)
    fits = kinds & types or "string" not in types
    return spelled if fits else json.dumps(text, ensure_ascii=False)
