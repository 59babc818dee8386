"""Turns the arguments of a call in Python's syntax into JSON, as they come. Nothing is run."""

import json
import re
from contextlib import suppress

from vlm.engine.grammar.schema import PYTHON_CONSTANTS
from vlm.engine.reply.scanner import DEEPEST, SCALAR, SPACE, Reader, Scanner, Sink, UnreadableError

_KEYWORD, _PLAIN = re.compile(r"""[^=,()\[\]{}"'<]*"""), re.compile(r"""[^"'\\]*""")
_JSON_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_CLOSERS = {"[": "]", "(": ")", "{": "}"}
_JSON_ESCAPES = '"\\/bfnrtu'  # a grammar lets the model write any JSON string
_OTHER_ESCAPES = {"'": "'", "a": "\a", "v": "\v", "\n": ""}
_HEX_DIGITS, _OCTAL = {"x": 2, "U": 8}, frozenset("01234567")


def keyword_arguments(source: Scanner, sink: Sink) -> Reader[None]:
    """Reads `a=1, b='x'` as an object, up to the parenthesis that closes the call."""
    before = "{"
    while (yield from _goes_on(source, ")", first=before == "{")):
        if not (keyword := (yield from source.span(_KEYWORD)).strip()):
            raise UnreadableError
        yield from source.expect("=")
        sink(f'{before}"{_escaped(keyword)}": ')
        before = ", "
        yield from _value(source, sink, 0)
    if before != "{":
        sink("}")


def _goes_on(source: Scanner, closer: str, first: bool) -> Reader[bool]:
    """Takes the comma before the next member, if there is one. The last may have a comma too."""
    if not (first or (yield from source.accept(","))):
        return False
    yield from source.span(SPACE)
    return (yield from source.peek()) != closer


def _value(source: Scanner, sink: Sink, depth: int) -> Reader[None]:
    yield from source.span(SPACE)
    if (first := (yield from source.peek())) in ('"', "'"):
        yield from _string(source, sink)
    elif first in _CLOSERS and depth < DEEPEST:
        yield from _members(source, sink, depth + 1)
    elif not (word := (yield from source.span(SCALAR))):
        raise UnreadableError
    elif word in ("r", "R") and (yield from source.peek()) in ('"', "'"):
        yield from _string(source, sink, raw=True)
    else:
        sink(PYTHON_CONSTANTS.get(word) or _number(word))


def _number(word: str) -> str:
    """Respells a number that JSON would not take, such as .5 or 1_000. Any other word stays."""
    if not _JSON_NUMBER.fullmatch(word):
        with suppress(ValueError):
            return str(float(word) if "." in word else int(word, 0))
    return word


def _members(source: Scanner, sink: Sink, depth: int) -> Reader[None]:
    """Reads a list, a tuple, a dict, or a value in parentheses."""
    closer, before = _CLOSERS[(yield from source.take())], ""
    pieces: list[str] = []
    if closer == ")" and (yield from _goes_on(source, closer, first=True)):
        yield from _value(source, pieces.append, depth)
        if (yield from source.accept(closer)):  # only a comma would make it a tuple
            return sink("".join(pieces))
        before = ", "
    sink("{" if closer == "}" else "[" + "".join(pieces))
    while (yield from _goes_on(source, closer, first=not before)):
        sink(before)
        before = ", "
        if closer == "}":
            pieces = []
            yield from _value(source, pieces.append, depth)
            yield from source.expect(":")
            key = "".join(pieces)
            sink(f'"{key}": ' if SCALAR.fullmatch(key) else f"{key}: ")
        yield from _value(source, sink, depth)
    yield from source.expect(closer)
    sink("}" if closer == "}" else "]")


def _string(source: Scanner, sink: Sink, raw: bool = False) -> Reader[None]:
    quote = yield from source.peek()
    if (yield from source.accept(3 * quote, spaces=False)):
        quote *= 3
    else:
        yield from source.take()
    sink('"')
    while True:
        yield from source.span(_PLAIN, lambda text: sink(_escaped(text)))
        if (yield from source.accept(quote, spaces=False)):
            return sink('"')
        if (character := (yield from source.take())) != "\\":
            sink(_escaped(character))
        elif raw:  # the backslash stays, and still keeps a quote from ending the string
            sink(_escaped(character + (yield from source.take())))
        else:
            sink((yield from _escape(source)))


def _escape(source: Scanner) -> Reader[str]:
    """Reads what follows a backslash, and returns it as it stands in a JSON string."""
    letter = yield from source.take()
    if letter in _JSON_ESCAPES:
        return "\\" + letter
    if letter in _HEX_DIGITS:
        digits, base = (yield from source.take(_HEX_DIGITS[letter])), 16
    elif letter in _OCTAL:
        digits, base = letter, 8
        while len(digits) < 3 and (yield from source.peek()) in _OCTAL:
            digits += yield from source.take()
    else:
        return _escaped(_OTHER_ESCAPES.get(letter, "\\" + letter))
    try:
        return json.dumps(chr(int(digits, base)))[1:-1]
    except (ValueError, OverflowError):
        raise UnreadableError from None


def _escaped(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1]
