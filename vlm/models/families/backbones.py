"""The language models that several families are built on. Each is also a recipe, for text alone."""

from collections.abc import Callable
from dataclasses import replace
from typing import cast

from vlm.backends.types import AttentionShape, Routing
from vlm.checkpoint import Checkpoint, Json
from vlm.errors import LoadError
from vlm.layers.rotary import QueryGrowth
from vlm.layers.weights import Weights
from vlm.llm import rope
from vlm.llm.config import DecoderConfig
from vlm.llm.decoder import Decoder
from vlm.llm.experts import ExpertsConfig
from vlm.llm.layer import FeedForwardConfig, LayerConfig, SandwichLayer
from vlm.llm.mixers.attention import AttentionConfig
from vlm.llm.mixers.latent import LatentConfig
from vlm.models.families import customary
from vlm.models.families.customary import FULL, SLIDING

# Nested configs are often saved without the fields that equal their class's defaults.
_SEVEN_BILLION = {"hidden_size": 4096, "num_attention_heads": 32, "num_hidden_layers": 32}
_QWEN = {"vocab_size": 151936, "num_key_value_heads": 32, "intermediate_size": 22016}
_NESTED_DEFAULTS = {"qwen2": _QWEN, "qwen3": {**_QWEN, "head_dim": 128}}
_MINISTRAL3 = {
    "vocab_size": 131072,
    "num_hidden_layers": 34,
    "head_dim": 128,
    "max_position_embeddings": 262144,
    "rms_norm_eps": 1e-5,
    "sliding_window": None,
    "rope_parameters": {
        "rope_type": "yarn",
        "rope_theta": 1e6,
        "factor": 16.0,
        "original_max_position_embeddings": 16384,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
        "llama_4_scaling_beta": 0.1,
    },
}


def llama(fields: Json, inputs: int | None = None) -> DecoderConfig:
    """Llama: the same attention and MLP in every layer. `inputs` is for a draft head's layer."""
    defaults = {**_SEVEN_BILLION, "intermediate_size": 11008, "max_position_embeddings": 2048}
    fields = {**defaults, **fields}
    bias = fields.get("attention_bias", False)
    attention = replace(customary.attention(fields), qkv_bias=bias, out_bias=bias, inputs=inputs)
    mlp = customary.mlp(fields, fields.get("mlp_bias", False))
    return customary.decoder(fields, lambda _: LayerConfig(attention, mlp, customary.norm(fields)))


def mistral(fields: Json) -> DecoderConfig:
    """Mistral: Llama with a sliding window, unless the config's is null."""
    defaults = {**_SEVEN_BILLION, "intermediate_size": 14336, "max_position_embeddings": 131072}
    fields = {**defaults, "sliding_window": 4096, "num_key_value_heads": 8, **fields}
    types = customary.layer_types(fields, lambda _: SLIDING)
    mlp, norm = customary.mlp(fields), customary.norm(fields)
    return customary.decoder(
        fields, lambda index: LayerConfig(customary.attention(fields, types[index]), mlp, norm)
    )


def ministral3(fields: Json) -> DecoderConfig:
    """Ministral 3: Mistral, whose queries grow once past the context that it was trained on."""
    fields = {**_MINISTRAL3, **fields}
    config, scaling = mistral(fields), rope.settings(fields)
    growth = QueryGrowth(
        scaling["llama_4_scaling_beta"], scaling["original_max_position_embeddings"]
    )
    attention = cast(AttentionConfig, config.layers[0].mixer)
    attention = replace(attention, rope=replace(attention.rope, growth=growth))
    return config.with_layers(lambda _, layer: replace(layer, mixer=attention))


def qwen2(fields: Json) -> DecoderConfig:
    """Qwen2, dense or with experts: Llama with biases on queries, keys and values."""
    first = fields.get("max_window_layers", 28)
    bias = fields.get("qkv_bias", True)
    return _qwen(
        fields,
        lambda attention: replace(attention, qkv_bias=bias),
        lambda index: index < first and index % 2 == 0 if _experts(fields) else index >= first,
    )


def qwen3(fields: Json) -> DecoderConfig:
    """Qwen3, dense or with experts: queries and keys are normed, and have no bias."""
    first = 0 if _experts(fields) else fields.get("max_window_layers", 28)
    bias, norm = fields.get("attention_bias", False), customary.norm(fields)
    return _qwen(
        fields,
        lambda attention: replace(attention, qkv_bias=bias, out_bias=bias, qk_norm=norm),
        lambda index: index >= first,
    )


