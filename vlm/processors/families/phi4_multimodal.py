"""Phi-4-multimodal pads a picture to whole tiles, and hears 40 s at a time."""

import math
from collections.abc import Collection, Mapping

import numpy as np
from msgspec.structs import replace

from vlm.checkpoint import Checkpoint, Json
from vlm.inputs import MediaItem, Modality, SeenMedia
from vlm.processors.base import LazyItem, Room, Run, Size, View, decoded_for, digest_of
from vlm.processors.clips import VideoRules, plan
from vlm.processors.media.pictures import Picture
from vlm.processors.media.video import Video
from vlm.processors.options import MediaOptions
from vlm.processors.tiles import TileProcessor, grids_up_to

ADAPTERS = ("vision", "speech")  # in the order of their numbers
VISION, SPEECH = 1, 2

_IMAGE, _AUDIO = "<|endoftext10|>", "<|endoftext11|>"
_RULES = VideoRules(fps=1.0, min_frames=4, max_frames=64)
_WINDOW, _HOP, _FRAMES = 400, 160, 8  # samples in a frame and between frames; frames in a token
_PIECE = 500  # tokens of sound that attend to each other

# The published template wants its caller to put tools, as text, into the system message.
_WITH_TOOLS = """\
{% set listing = "<|tool|>" + tools | map(attribute="function") | list | tojson + "<|/tool|>"
    if tools else "" %}
{% if tools and messages[0].role != "system" %}
<|system|>You are a helpful assistant with some tools.{{ listing }}<|end|>
{%- endif %}
{% for turn in messages %}
{{ "<|tool_response|>" if turn.role == "tool" else "<|" + turn.role + "|>" }}
{{- turn.content + (listing if loop.first and turn.role == "system" else "") }}
{%- if turn.tool_calls %}
<|tool_call|>{{ turn.tool_calls | map(attribute="function") | list | tojson }}<|/tool_call|>
{%- endif %}
<|end|>
{%- endfor %}
{{ "<|assistant|>" if add_generation_prompt else eos_token }}"""


def template_with_tools(checkpoint: Checkpoint) -> str:
    """Return the checkpoint's template, or for the published one, the same with tools and calls."""
    return _WITH_TOOLS if "message['tools']" in (source := checkpoint.chat_template) else source


def vision_sizes(config: Json) -> Json:
    """Return the tower's fields. The makers' code fixes most, so their configs have no others."""
    side = config["embd_layer"]["image_embd_layer"].get("crop_size", 448)
    return {"image_size": side, "patch_size": 14, **config.get("vision_config", {})}


class Phi4MultimodalProcessor(TileProcessor):
    """The encoder cuts the tiles, and adds the whole picture and the separators."""

    placeholders: Mapping[Modality, str] = {"image": _IMAGE, "video": _IMAGE, "audio": _AUDIO}
    untemplated = ("image", "video", "audio")
    sound_rate = 12.5

    def __init__(self, checkpoint: Checkpoint) -> None:
        vision = vision_sizes(checkpoint.config)
        side, patch = vision["image_size"], vision["patch_size"]
        super().__init__(side, patch, _grid_tokens(side // patch, side // patch), resample=2)
        self._most: int = checkpoint.image_config.get("dynamic_hd", 36)

    def adapter(self, kinds: Collection[Modality]) -> int:
        """Any picture calls for the vision adapter, and sound alone for the speech adapter."""
        return VISION if {*kinds} - {"audio"} else SPEECH if kinds else 0

    def picture(self, picture: Picture, options: MediaOptions) -> View:
        """Scale a picture to the fewest tiles that cover it, or else to the nearest in shape."""
        grids = self._large_enough(grids_up_to(self._most_tiles(options, self._most)), options)
        covering = tuple(math.ceil(side / self._side) for side in picture.size)
        columns, rows = covering if covering in grids else self._nearest(picture.size, grids)
        canvas = columns * self._side, rows * self._side
        size = _within(picture.size, canvas)

        def load() -> np.ndarray:
            return _padded(self._resized(decoded_for(picture, size), size)[None], canvas)

        grid, tokens = self._shown(size)
        item = MediaItem("image", digest_of(picture.digest, canvas), canvas, (1, *grid), tokens)
        seen = SeenMedia("image", tokens, picture.size, canvas)
        return View([Run(LazyItem(item, load), _IMAGE, tokens)], seen)

    def video(self, video: Video, options: MediaOptions, room: Room) -> View:
        """Show each frame as a picture of one tile."""
        self._most_tiles(options, 1)
        self._large_enough([(1, 1)], options)
        size = _within(video.size, canvas := (self._side, self._side))
        grid, tokens = self._shown(size)
        clip = plan(video, options, room, _RULES, lambda _: (size, tokens))
        frames = clip.source(self._patch, self._filter)
        item = replace(frames.item, size=canvas, grid=(clip.slices, *grid))
        source = LazyItem(item, lambda: _padded(frames.load(), canvas))
        return View([Run(source, _IMAGE, item.tokens)], clip.seen)

    def sound(self, wave: np.ndarray, digest: bytes) -> View:
        """Give a recording as pieces, each with the sound that its first and last tokens reach."""
        total, runs = math.ceil(max(1, (len(wave) - _WINDOW) // _HOP + 1) / _FRAMES), []
        for first in range(0, total, _PIECE):
            lead, end = max(first - 1, 0), min(first + _PIECE, total)
            start, stop = lead * _FRAMES * _HOP, (end * _FRAMES - 1) * _HOP + _WINDOW
            own = digest_of(digest, start, stop)
            item = MediaItem("audio", own, (0, 0), (1, 1, end - lead), end - first)
            runs.append(Run(LazyItem(item, wave[start:stop].copy), _AUDIO, item.tokens))
        return View(runs, SeenMedia("audio", total))

    def _shown(self, size: Size) -> tuple[tuple[int, int], int]:
        """Count the rows and columns of patches that are not all padding, and the tokens."""
        columns, rows = (math.ceil(side / self._patch) for side in size)
        return (rows, columns), _grid_tokens(rows, columns) + 1 + self._tokens


def _grid_tokens(rows: int, columns: int) -> int:
    return math.ceil(rows / 2) * (math.ceil(columns / 2) + 1)  # a separator ends each row


def _within(size: Size, canvas: Size) -> Size:
    across, down = canvas[0] / size[0], canvas[1] / size[1]
    if across < down:
        return canvas[0], max(1, int(size[1] * across))
    return max(1, int(size[0] * down)), canvas[1]


def _padded(frames: np.ndarray, canvas: Size) -> np.ndarray:
    """Fill the right and the bottom with white."""
    below, beside = canvas[1] - frames.shape[1], canvas[0] - frames.shape[2]
    return np.pad(frames, ((0, 0), (0, below), (0, beside), (0, 0)), constant_values=255)
