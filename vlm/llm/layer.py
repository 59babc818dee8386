"""A decoder layer, which a recipe composes from a token mixer, a feed-forward and norms."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Protocol

from torch import Tensor

from vlm.backends.types import Rows
from vlm.layers.linear import Linear
from vlm.layers.norm import NormConfig
from vlm.layers.weights import Weights
from vlm.llm.batch import CacheGroup, ForwardBatch
from vlm.llm.rope import Rope

# What passes between layers. The residual stream is their sum, or the first if there is no second.
Stream = tuple[Tensor, Tensor | None]


class Mixer(Protocol):
    """Attention, or a recurrent layer in its place. Each rank returns its part of the sum."""

    group: CacheGroup
    cache_layer: int  # whose cache it reads: its own layer's, unless it shares an earlier one's
    projection: Linear | None  # its first matmul, for which the norm before it may quantize

    def __call__(self, x: Rows, batch: ForwardBatch) -> Tensor: ...


class FeedForward(Protocol):
    """An MLP, or a mixture of experts. Each rank returns its part of the sum."""

    @property
    def projection(self) -> Linear | None:
        """Its first matmul, for which the norm before it may quantize."""

    def __call__(self, x: Rows, adapters: Tensor | None) -> Tensor: ...


class MixerConfig(Protocol):
    """The sizes and options of a mixer."""

    @property
    def rope(self) -> Rope | None:
        """Its rotary position embedding, if it has one."""

    @property
    def work_per_token(self) -> int:
        """About how many values are alive at its peak, for each row."""

    def build(self, weights: Weights, width: int, index: int) -> Mixer:
        """Load the mixer of layer `index`, from that layer's weights."""


class FeedForwardConfig(Protocol):
    """The sizes and options of a feed-forward."""

    def work_per_token(self, width: int) -> int:
        """About how many values are alive at its peak, for each row."""

    def build(self, weights: Weights, width: int) -> FeedForward:
        """Load the feed-forward, from its layer's weights."""


class DecoderLayer:
    """A pre-norm transformer block. Each residual add is fused into the norm that follows it."""

    input_name = "input_layernorm"
    post_mixer_name = "post_attention_layernorm"

    def __init__(self, config: "LayerConfig", weights: Weights, width: int, index: int) -> None:
        self.index, self.backend = index, weights.backend
        self.input_norm = config.norm.build(weights / self.input_name, width)
        self.mixer = config.mixer.build(weights, width, index)
        self.post_mixer_norm = config.norm.build(weights / self.post_mixer_name, width)
        self.mlp = config.mlp.build(weights, width)

    def __call__(self, x: Tensor, residual: Tensor | None, batch: ForwardBatch) -> Stream:
        """Run the block on [rows, width]."""
        return self.feed_forward(*self.mix(x, residual, batch), batch)

    @property
    def stays_with(self) -> int:
        """The earliest layer that must be on the same stage of a pipeline."""
        return self.mixer.cache_layer

    def stream(self, x: Tensor, residual: Tensor | None) -> Tensor:
        """Return a copy of the residual stream that these inputs of the layer stand for."""
        return x.clone() if residual is None else x + residual

    def mix(self, x: Tensor, residual: Tensor | None, batch: ForwardBatch) -> tuple[Tensor, Tensor]:
        """Run the first half of the block: the only place where rows meet."""
        normed, residual = self.input_norm.feed(self.mixer.projection, x, residual)
        return self.backend.group.sum(self.mixer(normed, batch)), residual

    def feed_forward(self, x: Tensor, residual: Tensor, batch: ForwardBatch) -> Stream:
        """Run the second half of the block, which treats each row alone."""
        normed, residual = self.post_mixer_norm.feed(self.mlp.projection, x, residual)
        return self.backend.group.sum(self.mlp(normed, batch.adapters)), residual


class SandwichLayer(DecoderLayer):
    """A block that also norms the outputs of its mixer and its feed-forward."""

    mixer_out_name = "post_attention_layernorm"
    post_mixer_name = "pre_feedforward_layernorm"
    mlp_out_name = "post_feedforward_layernorm"

    def __init__(self, config: "LayerConfig", weights: Weights, width: int, index: int) -> None:
        super().__init__(config, weights, width, index)
        self.mixer_out_norm = config.norm.build(weights / self.mixer_out_name, width)
        self.mlp_out_norm = config.norm.build(weights / self.mlp_out_name, width)

    def feed_forward(self, x: Tensor, residual: Tensor, batch: ForwardBatch) -> Stream:
        """Run the second half of the block."""
        x, residual = self.post_mixer_norm.after(self.mixer_out_norm, x, residual)
        return self.mlp_out_norm(self.backend.group.sum(self.mlp(x, batch.adapters))), residual


class DeepstackLayer(DecoderLayer):
    """One of the first blocks, after which media rows get further features from the encoder."""

    stays_with = 0

    def feed_forward(self, x: Tensor, residual: Tensor, batch: ForwardBatch) -> Stream:
        """Run the second half of the block, then add this layer's deepstack features."""
        out, rest = super().feed_forward(x, residual, batch)
        if batch.layer_inputs is not None:
            out += batch.layer_inputs[:, self.index]
        return out, rest


@dataclass(frozen=True)
class LayerConfig:
    """The parts of one layer, and the kind of block that joins them."""

    mixer: MixerConfig
    mlp: FeedForwardConfig
    norm: NormConfig
    block: Callable[["LayerConfig", Weights, int, int], DecoderLayer] = DecoderLayer

    def build(self, weights: Weights, width: int, index: int) -> DecoderLayer:
        """Load the layer. Its quantized matrices stay packed."""
        return self.block(self, replace(weights, packed=True), width, index)