def _qwen(
    fields: Json,
    options: Callable[[AttentionConfig], AttentionConfig],
    slides: Callable[[int], bool],
) -> DecoderConfig:
    """`slides` tells which layers have a window, where the config turns windows on."""
    fields = {**_SEVEN_BILLION, "max_position_embeddings": 32768, "sliding_window": 4096, **fields}
    if not fields.get("use_sliding_window"):
        fields = {**fields, "sliding_window": None}
    types = customary.layer_types(fields, lambda index: SLIDING if slides(index) else FULL)

    def layer(index: int) -> LayerConfig:
        attention = options(customary.attention(fields, types[index]))
        return LayerConfig(attention, qwen_mlp(fields, index), customary.norm(fields))

    return customary.decoder(fields, layer)


def qwen_mlp(fields: Json, index: int) -> FeedForwardConfig:
    """The feed-forward of a Qwen's layer: dense, or softmax routing and a gated shared expert."""
    dense = index in (fields.get("mlp_only_layers") or ())
    if not _experts(fields) or dense or (index + 1) % fields.get("decoder_sparse_step", 1):
        return customary.mlp(fields)
    routing = Routing(fields["num_experts_per_tok"], fields.get("norm_topk_prob", False))
    inner, shared = (
        fields["moe_intermediate_size"],
        fields.get("shared_expert_intermediate_size", 0),
    )
    activation = customary.activation(fields)
    return ExpertsConfig(_experts(fields), inner, routing, shared, shared > 0, activation)


def _experts(fields: Json) -> int:
    return int(fields.get("num_experts") or fields.get("num_local_experts") or 0)


class _GlmLayer(SandwichLayer):
    """GLM-4's names for the four norms."""

    mixer_out_name = "post_self_attn_layernorm"
    post_mixer_name = "post_attention_layernorm"
    mlp_out_name = "post_mlp_layernorm"


def glm4(fields: Json) -> DecoderConfig:
    """GLM-4: four norms in a layer, and RoPE on neighbouring pairs in half of each head."""
    fields = {"partial_rotary_factor": 0.5, "rms_norm_eps": 1e-5, **fields}
    attention, bias = customary.attention(fields), fields.get("attention_bias", True)
    attention = replace(attention, rope=replace(attention.rope, pairwise=True), qkv_bias=bias)
    layer = LayerConfig(attention, customary.mlp(fields), customary.norm(fields), _GlmLayer)
    return customary.decoder(fields, lambda _: layer)


def glm4_moe(fields: Json) -> DecoderConfig:
    """GLM-4.5: grouped-query attention, with DeepSeek-V3's experts."""
    defaults = {"partial_rotary_factor": 0.5, "rms_norm_eps": 1e-5, "first_k_dense_replace": 1}
    fields = {**defaults, **fields}
    norm = customary.norm(fields)
    attention = replace(
        customary.attention(fields),
        qkv_bias=fields.get("attention_bias", False),
        qk_norm=norm if fields.get("use_qk_norm") else None,
    )
    return customary.decoder(
        fields, lambda index: LayerConfig(attention, _deepseek_mlp(fields, index, True), norm)
    )


def deepseek_moe(fields: Json, reply_window: int = 0) -> DecoderConfig:
    """DeepSeekMoE: Llama's attention, with DeepSeek-V2's experts."""
    attention, norm = customary.attention(fields), customary.norm(fields)
    attention = replace(attention, shape=replace(attention.shape, reply_window=reply_window))
    return customary.decoder(
        fields, lambda index: LayerConfig(attention, _deepseek_mlp(fields, index, False), norm)
    )


def deepseek_v2(fields: Json) -> DecoderConfig:
    """DeepSeek-V2: latent attention, and experts chosen by softmax."""
    return _deepseek(fields, sigmoid=False)


def deepseek_v3(fields: Json) -> DecoderConfig:
    """DeepSeek-V3: latent attention, and experts chosen by sigmoid."""
    return _deepseek(fields, sigmoid=True)


