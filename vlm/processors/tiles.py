"""What the processors of models that read square tiles have in common."""

import math
from collections.abc import Callable

import numpy as np
from PIL import Image

from vlm.errors import InvalidInput
from vlm.inputs import MediaItem
from vlm.processors.base import LazyItem, Processor, Room, Size
from vlm.processors.clips import Clip, VideoRules, plan
from vlm.processors.media.resize import resized
from vlm.processors.media.video import Video
from vlm.processors.options import MediaOptions


class TileProcessor(Processor):
    """Takes a picture as tiles, and a video's frame as one. It resizes on the host."""

    tiles = True

    def __init__(self, side: int, patch: int, tokens: int, resample: int) -> None:
        """A tile is `side` pixels square, and makes so many `tokens`."""
        self._side, self._patch, self._tokens = side, patch, tokens
        self._filter = Image.Resampling(resample)

    def _most_tiles(self, options: MediaOptions, own: int) -> int:
        """Count the tiles that `options` allow, beside the one that shows the whole picture."""
        most, area = options.get("max_pixels"), self._side**2
        if most and most < area:
            raise InvalidInput(f"max_pixels is {most}, but this model's one tile has {area}")
        return 1 if options.get("detail") == "low" else min(own, most // area if most else own)

    def _large_enough(self, grids: list[Size], options: MediaOptions) -> list[Size]:
        """Keep the grids of tiles, as columns and rows, that have `min_pixels`."""
        least, areas = options.get("min_pixels") or 0, [a * b * self._side**2 for a, b in grids]
        if max(areas) < least:
            raise InvalidInput(f"min_pixels is {least}, but this model takes {max(areas)} at most")
        return [grid for grid, area in zip(grids, areas, strict=True) if area >= least]

    def _nearest(self, size: Size, grids: list[Size]) -> Size:
        """Of the grids nearest in shape, take the largest that the picture half fills."""
        gaps = [abs(size[0] / size[1] - columns / rows) for columns, rows in grids]
        least = min(gaps)
        nearest = [grid for grid, gap in zip(grids, gaps, strict=True) if gap == least]
        filled = [x for x in nearest if 2 * math.prod(size) > math.prod(x) * self._side**2]
        return filled[-1] if filled else nearest[0]

    def _source(self, digest: bytes, count: int, load: Callable[[], np.ndarray]) -> LazyItem:
        """Make an item of `count` tiles."""
        side, patches = self._side, self._side // self._patch
        grid = (count, patches, patches)
        return LazyItem(MediaItem("image", digest, (side, side), grid, count * self._tokens), load)

    def _clip(
        self, video: Video, options: MediaOptions, room: Room, rules: VideoRules, tokens: int
    ) -> Clip:
        """Choose a video's frames, each of which makes so many `tokens`."""
        self._most_tiles(options, 1)
        self._large_enough([(1, 1)], options)
        return plan(video, options, room, rules, lambda _: ((self._side, self._side), tokens))

    def _resized(self, image: Image.Image, size: Size | None = None) -> np.ndarray:
        """Resize to [height, width, 3]: by default, squash to one tile."""
        return resized(image, [size or (self._side, self._side)], self._filter)

    def _tiles(self, canvas: np.ndarray) -> np.ndarray:
        """Cut a canvas into tiles, row by row."""
        side = self._side
        tiles = canvas.reshape(-1, side, canvas.shape[1] // side, side, 3).swapaxes(1, 2)
        return tiles.reshape(-1, side, side, 3)

    def _cut(self, canvas: np.ndarray, image: Image.Image) -> np.ndarray:
        """Cut a canvas into tiles. If there are several, the whole `image` follows."""
        tiles = self._tiles(canvas)
        return np.concatenate([tiles, *[self._resized(image)[None] for _ in tiles[1:2]]])


def grids_up_to(most: int) -> list[Size]:
    """List the columns and rows of all grids with at most so many tiles, the smallest first."""
    grids = [(a, b) for a in range(1, most + 1) for b in range(1, most // a + 1)]
    return sorted(grids, key=lambda grid: grid[0] * grid[1])
