"""The decoder's attention, with grouped queries over the paged cache."""

from torch import Tensor

from vlm.backends.types import Angles
from vlm.layers.linear import Linear
from vlm.layers.weights import Weights
from vlm.llm.batch import ForwardBatch
from vlm.llm.config import DecoderConfig


class Attention:
    def __init__(self, config: DecoderConfig, weights: Weights) -> None:
        shape = config.attention
        queries, keys = shape.heads * shape.head_dim, shape.kv_heads * shape.head_dim
        sizes = {"q_proj": queries, "k_proj": keys, "v_proj": keys}
        self.qkv = Linear.fused(weights, config.width, sizes, config.qkv_bias)
        self.out = Linear.load(weights / "o_proj", queries, config.width, bias=False)
        self._backend, self._head_dim = weights.backend, shape.head_dim

    def __call__(self, x: Tensor, angles: Angles, batch: ForwardBatch, cache: Tensor) -> Tensor:
        qkv = self.qkv(x).view(x.shape[0], -1, self._head_dim)
        queries = self._backend.rotate_and_store(qkv, angles, cache, batch.slots)
        return self.out(batch.attend(queries, cache).flatten(1))
