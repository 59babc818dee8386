"""Gemma 4's language model, and the parts that only it has.

Sliding and full layers have heads of different sizes. E2B and E4B give each layer an input of its
own, and their last layers share earlier ones' keys and values. The 26B has experts beside its MLPs.
"""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from vlm.backends.types import Routes, Routing
from vlm.checkpoint import Checkpoint, Json
from vlm.errors import LoadError
from vlm.layers.linear import Linear
from vlm.layers.norm import NormConfig, RMSNormConfig
from vlm.layers.vocabulary import Embedding
from vlm.layers.weights import Weights
from vlm.llm import rope
from vlm.llm.batch import ForwardBatch
from vlm.llm.config import DecoderConfig
from vlm.llm.decoder import Decoder
from vlm.llm.embedding import InputEmbedding
from vlm.llm.experts import ExpertsConfig, Mixture
from vlm.llm.layer import LayerConfig, SandwichLayer, Stream
from vlm.llm.mixers.attention import AttentionConfig
from vlm.models.families import customary
from vlm.models.families.customary import FULL, SLIDING

_DEFAULTS = {
    "vocab_size": 262144,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 30,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "global_head_dim": 512,
    "hidden_activation": "gelu_pytorch_tanh",
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": True,
    "sliding_window": 512,
    "vocab_size_per_layer_input": 262144,
    "hidden_size_per_layer_input": 256,
    "num_kv_shared_layers": 0,
    "rope_parameters": {
        SLIDING: {"rope_theta": 1e4},
        FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
    },
}
_UNIFIED_DEFAULTS = {
    "max_position_embeddings": 262144,
    "sliding_window": 1024,
    "hidden_size_per_layer_input": 0,
    "use_bidirectional_attention": "vision",
}


def decoder(checkpoint: Checkpoint, weights: Weights) -> Decoder:
    """Build the decoder, of a text model or of one with encoders."""
    config = describe(checkpoint.text_config, "unified" in checkpoint.config["model_type"])
    return Decoder(config, weights.either("model.language_model", "model"), weights / "lm_head")


def describe(fields: Json, unified: bool) -> DecoderConfig:
    """Describe the decoder of a text config. `unified` is the 12B's kind, with its own defaults."""
    fields = {**_DEFAULTS, **(_UNIFIED_DEFAULTS if unified else {}), **fields}
    if fields.get("use_bidirectional_attention") == "all":
        raise LoadError("a Gemma 4 whose use_bidirectional_attention is 'all' is not supported")
    count, input_width = fields["num_hidden_layers"], fields["hidden_size_per_layer_input"]
    types = customary.layer_types(fields, lambda index: SLIDING if (index + 1) % 6 else FULL)
    types[count - 1] = FULL  # whatever the config says
    norm, mlp = RMSNormConfig(fields["rms_norm_eps"], float32=True), customary.mlp(fields)
    experts = None
    if fields.get("enable_moe_block"):
        sizes = fields["num_experts"], fields["moe_intermediate_size"]
        routing = Routing(fields["top_k_experts"], normalize=True)
        experts = ExpertsConfig(*sizes, routing, 0, False, mlp.activation, "router.proj")
    block = partial(_Layer, experts=experts, input_width=input_width, activation=mlp.activation)

    def layer(index: int) -> LayerConfig:
        attention = _attention(fields, types, index, norm)
        doubled = fields.get("use_double_wide_mlp") and attention.kv_from is not None
        own = replace(mlp, inner=2 * mlp.inner) if doubled else mlp
        return LayerConfig(attention, own, norm, block)

    config = customary.decoder(fields, layer)
    if not input_width:
        return replace(config, embedding=partial(InputEmbedding, scale=config.width**0.5))
    table = fields["vocab_size_per_layer_input"], count, input_width
    return replace(config, embedding=partial(_PerLayerEmbedding, table=table, norm=norm))


def _attention(fields: Json, types: list[str], index: int, norm: RMSNormConfig) -> AttentionConfig:
    full = types[index] == FULL
    one_projection = full and fields.get("attention_k_eq_v", False)
    # Re-saved configs list the full layers' sizes layer by layer.
    if (listed := fields.get("per_layer_config")) is not None:
        fields = {**fields, **{int(key): own for key, own in listed.items()}.get(index, {})}
    elif full:
        fields = {**fields, "head_dim": fields["global_head_dim"]}
        if one_projection and (kv_heads := fields.get("num_global_key_value_heads")):
            fields = {**fields, "num_key_value_heads": kv_heads}
    if full and rope.settings(fields)["rope_type"] == "default":  # which turns the whole head
        fields = {**fields, "rope_scaling": {"partial_rotary_factor": 1.0}}
    with_kv = range(fields["num_hidden_layers"] - fields["num_kv_shared_layers"])
    alike = [earlier for earlier in with_kv if types[earlier] == types[index]]
    if not alike:
        raise LoadError(f"layer {index} shares keys and values, but none of its type has any")
    attention, bias = customary.attention(fields, types[index]), fields.get("attention_bias", False)
    return replace(
        attention,
        shape=replace(attention.shape, scale=1.0),
        qkv_bias=bias,
        out_bias=bias,
        qk_norm=norm,
        value_norm=True,
        value_name="k_proj" if one_projection else "v_proj",
        two_way=not full and fields.get("use_bidirectional_attention") == "vision",
        kv_from=None if index in with_kv else alike[-1],
    )


