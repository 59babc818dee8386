"""DeepSeek-OCR's encoders: SAM shrinks each tile to a few tokens, and a second network reads those.

An item is the whole page, or its tiles with one row of them in each slice.
"""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from einops import rearrange
from torch import Tensor

from vlm.backends.reference.attention import rotate
from vlm.backends.types import Angles
from vlm.checkpoint import Json
from vlm.encoders.block import Block, Pixels, Stack, biased_mlp
from vlm.encoders.encoder import Chain
from vlm.encoders.masked import attend
from vlm.encoders.sam import Sam, stretched
from vlm.inputs import MediaItem
from vlm.layers.linear import Linear
from vlm.layers.mlp import GatedMLP
from vlm.layers.norm import Norm
from vlm.layers.rotary import Rotary, frequencies
from vlm.layers.weights import Weights

_COLOURS = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}


class Clip:
    """CLIP's ViT, which takes SAM's states in place of its patches. Both states are kept."""

    def __init__(self, config: Json, weights: Weights) -> None:
        width, side = config["width"], config["image_size"] // config["patch_size"]
        self.width: int = 2 * width
        self._backend, embeddings = weights.backend, weights / "embeddings"
        (embeddings / "patch_embedding").skip()
        self._first = embeddings.take("class_embedding", width)
        self._positions = embeddings.take("position_embedding.weight", 1 + side**2, width)
        self._side, self._norm = side, Norm.layer(weights / "pre_layrnorm", width, 1e-5)
        widths = width, 4 * width, width
        blocks = [
            Block(
                config["heads"],
                Norm.layer(block / "layer_norm1", width, 1e-5),
                Linear.load(block / "self_attn.qkv_proj", width, 3 * width, bias=True),
                Linear.load(block / "self_attn.out_proj", width, width, bias=True),
                Norm.layer(block / "layer_norm2", width, 1e-5),
                biased_mlp(block / "mlp.fc1", block / "mlp.fc2", widths, "quick_gelu"),
            )
            for block in (weights / "transformer.layers" / i for i in range(config["layers"]))
        ]
        self._stack = Stack(weights.backend, blocks)

    def __call__(self, x: Tensor) -> Tensor:
        count, side, _, width = x.shape
        table = stretched(self._positions[1:].view(self._side, self._side, width), side)
        first = (self._first + self._positions[0]).expand(count, 1, width)
        rows = self._norm(torch.cat([first, (x + table).flatten(1, 2)], 1).flatten(0, 1))
        attention = self._backend.packed_attention(np.full(count, 1 + side**2))
        last, residual = self._stack([rows], [attention], None)
        read = (last + residual).view(count, -1, width)[:, 1:].view_as(x)
        return torch.cat([read, x], -1)


class Queries:
    """OCR-2's Qwen2. SAM's states see each other, and learned queries follow them causally."""

    def __init__(self, config: Json, weights: Weights) -> None:
        """The config gives only the width, and the rest are Qwen2-0.5B's sizes."""
        width, dim, kv_heads = config["dim"], 64, 2
        heads, stored = width // dim, weights / "model.model"
        self.width: int = width
        self._queries = {
            size // 64: weights.take(f"query_{size}.weight", (size // 64) ** 2, width)
            for size in (768, 1024)
        }
        self._rotary = Rotary(weights.backend, frequencies(dim // 2, 1e6), [0] * (dim // 2))
        sizes = {"q_proj": width, "k_proj": kv_heads * dim, "v_proj": kv_heads * dim}
        shared = [heads + i * kv_heads // heads for i in range(2 * heads)]
        order = weights.backend.upload(np.array([*range(heads), *shared]))

        def repeat_kv(qkv: Tensor) -> Tensor:
            return qkv.view(len(qkv), -1, dim).index_select(1, order)

        self._blocks = [
            Block(
                heads,
                Norm.rms(block / "input_layernorm", width, 1e-6),
                Chain(Linear.fused(block / "self_attn", width, sizes, bias=True), repeat_kv),
                Linear.load(block / "self_attn.o_proj", width, width, bias=False),
                Norm.rms(block / "post_attention_layernorm", width, 1e-6),
                GatedMLP.load(block / "mlp", width, config.get("intermediate_size", 4864), False),
            )
            for block in (stored / "layers" / i for i in range(config.get("layers", 24)))
        ]
        self._norm = Norm.rms(stored / "norm", width, 1e-6)

    def __call__(self, x: Tensor) -> Tensor:
        count, side, _, width = x.shape
        queries = self._queries[side].expand(count, -1, -1)
        rows, residual = torch.cat([x.flatten(1, 2), queries], 1).flatten(0, 1), None
        places = torch.arange(2 * side**2, device=x.device)
        mask = (places < side**2) | (places <= places[:, None])
        attention = partial(_masked, mask, self._rotary(places.repeat(count)[None]))
        for block in self._blocks:
            rows, residual = block(rows, residual, attention)
        states = self._norm.add(rows, residual)[0].view(count, -1, width)
        return states[:, side**2 :].view_as(x)


def _masked(mask: Tensor, angles: Angles, qkv: Tensor) -> Tensor:
    q, k, v = qkv.unbind(1)
    q, k, v = (
        rearrange(each, "(n s) h d -> n h s d", s=len(mask))
        for each in (rotate(q, angles), rotate(k, angles), v)
    )
    return rearrange(attend(q, k, v, q.shape[-1] ** -0.5, mask), "n h s d -> (n s) h d")


class TileTower:
    """Gives each item's states as [rows of tiles, tiles across, rows, columns, width]."""

    def __init__(self, sam: Sam, reader: Callable[[Tensor], Tensor], weights: Weights) -> None:
        """`reader` maps SAM's [tiles, rows, columns, width] to the same grid at its own width."""
        self._sam, self._reader, self.pixels = sam, reader, Pixels(weights.backend, _COLOURS)
        self.work_per_token = sam.work_per_token

    def __call__(self, items: Sequence[MediaItem]) -> list[Tensor]:
        states = {}
        for side in {item.size[1] for item in items}:  # tiles of one size make one batch
            alike = [item for item in items if item.size[1] == side]
            tiles = [rearrange(self.pixels(x), "r c y (a x) -> (r a) c y x", x=side) for x in alike]
            made = self._reader(self._sam(torch.cat(tiles))).split([*map(len, tiles)])
            for item, each in zip(alike, made, strict=True):
                states[item] = each.unflatten(0, (item.grid[0], -1))
        return [states[item] for item in items]


class TileProjector:
    """A linear layer. The whole page's tokens are then followed by a learned separator."""

    def __init__(self, inputs: int, width: int, page: int, stitch: bool, weights: Weights) -> None:
        """`page` is its side in tokens. With `stitch`, tiles join in rows that end in a newline."""
        self._linear = Linear.load(weights / "projector.layers", inputs, width, bias=True)
        self._page, self._separator = page, weights.take("view_seperator", width)
        self._newline = weights.take("image_newline", width) if stitch else None

    def __call__(self, states: list[Tensor]) -> Tensor:
        rows = []
        for each in states:
            x = self._linear(each.flatten(0, 3)).unflatten(0, each.shape[:4])
            if self._newline is not None:
                x = rearrange(x, "r a y x c -> (r y) (a x) c")
                x = torch.cat([x, self._newline.expand(len(x), 1, -1)], 1)
            rows.append(x.flatten(0, -2))
            if each.shape[2] == self._page:
                rows.append(self._separator[None])
        return torch.cat(rows)
