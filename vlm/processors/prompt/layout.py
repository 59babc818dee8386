"""Builds a Prompt from messages and their media's views. It gives every token its position."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import groupby, pairwise
from typing import Any, cast

import numpy as np

from vlm.errors import InvalidInput
from vlm.inputs import Modality, Prompt, Span
from vlm.processors.base import Apart, LazyItem, Processor, Run, View
from vlm.processors.messages import Conversation, Markup, MediaPart, Message
from vlm.processors.prompt.template import Template

Layout = list[str | Run]

_CUT = "<vlm:cut>"  # where a continued message ends; the last one in the prompt is ours
_DEEPEST = 200  # well inside Python's stack


def lay_out(
    conversation: Conversation,
    views: Mapping[MediaPart, Sequence[View]],
    template: Template,
    processor: Processor,
) -> Layout:
    """Renders the template, and puts a view's layout in place of each placeholder."""
    shown: list[tuple[str, View]] = []

    def content(message: Message) -> Iterator[dict[str, str]]:
        for part in message.parts:
            if isinstance(part, str):
                yield _text(template.protect(part, message.role == "assistant"))
            elif isinstance(part, Markup):
                yield _text(part.text)
            else:
                for view in views[part]:
                    if view.layout:
                        kind = cast(Modality, view.seen.kind)
                        placeholder = processor.placeholders[kind]
                        shown.append((placeholder, view))
                        if kind in processor.untemplated:
                            yield _text(placeholder)
                        else:
                            yield _media(template, message.role, kind, placeholder)
                    if view.words:
                        yield _text(template.protect(view.words))

    messages = _as_template_takes(conversation.messages, template)
    turns = [
        _protected(each.fields, template)
        | {"role": each.role, "content": _separated([*content(each)], processor)}
        for each in messages
    ]
    if conversation.continues:
        turns[-1]["content"].append(_text(_CUT))
    if _takes_strings(template):  # many templates take nothing else from a system or a tool
        for turn in turns:
            if all(part["type"] == "text" for part in turn["content"]):
                turn["content"] = "".join(part["text"] for part in turn["content"])
    variables = _protected(conversation.variables, template)
    rendered = template.render_chat(
        turns, variables | {"add_generation_prompt": not conversation.continues}
    )
    if conversation.continues:
        rendered, found, _ = rendered.rpartition(_CUT)
        if not found:
            raise InvalidInput("the model's chat template cannot continue that message", "messages")

    pattern = "|".join(map(re.escape, processor.placeholders.values())) or "(?!)"
    pieces = re.split(f"({pattern})", rendered)
    if pieces[1::2] != [placeholder for placeholder, _ in shown]:
        raise InvalidInput(
            "the model's chat template leaves out some of the media; send it in user messages",
            "messages",
        )
    layout: Layout = [pieces[0]]
    earlier = Counter[str]()
    for (_, view), text in zip(shown, pieces[2::2], strict=True):
        label = processor.label if view.seen.kind in processor.labelled else ""
        layout += [label.format(earlier[view.seen.kind]), *view.layout, text]
        earlier[view.seen.kind] += 1
    return layout


def build_prompt(layout: Layout, template: Template) -> Prompt:
    """Tokenizes a layout. The prompt's items have no data yet."""
    ids: list[np.ndarray] = []
    positions: list[np.ndarray] = []
    spans: list[Span] = []
    sources: dict[LazyItem, int] = {}
    length = position = 0
    for piece in _joined(layout):
        if isinstance(piece, str):
            tokens, offsets = np.fromiter(template.token_ids(piece), np.int64), None
        else:
            (filler,) = template.token_ids(piece.token)
            tokens, offsets = np.full(piece.length, filler, np.int64), piece.offsets
            spans += _spans(piece, length, sources.setdefault(piece.source, len(sources)))
        if offsets is None:
            offsets = np.tile(np.arange(len(tokens)), (3, 1))
        kept = slice(None) if isinstance(piece, str) or piece.kept is None else piece.kept
        ids.append(tokens[kept])
        positions.append(position + offsets[:, kept])
        length += len(ids[-1])
        position += int(offsets.max(initial=-1)) + 1  # what follows is after it on every axis

    token_ids, items = np.concatenate(ids), tuple(source.item for source in sources)
    keys = token_ids.copy()
    for span in spans:
        keys[span.start : span.end] = items[span.item].key
    return Prompt(token_ids, keys, np.concatenate(positions, axis=1), items, tuple(spans))


