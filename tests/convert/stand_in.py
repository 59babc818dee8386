"""Conversions with a stand-in for the model, which reads the number that a page shows in bars."""

import asyncio
import json
import os
import signal
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from threading import Thread

import pytest

from tests.processors.media.drawn import number_of, numbered, saved
from vlm.batch.runners.captioner import Captioner
from vlm.batch.runners.model import Answer
from vlm.config import EngineConfig
from vlm.convert.job import ConvertJob
from vlm.models.registry import FAMILIES
from vlm.processors.syntax.types import PageSyntax, ReplySyntax

REGIONS = PageSyntax("Read.", "regions")
LOOP = asyncio.new_event_loop()
Thread(target=LOOP.run_forever, daemon=True).start()


class Reader:
    """It is both the workers and their model. `script` may answer for it."""

    width = 4

    def __init__(self, script=lambda number, options: None):
        self.script, self.read = script, []

    def model(self, chosen):
        return "reader", {"model": "reader"}

    def start(self, task, in_order):
        return Captioner(self, task, LOOP, in_order).each

    async def check(self, ask):
        pass

    async def ask(self, entry, asks):
        (page,) = await asyncio.to_thread(entry.contents)
        self.read.append(number := number_of(page))
        await asyncio.sleep(number % 3 / 1000)  # so that pages finish out of order
        return [self.script(number, asks[0].options) or Answer(f"Page {number}", "stop")]


def document(path, *numbers):
    """Writes a file of the kind that its name says. Page 0 is blank."""
    first, *rest = map(numbered, numbers)
    kind = {".pdf": "PDF", ".tif": "TIFF"}.get(Path(path).suffix, "PNG")
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(saved(first, kind, save_all=bool(rest), append_images=rest))


def convert(inputs, reader=None, output="out", syntax=REGIONS, **options):
    """Returns the documents, by their sources."""
    family = replace(FAMILIES["qwen2"], syntax=ReplySyntax(pages=syntax))
    documents = {}
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setitem(FAMILIES, "reader", family)
        Path(folder, "config.json").write_text(json.dumps({"model_type": "reader"}))
        job = ConvertJob(inputs, output, options, documents.__setitem__)
        for _ in job.run(reader or Reader(), EngineConfig(model=folder)):
            pass
    assert job.failed == any(each.error or each.failed_pages for each in documents.values())
    return {each.source: each for _, each in sorted(documents.items())}


if __name__ == "__main__":  # converts `in`, and is killed after reading so many pages

    def doomed(number, options):
        print(number, flush=True)
        if len(reader.read) > int(sys.argv[1]):
            os.kill(os.getpid(), signal.SIGKILL)

    convert("in", reader := Reader(doomed))
