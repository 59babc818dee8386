"""GPT-OSS: attention with sinks, a window in every other layer, and experts with biases."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from vlm.backends.reference.quantized import join
from vlm.backends.types import Experts, Routing
from vlm.checkpoint import Checkpoint, Json
from vlm.errors import LoadError
from vlm.layers.norm import RMSNormConfig
from vlm.layers.weights import Weights
from vlm.llm.config import DecoderConfig
from vlm.llm.decoder import Decoder
from vlm.llm.experts import ExpertsConfig
from vlm.llm.layer import LayerConfig
from vlm.models.families import customary
from vlm.models.families.customary import FULL, SLIDING

_ALPHA = 1.702  # the gate is x * sigmoid(alpha * x), whatever `hidden_act` says
_YARN = {
    "rope_type": "yarn",
    "factor": 32.0,
    "original_max_position_embeddings": 4096,
    "truncate": False,
}
_DEFAULTS = {
    "vocab_size": 201088,
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "num_experts_per_tok": 4,
    "max_position_embeddings": 131072,
    "rope_theta": 150000.0,
    "head_dim": 64,
    "sliding_window": 128,
    "attention_bias": True,
    "rms_norm_eps": 1e-5,
    "swiglu_limit": 7.0,
    "swiglu_alpha": _ALPHA,
}


def decoder(checkpoint: Checkpoint, weights: Weights) -> Decoder:
    """Build the decoder."""
    return Decoder(describe(checkpoint.text_config), weights / "model", weights / "lm_head")


def describe(fields: Json) -> DecoderConfig:
    """Describe the decoder of a config."""
    fields = {**_DEFAULTS, **fields}
    if not (fields.get("rope_parameters") or fields.get("rope_scaling")):
        fields["rope_scaling"] = _YARN
    if (alpha := fields["swiglu_alpha"]) != _ALPHA:
        raise LoadError(f"swiglu_alpha is {alpha}, but only {_ALPHA} is supported")
    if not (limit := fields["swiglu_limit"]) or limit < 0:
        raise LoadError(f"swiglu_limit is {limit}, but it must be positive")
    types = customary.layer_types(fields, lambda index: FULL if index % 2 else SLIDING)
    norm, bias = RMSNormConfig(fields["rms_norm_eps"], float32=True), fields["attention_bias"]
    experts = _Experts(
        fields["num_local_experts"],
        fields["intermediate_size"],
        Routing(fields["num_experts_per_tok"], normalize=True),
        activation="quick_gelu",
        router_name="router",
        router_bias=True,
        limit=float(limit),
    )

    def layer(index: int) -> LayerConfig:
        attention = customary.attention(fields, types[index])
        shape = replace(attention.shape, sinks=True)
        attention = replace(attention, shape=shape, qkv_bias=bias, out_bias=bias)
        return LayerConfig(attention, experts, norm)

    return customary.decoder(fields, layer)


@dataclass(frozen=True)
class _Experts(ExpertsConfig):
    """Fused experts with biases, stored with their outputs last and with gates and ups in turn."""

    limit: float = 0.0

    def gates_and_ups(self, own: slice) -> list[slice]:
        first, last, _ = own.indices(self.inner)
        return [slice(2 * first + which, 2 * last, 2) for which in (0, 1)]

    def load_experts(self, weights: Weights, width: int) -> Experts:
        backend, count, inner = weights.backend, self.count, self.inner
        own = backend.group.shard(inner)
        rows = slice(2 * own.start, 2 * own.stop)

        def sort(parts: list[Tensor]) -> Tensor:
            return torch.cat([parts[0][:, 0::2], parts[0][:, 1::2]], 1)

        first, last = weights.shard(outputs=rows), weights.shard(inputs=own)
        gate_up = first.matrix("gate_up_proj", count, width, 2 * inner, transposed=True)
        down_bias = weights.take("down_proj_bias", count, width)
        return Experts(
            join([gate_up], backend.dtype, sort),
            last.matrix("down_proj", count, inner, width, transposed=True),
            self.activation,
            self.limit,
            sort([weights.take("gate_up_proj_bias", count, 2 * inner)[:, rows]]),
            None if own.start else down_bias,  # the rank that has the first inputs adds it
        )