def _spans(run: Run, start: int, item: int) -> Iterator[Span]:
    """One span, or one for each stretch of the tokens that pruning left."""
    stretches = [[0, run.length]]
    if run.kept is not None:
        edges = np.flatnonzero(np.diff(run.kept, prepend=False, append=False))
        stretches = edges.reshape(-1, 2).tolist()
    for first, end in stretches:
        yield Span(start, end - first, item, run.first_row + first, run.two_way)
        start += end - first


def _joined(layout: Layout) -> Iterator[str | Run]:
    """Neighbouring strings are tokenized as one, since a token may cross from one to the next."""
    for is_text, group in groupby(layout, lambda piece: not isinstance(piece, Run | Apart)):
        if is_text:
            yield "".join(map(str, group))
        else:
            yield from group


def _separated(parts: list[dict[str, str]], processor: Processor) -> list[dict[str, str]]:
    if not processor.separator:
        return parts
    joined, placeholders = parts[:1], processor.placeholders.values()
    for pair in pairwise(parts):
        if any(part["type"] != "text" or part["text"] in placeholders for part in pair):
            joined.append(_text(processor.separator))
        joined.append(pair[1])
    return joined


def _as_template_takes(messages: list[Message], template: Template) -> list[Message]:
    """Rearranges the turns that the template would refuse, or drop without a word."""
    later_system = any(each.role == "system" for each in messages[1:])
    if later_system and not _shows_last(template, ("user", "a"), ("system", _CUT)):
        messages = _system_first(messages)
    empty = Message("assistant", [""])
    earlier = messages[:-1]
    if empty in earlier and not _shows_last(
        template, ("user", "a"), ("assistant", ""), ("user", _CUT)
    ):
        messages = [*(each for each in earlier if each != empty), messages[-1]]
    repeats = any(one.role == other.role for one, other in pairwise(messages))
    if repeats and not _shows_last(template, ("user", "a"), ("user", _CUT)):
        messages = _alternating(messages)
    return messages


def _alternating(messages: list[Message]) -> list[Message]:
    """With each run of plain messages of one role joined into one."""
    joined = messages[:1]
    for each in messages[1:]:
        last = joined[-1]
        if each.role == last.role != "tool" and not last.fields:
            joined[-1] = replace(each, parts=[*last.parts, "\n\n", *each.parts])
        else:
            joined.append(each)
    return joined


def _system_first(messages: list[Message]) -> list[Message]:
    """With all system messages joined into one, at the start."""
    parts = [part for each in messages if each.role == "system" for part in ("\n\n", *each.parts)]
    return [Message("system", parts[1:]), *(each for each in messages if each.role != "system")]


def _text(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}


@lru_cache(maxsize=64)
def _media(template: Template, role: str, kind: str, placeholder: str) -> dict[str, str]:
    """Where a template drops the media of a role, it gets as text what it writes for a user's."""

    def written(*roles: str) -> str:
        turns: list[dict[str, Any]] = [{"role": each, "content": [_text("a")]} for each in roles]
        turns[-1]["content"] = [_text(_CUT), {"type": kind}, _text(_CUT)]
        try:
            return "".join(template.render(turns, {}).split(_CUT)[1:2])
        except InvalidInput:
            return ""

    before = {"assistant": ["user"], "tool": ["user", "assistant"]}.get(role, [])
    if role == "user" or placeholder in written(*before, role):
        return {"type": kind}
    return _text(written("user"))


def _protected(value: Any, template: Template, depth: int = 0) -> Any:
    """JSON of the caller's, with every string in it kept as text."""
    if depth > _DEEPEST:
        raise InvalidInput(f"tools and their arguments may nest at most {_DEEPEST} levels deep")
    if isinstance(value, Mapping):
        return {
            template.protect(str(k)): _protected(v, template, depth + 1) for k, v in value.items()
        }
    if isinstance(value, list | tuple):
        return [_protected(each, template, depth + 1) for each in value]
    return template.protect(value) if isinstance(value, str) else value


@lru_cache(maxsize=4)
def _takes_strings(template: Template) -> bool:
    try:
        return _CUT in template.render([{"role": "user", "content": _CUT}], {})
    except InvalidInput:
        return False


@lru_cache(maxsize=16)
def _shows_last(template: Template, *messages: tuple[str, str]) -> bool:
    """Whether the template takes these roles and texts, and writes the last, which is _CUT."""
    turns = [
        {"role": role, "content": text if _takes_strings(template) else [_text(text)]}
        for role, text in messages
    ]
    try:
        return _CUT in template.render(turns, {})
    except InvalidInput:
        return False
