"""SAM's image encoder, with the two strided convolutions that DeepSeek-OCR puts after it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

from vlm.checkpoint import Json
from vlm.encoders.block import Block, biased_mlp
from vlm.encoders.masked import attend
from vlm.layers.linear import Linear
from vlm.layers.norm import Norm
from vlm.layers.weights import Weights

PATCH = 16
_EPS, _WINDOW, _NECK = 1e-6, 14, 256


class Sam:
    """A ViT for square pictures. Most of its blocks attend within windows."""

    def __init__(self, config: Json, size: int, out: int, weights: Weights) -> None:
        """`size` is the side in pixels that its tables are for, and `out` its output's width."""
        width, heads, side = config["width"], config["heads"], size // PATCH
        self.work_per_token: int = 16 * 24 * width  # a token is 4 by 4 patches
        kernel = width, 3, PATCH, PATCH
        self._embed = Linear.from_convolution(weights / "patch_embed.proj", kernel, True)
        self._positions = weights.take("pos_embed", 1, side, side, width)[0]
        self._blocks: list[tuple[Block, _Attention]] = []
        for i in range(config["layers"]):
            own, window = weights / "blocks" / i, _WINDOW * (i not in config["global_attn_indexes"])
            block = Block(
                heads,
                Norm.layer(own / "norm1", width, _EPS),
                qkv := Linear.load(own / "attn.qkv", width, 3 * width, bias=True),
                Linear.load(own / "attn.proj", width, width, bias=True),
                Norm.layer(own / "norm2", width, _EPS),
                biased_mlp(own / "mlp.lin1", own / "mlp.lin2", (width, 4 * width, width), "gelu"),
            )
            shape = 2 * (window or side) - 1, width // heads
            down, across = (own.take(f"attn.rel_pos_{axis}", *shape) for axis in "hw")
            assert qkv.bias is not None
            self._blocks.append((block, _Attention(window, down, across, qkv.bias)))
        self._narrow = Linear.from_convolution(weights / "neck.0", (_NECK, width, 1, 1), False)
        self._norms = [Norm.layer(weights / "neck" / i, _NECK, _EPS) for i in (1, 3)]
        middle = config["downsample_channels"][0]
        self._smooth = weights.take("neck.2.weight", _NECK, _NECK, 3, 3)
        self._halving = [
            weights.take("net_2.weight", middle, _NECK, 3, 3),
            weights.take("net_3.weight", out, middle, 3, 3),
        ]

    def __call__(self, pixels: Tensor) -> Tensor:
        """Compute [pictures, rows, columns, out] from [pictures, 3, side, side]: 64 pixels each."""
        count, side = len(pixels), pixels.shape[-1] // PATCH
        x = self._embed(rearrange(pixels, "n c (h y) (w x) -> (n h w) (c y x)", y=PATCH, x=PATCH))
        residual = stretched(self._positions, side).flatten(0, 1).repeat(count, 1)
        for block, attention in self._blocks:
            x, residual = block(x, residual, attention.on(side))
        x = self._norms[0](self._narrow(x + residual)).view(count, side, side, -1)
        x = _convolve(x, self._smooth, stride=1)
        x = self._norms[1](x.flatten(0, 2)).view_as(x)
        for kernel in self._halving:
            x = _convolve(x, kernel, stride=2)
        return x


def stretched(table: Tensor, side: int) -> Tensor:
    """Resize a [rows, columns, width] table of positions to a square, as Pillow's bicubic would."""
    if len(table) == side:
        return table
    planes = table.permute(2, 0, 1)[None].float().contiguous()
    resized = F.interpolate(planes, (side, side), mode="bicubic", antialias=True)
    return resized[0].permute(1, 2, 0).to(table.dtype, memory_format=torch.contiguous_format)


@dataclass(frozen=True)
class _Attention:
    """Attention whose scores gain the query's product with a vector for each axis's distance.

    Adding that bias would take a [patches, patches] matrix for each head. So each query is instead
    extended by its product for every row and column, and each key by its own, one-hot.
    """

    window: int  # 0 for the whole picture
    down: Tensor  # [distances, head_dim]
    across: Tensor
    padding: Tensor  # the queries, keys and values of the zeros that fill the last windows

    def on(self, side: int) -> Callable[[Tensor], Tensor]:
        """Return the attention for pictures of so many patches a side."""
        return partial(self._run, side)

    def _run(self, side: int, qkv: Tensor) -> Tensor:
        span, (_, _, heads, dim) = self.window or side, qkv.shape
        grid, padded = qkv.view(-1, side, side, 3 * heads * dim), side + -side % span
        if padded > side:
            grid, inside = self.padding.repeat(len(grid), padded, padded, 1), grid
            grid[:, :side, :side] = inside
        order = "n (a y) (b x) (three h d) -> three (n a b) h y x d"
        q, k, v = rearrange(grid, order, y=span, x=span, three=3, h=heads)

        spare = -(dim + 2 * span) % 8  # fused kernels want a multiple of 8, and values as wide
        by_row = torch.einsum("nhyxd,ykd->nhyxk", q, _by_distance(self.down, span))
        by_column = torch.einsum("nhyxd,xkd->nhyxk", q, _by_distance(self.across, span))
        eye = torch.eye(span, dtype=q.dtype, device=q.device)
        zeros = q.new_zeros(spare).expand(*q.shape[:-1], -1)
        q = torch.cat([q * dim**-0.5, by_row, by_column, zeros], -1)
        k = torch.cat([k, eye[:, None].expand_as(by_row), eye.expand_as(by_row), zeros], -1)
        v = F.pad(v, (0, 2 * span + spare))
        out = attend(q.flatten(2, 3), k.flatten(2, 3), v.flatten(2, 3), 1.0)[..., :dim]
        windows = padded // span
        order = "(n a b) h (y x) d -> n (a y) (b x) h d"
        out = rearrange(out, order, a=windows, b=windows, y=span)
        return out[:, :side, :side].reshape(-1, heads, dim)


def _by_distance(table: Tensor, span: int) -> Tensor:
    """[queries, keys, head_dim] along one axis. A table for another span is stretched first."""
    if len(table) != 2 * span - 1:
        table = F.interpolate(table.T[None], 2 * span - 1, mode="linear")[0].T
    places = torch.arange(span, device=table.device)
    return table[places[:, None] - places + span - 1]


def _convolve(x: Tensor, kernel: Tensor, stride: int) -> Tensor:
    """A 3 by 3 convolution on [pictures, rows, columns, channels], as one matmul."""
    patches = F.pad(x, (0, 0, 1, 1, 1, 1)).unfold(1, 3, stride).unfold(2, 3, stride)
    return F.linear(patches.flatten(3), kernel.flatten(1))
