"""Tiny random text models, one for each way of configuring the decoder."""

from safetensors.torch import load_file, save_file

from tests.support.checkpoints import QWEN_SPECIAL, write_json, write_tokenizer, write_weights

TEMPLATE = """\
{% for turn in messages %}
<|im_start|>{{ turn.role + '\\n' + turn.content }}<|im_end|>
{% endfor %}
{% if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""

COMMON = {
    "torch_dtype": "float32",
    "bos_token_id": 360,
    "eos_token_id": 362,
    "vocab_size": 384,
    "hidden_size": 96,
    "intermediate_size": 160,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "rms_norm_eps": 1e-2,  # large, so that a norm with the wrong one shows
    "rope_theta": 1000.0,
    "tie_word_embeddings": False,
}
YARN = {"type": "yarn", "factor": 8.0, "original_max_position_embeddings": 64}
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
QWEN_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 40}
EXPERTS = {
    "n_routed_experts": 12,
    "n_shared_experts": 2,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 40,
    "first_k_dense_replace": 1,
    "routed_scaling_factor": 1.7,
}
LATENT = {
    "num_key_value_heads": 4,
    "kv_lora_rank": 32,
    "q_lora_rank": None,
    "qk_rope_head_dim": 16,
    "qk_nope_head_dim": 24,
    "v_head_dim": 20,
}
HYBRID = {
    "head_dim": 32,
    "partial_rotary_factor": 0.5,
    "rope_parameters": {"mrope_section": [3, 3, 2], "rope_type": "default"},
    "full_attention_interval": 2,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
}
HUNYUAN = {"head_dim": 32, "rope_scaling": {"type": "dynamic", "alpha": 30.0, "factor": 1.0}}
GEMMA = {"head_dim": 32, "sliding_window": 12, "pad_token_id": None}
# The tests' prompt has 46 tokens, so it is long, and "The lazy dog" beside it is short.
LONGROPE = {
    "type": "longrope",
    "short_factor": [1 + i / 8 for i in range(12)],
    "long_factor": [1.5 + i for i in range(12)],
}
PHI = {"pad_token_id": None, "original_max_position_embeddings": 32, "rope_scaling": LONGROPE}
MSCALES = {"short_mscale": 1.3, "long_mscale": 1.3, "original_max_position_embeddings": 128}

BACKBONES = {
    "llama": {"rope_scaling": LLAMA3, "attention_bias": True, "mlp_bias": True},
    "mistral": {"head_dim": 32, "sliding_window": 20},
    "qwen2": {"rope_scaling": YARN, "tie_word_embeddings": True, "sliding_window": 8},
    "qwen2_moe": {**QWEN_EXPERTS, "shared_expert_intermediate_size": 72, "mlp_only_layers": [1]},
    "qwen3": {"head_dim": 32},
    "qwen3_moe": {**QWEN_EXPERTS, "head_dim": 32, "norm_topk_prob": True, "decoder_sparse_step": 2},
    "qwen3_5_text": HYBRID,
    "qwen3_5_moe_text": {**HYBRID, **QWEN_EXPERTS, "shared_expert_intermediate_size": 72},
    "gemma3_text": {
        **GEMMA,
        "sliding_window_pattern": 2,
        "query_pre_attn_scalar": 20,
        "rope_local_base_freq": 50.0,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    },
    "gemma4_text": {
        **GEMMA,
        "num_hidden_layers": 5,
        "layer_types": ["sliding_attention", "full_attention"] * 2 + ["full_attention"],
        "global_head_dim": 64,
        "num_global_key_value_heads": 1,
        "attention_k_eq_v": True,
        "num_kv_shared_layers": 1,
        "vocab_size_per_layer_input": 384,
        "hidden_size_per_layer_input": 16,
        "enable_moe_block": True,
        "num_experts": 6,
        "top_k_experts": 2,
        "moe_intermediate_size": 40,
        "final_logit_softcapping": 4.0,
    },
    "hunyuan_v1_dense": HUNYUAN,
    "hunyuan_v1_moe": {**HUNYUAN, "num_experts": 6, "moe_topk": [2, 3, 2]},
    "phi3": {**PHI, "hidden_size": 128, "partial_rotary_factor": 0.75},
    "phimoe": {
        **PHI,
        "original_max_position_embeddings": 128,  # transformers' Phi-MoE is wrong beyond it
        "rope_scaling": LONGROPE | MSCALES,
        "num_local_experts": 6,
        "router_jitter_noise": 0.2,
        "attention_bias": True,
        "lm_head_bias": True,
    },
    "gpt_oss": {
        "head_dim": 32,
        "intermediate_size": 96,  # square, as published, so that only values show a transpose
        "num_local_experts": 6,
        "num_experts_per_tok": 3,
        "sliding_window": 12,
        "swiglu_limit": 1.5,
        "rope_scaling": {**YARN, "truncate": False},
    },
    "glm4_moe": {**EXPERTS, "head_dim": 32, "attention_bias": True, "use_qk_norm": True},
    "deepseek_v2": {
        **EXPERTS,
        **LATENT,
        "attention_bias": True,
        "topk_method": "group_limited_greedy",
        "n_group": 4,
        "topk_group": 2,
        "rope_scaling": {**YARN, "mscale": 0.707, "mscale_all_dim": 0.707},
    },
    "deepseek_v3": {
        **EXPERTS,
        **LATENT,
        "q_lora_rank": 48,
        "n_group": 3,
        "topk_group": 2,
        "rope_scaling": {**YARN, "mscale": 1.0, "mscale_all_dim": 0.5, "beta_fast": 4},
    },
}


def write_config(folder, kind, **fields):
    """All but the weights."""
    folder.mkdir(exist_ok=True)
    write_tokenizer(folder, QWEN_SPECIAL, eos_token="<|im_end|>", chat_template=TEMPLATE)
    config = {"model_type": kind, **COMMON, **BACKBONES[kind], **fields}
    write_json(folder / "config.json", config)
    return folder


def write_backbone(folder, kind, **fields):
    from transformers import AutoModelForCausalLM

    write_weights(write_config(folder, kind, **fields), AutoModelForCausalLM.from_config, "1GB")
    return sharpen_experts(folder)


def sharpen_experts(folder):
    """So that a wrong route shows. A router's biases are buffers, which start as zeros."""

    def sharpen(tensors):
        for name, tensor in tensors.items():
            if name.endswith("e_score_correction_bias"):
                tensor.normal_(0, 0.2)
            elif name.endswith(("layer_scalar", "router.scale", "per_expert_scale")):
                tensor.uniform_(0.6, 1.4)
            elif name.endswith("sinks"):
                tensor.normal_(2, 2)
            elif ".experts." in name:
                tensor.normal_(0, 1.5 * tensor.shape[-1] ** -0.5)

    return rewrite(folder, sharpen)


def rewrite(folder, change):
    """`change` alters the dict of the folder's tensors."""
    tensors = {name: x.clone() for name, x in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder
