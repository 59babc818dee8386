"""InternVL stretches a picture over the grid of tiles that is nearest to its shape."""

from collections.abc import Mapping

import numpy as np

from vlm.checkpoint import Checkpoint, Json
from vlm.grids import tile_and_patch
from vlm.inputs import Modality, SeenMedia
from vlm.processors.base import Room, Run, View, decoded_for, digest_of
from vlm.processors.clips import VideoRules
from vlm.processors.media.pictures import Picture
from vlm.processors.media.video import Video
from vlm.processors.options import MediaOptions
from vlm.processors.tiles import TileProcessor, grids_up_to

_OPEN, _FILL, _CLOSE = "<img>", "<IMG_CONTEXT>", "</img>"
_RULES = VideoRules(fps=1.0, min_frames=8, max_frames=32, text_tokens=10)


def is_original(config: Json) -> bool:
    """Whether the checkpoint is in its makers' layout, and not in transformers'."""
    return bool(config["model_type"] == "internvl_chat")


def merge_size(config: Json) -> int:
    """Return the side of a token, in patches."""
    return round(1 / float(config.get("downsample_ratio", 0.5)))


class InternVLProcessor(TileProcessor):
    """Tiles, then the whole picture in one more, all in a single span."""

    placeholders: Mapping[Modality, str] = {"image": _FILL, "video": "<video>"}

    def __init__(self, checkpoint: Checkpoint) -> None:
        config = checkpoint.config
        side, patch = tile_and_patch(config["vision_config"])
        super().__init__(side, patch, (side // patch // merge_size(config)) ** 2, resample=3)
        if is_original(config):  # its template may know only text, and its code adds a newline
            self.untemplated, self._after = ("image", "video"), "\n"
            self._most = (
                config.get("max_dynamic_patch", 12) if config.get("dynamic_image_size") else 1
            )
        else:
            self._most, self._after = checkpoint.image_config.get("max_patches", 12), ""

    def picture(self, picture: Picture, options: MediaOptions) -> View:
        """Show a picture in as many tiles as `options` allow."""
        grids = self._large_enough(grids_up_to(self._most_tiles(options, self._most)), options)
        columns, rows = self._nearest(picture.size, grids)
        canvas = columns * self._side, rows * self._side

        def load() -> np.ndarray:
            image = decoded_for(picture, canvas)
            return self._cut(self._resized(image, canvas), image)

        count = columns * rows + (columns * rows > 1)
        source = self._source(digest_of(picture.digest, canvas), count, load)
        run = Run(source, _FILL, source.item.tokens)
        seen = SeenMedia("image", run.length, picture.size, canvas)
        return View([_OPEN, run, _CLOSE + self._after], seen)

    def video(self, video: Video, options: MediaOptions, room: Room) -> View:
        """Show each frame as one tile, after its number."""
        clip = self._clip(video, options, room, _RULES, self._tokens)
        source = clip.source(self._patch, self._filter)
        layout: list[str | Run] = []
        for i in range(clip.slices):
            run = Run(source, _FILL, self._tokens, i * self._tokens)
            layout += [f"Frame{i + 1}: {_OPEN}", run, _CLOSE, "\n"]
        return View([*layout[:-1], self._after], clip.seen)
