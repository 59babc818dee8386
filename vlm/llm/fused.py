"""Layers that leave each all-reduce to the norm after it, so that one kernel can do both."""

from dataclasses import replace
from functools import partial

from torch import Tensor

from vlm.errors import LoadError
from vlm.layers.weights import Weights
from vlm.llm.batch import ForwardBatch
from vlm.llm.config import DecoderConfig
from vlm.llm.layer import DecoderLayer, LayerConfig, Stream


class FusedLayer(DecoderLayer):
    """A `DecoderLayer`. Between two of them, each rank passes on only its part of the sum."""

    def __init__(
        self,
        config: LayerConfig,
        weights: Weights,
        width: int,
        index: int,
        takes_part: bool,
        gives_part: bool,
    ) -> None:
        super().__init__(config, weights, width, index)
        self._takes_part, self._gives_part = takes_part, gives_part

    def stream(self, x: Tensor, residual: Tensor | None) -> Tensor:
        """Return the residual stream that these inputs of the layer stand for."""
        whole = self.backend.group.sum(x.clone()) if self._takes_part else x
        return super().stream(whole, residual)

    def mix(self, x: Tensor, residual: Tensor | None, batch: ForwardBatch) -> tuple[Tensor, Tensor]:
        """Run the first half of the block, as far as this rank's part of the mixer's output."""
        norm = self.input_norm.sum if self._takes_part else self.input_norm.add
        normed, residual = norm(x, residual)
        return self.mixer(normed, batch), residual

    def feed_forward(self, x: Tensor, residual: Tensor, batch: ForwardBatch) -> Stream:
        """Run the second half of the block."""
        normed, residual = self.post_mixer_norm.sum(x, residual)
        x = self.mlp(normed, batch.adapters)
        return x if self._gives_part else self.backend.group.sum(x), residual


def with_fused_sums(config: DecoderConfig, stage: range) -> DecoderConfig:
    """Return the decoder with a `FusedLayer` for each of a stage's plain blocks."""
    plain = [layer.block is DecoderLayer for layer in config.layers]
    if not any(plain):
        raise LoadError("fuse_all_reduce is for plain pre-norm blocks, and this model has none")
    fused = {index for index in stage if plain[index]}

    def change(index: int, layer: LayerConfig) -> LayerConfig:
        block = partial(FusedLayer, takes_part=index - 1 in fused, gives_part=index + 1 in fused)
        return replace(layer, block=block) if index in fused else layer

    return config.with_layers(change)
