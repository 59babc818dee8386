"""Parses a JSON body within limits, and keeps large work off the event loop."""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import msgspec
import numpy as np

from vlm import InvalidInput

Json = dict[str, Any]
Result = TypeVar("Result")

_LOOP_VALUES = 2000  # about a millisecond of work, and far more than a trip to a thread
_MOST_VALUES = 500_000  # in one body: each costs far more as an object than as text
_BLOCK = 1 << 20
_decode = msgspec.json.Decoder(Json).decode


async def sized(values: int, work: Callable[[], Result]) -> Result:
    """Does work on so many JSON values: in a thread, if it would hold up the event loop.

    One call into msgspec keeps the GIL to its end, so `work` should encode in small pieces, as
    `msgspec.Raw`. The final encoding then only copies them.
    """
    return await asyncio.to_thread(work) if values > _LOOP_VALUES else work()


async def parse(text: bytes, depth: int) -> tuple[Json, int]:
    """Returns a JSON object, and about how many values it holds."""
    if len(text) <= _BLOCK:
        values = 1 + len(places(text, b",", _LOOP_VALUES))
    else:
        values = _LOOP_VALUES
        if len(text) <= 16 * _BLOCK:  # a photo's body has few, which are found in no time
            values = sum(len(places(text, mark, _LOOP_VALUES)) for mark in (b",", b"[", b"{"))
        if values >= _LOOP_VALUES:
            values = await asyncio.to_thread(_count_values, text)
    if values > _MOST_VALUES:
        raise InvalidInput(f"the body has over {_MOST_VALUES} commas and brackets; send less")
    return await sized(values, partial(_parse, text, depth)), values


def places(text: bytes, byte: bytes, most: int) -> list[int]:
    """Returns where a byte first occurs. It skips through base64 far faster than `count` does."""
    found, at = list[int](), -1
    while len(found) < most and (at := text.find(byte, at + 1)) >= 0:
        found.append(at)
    return found


def _parse(text: bytes, depth: int) -> Json:
    try:
        body = _decode(text)
    except RecursionError:
        raise _too_deep(depth) from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise InvalidInput(f"the body is not a JSON object: {error}") from None
    _check_depth(body, depth)
    return body


def _count_values(body: bytes) -> int:
    """Returns an upper bound, found without holding the GIL."""
    raw = np.frombuffer(body, np.uint8)
    blocks = (raw[at : at + _BLOCK] for at in range(0, len(raw), _BLOCK))
    # With bit 5 set, [ becomes {.
    return sum(int(np.count_nonzero((b == ord(",")) | (b | 32 == ord("{")))) for b in blocks)


def _check_depth(body: Json, most: int) -> None:
    level: list[Any] = [body]
    for _ in range(most):
        inner = (v for each in level for v in (each.values() if type(each) is dict else each))
        if not (level := [value for value in inner if type(value) in (dict, list)]):
            return
    raise _too_deep(most)


def _too_deep(most: int) -> InvalidInput:
    return InvalidInput(f"the body nests more than {most} levels deep (--max-json-depth)")
