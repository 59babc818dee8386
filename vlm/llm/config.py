"""What a family can choose about the decoder."""

from dataclasses import dataclass

from vlm.backends.types import AttentionShape
from vlm.checkpoint import Json
from vlm.errors import LoadError


@dataclass(frozen=True)
class DecoderConfig:
    vocab_size: int
    width: int
    layers: int
    mlp_width: int
    attention: AttentionShape
    norm_eps: float
    max_positions: int
    rope_theta: float
    rope_axes: tuple[int, ...]  # for each frequency: 0 time, 1 height, 2 width
    qkv_bias: bool
    tied_head: bool

    @staticmethod
    def read(fields: Json, qkv_bias: bool = False) -> "DecoderConfig":
        """From the names that Llama's config made customary."""
        width, heads = fields["hidden_size"], fields["num_attention_heads"]
        head_dim = fields.get("head_dim") or width // heads
        rope = fields.get("rope_parameters") or fields.get("rope_scaling") or {}
        kind = rope.get("rope_type") or rope.get("type") or "default"
        if kind not in ("default", "mrope"):
            raise LoadError(f"rope scaling of type {kind!r} is not supported")
        if (activation := fields.get("hidden_act", "silu")) != "silu":
            raise LoadError(f"a decoder with the activation {activation!r} is not supported")
        sections = rope.get("mrope_section") or [head_dim // 2]
        kv_heads = fields.get("num_key_value_heads") or heads
        return DecoderConfig(
            vocab_size=fields["vocab_size"],
            width=width,
            layers=fields["num_hidden_layers"],
            mlp_width=fields["intermediate_size"],
            attention=AttentionShape(heads, kv_heads, head_dim, head_dim**-0.5),
            norm_eps=fields.get("rms_norm_eps", 1e-6),
            max_positions=fields["max_position_embeddings"],
            rope_theta=rope.get("rope_theta") or fields.get("rope_theta", 10000.0),
            rope_axes=tuple(axis for axis, count in enumerate(sections) for _ in range(count)),
            qkv_bias=qkv_bias,
            tied_head=fields.get("tie_word_embeddings", False),
        )
