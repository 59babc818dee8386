"""Grok-2: four norms in a layer, experts beside a dense MLP, and soft caps on all its scores."""

from dataclasses import dataclass, replace
from functools import partial

from torch import Tensor

from vlm.backends.types import Routing, Rows
from vlm.checkpoint import Checkpoint, Json
from vlm.errors import LoadError
from vlm.layers.norm import Norm, RMSNormConfig
from vlm.layers.weights import Weights
from vlm.llm.config import DecoderConfig
from vlm.llm.decoder import Decoder
from vlm.llm.dense import DenseConfig
from vlm.llm.embedding import InputEmbedding
from vlm.llm.experts import ExpertsConfig, Mixture
from vlm.llm.layer import LayerConfig, SandwichLayer
from vlm.models.families import customary
from vlm.models.loading.presharded import Presharded

# The settings that xAI's config has, where its reference code knows others too.
_ONLY = {
    "residual_moe": True,
    "rope_type": "original",  # plain RoPE, whatever the YaRN fields beside it say
    "rope_rotate_half_dims": False,
    "sliding_window_size": -1,
    "attn_logit_softcapping_method": "tanh",
}


def decoder(checkpoint: Checkpoint, weights: Weights) -> Decoder:
    """Build the decoder."""
    weights = replace(weights, source=Presharded(weights.source))
    return Decoder(describe(checkpoint.text_config), weights / "model", weights / "lm_head")


def describe(fields: Json) -> DecoderConfig:
    """Describe the decoder of a config."""
    for name, value in _ONLY.items():
        if fields.get(name, value) != value:
            raise LoadError(f"a Grok whose {name} is {fields[name]!r} is not supported")
    attention = customary.attention(fields)
    shape = replace(
        attention.shape,
        cap=max(float(fields.get("attn_logit_softcapping", 30)), 0.0),
        sharpens_from=max(fields.get("attn_temperature_len", 0), 0),
    )
    cap = float(fields.get("router_logit_softcapping", 30))
    experts = _ExpertsAndDense(
        fields["num_local_experts"],
        fields["moe_intermediate_size"],
        Routing(fields["num_experts_per_tok"], normalize=False, cap=cap),
        activation="gelu",
        names=("w1", "w3", "w2"),
        dense_inner=fields["intermediate_size"],
    )
    norm = RMSNormConfig(fields["rms_norm_eps"], float32=True)
    layer = LayerConfig(replace(attention, shape=shape), experts, norm, _Layer)
    return replace(
        customary.decoder(fields, lambda _: layer),
        norm=_ScaledNorm(norm.eps, float32=True, scale=fields["output_multiplier_scale"]),
        embedding=partial(InputEmbedding, scale=fields["embedding_multiplier_scale"]),
    )


class _Layer(SandwichLayer):
    """Grok's names for the four norms."""

    input_name = "pre_attn_norm"
    mixer_out_name = "post_attn_norm"
    post_mixer_name = "pre_moe_norm"
    mlp_out_name = "post_moe_norm"

    def __init__(self, config: LayerConfig, weights: Weights, width: int, index: int) -> None:
        super().__init__(config, weights, width, index)
        # The feed-forward is divided by the root of 2. To its norm that is a doubled epsilon.
        self.mlp_out_norm = replace(self.mlp_out_norm, eps=2 * config.norm.eps)


@dataclass(frozen=True)
class _ScaledNorm(RMSNormConfig):
    """The last norm, which also applies the factor on the logits."""

    scale: float = 1.0

    def build(self, weights: Weights, width: int) -> Norm:
        norm = super().build(weights, width)
        return norm if norm.weight.is_meta else replace(norm, weight=norm.weight * self.scale)


@dataclass(frozen=True)
class _ExpertsAndDense(ExpertsConfig):
    """Experts, and a dense MLP that is stored apart from them."""

    dense_inner: int = 0

    def work_per_token(self, width: int) -> int:
        return super().work_per_token(width) + 3 * self.dense_inner

    def build(self, weights: Weights, width: int) -> Mixture:
        return _MixtureAndDense(self, width, weights)


class _MixtureAndDense(Mixture):
    """The sum of both."""

    def __init__(self, config: _ExpertsAndDense, width: int, weights: Weights) -> None:
        super().__init__(config, width, weights / "block_sparse_moe")
        self._dense = DenseConfig(config.dense_inner, config.activation).build(weights, width)

    def __call__(self, x: Rows, adapters: Tensor | None) -> Tensor:
        return super().__call__(x, adapters).add_(self._dense(x, adapters))
