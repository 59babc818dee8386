"""The language model: an embedding, a stack of layers, a norm and an LM head."""

from dataclasses import replace

import torch
from torch import Tensor

from vlm.layers.vocabulary import Embedding, Head
from vlm.layers.weights import Weights
from vlm.llm.batch import CacheGroup, ForwardBatch
from vlm.llm.config import DecoderConfig
from vlm.llm.fused import with_fused_sums


class Decoder:
    """A decoder-only transformer over a batch of chunks. `vlm.llm.forward` makes it fast.

    A stage of a pipeline has only its own `layers`. Its embedding and its head are only shapes,
    unless it is the first or the last.
    """

    def __init__(self, config: DecoderConfig, body: Weights, head: Weights) -> None:
        width, vocab_size = config.width, config.vocab_size
        self.config, self.backend, self.stored_layers = config, body.backend, body / "layers"
        own = body.backend.mesh.layers or range(len(config.layers))
        self.is_first, self.is_last = own.start == 0, own.stop == len(config.layers)
        if body.backend.mesh.fuses:
            config = with_fused_sums(config, own)
        self.embedding = config.embedding(body.held(self.is_first), vocab_size, width)
        self.layers = [
            layer.build(self.stored_layers.held(index in own) / index, width, index)
            for index, layer in enumerate(config.layers)
        ][own.start : own.stop]
        self.norm = config.norm.build(body.held(self.is_last) / "norm", width)
        # An embedding model stores no head. The table stands in, and no reply is made from it.
        headless = body.exists and not head.exists
        self.generates = config.tied_head or not headless
        tied = headless or (config.tied_head and not head.exists)
        table, bias = self.embedding.tokens if tied else None, config.head_bias and not headless
        if table and self.is_last and not self.is_first:
            stored = replace(table.stored, backend=body.backend, adapters=())
            table = Embedding(stored, vocab_size, width)
        self.head = Head.load(head.held(self.is_last), vocab_size, width, table, bias)
        self.head = replace(self.head, cap=config.logit_cap)
        ropes = dict.fromkeys(layer.mixer.rope for layer in config.layers)
        self._rotaries = {rope: rope.rotary(body.backend) for rope in ropes if rope}

    def __call__(self, batch: ForwardBatch) -> Tensor:
        """Compute every row's final hidden state, which `head` turns into logits."""
        x, layer_inputs = self.enter(batch)
        batch = self.with_angles(replace(batch, layer_inputs=layer_inputs))
        residual: Tensor | None = None
        for layer in self.layers:
            x, residual = layer(x, residual, batch)
        return self.leave(x, residual, batch)

    def enter(self, batch: ForwardBatch) -> tuple[Tensor, Tensor | None]:
        """Return what the embedding does. A later stage reads it from what was relayed."""
        if batch.relayed is None:
            return self.embedding(batch)
        x, inputs = batch.relayed.tensor_split([self.config.width], 1)
        shape = self.embedding.layer_inputs
        return x.contiguous(), inputs.unflatten(1, shape) if shape else None

    def leave(self, x: Tensor, residual: Tensor | None, batch: ForwardBatch) -> Tensor:
        """Return the final states, or from an earlier stage what is to be relayed."""
        if self.is_last:
            return self.norm.add(x, residual)[0]
        x = x if residual is None else x + residual
        if self.embedding.layer_inputs and batch.layer_inputs is not None:
            return torch.cat([x, batch.layer_inputs.flatten(1)], 1)
        return x

    @property
    def relayed_width(self) -> int:
        """The values of each row that pass from one stage to the next."""
        layers, width = self.embedding.layer_inputs or (0, 0)
        return self.config.width + layers * width

    def with_angles(self, batch: ForwardBatch) -> ForwardBatch:
        """Add the RoPE angles of the batch's positions, once for all the layers that share them."""
        angles = {rope: rotary(batch.positions) for rope, rotary in self._rotaries.items()}
        return replace(batch, angles=angles)

    @property
    def cached_layers(self) -> dict[int, CacheGroup]:
        """The cache group of each layer that has a cache of its own."""
        return {layer.mixer.cache_layer: layer.mixer.group for layer in self.layers}

    @property
    def work_per_token(self) -> int:
        """About how many values are alive at the peak of a step, for each row."""
        width, layers = self.config.width, self.config.layers
        groups = self.backend.mesh.data.size  # experts that they share get all their rows
        peak = max(
            max(x.mixer.work_per_token, groups * x.mlp.work_per_token(width)) for x in layers
        )
        return peak + 8 * width + self.embedding.work_per_token
