"""MiniCPM-V takes a whole picture, then a grid of slices of it. Each has about the same area."""

import math
from collections.abc import Mapping
from itertools import pairwise, product, takewhile

import numpy as np
from msgspec.structs import replace
from PIL import Image

from vlm.checkpoint import Checkpoint
from vlm.errors import InvalidInput
from vlm.inputs import MediaItem, Modality, Prompt, SeenMedia, Span
from vlm.processors.base import (
    LazyItem,
    Processor,
    Room,
    Run,
    Size,
    View,
    decoded_for,
    digest_of,
    still_frames,
)
from vlm.processors.clips import Clip, Sizer, VideoRules, plan
from vlm.processors.families.qwen_vl import fit
from vlm.processors.media.pictures import Picture
from vlm.processors.media.resize import resized
from vlm.processors.media.video import Video
from vlm.processors.options import MediaOptions

_RULES = VideoRules(fps=1.0, min_frames=4, max_frames=128, text_tokens=2)


class MiniCPMProcessor(Processor):
    """For MiniCPM-V-4.6. Pictures are numbered, and so are videos."""

    placeholders: Mapping[Modality, str] = {"image": "<|image_pad|>", "video": "<|video_pad|>"}
    tiles = True

    def __init__(self, checkpoint: Checkpoint) -> None:
        config = checkpoint.image_config
        self._patch: int = config.get("patch_size", 14)
        self._unit: int = 4 * self._patch
        self._side: int = config.get("scale_resolution", 448)
        self._most: int = config.get("max_slice_nums", 9) if config.get("slice_mode", True) else 1
        if config.get("use_image_id", True):
            self.label = "<image_id>{}</image_id>"

    def picture(self, picture: Picture, options: MediaOptions) -> View:
        """Show the whole picture, then as many slices as its size needs and `options` allow."""
        whole, fill = self._whole(picture.size, options), self.placeholders["image"]
        item = self._item(digest_of(picture.digest, whole), whole, 1)
        run = Run(LazyItem(item, lambda: still_frames(picture, whole)), fill, item.tokens)
        (columns, rows), size = self._slices(picture.size, options)
        count, tokens = columns * rows, self._tokens(size)
        canvas = (columns * size[0], rows * size[1]) if count else whole
        if math.prod(canvas) < (least := options.get("min_pixels") or 0):
            raise InvalidInput(
                f"min_pixels is {least}, but this model takes it at {math.prod(canvas)}"
            )

        def load() -> np.ndarray:
            pixels = resized(decoded_for(picture, canvas), [canvas], Image.Resampling.BICUBIC)
            cut = pixels.reshape(rows, size[1], columns, size[0], 3).swapaxes(1, 2)
            return cut.reshape(count, size[1], size[0], 3)

        source = LazyItem(
            self._item(digest_of(picture.digest, size, columns, rows), size, count), load
        )
        slices = [Run(source, fill, tokens, i * tokens) for i in range(count)]
        layout = [*self._rows([run], 1, "image"), *self._grid(slices, columns)]
        return View(layout, SeenMedia("image", item.tokens + count * tokens, picture.size, canvas))

    def video(self, video: Video, options: MediaOptions, room: Room) -> View:
        """Show each frame whole, with no slices."""
        size = self._whole(video.size, options)
        if math.prod(size) < (least := options.get("min_pixels") or 0):
            raise InvalidInput(f"min_pixels is {least}, but a frame has {math.prod(size)}")
        tokens = self._tokens(size)
        clip = self._clip(video, options, room, lambda _: (size, tokens))
        source, fill = clip.source(self._patch), self.placeholders["video"]
        runs = [Run(source, fill, tokens, i * tokens) for i in range(clip.slices)]
        return View(self._frames(runs), clip.seen)

    def _tokens(self, size: Size) -> int:
        return math.prod(size) // self._unit**2

    def _clip(self, video: Video, options: MediaOptions, room: Room, sizer: Sizer) -> Clip:
        return plan(video, options, room, _RULES, sizer)

    def _grid(self, runs: list[Run], columns: int) -> list[str | Run]:
        return self._rows(runs, columns, "slice")

    def _frames(self, runs: list[Run]) -> list[str | Run]:
        return self._rows(runs, len(runs), "image")

    def _rows(self, runs: list[Run], columns: int, tag: str) -> list[str | Run]:
        """Put each run between tags, with a newline between rows."""
        layout: list[str | Run] = []
        for i, run in enumerate(runs):
            layout += ["\n" * (i > 0 and i % columns == 0) + f"<{tag}>", run, f"</{tag}>"]
        return layout

    def _item(self, digest: bytes, size: Size, count: int) -> MediaItem:
        grid = (count, size[1] // self._patch, size[0] // self._patch)
        return MediaItem("image", digest, size, grid, count * self._tokens(size))

    def _whole(self, size: Size, options: MediaOptions) -> Size:
        view, most = self._view(*size), options.get("max_pixels")
        if most and most < self._unit**2:
            raise InvalidInput(f"max_pixels is {most}, but one token covers {self._unit**2} pixels")
        return fit(size, self._unit, 1, most) if most and math.prod(view) > most else view

    def _view(self, width: float, height: float) -> Size:
        """Scale to the area of one view, and round to whole tokens."""
        down = max(1, int(self._side / math.sqrt(width / height)))
        sides = int(down * (width / height)), down
        across, down = (max(1, round(side / self._unit)) * self._unit for side in sides)
        return across, down

    def _slices(self, size: Size, options: MediaOptions) -> tuple[Size, Size]:
        """Choose the columns and rows of slices, which may be none, and a slice's size."""
        least, most = options.get("min_pixels") or 0, options.get("max_pixels") or math.inf
        needed = math.ceil(max(math.prod(size), 1.5 * least) / self._side**2)
        for limit in range(1 if options.get("detail") == "low" else self._most, 1, -1):
            if (wanted := min(needed, limit)) < 2:
                break
            counts = range(max(2, wanted - 1), min(wanted + 1, limit) + 1)
            grids = [(n // rows, rows) for n in counts for rows in range(1, n + 1) if n % rows == 0]
            shape = math.log(size[0] / size[1])
            grid = min(grids, key=lambda x: (abs(shape - math.log(x[0] / x[1])), -x[1]))
            view = self._view(*(max(1, round(size[i] / grid[i])) for i in (0, 1)))
            if math.prod(grid) * math.prod(view) <= most:
                return grid, view
        return (0, 0), (0, 0)


class CanvasProcessor(MiniCPMProcessor):
    """For MiniCPM-V-4.7, whose M-RoPE lays a picture and its slices over one canvas."""

    labelled = ("image",)

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        config = checkpoint.config
        self._slice, self._newline = config["slice_start_id"], config["newline_id"]

    def positioned(self, prompt: Prompt) -> Prompt:
        """Give each picture or frame a canvas, which the text then goes on from."""
        ids, canvases = prompt.token_ids, list[list[Span]]()
        for span in prompt.spans:
            if ids[span.start - 1] != self._slice:
                canvases.append([])
            canvases[-1].append(span)
        parts, at, position = [], 0, 0
        for spans in canvases:
            text = spans[0].start - 1 - at
            parts.append(np.tile(position + np.arange(text), (3, 1)))
            offsets, at = self._canvas(prompt, spans), spans[-1].end + 1
            # The newlines that follow a canvas lie at its corner.
            newlines = len([*takewhile(lambda token: token == self._newline, ids[at:])])
            parts.append((position + text + np.pad(offsets, ((0, 0), (0, newlines)))).clip(0))
            at, position = at + newlines, position + text + int(offsets.max()) + 1
        parts.append(np.tile(position + np.arange(len(ids) - at), (3, 1)))
        return replace(prompt, positions=np.concatenate(parts, axis=1))

    def _canvas(self, prompt: Prompt, spans: list[Span]) -> np.ndarray:
        """Make [3, tokens]: the places of a canvas's runs and markers, from its corner."""
        slices = spans[1:]
        sizes = [[side // 4 for side in prompt.items[span.item].grid[1:]] for span in spans]
        own, (down, across) = sizes[0], sizes[-1]
        # A newline makes the gap between two rows one token longer.
        rows = 1 + sum(after.start - before.end > 2 for before, after in pairwise(slices))
        columns = max(len(slices) // rows, 1)
        height, width = rows * down, columns * across
        stretched = np.linspace(0, height - 1, own[0]), np.linspace(0, width - 1, own[1])
        places = [(-1, -1), *product(*map(np.rint, stretched)), (height, width)]
        for i in range(len(slices)):
            top, left = i // columns * down, i % columns * across
            cells = [*product(range(top, top + down), range(left, left + across))]
            places += [(top - 1, width)] * (i > 0 and not left) + [cells[0], *cells, cells[-1]]
        return np.pad(np.array(places, np.int64).T, ((1, 0), (0, 0)))
