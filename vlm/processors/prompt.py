"""Messages and the views of their media to a Prompt. Positions are computed here, and only here."""

import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby

import numpy as np

from vlm.errors import InvalidInput
from vlm.inputs import Prompt, Span
from vlm.processors.base import LazyItem, Processor, Run, View
from vlm.processors.messages import MediaPart, Message
from vlm.processors.template import Template

Layout = list[str | Run]


def lay_out(
    messages: list[Message],
    views: Mapping[MediaPart, Sequence[View]],
    template: Template,
    processor: Processor,
) -> Layout:
    """The rendered template, with a view's layout in place of each placeholder."""
    shown: list[tuple[str, View]] = []

    def content(message: Message) -> Iterator[dict[str, str]]:
        for part in message.parts:
            if isinstance(part, str):
                yield {"type": "text", "text": template.protect(part, message.role == "assistant")}
            else:
                for view in views[part]:
                    shown.append((processor.placeholders[part.modality], view))
                    yield {"type": part.modality}

    turns = [{"role": message.role, "content": list(content(message))} for message in messages]
    rendered = template.render(turns, {"add_generation_prompt": True})
    pattern = "|".join(map(re.escape, processor.placeholders.values())) or "(?!)"
    pieces = re.split(f"({pattern})", rendered)
    if pieces[1::2] != [placeholder for placeholder, _ in shown]:
        raise InvalidInput(
            "the model's chat template leaves out some of the media; send it in user messages",
            "messages",
        )
    layout: Layout = [pieces[0]]
    for (_, view), text in zip(shown, pieces[2::2], strict=True):
        layout += [*view.layout, text]
    return layout


def build_prompt(layout: Layout, template: Template) -> tuple[Prompt, list[LazyItem]]:
    """Also returns the source of each of the prompt's items."""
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
            item = sources.setdefault(piece.source, len(sources))
            spans.append(Span(length, piece.length, item, piece.first_row))
        if offsets is None:
            offsets = np.tile(np.arange(len(tokens)), (3, 1))
        ids.append(tokens)
        positions.append(position + offsets)
        length += len(tokens)
        position += int(offsets.max(initial=-1)) + 1  # what follows is after it on every axis

    token_ids, items = np.concatenate(ids), tuple(source.item for source in sources)
    keys = token_ids.copy()
    for span in spans:
        keys[span.start : span.end] = items[span.item].key
    prompt = Prompt(token_ids, keys, np.concatenate(positions, axis=1), items, tuple(spans))
    return prompt, list(sources)


def _joined(layout: Layout) -> Iterator[str | Run]:
    """Neighbouring strings are tokenized as one, since a token may cross from one to the next."""
    for is_text, group in groupby(layout, lambda piece: isinstance(piece, str)):
        if is_text:
            yield "".join(map(str, group))
        else:
            yield from group
