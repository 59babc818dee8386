"""VILA's way from tiles to tokens, with NVILA's "Dynamic-S2": one picture at several scales.

A slice is one tile, a few frames that are averaged, or all the tiles of all of a picture's scales.
The grid of that last kind is the patches of its last scale.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

from vlm.encoders.encoder import Step
from vlm.encoders.tiled import TileTower
from vlm.inputs import MediaItem

Tiles = tuple[Sequence[MediaItem], Sequence[Tensor]]  # and each one's [tiles, rows, columns, width]


@dataclass(frozen=True)
class ItemTower:
    """Reads the tiles of all the items in one pass."""

    tower: TileTower
    work_per_token: int

    def __call__(self, items: Sequence[MediaItem]) -> Tiles:
        tiles = [self.tower.patches.pixels(item) for item in items]
        return items, self.tower.read(torch.cat(tiles)).split([*map(len, tiles)])


@dataclass(frozen=True)
class Downsampler:
    """Joins the scales, merges each tile's patches, and projects them."""

    project: Step
    merge: int
    by_column: bool  # the order of a tile's tokens
    scales: Sequence[int]  # in tiles a side; the last one's shape follows the picture's
    output: int  # the index of the scale to whose size the others are brought

    def __call__(self, tiles: Tiles) -> Tensor:
        return torch.cat([*map(self._tokens, *tiles)])

    def _tokens(self, item: MediaItem, x: Tensor) -> Tensor:
        side, across, merge = x.shape[1], 1, self.merge
        if item.grid[1:] != (side, side):
            x = self._joined(x, item.grid[2] // side)
            across = x.shape[1] // side
            x = rearrange(x, "(h y) (w x) c -> (h w) y x c", y=side, x=side)
        else:  # a lone tile stands in for every scale
            x = x.repeat(1, 1, 1, len(self.scales))
        x = F.pad(x, (0, 0, 0, -side % merge, 0, -side % merge))
        order = "w a h" if self.by_column else "h a w"
        merged = f"(n a) (h y) (w x) c -> (n {order}) (y x c)"
        tokens = self.project(rearrange(x, merged, a=across, y=merge, x=merge))
        if len(tokens) == item.tokens:
            return tokens
        frames = len(tokens) // item.tokens
        return tokens.view(item.grid[0], frames, -1, tokens.shape[1]).mean(1).flatten(0, 1)

    def _joined(self, tiles: Tensor, last_across: int) -> Tensor:
        """Make [rows, columns, scales * width], with every scale resized by area."""
        counts = [scale**2 for scale in self.scales[:-1]]
        parts = tiles.split([*counts, len(tiles) - sum(counts)])
        planes = [
            rearrange(part, "(h w) y x c -> 1 c (h y) (w x)", w=across)
            for part, across in zip(parts, [*self.scales[:-1], last_across], strict=True)
        ]
        size = planes[self.output].shape[2:]
        resized = [F.interpolate(x.float(), size, mode="area").to(x.dtype) for x in planes]
        return torch.cat(resized, 1)[0].permute(1, 2, 0)
