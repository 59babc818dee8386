"""Finds the boxes and points of an answer, and maps them to the pictures as people see them."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from vlm.engine.reply.types import Region
from vlm.inputs import SeenMedia
from vlm.processors.syntax.types import Boxes

_NUMBER = r"-?\d{1,9}(?:\.\d{1,20})?"
_PAIR = rf"\s*{_NUMBER}\s*,\s*{_NUMBER}\s*"
_FORMS = re.compile(
    r"(?P<json>\{)"
    r"|(?P<points><points?\s[^<>]{1,4000}>)(?P<caption>[^<>]{0,200})"
    rf"|(?P<box>\({_PAIR}\)\s*,\s*\({_PAIR}\)|\[{_PAIR},{_PAIR}\]|\({_PAIR},{_PAIR}\)"
    rf"|(?<=<box>){_NUMBER}(?: {_NUMBER}){{3}})"
    rf"|(?P<point>\bx\s*=\s*{_NUMBER}\s*,\s*y\s*=\s*{_NUMBER}|\[{_PAIR}\]|\({_PAIR}\)"
    rf"|(?<=<point>){_NUMBER} {_NUMBER})"
)
_TIME = re.compile(rf"(?<![\w.:])(?:(\d{{1,3}}):(\d\d(?:\.\d+)?)\b|({_NUMBER}) ?(?:s|seconds?)\b)")
_CONTROL = re.compile(r"<\|\w+\|>|</?(?:ref|box|points?|answer)>|```\w*")
_ORDINALS = ["first", "second", "third", "fourth", "fifth", "sixth", "seventh", "eighth"]
_MENTION = re.compile(
    rf"\b(?:picture|image|photo|page)[ _#]*(\d{{1,3}})\b"
    rf"|\b({'|'.join(_ORDINALS)}) (?:picture|image|photo|page)",
    re.IGNORECASE,
)
_PLACE_KEY = re.compile(r"box|point|coord|position|location|cent(er|re)|rect|region", re.IGNORECASE)
_LABEL_KEYS = ("label", "name", "text_content", "text", "description", "category", "object")
_PICTURE_KEYS = ("picture", "image", "page")
_TIME_KEYS = ("time", "timestamp")


@dataclass(frozen=True)
class _Found:
    """A box or a point as the model wrote it, with what the text around it says."""

    numbers: tuple[float, ...] = ()  # two or four
    listed: bool = False  # they came as a list, so only the family says which is x
    label: str | None = None
    picture: int | None = None  # counted from 1
    time: float | None = None


def find_regions(text: str, media: list[SeenMedia], boxes: Boxes) -> list[Region]:
    """Returns the boxes and points in an answer, whose `text` still has its control tokens.

    A region lies in the picture that was last named, or else in the last one.
    """
    pictures = [i for i, each in enumerate(media) if each.size]
    regions = []
    for found in _scan(text, boxes):
        number, numbers = found.picture or 0, list(found.numbers)
        index = pictures[number - 1 if 0 < number <= len(pictures) else -1]
        if boxes.y_first and found.listed:
            numbers[::2], numbers[1::2] = numbers[1::2], numbers[::2]
        xs, ys = _in_pixels(numbers, media[index], boxes.unit)
        box = (min(xs), min(ys), max(xs), max(ys)) if len(xs) == 2 else None
        time = found.time if media[index].frame_times else None
        regions.append(Region(found.label, box, None if box else (xs[0], ys[0]), index, time))
    return regions


def _in_pixels(numbers: list[float], media: SeenMedia, unit: str) -> Iterator[list[int]]:
    """Yields each axis. A box may reach the far edge; a point stays on the last pixel."""
    assert media.size
    full = {"pixels": media.seen_size or media.size, "thousandths": (1000, 1000)}.get(unit)
    # Any model may be asked for fractions, and none means a part of its first pixel.
    if full is None or (max(numbers) <= 1 and any(number % 1 for number in numbers)):
        full = (1, 1)
    for axis, side in enumerate(media.size):
        most = side - (len(numbers) == 2)
        yield [min(max(round(n * side / full[axis]), 0), most) for n in numbers[axis::2]]


def _scan(text: str, boxes: Boxes) -> Iterator[_Found]:
    at, context = 0, _Found()
    while match := _FORMS.search(text, at):
        before, at = text[at : match.start()], match.end()
        for mention in _MENTION.finditer(before):
            number = int(mention[1] or _ORDINALS.index(mention[2].lower()) + 1)
            context = replace(context, picture=number)
        context = replace(context, time=_last_time(before, context.time))
        if match["json"]:
            with suppress(ValueError, RecursionError):  # if it was cut short, look inside it
                value, at = json.JSONDecoder().raw_decode(text, match.start())
                yield from _in_json(value, replace(context, label=None))
        elif match["points"]:
            alt = re.search(r'alt="([^"]*)"', match["points"])
            name = match["caption"].strip() or (alt[1] if alt else None)
            for pair in re.findall(rf'x\d*="({_NUMBER})"\s+y\d*="({_NUMBER})"', match["points"]):
                yield replace(context, numbers=tuple(map(float, pair)), label=name)
        else:
            # Several boxes may follow one label.
            context = replace(context, label=_label(before, boxes) or context.label)
            numbers = tuple(map(float, re.findall(_NUMBER, match[0])))
            yield replace(context, numbers=numbers, listed=match[0].startswith("["))


def _last_time(text: str, default: float | None) -> float | None:
    """Returns the last moment that the text names, as "1.5 s" or "01:30", in seconds."""
    for minutes, seconds, alone in _TIME.findall(text)[-1:]:
        return float(alone) if alone else 60 * int(minutes) + float(seconds)
    return default


def _label(before: str, boxes: Boxes) -> str | None:
    """What the model marked as the subject, or else the words that lead up to the numbers."""
    if marked := re.findall(f"(?:{re.escape(boxes.label_opener)}|<ref>)([^<]*)", before):
        return str(marked[-1]).strip()
    lines = _CONTROL.sub("", before[-400:]).rstrip(" \n:=[(").splitlines() or [""]
    return re.split(r"[.;!?] ", lines[-1])[-1].strip(" \t:,.*-[]()\"'`") or None


def _in_json(value: Any, context: _Found, key: str = "") -> Iterator[_Found]:
    if isinstance(value, dict):
        context = _described(value, context)
        for names in (("x1", "y1", "x2", "y2"), ("xmin", "ymin", "xmax", "ymax"), ("x", "y")):
            if _are_numbers([value.get(name) for name in names]):
                yield replace(context, numbers=tuple(value[name] for name in names))
                break
        for name, inner in value.items():
            yield from _in_json(inner, context, name)
    elif isinstance(value, list) and len(value) in (2, 4) and _are_numbers(value):
        if _PLACE_KEY.search(key):
            yield replace(context, numbers=tuple(value), listed=True)
    elif isinstance(value, list):
        for inner in value:
            yield from _in_json(inner, context, key)


def _described(fields: dict[str, Any], context: _Found) -> _Found:
    """Adds what an object's own fields say about the regions inside it."""
    label = next((fields[k] for k in _LABEL_KEYS if isinstance(fields.get(k), str)), context.label)
    label = label and label.encode(errors="replace").decode()  # JSON can spell half a character
    picture = next((fields[k] for k in _PICTURE_KEYS if type(fields.get(k)) is int), None)
    given, time = next((fields[k] for k in _TIME_KEYS if k in fields), None), context.time
    if _are_numbers([given]):
        time = float(given or 0)
    elif isinstance(given, str):
        time = _last_time(f"{given} s", time)
    return _Found(label=label, picture=context.picture if picture is None else picture, time=time)


def _are_numbers(values: list[Any]) -> bool:
    return all(type(each) in (int, float) and abs(each) < 1e9 for each in values)