def _deepseek(fields: Json, sigmoid: bool) -> DecoderConfig:
    rank, turning, plain = (
        fields[name] for name in ("kv_lora_rank", "qk_rope_head_dim", "qk_nope_head_dim")
    )
    scaling, scale = rope.settings(fields), (plain + turning) ** -0.5
    if strength := scaling.get("mscale_all_dim"):
        scale *= rope.yarn_sharpening(scaling["factor"], strength) ** 2
    attention = LatentConfig(
        shape=AttentionShape(fields["num_attention_heads"], 1, rank + turning, scale, latent=rank),
        rope=replace(rope.Rope.read(fields, turning), pairwise=fields.get("rope_interleave", True)),
        query_rank=fields["q_lora_rank"],
        plain_dim=plain,
        value_dim=fields["v_head_dim"],
        bias=fields.get("attention_bias", False),
    )
    norm = customary.norm(fields)
    return customary.decoder(
        fields, lambda index: LayerConfig(attention, _deepseek_mlp(fields, index, sigmoid), norm)
    )


def _deepseek_mlp(fields: Json, index: int, sigmoid: bool) -> FeedForwardConfig:
    if index < fields.get("first_k_dense_replace", 0) or index % fields.get("moe_layer_freq", 1):
        return customary.mlp(fields)
    known = {
        "scoring_func": ["sigmoid" if sigmoid else "softmax"],
        "topk_method": ["noaux_tc"] if sigmoid else ["greedy", "group_limited_greedy"],
    }
    for name, values in known.items():
        if fields.get(name, values[0]) not in values:
            raise LoadError(f"experts with the {name} {fields[name]!r} are not supported")
    grouped = sigmoid or fields.get("topk_method") == "group_limited_greedy"
    routing = Routing(
        chosen=fields["num_experts_per_tok"],
        normalize=fields.get("norm_topk_prob", sigmoid),
        sigmoid=sigmoid,
        scale=fields.get("routed_scaling_factor", 1.0),
        groups=(grouped and fields.get("n_group")) or 1,
        kept_groups=(grouped and fields.get("topk_group")) or 1,
    )
    inner, shared = fields["moe_intermediate_size"], fields.get("n_shared_experts") or 0
    count, activation = fields["n_routed_experts"], customary.activation(fields)
    return ExpertsConfig(count, inner, routing, shared * inner, activation=activation)


_BY_TYPE: dict[str, Callable[[Json], DecoderConfig]] = {
    "llama": llama,
    "mistral": mistral,
    "ministral3": ministral3,
    "qwen2": qwen2,
    "qwen2_moe": qwen2,
    "qwen3": qwen3,
    "qwen3_moe": qwen3,
    "glm4_moe": glm4_moe,
    "deepseek_v2": deepseek_v2,
    "deepseek_v3": deepseek_v3,
}


def decoder(checkpoint: Checkpoint, weights: Weights) -> Decoder:
    """Build a text model's decoder."""
    config = _BY_TYPE[checkpoint.config["model_type"]](checkpoint.text_config)
    return Decoder(config, weights / "model", weights / "lm_head")


def describe(checkpoint: Checkpoint, default: str, tied: bool) -> DecoderConfig:
    """Describe the decoder that a nested text config names, or else one of the `default` type.

    `tied` is what the family takes where the top of the config is silent on tying the head.
    """
    fields = dict(checkpoint.text_config)
    if (kind := fields.get("model_type", default)) not in _BY_TYPE:
        raise LoadError(f"a language model of type {kind!r} is not supported in this family")
    if checkpoint.config.get("tie_word_embeddings", tied):
        fields["tie_word_embeddings"] = True
    return _BY_TYPE[kind](_NESTED_DEFAULTS.get(kind, {}) | fields)


def is_stored(weights: Weights) -> bool:
    """Whether a `nested` decoder has stored tensors, which show if it has a head of its own.

    Without them, only a config that says so ties the head: most that are silent store one.
    """
    return weights.has("language_model") or weights.has("model")


def nested(config: DecoderConfig, weights: Weights) -> Decoder:
    """Build a decoder that is stored beside a tower, in either of transformers' layouts."""
    if weights.has("model.language_model"):
        return Decoder(config, weights / "model.language_model", weights / "lm_head")
    return Decoder(config, weights / "language_model.model", weights / "language_model.lm_head")


def beside_decoder(weights: Weights) -> Weights:
    """Return the scope in which a `nested` decoder's towers and projectors lie."""
    return weights / "model" if weights.has("model.language_model") else weights
