"""Phi-4-multimodal's vision tower: SigLIP over the tiles of a padded canvas, and over all of it.

A slice is one canvas. Its item's grid is the patches that are not padding, from the top left.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np
import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

from vlm.backends import Backend
from vlm.backends.types import Angles, AttendPacked
from vlm.encoders.masked import attend
from vlm.encoders.navit import NavitTower, table_rows
from vlm.inputs import MediaItem

_ROW_END, _WHOLE_NEXT = -2, -1  # the two learned separators, which follow all the states


@dataclass(frozen=True)
class _Tile:
    """Indices into the patches of all the canvases."""

    shown: np.ndarray  # [rows, columns]: those that are not padding
    rim: np.ndarray  # the padding that shares a token with them


class PaddedTileTower:
    """A token is 2 x 2 patches. Each canvas gives its tiles as one grid, and then the whole.

    Padding is no key to attention, so it is left out, but for the rim that is averaged into tokens.
    """

    def __init__(self, siglip: NavitTower, separators: Tensor) -> None:
        """`separators` is [2, width]: what ends a row, and what comes before the whole picture."""
        self._siglip, self._separators, self._backend = siglip, separators, siglip.embed.backend
        self.patches = siglip.patches
        self.work_per_token = 4 * siglip.work_per_patch

    def __call__(self, items: Sequence[MediaItem]) -> Tensor:
        siglip, upload = self._siglip, self._backend.upload
        pixels = torch.cat([self._cut(item) for item in items])
        tiles, tokens = self._lay_out(items)
        order = np.concatenate([*(x.shown.ravel() for x in tiles), *(x.rim for x in tiles)])
        places = np.concatenate([table_rows(*x.shown.shape, siglip.side).ravel() for x in tiles])
        positions = siglip.table[upload(np.pad(places, (0, len(order) - len(places))))]
        x = siglip.embed(pixels[upload(order)])
        x, residual = siglip.stack([x, positions], [self._attention(tiles)], None)

        row_of = np.empty(len(pixels) + 2, np.int64)
        row_of[order], row_of[-2:] = np.arange(len(order)), len(order) + np.arange(2)
        return torch.cat([x + residual, self._separators])[upload(row_of[tokens])]

    def views(self, item: MediaItem) -> tuple[Tensor, Tensor]:
        """Make an item's canvases, and each squashed to one tile: [slices, 3, height, width]."""
        canvases, side = self.patches.pixels(item), self._siglip.side * self.patches.side
        wholes = F.interpolate(canvases.float(), (side, side), mode="bicubic")
        return canvases, wholes.to(canvases.dtype)

    def _cut(self, item: MediaItem) -> Tensor:
        """Make [patches, values]: for each slice its canvas's, row by row, and then its whole's."""
        order, side = "n c (h y) (w x) -> n (h w) (c y x)", self.patches.side
        parts = [rearrange(each, order, y=side, x=side) for each in self.views(item)]
        return torch.cat(parts, 1).flatten(0, 1)

    def _lay_out(self, items: Sequence[MediaItem]) -> tuple[list[_Tile], np.ndarray]:
        """List the tiles, and [tokens, 4]: the patches of each token, or a separator four times."""
        side, tiles, tokens, first = self._siglip.side, [], [], 0
        for item in (each for each in items for _ in range(each.grid[0])):
            across, down = (pixels // self.patches.side for pixels in item.size)
            canvas = first + np.arange(down * across).reshape(down, across)
            whole = first + canvas.size + np.arange(side**2).reshape(side, side)
            first += canvas.size + whole.size
            _, rows, columns = item.grid
            used = canvas[: rows + rows % 2, : columns + columns % 2]
            for top, left in product(range(0, rows, side), range(0, columns, side)):
                tile = used[top : top + side, left : left + side]
                shown = tile[: rows - top, : columns - left]
                height, width = shown.shape
                tiles.append(_Tile(shown, np.append(tile[height:], tile[:height, width:])))
            tiles.append(_Tile(whole, np.empty(0, np.int64)))
            tokens += [_in_tokens(used), np.full((1, 4), _WHOLE_NEXT), _in_tokens(whole)]
        return tiles, np.concatenate(tokens)

    def _attention(self, tiles: list[_Tile]) -> AttendPacked:
        keys, rims = np.array([(x.shown.size, x.rim.size) for x in tiles]).T
        if rims.any():
            return _RimAttention(self._backend, keys, rims)
        return self._backend.packed_attention(keys)


def _in_tokens(patches: np.ndarray) -> np.ndarray:
    squares = rearrange(patches, "(h y) (w x) -> h w (y x)", y=2, x=2)
    return np.pad(squares, ((0, 0), (0, 1), (0, 0)), constant_values=_ROW_END).reshape(-1, 4)


class _RimAttention:
    """Attention within segments. After them come the rims: rows that see one, and are not seen."""

    def __init__(self, backend: Backend, keys: np.ndarray, rims: np.ndarray) -> None:
        self._packed, self._count = backend.packed_attention(keys), int(keys.sum())
        rimmed = rims > 0
        key_rows, seen = _padded((np.cumsum(keys) - keys)[rimmed], keys[rimmed])
        rim_rows, real = _padded((self._count + np.cumsum(rims) - rims)[rimmed], rims[rimmed])
        self._key_rows, self._rim_rows = backend.upload(key_rows), backend.upload(rim_rows)
        self._seen = backend.upload(seen[:, None, None])
        self._real = backend.upload(np.flatnonzero(real))

    def __call__(self, qkv: Tensor, angles: Angles | None, out: Tensor | None = None) -> Tensor:
        q = qkv[:, 0][self._rim_rows].transpose(1, 2)
        k, v = qkv[:, 1:][self._key_rows].permute(2, 0, 3, 1, 4)
        rims = attend(q, k, v, q.shape[-1] ** -0.5, self._seen).transpose(1, 2).flatten(0, 1)
        return torch.cat([self._packed(qkv[: self._count], None), rims[self._real]], out=out)


def _padded(starts: np.ndarray, lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Give [runs, longest]: each run's rows, with its first as padding, and which are its own."""
    steps = np.arange(lengths.max())
    own = steps < lengths[:, None]
    return starts[:, None] + steps * own, own
