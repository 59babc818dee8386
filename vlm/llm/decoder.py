"""The language model."""

import torch.nn.functional as F
from torch import Tensor

from vlm.layers.linear import Linear
from vlm.layers.mlp import GatedMLP
from vlm.layers.norm import Norm
from vlm.layers.rotary import Rotary, frequencies
from vlm.layers.weights import Weights
from vlm.llm.attention import Attention
from vlm.llm.batch import ForwardBatch
from vlm.llm.config import DecoderConfig


class Layer:
    def __init__(self, config: DecoderConfig, weights: Weights) -> None:
        width, eps = config.width, config.norm_eps
        self.attention_norm = Norm.rms(weights / "input_layernorm", width, eps)
        self.attention = Attention(config, weights / "self_attn")
        self.mlp_norm = Norm.rms(weights / "post_attention_layernorm", width, eps)
        self.mlp = GatedMLP.load(weights / "mlp", width, config.mlp_width, bias=False)


class Decoder:
    def __init__(self, config: DecoderConfig, body: Weights, head: Weights) -> None:
        self.config = config
        self.embeddings = body.take("embed_tokens.weight", config.vocab_size, config.width)
        self.layers = [Layer(config, body / "layers" / i) for i in range(config.layers)]
        self.norm = Norm.rms(body / "norm", config.width, config.norm_eps)
        if config.tied_head and not head.has("weight"):
            self.head = Linear(body.backend, self.embeddings)
        else:
            self.head = Linear.load(head, config.width, config.vocab_size, bias=False)
        rates = frequencies(len(config.rope_axes), config.rope_theta)
        self.rotary = Rotary(body.backend, rates, config.rope_axes)

    def __call__(self, batch: ForwardBatch) -> Tensor:
        """The final states of the wanted rows. `head` turns them into logits."""
        x = F.embedding(batch.token_ids, self.embeddings)
        for row, features in batch.features:
            x[row : row + len(features)] = features
        angles = self.rotary(batch.positions)
        residual: Tensor | None = None
        for layer, cache in zip(self.layers, batch.caches, strict=True):
            x, residual = layer.attention_norm.add(x, residual)
            x = layer.attention(x, angles, batch, cache)
            if layer is self.layers[-1] and batch.wanted is not None:
                # The other rows have written their last keys and values.
                x, residual = x[batch.wanted], residual[batch.wanted]
            x, residual = layer.mlp_norm.add(x, residual)
            x = layer.mlp(x)
        return self.norm.add(x, residual)[0]
