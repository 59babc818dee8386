"""The language model."""

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from vlm.layers.linear import Linear
from vlm.layers.mlp import GatedMLP
from vlm.layers.norm import Norm
from vlm.layers.rotary import Rotary
from vlm.layers.weights import Weights
from vlm.llm.attention import Attention, LatentAttention
from vlm.llm.batch import ForwardBatch
from vlm.llm.config import DecoderConfig
from vlm.llm.experts import Mixture


class Layer:
    def __init__(self, config: DecoderConfig, index: int, weights: Weights) -> None:
        def norm(name: str) -> Norm:
            return Norm.rms(weights / f"{name}_layernorm", config.width, config.norm_eps)

        self.attention_norm, self.mlp_norm = norm("input"), norm("post_attention")
        self.attention: Attention | LatentAttention
        if config.latent:
            self.attention = LatentAttention(config, config.latent, weights / "self_attn")
        else:
            self.attention = Attention(config, weights / "self_attn")
        self.mlp: GatedMLP | Mixture
        if config.experts and index in config.experts.layers:
            self.mlp = Mixture(config.experts, config.width, weights / "mlp")
        else:
            sizes = config.width, config.mlp_width
            self.mlp = GatedMLP.load(weights / "mlp", *sizes, config.mlp_bias)
        self.after_attention = norm("post_self_attn") if config.output_norms else None
        self.after_mlp = norm("post_mlp") if config.output_norms else None


class Decoder:
    def __init__(self, config: DecoderConfig, body: Weights, head: Weights) -> None:
        self.config, rope = config, config.rope
        self.embeddings = body.take("embed_tokens.weight", config.vocab_size, config.width)
        self.layers = [Layer(config, i, body / "layers" / i) for i in range(config.layers)]
        for i in range(config.draft_layers):
            (body / "layers" / (config.layers + i)).skip()
        self.norm = Norm.rms(body / "norm", config.width, config.norm_eps)
        if config.tied_head and not head.has("weight"):
            self.head = Linear(body.backend, self.embeddings)
        else:
            self.head = Linear.load(head, config.width, config.vocab_size, bias=False)
        rates = np.array(rope.rates, np.float32)
        self.rotary = Rotary(body.backend, rates, rope.axes, rope.pairwise, rope.gain)

    def __call__(self, batch: ForwardBatch) -> Tensor:
        """The final states of the wanted rows. `head` turns them into logits."""
        x, deep = self._embed(batch)
        angles = self.rotary(batch.positions)
        residual: Tensor | None = None
        for layer, cache in zip(self.layers, batch.caches, strict=True):
            x, residual = layer.attention_norm.add(x, residual)
            x = layer.attention(x, angles, batch, cache)
            if layer is self.layers[-1] and batch.wanted is not None:
                # The other rows have written their last keys and values.
                x, residual, *deep = (each[batch.wanted] for each in (x, residual, *deep))
            if layer.after_attention:
                x = layer.after_attention(x)
            x, residual = layer.mlp_norm.add(x, residual)
            x = layer.mlp(x)
            if layer.after_mlp:
                x = layer.after_mlp(x)
            if deep:
                x += deep.pop(0)
        return self.norm.add(x, residual)[0]

    def _embed(self, batch: ForwardBatch) -> tuple[Tensor, list[Tensor]]:
        """Also returns what is added after each of the first layers.

        That is deepstack: features wider than an embedding carry a further block for each.
        """
        x, width = F.embedding(batch.token_ids, self.embeddings), self.config.width
        if batch.features and (extra := batch.features[0][1].shape[1] - width):
            x = F.pad(x, (0, extra))
        for row, features in batch.features:
            x[row : row + len(features)] = features
        first, *deep = x.split(width, dim=1)
        return first.contiguous(), deep
