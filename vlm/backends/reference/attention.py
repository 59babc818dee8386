"""Rotary and attention, written to be plainly right."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from vlm.backends.types import FP8, FP8_MAX, Angles, AttendPaged, AttentionShape, PagedLayout


def rotate(x: Tensor, angles: Angles) -> Tensor:
    """`x` is [rows, heads, head_dim]."""
    cos, sin, half = angles.cos[:, None], angles.sin[:, None], angles.cos.shape[1]
    if angles.pairwise:
        first, second = slice(0, 2 * half, 2), slice(1, 2 * half, 2)
    else:
        first, second = slice(0, half), slice(half, 2 * half)
    a, b, turned = x[..., first], x[..., second], x.clone()
    turned[..., first] = a * cos - b * sin
    turned[..., second] = b * cos + a * sin
    return turned


def store(cache: Tensor, slots: Tensor, x: Tensor) -> None:
    """`cache` is [pages, page_size, heads, head_dim]. FP8 has no scale here, and saturates."""
    if cache.dtype == FP8:
        x = x.clamp(-FP8_MAX, FP8_MAX).to(FP8)
    cache.flatten(0, 1)[slots] = x


def attend_packed(qkv: Tensor, angles: Angles | None, lengths: list[int]) -> Tensor:
    """Attend within segments of these `lengths`, in both directions."""
    q, k, v = qkv.unbind(1)
    if angles is not None:
        q, k = rotate(q, angles), rotate(k, angles)
    segments = zip(*(x.transpose(0, 1)[None].split(lengths, 2) for x in (q, k, v)), strict=True)
    return torch.cat([F.scaled_dot_product_attention(*s)[0].transpose(0, 1) for s in segments])


@dataclass(frozen=True)
class _Group:
    """One sequence with several rows, or all those with one, as a padded batch."""

    rows: slice
    slots: Tensor  # [sequences * most keys]
    mask: Tensor  # [sequences, 1, rows each, most keys]: 0, or minus infinity
    ends: np.ndarray  # [sequences, rows each]: of each row's range


class ReferencePaged:
    """Paged attention that gathers each sequence's keys and values, and masks them."""

    def __init__(
        self, shape: AttentionShape, page_size: int, upload: Callable[[np.ndarray], Tensor]
    ) -> None:
        self._shape, self._page_size, self._upload = shape, page_size, upload
        self._groups: list[_Group] = []

    def plan(self, layout: PagedLayout) -> AttendPaged:
        """Prepare attention for all layers of a cache group."""
        runs = [(0, layout.decodes)] if layout.decodes else []
        runs += [(i, i + 1) for i in range(layout.decodes, len(layout.lengths))]
        self._groups = [self._group(layout, first, last) for first, last in runs]
        return self._attend

    def _group(self, layout: PagedLayout, first: int, last: int) -> _Group:
        rows = slice(layout.row_bounds[first], layout.row_bounds[last])
        ranges = layout.ranges()[rows].reshape(last - first, -1, 2)  # [sequences, rows each, 2]
        starts, ends = ranges[:, :1, 0], ranges[:, -1:, 1]
        keys = starts + np.arange((ends - starts).max())
        visible = (ranges[..., :1] <= keys[:, None]) & (keys[:, None] < ranges[..., 1:])
        if layout.gaps is not None:
            gaps = layout.gaps[rows].reshape(ranges.shape)
            visible &= (keys[:, None] < gaps[..., :1]) | (gaps[..., 1:] <= keys[:, None])
        mask = np.where(visible[:, None], np.float32(0), np.float32(-np.inf))
        # Short sequences are padded with their own last key, since no mask would hide a NaN.
        pages, offsets = np.divmod(np.minimum(keys, ends - 1), self._page_size)
        slots = layout.pages[layout.page_bounds[first:last, None] + pages] * self._page_size
        return _Group(
            rows, self._upload((slots + offsets).ravel()), self._upload(mask), ranges[..., 1]
        )

    def _attend(self, queries: Tensor, cache: Tensor, sinks: Tensor | None = None) -> Tensor:
        outputs = []
        for group in self._groups:
            sequences, _, each, tokens = group.mask.shape
            kv = [
                half.index_select(0, group.slots).to(queries.dtype) for half in cache.flatten(1, 2)
            ]
            kv = [half.view(sequences, tokens, *cache.shape[3:]).transpose(1, 2) for half in kv]
            q, options = queries[group.rows], (kv[0], kv[-1], group.mask.to(queries.dtype))
            attend = partial(F.scaled_dot_product_attention, scale=self._shape.scale)
            if self._shape.has_extras:
                out = self._spelled_out(q, kv[0], kv[-1], group, sinks)
            elif each == 1:  # the heads of a group pass for its rows, and read their keys once
                out = attend(q.unflatten(1, (self._shape.kv_heads, -1)), *options).flatten(1, 2)
            else:
                out = attend(q.transpose(0, 1)[None], *options, enable_gqa=True)[0].transpose(0, 1)
            outputs.append(out)
        attended = torch.cat(outputs) if outputs[1:] else outputs[0]
        return attended[..., : self._shape.latent] if self._shape.latent else attended

    def _spelled_out(
        self, q: Tensor, keys: Tensor, values: Tensor, group: _Group, sinks: Tensor | None
    ) -> Tensor:
        """Attention with what torch's own lacks. One KV head at a time bounds the scores' size."""
        shape, outputs = self._shape, []
        q = q.reshape(len(keys), -1, shape.kv_heads, shape.heads // shape.kv_heads, shape.head_dim)
        for head in range(shape.kv_heads):
            scores = torch.einsum("srgd,skd->sgrk", q[:, :, head].float(), keys[:, head].float())
            scores *= shape.scale
            if shape.cap:
                scores = shape.cap * torch.tanh(scores / shape.cap)
            if shape.sharpens_from:
                index = np.maximum(group.ends[:, None, :, None] - 1, shape.sharpens_from)
                scores *= self._upload(np.log(index, dtype=np.float32)) / math.log(
                    shape.sharpens_from
                )
            scores += group.mask
            total = scores.logsumexp(-1, keepdim=True)
            if sinks is not None:
                total = total.logaddexp(sinks.view(shape.kv_heads, -1, 1, 1)[head])
            weights = scores.sub_(total).exp_().to(q.dtype)
            outputs.append(torch.einsum("sgrk,skd->srgd", weights, values[:, head]))
        return torch.cat(outputs, 2).flatten(0, 1)
