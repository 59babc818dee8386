"""VILA squashes a picture to one tile. NVILA tiles it, or takes it at several scales at once."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from vlm.checkpoint import Checkpoint, Json
from vlm.errors import LoadError
from vlm.grids import tile_and_patch
from vlm.inputs import MediaItem, Modality, SeenMedia
from vlm.processors.base import Apart, LazyItem, Room, Run, Size, View, decoded_for, digest_of
from vlm.processors.clips import VideoRules
from vlm.processors.families.llava import template_with_bos
from vlm.processors.media.pictures import Picture
from vlm.processors.media.video import Video
from vlm.processors.options import MediaOptions
from vlm.processors.prompt.tokenizer_files import named_tokens
from vlm.processors.tiles import TileProcessor, grids_up_to

_MERGES = {"mlp_downsample": 2, "mlp_downsample_2x2_fix": 2, "mlp_downsample_3x3_fix": 3}
_LLAMA3_WORDS = 128_000

# VILA 1.5 has no template of its own. These are the conversations that it was trained on.
_VICUNA = """\
{{ bos_token }} {{ messages[0].content if messages[0].role == "system" else
    "A chat between a curious user and an artificial intelligence assistant. The assistant gives "
    + "helpful, detailed, and polite answers to the user's questions." }} {% for turn in messages %}
{% if turn.role == "user" %}USER: {{ turn.content }} {% endif %}
{% if turn.role == "assistant" %}ASSISTANT: {{ turn.content + eos_token }}{% endif %}
{% endfor %}
{% if add_generation_prompt %}ASSISTANT:{% endif %}"""
_LLAMA3 = """\
<|begin_of_text|>
{%- for turn in ([] if messages[0].role == "system" else [{"role": "system", "content":
    "You are a helpful language and vision assistant. You are able to understand the visual "
    + "content that the user provides, and assist the user with a variety of tasks using natural "
    + "language."}]) + messages %}
<|start_header_id|>{{ turn.role }}<|end_header_id|>

{{ turn.content }}<|eot_id|>
{%- endfor %}
{% if add_generation_prompt %}
<|start_header_id|>assistant<|end_header_id|>

