"""Opens a request's media parts, and chooses how the model sees each."""

import asyncio
import logging
import math
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from threading import Lock
from typing import TypeVar

import msgspec
import numpy as np
from PIL import Image

from vlm import host
from vlm.engine.request.budget import Budget, Found, Parts, Views, blaming
from vlm.engine.request.pool import Pool, Stage
from vlm.engine.request.transcriber import Transcriber
from vlm.errors import TooLong
from vlm.inputs import MediaItem, SeenMedia
from vlm.processors import pruning
from vlm.processors.base import LazyItem, Processor, View
from vlm.processors.media.blob import Blob
from vlm.processors.media.pictures import GpuDecoder, Picture
from vlm.processors.media.policy import MediaPolicy
from vlm.processors.media.sharing import Memory
from vlm.processors.media.sound import Sound, open_sound
from vlm.processors.media.sources import is_remote, is_small_jpeg
from vlm.processors.messages import MediaPart
from vlm.processors.options import SIZES, MediaOptions
from vlm.processors.parts import Opened, open_part
from vlm.wire import Ready

log = logging.getLogger("vlm")

Given = TypeVar("Given")
Result = TypeVar("Result")

_THREADS = min(8, max(2, host.cores()))
_ORDINARY = 96_000_000  # bytes to decode: a 12-megapixel JPEG takes less
_DECODE_BYTES = 512_000_000 * max(2, host.cores())  # more would only make decodes share cores
_OPENING = 8  # parts of one request at a time, most of which wait for the network


@dataclass
class _Tally:
    """Stops a hopeless request early, before its parts have cost much time or memory."""

    policy: MediaPolicy
    context: int
    items: int
    tokens: int = 0
    lock: Lock = field(default_factory=Lock)

    def add(self, items: int = 0, tokens: int = 0) -> None:
        with self.lock:
            self.items += items
            self.tokens += tokens
        self.policy.check_items(self.items)
        if self.tokens > self.context + 65536:  # short of that, the prompt's exact length is told
            raise TooLong(
                f"the media up to here take {self.tokens} tokens, but the context holds "
                f"{self.context}; send less, or choose a part with pages, start and end"
            )


