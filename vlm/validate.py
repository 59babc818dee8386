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
            close = get_close_matches(str(name), known, 1)
            hint = f"did you mean {close[0]}?" if close else f"there are: {', '.join(known)}"
            raise InvalidInput(f"unknown option {prefix}{name!s:.80}; {hint}", f"{prefix}{name}")
    try:
        fields: Fields = msgspec.convert({k: v for k, v in given.items() if v is not None}, kind)
    except msgspec.ValidationError as error:
        problem, _, path = str(error).partition(" - at ")
        field = prefix + path.rpartition("`$")[2].strip(".`")
        problem = problem.replace("`", "").replace(" | null", "").replace("Invalid enum", "unknown")
        raise InvalidInput(f"{field}: {problem[0].lower()}{problem[1:200]}", field) from None
    return fields
