"""The language model."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from vlm.backends.types import Angles, AttendPaged, RowPass
from vlm.layers.linear import Linear
from vlm.layers.mlp import GatedMLP
from vlm.layers.norm import Norm
from vlm.layers.rotary import Rotary
from vlm.layers.weights import Weights
from vlm.llm.attention import Attention, LatentAttention
from vlm.llm.batch import ForwardBatch
from vlm.llm.config import DecoderConfig
from vlm.llm.experts import Mixture

# Beyond these, a prefill's kernels take longer than their launches.
_REPLAYED_ROWS = (16, 32, 48, 64, 96, *range(128, 1280, 64), *range(1280, 2049, 128))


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
            self.mlp = GatedMLP.load(weights / "mlp", *sizes, config.mlp_bias).quantized()
        self.after_attention = norm("post_self_attn") if config.output_norms else None
        self.after_mlp = norm("post_mlp") if config.output_norms else None

    def finish(self, x: Tensor, residual: Tensor, deep: list[Tensor]) -> tuple[Tensor, Tensor]:
        """All that follows attention. It uses up the first of `deep`, if any are left."""
        if self.after_attention:
            x = self.after_attention(x)
        if isinstance(self.mlp, Mixture):
            x, residual = self.mlp_norm.add(x, residual)
            x = self.mlp(x)
        else:
            rows, residual = self.mlp_norm.feed(self.mlp.gate_up, x, residual)
            x = self.mlp(rows)
        if self.after_mlp:
            x = self.after_mlp(x)
        if deep:
            x += deep.pop(0)
        return x, residual


class Decoder:
    def __init__(self, config: DecoderConfig, body: Weights, head: Weights) -> None:
        self.config, rope = config, config.rope
        self.embeddings = body.take("embed_tokens.weight", config.vocab_size, config.width)
        layers = replace(body / "layers", packed=True)
        self.layers = [Layer(config, i, layers / i) for i in range(config.layers)]
        for i in range(config.draft_layers):
            (body / "layers" / (config.layers + i)).skip()
        self.norm = Norm.rms(body / "norm", config.width, config.norm_eps)
        if config.tied_head and not head.has("weight"):
            self.head = Linear(body.backend, self.embeddings)
        else:
            self.head = Linear.load(head, config.width, config.vocab_size, bias=False)
        rates = np.array(rope.rates, np.float32)
        self.rotary = Rotary(body.backend, rates, rope.axes, rope.pairwise, rope.gain)
        self._backend, self.layers_prefix = body.backend, (body / "layers").prefix
        self._prefill: tuple[Sequence[Tensor], RowPass] | None = None  # with the caches it writes

    def __call__(self, batch: ForwardBatch) -> Tensor:
        """The final states of the wanted rows. `head` turns them into logits."""
        (x, deep), angles = self._embed(batch), self.rotary(batch.positions)
        inputs = [x, angles.cos, angles.sin, batch.slots, *deep]
        if batch.wanted is None:
            x, residual, *deep = self._attend_all(batch.caches, inputs, [batch.attend])
        else:
            if not self._prefill or self._prefill[0] is not batch.caches:
                body = partial(self._attend_all, batch.caches)
                self._prefill = batch.caches, self._backend.replayed(body, _REPLAYED_ROWS)
            # Once the other rows have written their last keys and values, they are done.
            outputs = self._prefill[1](inputs, [batch.attend])
            x, residual, *deep = (each[batch.wanted] for each in outputs)
        return self.norm.add(*self.layers[-1].finish(x, residual, deep))[0]

    def _attend_all(
        self, caches: Sequence[Tensor], inputs: Sequence[Tensor], attends: Sequence[AttendPaged]
    ) -> list[Tensor]:
        """As far as the last layer's attention."""
        x, cos, sin, slots, *deep = inputs
        angles, residual = Angles(cos, sin, self.config.rope.pairwise), None
        for layer, cache in zip(self.layers, caches, strict=True):
            rows, residual = layer.attention_norm.feed(layer.attention.qkv, x, residual)
            x = layer.attention(rows, angles, slots, attends[0], cache)
            if layer is not self.layers[-1]:
                x, residual = layer.finish(x, residual, deep)
        assert residual is not None
        return [x, residual, *deep]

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
