"""A tiny random Grok-2 in xAI's layout, and an oracle put together from transformers' parts."""

import torch
from safetensors.torch import save_file

from tests.support.checkpoints import write_json

SPECIAL = ["<|pad|>", "<|separator|>", "<|eos|>"]
WORDS = [b"Hu", b"man", b"Human", b"ma", b"\n\n", b"12"]
CONFIG = {
    "model_type": "git",
    "architectures": ["Grok1ForCausalLM"],
    "vocab_size": 272,
    "hidden_size": 64,
    "intermediate_size": 96,
    "moe_intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "num_local_experts": 4,
    "num_experts_per_tok": 2,
    "residual_moe": True,
    "max_position_embeddings": 512,
    "rms_norm_eps": 0.1,  # large, so that the scale of a norm's input shows
    "embedding_multiplier_scale": 8.0,
    "output_multiplier_scale": 0.5,
    "final_logit_softcapping": 2,  # all three are low, so that they show
    "attn_logit_softcapping": 2.0,
    "router_logit_softcapping": 2.0,
    "attn_temperature_len": 256,
    "rope_theta": 1000,
    "rope_type": "original",
    "original_max_position_embeddings": 32,
    "scaling_factor": 16.0,
    "sliding_window_size": -1,
}
# Grok's names for a layer's norms, and Gemma 2's
NORMS = {
    "pre_attn_norm": "input_layernorm",
    "post_attn_norm": "post_attention_layernorm",
    "pre_moe_norm": "pre_feedforward_layernorm",
    "post_moe_norm": "post_feedforward_layernorm",
}


def tensor_shapes(config):
    """Of the whole tensors, before the experts are cut."""
    width, inner, expert = (
        config[f"{x}_size"] for x in ("hidden", "intermediate", "moe_intermediate")
    )
    q, kv = (config[f"num_{x}_heads"] * config["head_dim"] for x in ("attention", "key_value"))
    layer = dict.fromkeys(NORMS, (width,))
    layer |= {f"self_attn.{x}_proj": (n, width) for x, n in {"q": q, "k": kv, "v": kv}.items()}
    layer |= {"self_attn.o_proj": (width, q), "mlp.down_proj": (width, inner)}
    layer |= {f"mlp.{x}_proj": (inner, width) for x in ("gate", "up")}
    layer["block_sparse_moe.gate"] = (config["num_local_experts"], width)
    for i in range(config["num_local_experts"]):
        sizes = {"w1": (expert, width), "w2": (width, expert), "w3": (expert, width)}
        layer |= {f"block_sparse_moe.experts.{i}.{x}": size for x, size in sizes.items()}
    shapes = dict.fromkeys(["model.embed_tokens", "lm_head"], (config["vocab_size"], width))
    shapes["model.norm"] = (width,)
    for i in range(config["num_hidden_layers"]):
        shapes |= {f"model.layers.{i}.{name}": shape for name, shape in layer.items()}
    return {f"{name}.weight": shape for name, shape in shapes.items()}


def draw(config):
    torch.manual_seed(0)
    return {
        name: torch.randn(shape) * 1.5 * shape[1] ** -0.5
        if shape[1:]
        else 1 + torch.randn(shape) / 5
        for name, shape in tensor_shapes(config).items()
    }


def write_grok(folder, pieces=4, **fields):
    """The experts are in files of their own, cut for so many ranks. No index lists the files."""
    folder.mkdir(exist_ok=True)
    write_json(folder / "config.json", config := CONFIG | fields)
    tokens = [*map(str.encode, SPECIAL), *(bytes([i]) for i in range(256)), *WORDS]
    listed = [{"bytes": list(token), "token": i} for i, token in enumerate(tokens)]
    stored = {"word_split": "V1", "special_tokens": listed[:3], "regular_tokens": listed[3:]}
    write_json(folder / "tokenizer.tok.json", stored)
    files = {}
    for name, tensor in draw(config).items():
        if ".experts." not in name:
            files.setdefault("00000-TP-common", {})[name] = tensor
            continue
        for rank, piece in enumerate(tensor.chunk(pieces, int(".w2." in name))):
            files.setdefault(f"00001-TP-{rank:03}", {})[name] = piece.contiguous()
    for name, tensors in files.items():
        save_file(tensors, folder / f"pytorch_model-{name}.safetensors")
    return folder


class _FeedForward(torch.nn.Module):
    """Mixtral's experts beside Gemma's MLP. Only the routing and the sum are written here."""

    def __init__(self, dense, tensors, prefix):
        from transformers.models.mixtral.modeling_mixtral import MixtralConfig, MixtralExperts

        super().__init__()
        count, inner = CONFIG["num_local_experts"], CONFIG["moe_intermediate_size"]
        sizes = {"hidden_size": CONFIG["hidden_size"], "intermediate_size": inner}
        self.experts = MixtralExperts(
            MixtralConfig(**sizes, num_local_experts=count, hidden_act="gelu")
        )
        gate, down, up = (
            torch.stack([tensors.pop(f"{prefix}experts.{i}.w{n}.weight") for i in range(count)])
            for n in (1, 2, 3)
        )
        self.experts.load_state_dict({"gate_up_proj": torch.cat([gate, up], 1), "down_proj": down})
        self.dense, self.router = dense, tensors.pop(f"{prefix}gate.weight")

    def forward(self, x):
        cap = CONFIG["router_logit_softcapping"]
        scores = (cap * torch.tanh(x[0] @ self.router.T / cap)).softmax(-1)
        shares, ids = scores.topk(CONFIG["num_experts_per_tok"])
        return (self.dense(x) + self.experts(x[0], ids, shares)) / 2**0.5


def assembled_oracle():
    """Gemma 2 has Grok's four norms, scaled embeddings, and caps on attention and on logits."""
    from transformers import Gemma2Config, Gemma2ForCausalLM

    same = [
        x for x in CONFIG if hasattr(Gemma2Config(), x) and x not in ("model_type", "architectures")
    ]
    config = Gemma2Config(
        **{name: CONFIG[name] for name in same} | {"final_logit_softcapping": 2.0},
        rope_theta=float(CONFIG["rope_theta"]),
        query_pre_attn_scalar=CONFIG["head_dim"],
        hidden_activation="gelu",
        layer_types=["full_attention"] * CONFIG["num_hidden_layers"],
        tie_word_embeddings=False,
        attn_implementation="eager",
    )
    model, tensors = Gemma2ForCausalLM(config).eval(), draw(CONFIG)
    mixtures = [
        _FeedForward(layer.mlp, tensors, f"model.layers.{i}.block_sparse_moe.")
        for i, layer in enumerate(model.model.layers)
    ]
    tensors["lm_head.weight"] *= CONFIG["output_multiplier_scale"]
    model.load_state_dict(
        {
            ".".join(NORMS.get(x, x) for x in name.split(".")): tensor - int(tensor.ndim == 1)
            for name, tensor in tensors.items()
        }
    )
    for layer, mixture in zip(model.model.layers, mixtures, strict=True):
        layer.mlp = mixture
    return model