class MediaOpener:
    """Opens and decodes media for one loaded model, and owns the threads that prepare requests."""

    def __init__(
        self,
        processor: Processor,
        policy: MediaPolicy,
        limits: Ready,
        gpu: bool,
        transcriber: Transcriber,
        count_tokens: Callable[[str], int],
        pixel_bounds: MediaOptions,
        gpu_decoder: GpuDecoder | None = None,
    ) -> None:
        self._gpu_decoder = gpu_decoder
        self._processor, self._policy, self._limits = processor, policy, limits
        self.transcriber, self._count_tokens = transcriber, count_tokens
        self._auto_is_low = processor.tiles and not (gpu or pixel_bounds)
        self._said_low = False
        self.budget = Budget(processor, limits, pixel_bounds)
        room = min(policy.max_decode_bytes or host.total_memory() // 4, _DECODE_BYTES)
        memory, self._request_bytes = Memory(room), room // 2
        # Each kind of work has threads of its own, so that it waits behind no slower kind. Those
        # of the last pool mostly wait: `sharing` decides which of them runs.
        self._prompts = Pool(2 * _THREADS, "vlm-prompt")
        self._texts = Pool(2 * _THREADS, "vlm-text")
        self._ordinary = Pool(_THREADS, "vlm-picture")
        self._files = Pool(32, "vlm-open", memory)
        self._downloads = Pool(64, "vlm-download", memory)
        self._heavy = Pool(256, "vlm-decode", memory)
        # Holders for the tokens kept of the latest videos, which each turn of a chat sends again
        self._kept: Callable[..., list[np.ndarray]] = lru_cache(64)(lambda *key: [])

    def close(self) -> None:
        """Refuses further work, and stops the transcriber."""
        pools = (self._prompts, self._texts, self._ordinary, self._files, self._downloads)
        for pool in (*pools, self._heavy):
            pool.close()
        self.transcriber.close()

    async def aside(self, work: Callable[[], Result], slow: bool = False) -> Result:
        """Does work on text off the event loop, never behind media. `slow` work has no bound."""
        return await (self._texts if slow else self._prompts).run(work, Stage.PROMPT)

    async def open_sound(self, file: bytes) -> Sound | None:
        """Opens a file's whole sound track, if it has one."""
        return await self._files.run(lambda: open_sound(Blob(file), self._policy), Stage.OPEN)

    async def open(self, parts: list[MediaPart], defaults: MediaOptions) -> Parts:
        """Fetches each part, reads its headers and hears its sound. It decodes no pixels."""
        tally = _Tally(self._policy, self._limits.max_model_len, items=len(parts))
        tally.add()

        def open_one(part: MediaPart) -> Found:
            opened = open_part(part, defaults, self._policy)
            tally.add(items=opened.items - 1)
            return self._measure(opened, tally)

        def open_drawn(opened: Opened) -> Found:
            assert opened.drawn
            pages = opened.drawn()
            tally.add(items=len(pages) - 1)
            return self._measure(replace(opened, pictures=pages), tally)

        async def start(part: MediaPart) -> Found:
            with blaming(part):
                if len(parts) == 1 and is_small_jpeg(part.source) and part.modality == "image":
                    found = open_one(part)  # not worth a trip to a thread
                else:
                    found = await self._opening(part).run(lambda: open_one(part), Stage.OPEN)
                if found.opened.drawn:
                    return await self._heavy.run(lambda: open_drawn(found.opened), Stage.OPEN)
            return found

        found = dict(zip(parts, await _map(start, parts, _OPENING), strict=True))
        self._policy.check_kinds(
            images=sum(len(each.opened.pictures) for each in found.values()),
            videos=sum(bool(each.opened.video) for each in found.values()),
            recordings=sum(bool(x.opened.sound and not x.opened.video) for x in found.values()),
        )
        pictures = sum(len(each.opened.pictures) for each in found.values())
        untiled = self._processor.tiles_only_alone and pictures > 1
        for part in parts:
            opened = found[part].opened
            if untiled and opened.pictures and _is_auto(opened.options):
                opened = replace(opened, options=opened.options | MediaOptions(detail="low"))
                found[part] = replace(found[part], opened=opened)
            if opened.sound:
                with blaming(part):
                    heard = await self._hear(opened.sound, bool(opened.video), tally)
                found[part] = Found(opened, [heard])
        return found

    async def prune(self, parts: Parts, views: Views, salt: str) -> Views | None:
        """Prunes the videos that ask for it, which decodes them. None if there are none."""

        def prune_one(view: View, rate: float) -> View:
            grid, source = pruning.token_grid(view), view.sources[0]
            if known := self._kept(source.item.digest, rate, salt):
                return pruning.pruned(view, known[0], source.load)
            frames = source.load()
            known.append(pruning.most_changed(frames, grid, rate))
            return pruning.pruned(view, known[0], lambda: frames)

        changed = {}
        for part, found in parts.items():
            if found.opened.video and (rate := found.opened.options.get("video_pruning_rate")):
                with blaming(part):
                    work = partial(prune_one, views[part][0], rate)
                    changed[part] = [await self._heavy.run(work, Stage.DECODE)]
        return {**views, **changed} if changed else None

    async def load(
        self,
        views: Views,
        held: Callable[[bytes], bool],
        progress: Callable[[MediaItem], None] | None = None,
    ) -> dict[bytes, MediaItem]:
        """Decodes each item that is not `held`, once.

        `progress` gets each as it is done, and before that a video with its first frames.
        """
        loop = asyncio.get_running_loop()

        def report(item: MediaItem, frames: np.ndarray) -> None:
            if progress:
                loop.call_soon_threadsafe(progress, msgspec.structs.replace(item, data=frames))

        async def load_one(owner: tuple[MediaPart, View, LazyItem]) -> MediaItem:
            part, view, source = owner
            with blaming(part):
                load = partial(_lean, source) if lean else source.load
                if progress and source.stream:
                    load = partial(source.stream, partial(report, source.item))
                data = await self._decoding(view).run(load, Stage.DECODE)
            item = msgspec.structs.replace(source.item, data=data)
            if progress:
                progress(item)
            return item

        owners = {owner[2].item.digest: owner for owner in _sources(views)}
        lacking = [owner for digest, owner in owners.items() if not held(digest)]
        # A tower resizes pictures itself, but hundreds of large ones cannot be held until then.
        sizes = (view.seen.size for _, view, _ in lacking if isinstance(view.origin, Picture))
        lean = (
            len(lacking) > 1 and 3 * sum(map(math.prod, filter(None, sizes))) > self._request_bytes
        )
        return {item.digest: item for item in await _map(load_one, lacking, _THREADS)}

    def _opening(self, part: MediaPart) -> Pool:
        sources = part.source if isinstance(part.source, list) else [part.source]
        if any(map(is_remote, sources)):
            return self._downloads
        return self._ordinary if part.modality == "image" else self._files

    def _decoding(self, view: View) -> Pool:
        picture = view.origin
        ordinary = isinstance(picture, Picture) and picture.peak <= _ORDINARY and not picture.drawn
        return self._ordinary if ordinary else self._heavy

    def _measure(self, opened: Opened, tally: _Tally) -> Found:
        if opened.pictures:
            pictures = [replace(each, gpu_decoder=self._gpu_decoder) for each in opened.pictures]
            opened = replace(opened, options=self._with_detail(opened.options), pictures=pictures)
        smallest = []
        for picture in opened.pictures:
            smallest.append(view := self.budget.smallest(picture, opened.options))
            tally.add(tokens=view.seen.tokens)
        return Found(opened, smallest)

    async def _hear(self, sound: Sound, of_video: bool, tally: _Tally) -> View:
        if self._processor.sound_rate and not of_video:
            tally.add(tokens=int(sound.seconds * self._processor.sound_rate))
            return await self._heavy.run(
                lambda: self._processor.sound(sound.decode(), sound.digest), Stage.DECODE
            )

        def count(text: str) -> None:
            if (tokens := self._count_tokens(text)) > tally.context:
                raise TooLong(
                    f"its transcript passed {tokens} tokens, but the context holds "
                    f"{tally.context}; set start and end"
                )

        text = (await self.transcriber.transcribe(sound, check=count)).timestamped
        what = "the video's sound" if of_video else "a recording"
        words = f"\nTranscript of {what}:\n{text or '(no speech)'}\n(end of transcript)\n"
        tally.add(tokens=(tokens := self._count_tokens(words)))
        return View([], SeenMedia("audio", tokens, transcript=text), words)

    def _with_detail(self, options: MediaOptions) -> MediaOptions:
        if not (_is_auto(options) and self._auto_is_low):
            return options
        if not self._said_low:
            self._said_low = True
            log.warning("on a CPU each picture is one tile; detail=high reads finer print, slowly")
        return options | MediaOptions(detail="low")


def _lean(source: LazyItem) -> np.ndarray:
    """Loads an item. A picture that its tower would shrink is shrunk here."""
    data, size = source.load(), source.item.size
    if source.item.modality != "image" or len(data) > 1 or data[0].size <= 3 * math.prod(size):
        return data
    return np.asarray(Image.fromarray(data[0]).resize(size, Image.Resampling.BICUBIC))[None]


def _is_auto(options: MediaOptions) -> bool:
    sized = any(name in options for name in SIZES)
    return options.get("detail", "auto") == "auto" and not sized


def _sources(views: Views) -> Iterator[tuple[MediaPart, View, LazyItem]]:
    return ((part, view, each) for part in views for view in views[part] for each in view.sources)


async def _map(
    work: Callable[[Given], Awaitable[Result]], given: Sequence[Given], at_once: int
) -> list[Result]:
    """Maps a few at a time, so that other requests get turns. Once one fails, no more begin."""
    if len(given) < 2:  # the usual case needs no tasks, which cost turns of the event loop
        return [await work(each) for each in given]
    turns = asyncio.Semaphore(at_once)

    async def in_turn(each: Given) -> Result:
        async with turns:
            return await work(each)

    tasks = [asyncio.create_task(in_turn(each)) for each in given]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
