"""Answers with a document's Markdown, as `vlm convert` writes it, reading its pages by the API."""

import asyncio
import io
import zipfile
from collections import deque
from collections.abc import Sequence
from contextlib import aclosing
from pathlib import Path, PurePosixPath

import msgspec
import pybase64
from PIL import Image

from vlm.batch.rows import Entry, to_record
from vlm.batch.runners import model as runner
from vlm.convert import pages
from vlm.convert.binder import Page, linked, page_markdown
from vlm.convert.markup import doctags
from vlm.convert.markup.blocks import Block
from vlm.convert.reader import PageReader
from vlm.errors import InvalidInput, LoadError
from vlm.processors.syntax.types import GENERIC_PAGES
from vlm_ui.attachments import Attachment
from vlm_ui.caption_files import inside_archive
from vlm_ui.client import ApiError, Client, Json, Model
from vlm_ui.conversation import Answer, Conversion, Figure
from vlm_ui.settings import Settings, in_drawer_words

_SETTINGS = ("detail", "max_tokens")  # the others would spoil the family's way of reading


async def convert(
    file: Attachment, path: Path, settings: Settings, model: Model, client: Client, result: Answer
) -> None:
    """Add each page to `result`, in order. One that fails is marked, and the rest go on."""
    syntax = model.pages or GENERIC_PAGES
    if syntax.markup == "doctags":
        try:
            doctags.require()
        except LoadError as error:
            raise InvalidInput(str(error)) from None
    options = {name: value for name, value in settings.options().items() if name in _SETTINGS}
    reader = PageReader(syntax.prompt, syntax.markup, {**syntax.options, **options}, syntax.tables)
    served, name = _ServedModel(client, model.id), PurePosixPath(file.name).stem or "document"
    entries = await asyncio.to_thread(pages.split, Entry(file.name, path), {})
    result.conversion = done = Conversion(name, len(entries))

    async def read(entry: Entry) -> Page:
        try:
            row = await reader.row(entry, served)
        except InvalidInput as error:
            row = entry.failure(str(error))
        return msgspec.convert(to_record(row), Page)

    waiting, reading = deque(entries), deque[asyncio.Task[Page]]()
    try:
        while waiting or reading:
            while waiting and len(reading) < served.width:
                reading.append(asyncio.create_task(read(waiting.popleft())))
            page = await reading.popleft()
            if text := page_markdown(name, page):
                result.text += "\n" * bool(result.text) + text
            figures = [Figure(to, page.page, b.box) for b, to in linked(name, page) if to and b.box]
            result.conversion = done = msgspec.structs.replace(
                done,
                read=page.page,
                failed=done.failed + bool(page.error),
                figures=(*done.figures, *figures),
            )
    finally:
        for task in reading:
            task.cancel()
        await asyncio.gather(*reading, return_exceptions=True)
    result.end = "stop"


def as_zip(text: str, conversion: Conversion, path: Path) -> bytes:
    """Pack the Markdown with its figures, which are cut from the document at `path`."""
    entries = pages.split(Entry(conversion.name, path), {})
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(inside_archive(f"{conversion.name}.md"), text)
        for entry in entries:
            if found := [f for f in conversion.figures if f.page == entry.columns["page"]]:
                blocks = [Block("figure", "", "", figure.box) for figure in found]
                crops = pages.crop_figures(pages.draw(entry), blocks)
                for figure, content in zip(found, crops, strict=True):
                    archive.writestr(inside_archive(figure.path), content)
    return file.getvalue()


class _ServedModel:
    """The model as `PageReader` asks it. Only a refusal of one page is an `InvalidInput`."""

    width = 8

    def __init__(self, client: Client, name: str) -> None:
        self._client, self._name = client, name

    async def check(self, ask: runner.Ask) -> None:
        """A mistake in the request shows at the first page."""

    async def ask(self, entry: Entry, asks: Sequence[runner.Ask]) -> list[runner.Answer]:
        part = await asyncio.to_thread(_as_part, entry)
        try:
            return [await self._ask(ask, part) for ask in asks]
        except ApiError as error:
            if error.too_long or error.path[:1] == ("messages",):
                raise InvalidInput(error.problem) from None
            raise ApiError(in_drawer_words(error), error.status) from None

    async def _ask(self, ask: runner.Ask, part: Json) -> runner.Answer:
        body = {**ask.options, "model": self._name, "messages": ask.around([part])}
        text, end, tokens = "", None, 0
        async with aclosing(self._client.stream(body)) as chunks:
            async for chunk in chunks:
                for choice in chunk.get("choices") or []:
                    text += (choice.get("delta") or {}).get("content") or ""
                    end = choice.get("finish_reason") or end
                tokens = (chunk.get("usage") or {}).get("completion_tokens", tokens)
        return runner.Answer(text, end, completion_tokens=tokens)


def _as_part(entry: Entry) -> Json:
    (page,) = entry.contents()
    assert isinstance(page, Image.Image)
    page.save(file := io.BytesIO(), "PNG", compress_level=1)
    url = f"data:image/png;base64,{pybase64.b64encode_as_string(file.getvalue())}"
    return {"type": "image_url", "image_url": {"url": url}}
