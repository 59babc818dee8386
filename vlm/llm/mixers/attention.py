"""Grouped-query attention (GQA) over the paged KV cache, full or within a sliding window."""

from dataclasses import dataclass

import torch
from torch import Tensor

from vlm.backends.types import AttentionShape, HeadNorm, Rows
from vlm.errors import LoadError
from vlm.layers.linear import Linear
from vlm.layers.norm import RMSNormConfig
from vlm.layers.weights import Weights
from vlm.llm.batch import CacheGroup, ForwardBatch, KVGroup
from vlm.llm.mixers.heads import cache_scales, head_rows, shard_heads
from vlm.llm.rope import Rope


@dataclass(frozen=True)
class AttentionConfig:
    """The sizes and options of one attention layer."""

    shape: AttentionShape
    rope: Rope
    qkv_bias: bool = False
    out_bias: bool = False
    qk_norm: RMSNormConfig | None = None  # over each head of queries and keys, before RoPE
    value_norm: bool = False  # values get the same norm, without a weight
    value_name: str = "v_proj"  # "k_proj" where values come from the keys' projection
    gated: bool = False  # `q_proj` also makes a gate for each head, whose sigmoid scales its output
    two_way: bool = False  # the tokens of a two-way span see each other
    chunked: bool = False  # its window does not slide: it begins at a multiple of its length
    kv_from: int | None = None  # the earlier layer whose keys and values it reads, having none
    inputs: int | None = None  # the width that it reads, where that is not the decoder's

    @property
    def work_per_token(self) -> int:
        """About how many values are alive at its peak, for each row."""
        return (3 + self.gated) * self.shape.heads * self.shape.head_dim

    def build(self, weights: Weights, width: int, index: int) -> "Attention":
        """Load the attention of layer `index`."""
        return Attention(self, weights / "self_attn", width, index)


class Attention:
    """Attention on one rank's heads."""

    def __init__(self, config: AttentionConfig, weights: Weights, width: int, index: int) -> None:
        self._backend, self._config = weights.backend, config
        ranks, whole, dim = weights.backend.group, config.shape, config.shape.head_dim
        self._shape = shape = shard_heads(whole, ranks.size)
        self._first_kv = ranks.rank * whole.kv_heads // ranks.size
        self.group: CacheGroup = KVGroup(shape, config.two_way, config.chunked)
        self.cache_layer = index if config.kv_from is None else config.kv_from

        self.qkv = self._load_qkv(weights, config.inputs or width)
        self.projection: Linear | None = self.qkv
        own = weights.shard(inputs=head_rows(ranks.rank * shape.heads, shape.heads, dim))
        out = Linear.load(own / "o_proj", whole.heads * dim, width, config.out_bias)
        self.out = out.for_decoding()
        self._norm = self._load_norm(weights, config.qk_norm) if config.qk_norm else None
        self._scales = self._load_scales(weights)
        self._sinks: tuple[Tensor, ...] = ()
        if whole.sinks:
            sinks = weights.in_dtype(torch.float32).take("sinks", whole.heads)
            self._sinks = (sinks[head_rows(ranks.rank * shape.heads, shape.heads, 1)].clone(),)

    def __call__(self, x: Rows, batch: ForwardBatch) -> Tensor:
        """Cache the rows' keys and values, then attend to all that each row may see."""
        queries, gate = self.store(x, batch)
        attended = batch.kernels[self.group](queries, *batch.caches[self.cache_layer], *self._sinks)
        if self._scales:
            attended *= self._scales[1]
        attended = attended.flatten(1)
        if gate is not None:
            attended = self._backend.apply_gate(attended, gate, "sigmoid")
        return self.out(attended, batch.adapters)

    def store(self, x: Rows, batch: ForwardBatch) -> tuple[Tensor, Tensor | None]:
        """Write the rows' keys and values to the cache. Returns their queries, and any gate."""
        config, shape, norm = self._config, self._shape, self._norm
        qkv, gate = self.qkv(x, batch.adapters), None
        if config.gated:
            qkv, gate = qkv.tensor_split([-shape.heads * shape.head_dim], 1)
        qkv = qkv.unflatten(1, (-1, shape.head_dim))
        if self._scales:
            if norm:
                self._backend.norm_heads(qkv, norm.weight, norm.eps)
            qkv, norm = qkv.mul_(self._scales[0]), None
        cache = batch.caches[self.cache_layer][0] if config.kv_from is None else None
        slots = batch.window_slots if shape.window else batch.slots
        angles = batch.angles[config.rope]
        return self._backend.rotate_and_store(qkv, angles, cache, slots, norm), gate

    def _load_qkv(self, weights: Weights, inputs: int) -> Linear:
        """Fuse this rank's projections into one: queries, keys, values and then any gate."""
        config, shape, dim = self._config, self._shape, self._shape.head_dim

        def load(name: str, first: int, heads: int, all_heads: int, size: int) -> Linear:
            if weights.has("qkv_proj"):  # all heads' queries, then their keys, then their values
                queries, keys = config.shape.heads, config.shape.kv_heads
                first += {"q_proj": 0, "k_proj": queries, "v_proj": queries + keys}[name]
                name, all_heads = "qkv_proj", queries + 2 * keys
            own = weights.shard(outputs=head_rows(first, heads, size)) / name
            return Linear.load(own, inputs, all_heads * size, config.qkv_bias)

        first = weights.backend.group.rank * shape.heads
        queries = load("q_proj", first, shape.heads, config.shape.heads, dim * (1 + config.gated))
        queries, *gate = queries.deinterleave(dim) if config.gated else [queries]
        kv = [
            load(name, self._first_kv, shape.kv_heads, config.shape.kv_heads, dim)
            for name in (("k_proj", config.value_name) if config.kv_from is None else ())
        ]
        if not kv:  # checkpoints may store them all the same
            for name in ("k_proj", "v_proj", "k_norm"):
                (weights / name).skip()
        return Linear.stack([queries, *kv, *gate]).for_decoding()

    def _load_norm(self, weights: Weights, norm: RMSNormConfig) -> HeadNorm:
        """Give each head that is normed a row of weights, so that one kernel norms them all."""
        shape = self._shape
        rows = [norm.build(weights / "q_norm", shape.head_dim).weight] * shape.heads
        if self._config.kv_from is None:
            rows += [norm.build(weights / "k_norm", shape.head_dim).weight] * shape.kv_heads
            if self._config.value_norm:
                rows += [rows[0].new_ones(shape.head_dim)] * shape.kv_heads
        return HeadNorm(torch.stack(rows), norm.eps)

    def _load_scales(self, weights: Weights) -> tuple[Tensor, Tensor] | None:
        """An FP8 cache holds keys and values divided by these. Queries and results undo that."""
        shape, first = self._shape, self._first_kv
        if not (stored := cache_scales(weights, self._config.shape.kv_heads)):
            return None
        if self._config.kv_from is not None:
            raise LoadError(
                "--kv-cache-dtype fp8 is not supported for shared KV with stored KV scales"
            )
        k, v = (each[first : first + shape.kv_heads] for each in stored)
        per_kv = shape.heads // shape.kv_heads
        before = torch.cat([k.repeat_interleave(per_kv, 0), 1 / k, 1 / v])
        return before, v.repeat_interleave(per_kv, 0)