{% endif %}"""


@dataclass(frozen=True)
class Design:
    """What a checkpoint's config says about the way from pixels to tokens."""

    side: int  # of a tile, in pixels
    patch: int
    merge: int
    # VILA 1.5's projector has the same name as NVILA's, but gives its tokens column by column.
    is_nvila: bool
    scales: tuple[int, ...]  # in tiles a side
    output: int  # the index of the scale that has a token for each group of its patches
    most_tiles: int
    pooled_frames: int

    @staticmethod
    def read(config: Json) -> "Design":
        """Read it, and refuse the variants that are not supported."""
        if "llm_cfg" not in config:
            raise LoadError(
                "this llava_llama is not a VILA; of LLaVA, only transformers' conversions load"
            )
        if (kind := config["mm_projector_cfg"]["mm_projector_type"]) not in _MERGES:
            raise LoadError(f"a VILA whose projector is {kind!r} is not supported")
        if config.get("s2") or config.get("ps3"):
            raise LoadError("a VILA with s2 or ps3 set is not supported; dynamic_s2 is")
        sides = config["s2_scales"] if config.get("dynamic_s2") else [1]
        sides = sorted(map(int, sides.split(",") if isinstance(sides, str) else sides))
        return Design(
            *tile_and_patch(config["vision_tower_cfg"]),
            _MERGES[kind],
            "dynamic_s2" in config,
            tuple(side // sides[0] for side in sides),
            config.get("s2_resize_output_to_scale_idx", 0) % len(sides),
            config.get("max_tiles", 12),
            _pooled_frames(config.get("video_encoder") or {}),
        )

    @property
    def tile_tokens(self) -> int:
        """The tokens of one tile. Its grid of patches is padded to whole tokens."""
        return math.ceil(self.side // self.patch / self.merge) ** 2

    @property
    def largest_slice(self) -> int:
        """The most tokens that the encoder must make in one pass."""
        return self.tile_tokens * (self.most_tiles if self.scales[1:] else 4)


def _pooled_frames(encoder: Json | str) -> int:
    fields: Json = json.loads(encoder) if isinstance(encoder, str) else encoder
    first, *others = fields.get("pool_sizes") or [[1, 1, 1]]
    if others or first[1:] != [1, 1]:
        raise LoadError(f"a VILA that pools video by {fields['pool_sizes']} is not supported")
    return int(first[0])


def vila_template(checkpoint: Checkpoint) -> str:
    """Return the checkpoint's template, or else the conversation that suits its decoder."""
    if checkpoint.chat_template_or(_VICUNA) != _VICUNA:
        return template_with_bos(checkpoint)
    return _LLAMA3 if checkpoint.text_config.get("vocab_size", 0) > _LLAMA3_WORDS else _VICUNA


class VilaProcessor(TileProcessor):
    """A newline follows each tile, or each picture that is taken at several scales."""

    placeholders: Mapping[Modality, str] = {"image": "<image>", "video": "<vila/video>"}
    untemplated = ("image", "video")
    tiles_only_alone = True

    def __init__(self, checkpoint: Checkpoint) -> None:
        config = checkpoint.config
        self._design = design = Design.read(config)
        super().__init__(design.side, design.patch, design.tile_tokens, resample=3)
        shape = config.get("image_aspect_ratio") or "resize"
        if shape not in ("resize", "dynamic", "dynamic_s2"):
            raise LoadError(f"a VILA whose image_aspect_ratio is {shape!r} is not supported")
        self.tiles = shape != "resize"
        self._scaled = shape == "dynamic_s2" and len(design.scales) > 1
        self._least = design.scales[-1] ** 2 if self._scaled else config.get("min_tiles", 1)
        frames = config.get("num_video_frames") or 8
        self._rules = VideoRules(1.0, frames, frames, design.pooled_frames, text_tokens=2)
        # NVILA's code embeds the newline itself, so that it never joins the text after it.
        self._newline = Apart("\n") if design.is_nvila else "\n"
        # The decoder has no row for <image>, so a token that no reply needs fills the spans.
        named = {x: checkpoint.tokenizer_config.get(x) for x in ("unk_token", "bos_token")}
        self._fill = next(named_tokens(named), "<|endoftext|>")

    def picture(self, picture: Picture, options: MediaOptions) -> View:
        """Show a picture in as many tiles as `options` allow. Too few for the scales mean one."""
        most = self._most_tiles(options, self._design.most_tiles if self.tiles else 1)
        grids = [grid for grid in grids_up_to(most) if math.prod(grid) >= self._least] or [(1, 1)]
        columns, rows = self._nearest(picture.size, self._large_enough(grids, options))
        canvas, count = (columns * self._side, rows * self._side), columns * rows
        if self._scaled and count > 1:
            return self._at_scales(picture, canvas)

        def load() -> np.ndarray:
            image = decoded_for(picture, canvas)
            return self._cut(self._resized(image, canvas), image)

        source = self._source(digest_of(picture.digest, canvas), count + (count > 1), load)
        # NVILA's code writes one more newline after each tile of a picture that it may tile.
        written = "\n" * (self.tiles and not self._scaled and most > 1)
        seen = SeenMedia("image", source.item.tokens, picture.size, canvas)
        return View(self._each_slice(source, written), seen)

    def video(self, video: Video, options: MediaOptions, room: Room) -> View:
        """Show each frame as one tile. Some checkpoints average the tokens of several."""
        clip = self._clip(video, options, room, self._rules, self._tokens)
        return View(self._each_slice(clip.source(self._patch, self._filter), ""), clip.seen)

    def _each_slice(self, source: LazyItem, written: str) -> list[str | Run]:
        layout: list[str | Run] = []
        for first in range(0, source.item.tokens, self._tokens):
            layout += [Run(source, self._fill, self._tokens, first), self._newline, written]
        return layout

    def _at_scales(self, picture: Picture, canvas: Size) -> View:
        side, scales = self._side, self._design.scales
        sizes = [*((scale * side, scale * side) for scale in scales[:-1]), canvas]

        def load() -> np.ndarray:
            image = decoded_for(picture, (max(x for x, _ in sizes), max(y for _, y in sizes)))
            return np.concatenate([self._tiles(self._resized(image, size)) for size in sizes])

        tokens = math.prod(sizes[self._design.output]) // side**2 * self._tokens
        across, down = (length // side * (side // self._patch) for length in canvas)
        digest = digest_of(picture.digest, canvas)
        item = MediaItem("image", digest, (side, side), (1, down, across), tokens)
        seen = SeenMedia("image", tokens, picture.size, canvas)
        return View([Run(LazyItem(item, load), self._fill, tokens), self._newline], seen)
