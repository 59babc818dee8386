"""Reads OpenAI's chat messages into text and media parts."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from vlm.errors import InvalidInput
from vlm.inputs import Modality
from vlm.processors.media.sources import Source, as_url
from vlm.processors.options import MediaOptions, agreed, media_options

Messages = Sequence[Mapping[str, Any]]

_ROLES = ("system", "developer", "user", "assistant", "tool")
_TEXT_PARTS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
# A part's type is also the field that holds it. The short names are those of transformers.
_MEDIA_PARTS: dict[str, Modality | None] = {
    "image_url": "image",
    "video_url": "video",
    "input_audio": "audio",
    "audio_url": "audio",
    "file": None,
    "image": "image",
    "video": "video",
    "audio": "audio",
}
_URL_FIELDS = ("url", "path", "file_url")
_BASE64_FIELDS = ("data", "file_data")
_LABELS = ("filename", "format", "uuid", "cache_control")  # these cannot change an answer
_FRAME_LIST = "data:video/jpeg;base64,"  # vLLM's form: JPEG frames, with commas between


@dataclass(frozen=True, eq=False)
class MediaPart:
    modality: Modality | None  # None leaves it to the file's bytes
    source: Source | list[Source]  # a list holds the frames of a video
    options: MediaOptions
    where: str  # for errors, as messages[0].content[1]


@dataclass(frozen=True)
class Markup:
    """Text of ours and not the caller's, so that it may hold control tokens."""

    text: str


@dataclass(frozen=True)
class Message:
    role: str  # system, user, assistant or tool
    parts: list[str | Markup | MediaPart]
    # The rest, as templates take it: name, tool_call_id, reasoning_content, and tool_calls,
    # whose arguments are parsed.
    fields: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    variables: Mapping[str, Any] = field(default_factory=dict)  # the caller's, for the template
    continues: bool = False  # the reply carries on from the last message, and starts no turn

    @property
    def media(self) -> list[MediaPart]:
        return [
            part for each in self.messages for part in each.parts if isinstance(part, MediaPart)
        ]


def read_messages(messages: object) -> list[Message]:
    if not isinstance(messages, list | tuple) or not messages:
        raise InvalidInput("messages must be a list with at least one message", "messages")
    return [_message(message, f"messages[{i}]") for i, message in enumerate(messages)]


def user_message(text: str, media: Sequence[Source | Sequence[Source]]) -> dict[str, Any]:
    """The media, of any kind, then the text. A list among the media stands for its members."""
    sources = [s for each in media for s in (each if isinstance(each, list | tuple) else [each])]
    parts = [{"type": "file", "file": {"url": source}} for source in sources]
    return {"role": "user", "content": [*parts, {"type": "text", "text": text}]}


def _invalid(where: str, problem: str) -> InvalidInput:
    return InvalidInput(f"{where} {problem}", where)


def _message(message: object, where: str) -> Message:
    if not isinstance(message, Mapping):
        raise _invalid(where, "must be an object with a role and content")
    role, content = message.get("role"), message.get("content")
    if not isinstance(role, str) or role not in _ROLES:
        raise _invalid(f"{where}.role", f"must be one of {', '.join(_ROLES)}")
    role, fields = "system" if role == "developer" else role, _fields(message, where)
    if role == "assistant" and not content:
        content = message.get("refusal") or ("" if fields else content)
    if isinstance(content, str):
        return Message(role, [content], fields)
    where += ".content"
    if not isinstance(content, list | tuple) or not content:
        raise _invalid(where, "must be a string, or a list of at least one part")
    return Message(role, [_part(part, f"{where}[{i}]") for i, part in enumerate(content)], fields)


def _fields(message: Mapping[str, Any], where: str) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for name in ("name", "tool_call_id", "reasoning", "reasoning_content"):
        if not isinstance(value := message.get(name), str | None):
            raise _invalid(f"{where}.{name}", "must be a string")
        if value:
            fields["reasoning_content" if name == "reasoning" else name] = value
    for name, advice in (("function_call", "tool_calls"), ("audio", "an input_audio part")):
        if message.get(name):
            raise _invalid(f"{where}.{name}", f"is not supported; use {advice}")
    if calls := message.get("tool_calls"):
        where += ".tool_calls"
        if message["role"] != "assistant" or not isinstance(calls, list | tuple):
            raise _invalid(where, "must be a list, in an assistant's message")
        fields["tool_calls"] = [_tool_call(call, f"{where}[{i}]") for i, call in enumerate(calls)]
    return fields


def _tool_call(call: Any, where: str) -> dict[str, Any]:
    function = call.get("function") if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(name := function.get("name"), str):
        raise _invalid(f"{where}.function", "must be an object with a name and arguments")
    arguments = function.get("arguments") or {}
    try:
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError):
        arguments = None
    if not isinstance(arguments, Mapping):
        raise _invalid(f"{where}.function.arguments", "must hold a JSON object")
    parsed = {"name": name, "arguments": arguments}
    return {"id": str(call.get("id") or ""), "type": "function", "function": parsed}


def _part(part: object, where: str) -> str | MediaPart:
    if not isinstance(part, Mapping):
        raise _invalid(where, "must be an object with a type")
    outer = dict(part)
    kind = str(outer.pop("type", None))
    if name := _TEXT_PARTS.get(kind):
        if not isinstance(text := outer.get(name), str):
            raise _invalid(f"{where}.{name}", "must be a string")
        return text
    if kind not in _MEDIA_PARTS:
        raise _invalid(
            f"{where}.type", "must be text, image_url, video_url, input_audio, audio_url or file"
        )
    inner = outer.pop(kind, None)
    fields = agreed([outer, inner if isinstance(inner, Mapping) else {"url": inner}])
    if "file_id" in fields:
        raise _invalid(f"{where}.{kind}.file_id", "is not supported; send the file as file_data")
    sources = [fields.pop(name) for name in _URL_FIELDS if name in fields]
    sources += [as_url(fields.pop(name)) for name in _BASE64_FIELDS if name in fields]
    if len(sources) != 1:
        name = {"file": "file_data", "input_audio": "data"}.get(kind, "url")
        raise _invalid(f"{where}.{kind}.{name}", "is given twice" if sources else "is missing")
    options = media_options({k: v for k, v in fields.items() if k not in _LABELS}, where)
    modality = _MEDIA_PARTS[kind]
    source = _frames(sources[0]) if modality in ("video", None) else sources[0]
    if isinstance(source, list):
        if not source or modality not in ("video", None):
            raise _invalid(where, "must hold one file, or a video's frames: at least one")
        modality = "video"
    return MediaPart(modality, source, options, where)


def _frames(source: Any) -> Source | list[Source]:
    if isinstance(source, str) and source.startswith(_FRAME_LIST):
        return [as_url(frame) for frame in source[len(_FRAME_LIST) :].split(",", 100_000)]
    stacked = isinstance(source, np.ndarray) and source.ndim == 4
    return list(source) if stacked or isinstance(source, list | tuple) else source
