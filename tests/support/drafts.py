"""Tiny random draft heads, and a plain EAGLE3 that shares no code with the product's."""

import json

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

from tests.support.backbones import rewrite
from tests.support.checkpoints import write_json
from tests.support.quantized import configure

LIVE = [70, 71, 200]
SECTIONS, THETA, HEADS, KV_HEADS, DIM, EPS = [4, 6, 6], 500.0, 4, 2, 32, 1e-3


def noise(*shape):
    return 1 + 0.2 * torch.randn(shape) if not shape[1:] else torch.randn(shape) * shape[1] ** -0.5


def narrow(folder):
    """The model then says little but the LIVE tokens, so that a random head is often right."""

    def change(tensors):
        for head in (x for name, x in tensors.items() if name.endswith("lm_head.weight")):
            live = head[LIVE] - head[LIVE].mean(0)
            head.mul_(0.01)[LIVE] = live

    for shard in folder.glob("*.safetensors"):
        change(tensors := {name: x.clone() for name, x in load_file(shard).items()})
        save_file(tensors, shard, {"format": "pt"})
    return folder


def write_eagle(folder, width, words=384, ids=LIVE * 2, speculators=False, **more):
    """`ids` are the model's tokens that the head has."""
    torch.manual_seed(1)
    layer = "layers.0" if speculators else "midlayer"
    shapes = {
        "fc": (width, 3 * width),
        "norm": (width,),
        "lm_head": (len(ids), width),
        f"{layer}.self_attn.q_proj": (HEADS * DIM, 2 * width),
        f"{layer}.self_attn.k_proj": (KV_HEADS * DIM, 2 * width),
        f"{layer}.self_attn.v_proj": (KV_HEADS * DIM, 2 * width),
        f"{layer}.self_attn.o_proj": (width, HEADS * DIM),
        f"{layer}.mlp.gate_proj": (72, width),
        f"{layer}.mlp.up_proj": (72, width),
        f"{layer}.mlp.down_proj": (width, 72),
        **{
            f"{layer}.{x}norm": (width,) for x in ("hidden_", "input_layer", "post_attention_layer")
        },
        **({"embed_tokens": (words, width)} if speculators else {}),
    }
    tensors = {f"{name}.weight": 1.5 * noise(*shape) for name, shape in shapes.items()}
    tensors["d2t"] = torch.tensor(ids) - torch.arange(len(ids))
    tensors["t2d"] = torch.isin(torch.arange(words), torch.tensor(ids))
    config = {
        "model_type": "llama",
        "hidden_size": width,
        "vocab_size": words,
        "intermediate_size": 72,
        "num_hidden_layers": 1,
        "num_attention_heads": HEADS,
        "num_key_value_heads": KV_HEADS,
        "head_dim": DIM,
        "rms_norm_eps": EPS,
        "rope_theta": THETA,
        "rope_scaling": {"type": "mrope", "mrope_section": SECTIONS},
        "tie_word_embeddings": True,  # some say so, and none is
        "architectures": ["LlamaForCausalLMEagle3"],
    }
    if speculators:
        config = {"speculators_model_type": "eagle3", "transformer_layer_config": config}
    folder.mkdir()
    write_json(folder / "config.json", {**config, "draft_vocab_size": len(ids), **more})
    save_file(tensors, folder / "model.safetensors")
    return folder


def add_nextn(folder):
    """One more layer like the last, with the tensors that GLM-4.5 stores around it."""
    config = json.loads((folder / "config.json").read_text())
    text = config.get("text_config", config)
    count, width = text["num_hidden_layers"], text["hidden_size"]

    def change(tensors):
        torch.manual_seed(2)
        last = [name for name in tensors if f"layers.{count - 1}." in name and "visual" not in name]
        scope = f"{last[0].partition('layers.')[0]}layers.{count}."
        for name in last:
            tensors[name.replace(f"layers.{count - 1}.", f"layers.{count}.")] = noise(
                *tensors[name].shape
            )
        for name in ("enorm", "hnorm", "shared_head.norm"):
            tensors[f"{scope}{name}.weight"] = noise(width)
        tensors[f"{scope}eh_proj.weight"] = noise(width, 2 * width)
        tensors[f"{scope}shared_head.head.weight"] = tensors["lm_head.weight"].clone()

    text["num_nextn_predict_layers"] = 1
    return configure(rewrite(folder, change), **config)


def plain_eagle(folder, tapped, embedded, table, positions, count, norm_before_residual):
    """The logits of `count` drafts. The whole sequence is computed again for each.

    `tapped` is for all tokens but the last; `embedded` and `positions` are for all but the first.
    """
    stored = load_file(folder / "model.safetensors")
    w = {name.replace("layers.0.", "").replace("midlayer.", ""): x for name, x in stored.items()}

    def norm(x, name):
        return x / (x.square().mean(-1, keepdim=True) + EPS).sqrt() * w[f"{name}.weight"]

    def linear(x, name):
        return x @ w[f"{name}.weight"].T

    def heads(x, name, turn):
        x = linear(x, f"self_attn.{name}_proj").view(len(x), -1, DIM).transpose(0, 1)
        x = x.repeat_interleave(HEADS // len(x), 0)
        axes = torch.repeat_interleave(torch.arange(3), torch.tensor(SECTIONS))
        angles = positions[axes].T * THETA ** (-torch.arange(0, DIM, 2) / DIM) * turn
        turned = torch.complex(*x.chunk(2, -1)) * torch.exp(1j * angles)
        return torch.cat([turned.real, turned.imag], -1)

    states, logits = linear(torch.cat(tapped, -1), "fc"), []
    for _ in range(count):
        normed = norm(states, "hidden_norm")
        both = torch.cat([norm(embedded, "input_layernorm"), normed], -1)
        scores = heads(both, "q", 1)[:, -1:] @ heads(both, "k", 1).mT / DIM**0.5
        attended = (scores.softmax(-1) @ heads(both, "v", 0)).flatten()
        x = (normed if norm_before_residual else states)[-1] + linear(attended, "self_attn.o_proj")
        inner = norm(x, "post_attention_layernorm")
        gated = F.silu(linear(inner, "mlp.gate_proj")) * linear(inner, "mlp.up_proj")
        x = x + linear(gated, "mlp.down_proj")
        logits.append(linear(norm(x, "norm"), "lm_head"))
        token = logits[-1].argmax() + w["d2t"][logits[-1].argmax()]
        states, embedded = torch.cat([states, x[None]]), torch.cat([embedded, table[token][None]])
        positions = torch.cat([positions, positions[:, -1:] + 1], 1)
    return torch.stack(logits)
