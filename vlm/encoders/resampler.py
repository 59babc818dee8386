"""The Perceiver resampler of MiniCPM-V up to 4.5: learned queries that attend to a view's patches.

A slice is one view, or several frames of a video, and makes as many tokens as there are queries.
"""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from einops import rearrange
from msgspec.structs import replace
from torch import Tensor

from vlm.encoders.encoder import Chain
from vlm.encoders.masked import attend
from vlm.encoders.navit import NavitTower
from vlm.inputs import MediaItem
from vlm.layers.linear import Linear
from vlm.layers.norm import Norm
from vlm.layers.rotary import frequencies
from vlm.layers.weights import Weights

_HEAD_DIM, _EPS = 128, 1e-6
_TICKS = 10  # steps of time in a second

Views = tuple[Sequence[MediaItem], Tensor]  # and the states of all their patches


class FrameTower:
    """Reads each frame of a slice alone."""

    def __init__(self, siglip: NavitTower, norm: Norm, work_per_token: int) -> None:
        self._siglip, self._norm, self.patches = siglip, norm, siglip.patches
        self.work_per_token = work_per_token

    def __call__(self, items: Sequence[MediaItem]) -> Views:
        frames = [replace(x, grid=(len(x.times) or x.grid[0], *x.grid[1:])) for x in items]
        return items, self._norm.add(*self._siglip(frames))[0]


class Resampler:
    """Keys, but not values, gain the sines of their column and row, and if `timed` their time."""

    def __init__(self, count: int, inputs: int, width: int, timed: bool, weights: Weights) -> None:
        backend = self._backend = weights.backend
        self._width, self._timed = width, timed
        widen = [Linear.load(weights / "kv_proj", inputs, width, False)] if inputs != width else []
        self._widen = Chain(*widen, Norm.layer(weights / "ln_kv", width, _EPS))
        matrices = weights.take("attn.in_proj_weight", 3 * width, width).split(width)
        biases = weights.take("attn.in_proj_bias", 3 * width).split(width)
        self._q, self._k, self._v = map(Linear, [backend] * 3, matrices, biases)
        self._learned = weights.take("query", count, width)
        self._query_norm = Norm.layer(weights / "ln_q", width, _EPS)
        self._out = Chain(
            Linear.load(weights / "attn.out_proj", width, width, bias=True),
            Norm.layer(weights / "ln_post", width, _EPS),
            Linear(backend, weights.plain("proj", width, width, transposed=True)),
        )

    def __call__(self, views: Views) -> Tensor:
        items, states = views
        sizes = [(len(x.times) or x.grid[0]) * x.grid[1] * x.grid[2] for x in items]
        parts = self._widen(states).split(sizes)
        return self._out(torch.cat([*map(self._attend, items, parts)]))

    @cached_property
    def _queries(self) -> Tensor:
        queries = self._q(self._query_norm(self._learned))
        return rearrange(queries, "q (h d) -> h q d", d=_HEAD_DIM)

    def _attend(self, item: MediaItem, x: Tensor) -> Tensor:
        slices, rows, columns = item.grid
        across = self._waves(np.arange(columns), self._width // 2).expand(rows, -1, -1)
        down = self._waves(np.arange(rows), self._width // 2)[:, None].expand_as(across)
        keys = x.view(-1, rows, columns, self._width) + torch.cat([across, down], 2)
        if self._timed and item.times:
            keys += self._waves(np.rint(np.array(item.times) * _TICKS), self._width)[:, None, None]
        k, v = (
            rearrange(each, "(n k) (h d) -> n h k d", n=slices, d=_HEAD_DIM)
            for each in (self._k(keys.view_as(x)), self._v(x))
        )
        attended = attend(self._queries.expand(slices, -1, -1, -1), k, v, _HEAD_DIM**-0.5)
        return rearrange(attended, "n h q d -> (n q) (h d)")

    def _waves(self, places: np.ndarray, width: int) -> Tensor:
        """Make [places, width]: the sines, and then the cosines."""
        upload = self._backend.upload
        rates = upload(frequencies(width // 2, 10000.0))
        turns = upload(places.astype(np.float32))[:, None] * rates
        return torch.cat([turns.sin(), turns.cos()], 1).to(self._backend.dtype)
