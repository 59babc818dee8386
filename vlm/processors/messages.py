"""Reads OpenAI's chat messages into text and media parts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from vlm.errors import InvalidInput
from vlm.inputs import Modality
from vlm.processors.media.sources import Source
from vlm.processors.options import MediaOptions
from vlm.validate import validate

Messages = Sequence[Mapping[str, Any]]

_ROLES = ("system", "user", "assistant")


@dataclass(frozen=True, eq=False)
class MediaPart:
    modality: Modality
    source: Source
    options: MediaOptions
    where: str  # for errors, as messages[0].content[1]


@dataclass(frozen=True)
class Message:
    role: str
    parts: list[str | MediaPart]


def read_messages(messages: object) -> list[Message]:
    if not isinstance(messages, list | tuple) or not messages:
        raise InvalidInput("messages must be a list with at least one message", "messages")
    return [_message(message, f"messages[{i}]") for i, message in enumerate(messages)]


def _message(message: object, where: str) -> Message:
    if not isinstance(message, Mapping):
        raise InvalidInput(f"{where} must be an object with a role and content", where)
    role, content = message.get("role"), message.get("content")
    if role not in _ROLES:
        raise InvalidInput(f"{where}.role must be one of {', '.join(_ROLES)}", f"{where}.role")
    if isinstance(content, str):
        return Message(role, [content])
    where += ".content"
    if not isinstance(content, list | tuple) or not content:
        raise InvalidInput(f"{where} must be a string, or a list of at least one part", where)
    return Message(role, [_part(part, f"{where}[{i}]") for i, part in enumerate(content)])


def _part(part: object, where: str) -> str | MediaPart:
    if not isinstance(part, Mapping):
        raise InvalidInput(f"{where} must be an object with a type", where)
    fields = dict(part)
    kind = fields.pop("type", None)
    if kind == "text":
        if not isinstance(text := fields.get("text"), str):
            raise InvalidInput(f"{where}.text must be a string", f"{where}.text")
        return text
    if kind != "image_url":
        raise InvalidInput(f"{where}.type must be text or image_url", f"{where}.type")
    source = fields.pop(kind, None)
    if isinstance(source, Mapping):
        fields.update(source)
        source = fields.pop("url", None)
    if source is None:
        raise InvalidInput(f"{where}.{kind}.url is missing", f"{where}.{kind}.url")
    return MediaPart("image", source, validate(fields, MediaOptions, where), where)


def user_message(text: str, media: Sequence[Source | Sequence[Source]]) -> dict[str, Any]:
    """The media, then the text. A list among the media stands for its members."""
    sources = [s for each in media for s in (each if isinstance(each, list | tuple) else [each])]
    parts = [{"type": "image_url", "image_url": {"url": source}} for source in sources]
    return {"role": "user", "content": [*parts, {"type": "text", "text": text}]}
