"""The decoder's two kinds of attention over the paged cache."""

from dataclasses import replace

import torch
from torch import Tensor

from vlm.backends.types import FP8, Angles, AttendPaged, AttentionShape, Rows
from vlm.errors import LoadError
from vlm.layers.linear import Linear
from vlm.layers.norm import Norm
from vlm.layers.weights import Weights
from vlm.llm.config import DecoderConfig, LatentConfig

_LATENT_EPS = 1e-6  # whatever the config says


class Attention:
    """With grouped queries."""

    def __init__(self, config: DecoderConfig, weights: Weights) -> None:
        shape = config.attention
        queries, keys = shape.heads * shape.head_dim, shape.kv_heads * shape.head_dim
        sizes = {"q_proj": queries, "k_proj": keys, "v_proj": keys}
        self.qkv = Linear.fused(weights, config.width, sizes, config.qkv_bias).quantized()
        self.out = Linear.load(
            weights / "o_proj", queries, config.width, config.out_bias
        ).quantized()
        self._backend, self._head_dim, self._eps = weights.backend, shape.head_dim, config.norm_eps
        self._gains = None
        if config.qk_norm:
            q, k = (weights.take(f"{x}_norm.weight", shape.head_dim) for x in "qk")
            self._gains = torch.stack([q] * shape.heads + [k] * shape.kv_heads)
        self._scales = None
        if stored := _cache_scales(weights, shape):
            # Keys and values are divided on their way in. Queries and results make up for it.
            (k, v), each = stored, shape.heads // shape.kv_heads
            before = torch.cat([k.repeat_interleave(each, 0), 1 / k, 1 / v])
            self._scales = before, v.repeat_interleave(each, 0)

    def __call__(
        self, x: Rows, angles: Angles, slots: Tensor, attend: AttendPaged, cache: Tensor
    ) -> Tensor:
        qkv = self.qkv(x).unflatten(1, (-1, self._head_dim))
        if self._gains is not None:
            self._backend.norm_heads(qkv, self._gains, self._eps)
        if self._scales:
            qkv *= self._scales[0]
        attended = attend(self._backend.rotate_and_store(qkv, angles, cache, slots), cache)
        if self._scales:
            attended *= self._scales[1]
        return self.out(attended.flatten(1))


class LatentAttention:
    """MLA in absorbed form: all heads attend to one cached latent, and one rotary key.

    The layer that would expand a latent into each head's key is applied to the queries instead,
    and the one for values is applied to the result.
    """

    def __init__(self, config: DecoderConfig, latent: LatentConfig, weights: Weights) -> None:
        shape, width, bias = config.attention, config.width, config.qkv_bias
        heads, rank, plain = shape.heads, shape.value_dim, latent.plain_dim
        queries = heads * (plain + shape.head_dim - rank)
        self._query_norm, self.query_up = None, None
        if low := latent.query_rank:
            query = Linear.load(weights / "q_a_proj", width, low, bias)
            self._query_norm = Norm.rms(weights / "q_a_layernorm", low, _LATENT_EPS)
            self.query_up = Linear.load(weights / "q_b_proj", low, queries, bias=False).quantized()
        else:
            query = Linear.load(weights / "q_proj", width, queries, bias=False)
        compress = Linear.load(weights / "kv_a_proj_with_mqa", width, shape.head_dim, bias)
        self.qkv = Linear.stack([query, compress]).quantized()
        self._gain = weights.take("kv_a_layernorm.weight", rank)
        up = weights.take("kv_b_proj.weight", heads * (plain + latent.value_dim), rank)
        up = up.view(heads, -1, rank)
        self._key_up, self._value_up = up[:, :plain], up[:, plain:].mT
        self.out = Linear.load(
            weights / "o_proj", heads * latent.value_dim, width, config.out_bias
        ).quantized()
        self._backend, self._shape = weights.backend, shape
        if _cache_scales(weights, replace(shape, kv_heads=heads)):
            raise LoadError(
                "--kv-cache-dtype fp8 is not supported for latent attention with stored KV scales"
            )

    def __call__(
        self, x: Rows, angles: Angles, slots: Tensor, attend: AttendPaged, cache: Tensor
    ) -> Tensor:
        (heads, plain, rank), cached = self._key_up.shape, self._shape.head_dim
        qkv = self.qkv(x)
        q, kv = qkv[:, :-cached], qkv[:, -cached:]
        if self._query_norm and self.query_up:
            q = self.query_up(self._query_norm(q))
        q, queries = q.unflatten(1, (heads, -1)), qkv.new_empty(len(qkv), heads, cached)
        _by_head(q[..., :plain], self._key_up, queries[..., :rank])
        self._backend.store_latent(
            q[..., plain:], kv, self._gain, _LATENT_EPS, angles, cache, slots, queries
        )
        values = qkv.new_empty(len(qkv), heads, self._value_up.shape[2])
        _by_head(attend(queries, cache), self._value_up, values)
        return self.out(values.flatten(1))


def _cache_scales(weights: Weights, shape: AttentionShape) -> list[Tensor]:
    """Those stored for keys and for values, as [kv_heads, 1]. Only an FP8 cache needs them."""
    if not weights.has("k_scale"):
        return []
    stored = weights.shape("k_scale")
    size = stored if stored in ((), (1,)) else (shape.kv_heads, 1, 1)
    scales = [weights.in_float32().take(f"{x}_scale", *size) for x in "kv"]
    if weights.has("q_scale"):  # queries are never rounded to FP8
        weights.source.skip(f"{weights.prefix}q_scale")
    if weights.backend.cache_dtype != FP8:
        return []
    if not all(bool(((x > 0) & x.isfinite()).all()) for x in scales):
        raise LoadError(f"{weights.prefix}k_scale and v_scale must be positive for an FP8 cache")
    return [x.view(-1, 1).expand(shape.kv_heads, 1) for x in scales]


def _by_head(x: Tensor, matrices: Tensor, out: Tensor) -> None:
    """[rows, heads, a] times [heads, a, b], into [rows, heads, b]."""
    torch.bmm(x.transpose(0, 1), matrices, out=out.transpose(0, 1))