class _PerLayerEmbedding(InputEmbedding):
    """Also makes each layer's own input: a second lookup, plus a projection of the embedding."""

    def __init__(
        self,
        body: Weights,
        vocab_size: int,
        width: int,
        table: tuple[int, int, int],
        norm: RMSNormConfig,
    ) -> None:
        """`table` is the second lookup's tokens, layers and width."""
        super().__init__(body, vocab_size, width, scale=width**0.5)
        words, layers, self._input_width = table
        total = layers * self._input_width
        self.work_per_token, self.layer_inputs = 4 * total, table[1:]
        self._table = Embedding(body / "embed_tokens_per_layer", words, total)
        self._table_scale = torch.tensor(self._input_width**0.5, dtype=body.backend.dtype).item()
        self._project = Linear.load(body / "per_layer_model_projection", width, total, bias=False)
        # Scaling a norm's input down by the root of the width is the same as a larger epsilon.
        norm = replace(norm, eps=norm.eps * width)
        self._norm = norm.build(body / "per_layer_projection_norm", self._input_width)

    def __call__(self, batch: ForwardBatch) -> tuple[Tensor, Tensor]:
        x = super().__call__(batch)[0]
        ids = batch.token_ids.clone() if batch.features else batch.token_ids
        for row, features in batch.features:
            ids[row : row + len(features)] = 0  # media are looked up as padding
        looked_up = self._table(ids, batch.adapters).view(-1, self._input_width)
        inputs = self._norm(self._project(x, batch.adapters).view(-1, self._input_width))
        inputs.add_(looked_up, alpha=self._table_scale).mul_(0.5**0.5)
        return x, inputs.view(len(x), -1, self._input_width)


class _SideExperts:
    """Experts that read the residual stream, and whose result joins the dense MLP's."""

    def __init__(
        self, config: ExpertsConfig, norm: NormConfig, weights: Weights, width: int
    ) -> None:
        self._mixture, exact = Mixture(config, width, weights), weights.in_dtype(torch.float32)
        self._before, self._after_dense, self._after = (
            norm.build(weights / f"{when}_feedforward_layernorm_{number}", width)
            for when, number in (("pre", 2), ("post", 1), ("post", 2))
        )
        scale = exact.take("router.scale", width)
        self._router_norm = replace(
            self._before, weight=scale if scale.is_meta else scale * width**-0.5
        )
        self._expert_scales = exact.take("router.per_expert_scale", config.count)

    def __call__(self, dense: Tensor, stream: Tensor, adapters: Tensor | None) -> Tensor:
        routes = self._mixture.route(self._router_norm(stream), adapters)
        routes = Routes(routes.ids, routes.shares * self._expert_scales[routes.ids])
        mixed = self._mixture.combine(self._before(stream), routes, adapters)
        return self._after(self._after.backend.group.sum(mixed)).add_(self._after_dense(dense))


class _LayerInput:
    """Adds a layer's own input to the stream, through a gate that the stream sets."""

    def __init__(
        self, norm: NormConfig, weights: Weights, width: int, inner: int, activation: str
    ) -> None:
        self._gate = Linear.load(weights / "per_layer_input_gate", width, inner, bias=False)
        self._out = Linear.load(weights / "per_layer_projection", inner, width, bias=False)
        self._activation = activation
        self.out_norm = norm.build(weights / "post_per_layer_input_norm", width)

    def __call__(self, stream: Tensor, own: Tensor, adapters: Tensor | None) -> Tensor:
        gated = self._out.backend.apply_gate(own, self._gate(stream, adapters), self._activation)
        return self._out(gated, adapters)


class _Layer(SandwichLayer):
    """A block whose whole output, the residual included, is scaled by a stored number."""

    def __init__(
        self,
        config: LayerConfig,
        weights: Weights,
        width: int,
        index: int,
        experts: ExpertsConfig | None,
        input_width: int,
        activation: str,
    ) -> None:
        super().__init__(config, weights, width, index)
        self._experts = _SideExperts(experts, config.norm, weights, width) if experts else None
        self._input = None
        if input_width:
            self._input = _LayerInput(config.norm, weights, width, input_width, activation)
        scalar = weights.in_dtype(torch.float32).take("layer_scalar", 1)
        self._scalar = 1.0 if scalar.is_meta else scalar.item()

    def feed_forward(self, x: Tensor, residual: Tensor, batch: ForwardBatch) -> Stream:
        x, residual = self.post_mixer_norm.after(self.mixer_out_norm, x, residual)
        x, norm = self.backend.group.sum(self.mlp(x, batch.adapters)), self.mlp_out_norm
        if self._experts:
            x = self._experts(x, residual, batch.adapters)
        if self._input and batch.layer_inputs is not None:
            residual = norm.onto(x, residual)
            x = self._input(residual, batch.layer_inputs[:, self.index], batch.adapters)
            norm = self._input.out_norm
        return norm.onto(x, residual, self._scalar), None
