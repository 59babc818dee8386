"""Checks a caller's fields against a TypedDict, with errors that name the field."""

from collections.abc import Mapping
from difflib import get_close_matches
from typing import Any, TypeVar

import msgspec

from vlm.errors import InvalidInput

Fields = TypeVar("Fields", bound=Mapping[str, Any])


def validate(given: object, kind: type[Fields], where: str = "") -> Fields:
    """Refuses unknown fields, and leaves out those that are None."""
    prefix = f"{where}." if where else ""
    if not isinstance(given, Mapping):
        raise InvalidInput(f"{where or 'the request'} must be an object", where or None)
    known = list(kind.__annotations__)
    for name in given:
        if name not in known:
            close = get_close_matches(str(name)[:80], known, 1)
            hint = f"did you mean {close[0]}?" if close else f"there are: {', '.join(known)}"
            raise InvalidInput(
                f"unknown option {prefix}{name!s:.80}; {hint}", f"{prefix}{name!s:.80}"
            )
    try:
        fields: Fields = msgspec.convert({k: v for k, v in given.items() if v is not None}, kind)
    except msgspec.ValidationError as error:
        problem, _, path = str(error).partition(" - at ")
        field = prefix + path.rpartition("`$")[2].strip(".`")
        problem = problem.replace("`", "").replace(" | null", "").replace("Invalid enum", "unknown")
        raise InvalidInput(f"{field}: {problem[0].lower()}{problem[1:200]}", field) from None
    except UnicodeEncodeError:
        raise InvalidInput("an option is not valid Unicode: it has a lone surrogate") from None
    for name, value in fields.items():
        _check_kept(given[name], value, prefix + name)
    return fields


def _check_kept(given: Any, kept: object, where: str) -> None:
    """msgspec drops the unknown fields of nested objects without a word."""
    if kept is given:
        return
    if isinstance(kept, dict):
        for name, value in given.items():
            if name in kept:
                _check_kept(value, kept[name], f"{where}.{name}")
            elif value is not None:
                raise InvalidInput(f"unknown option {where}.{name!s:.80}", where)
    elif isinstance(kept, list):
        for i, pair in enumerate(zip(given, kept, strict=True)):
            _check_kept(*pair, f"{where}[{i}]")
