"""Qwen 1, Hunyuan and Kimi-K2.5, where the shared tests do not reach."""

import base64
import json
import shutil

import pytest
import torch
from einops import rearrange

from tests.support.backbones import rewrite, write_backbone
from tests.support.checkpoints import write_json
from tests.support.parity import film
from tests.support.pictures import scene, user
from tests.support.published import listed_tensors, rendered
from tests.support.rig import Rig
from tests.support.rounding import check_rounding_on_gpu
from vlm.checkpoint import Checkpoint
from vlm.engine.frontend import Frontend
from vlm.models.loading.loader import audit

QWEN1 = {
    "model.embed_tokens": "transformer.wte",
    "model.layers": "transformer.h",
    "model.norm": "transformer.ln_f",
    "input_layernorm": "ln_1",
    "post_attention_layernorm": "ln_2",
    "self_attn.q_proj": "attn.c_attn",
    "self_attn.o_proj": "attn.c_proj",
    "gate_proj": "w2",
    "up_proj": "w1",
    "down_proj": "c_proj",
}


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("Qwen-7B-Chat", 7_721_324_544),
        ("Hunyuan-7B-Instruct", None),
        ("Hunyuan-A13B-Instruct", 80_393_183_232),
    ],
)
def test_a_text_model_takes_exactly_the_published_tensors(shared, name, parameters):
    folder = shared / "checkpoints" / name
    shapes = listed_tensors(folder)
    listed = sum(torch.Size(shape).numel() for shape in shapes.values())
    assert audit(Checkpoint(folder), shapes) == listed == (parameters or listed)


def write_qwen1(tmp_path, **sizes):
    """Returns its folder, and that of a Qwen2 with the same weights."""
    plain = {"rope_scaling": None, "tie_word_embeddings": False, "num_key_value_heads": 4}
    later = write_backbone(tmp_path / "later", "qwen2", **plain, **sizes)
    config, folder = Checkpoint(later).config, tmp_path / "first"
    shutil.copytree(later, folder, ignore=shutil.ignore_patterns("token*", "generation*"))

    def rename(tensors):
        for name in [name for name in tensors if "q_proj" in name]:
            tensors[name] = torch.cat([tensors.pop(name.replace("q_p", f"{x}_p")) for x in "qkv"])
        for name in list(tensors):
            new = name
            for old, stored in QWEN1.items():
                new = new.replace(old, stored)
            tensors[new] = tensors.pop(name)

    first = {
        **{x: config[x] for x in ("vocab_size", "hidden_size", "num_hidden_layers")},
        "model_type": "qwen",
        "num_attention_heads": 4,
        "intermediate_size": 2 * config["intermediate_size"],
        "seq_length": 200,
        "rotary_emb_base": config["rope_theta"],
        "layer_norm_epsilon": config["rms_norm_eps"],
    }
    write_json(rewrite(folder, rename) / "config.json", first)
    words = [bytes([i]) for i in range(256)] + [b"12", b"Hi"]
    lines = (f"{base64.b64encode(word).decode()} {rank}\n" for rank, word in enumerate(words))
    (folder / "qwen.tiktoken").write_text("".join(lines))
    return folder, later


@pytest.mark.gpu
def test_qwen1_on_the_gpu(tmp_path, monkeypatch):
    folder, _ = write_qwen1(tmp_path, hidden_size=512, head_dim=128)
    texts = ["The quick brown fox? " * 5, "Hi 12"]
    check_rounding_on_gpu(folder, texts, monkeypatch, max_running=4, kv_tokens=1024)


def test_qwen1_is_qwen2_under_other_names(tmp_path):
    folder, later = write_qwen1(tmp_path)
    rig = Rig(folder)
    text, job = rendered(rig.frontend, [user("Hi 12")])
    assert text == (
        "<|im_start|>system\nYou are a helpful assistant.<|im_end|>\n"
        "<|im_start|>user\nHi 12<|im_end|>\n<|im_start|>assistant\n"
    )
    assert job.sampling.stop_ids == {258, 260} and rig.limits.max_model_len == 200
    assert rig.frontend.tokenizer.encode("Hi12") == [257, 49, 50]  # each digit is a token
    job = rig.prepare([user("Hi")])
    assert torch.allclose(rig.run(job)[0].logits, Rig(later).run(job)[0].logits, atol=1e-4)


def test_kimi_k25_reads_four_frames_together(families):
    family = families("kimi_k25")
    job = family.rig.prepare([user(film(4, (112, 84)), "What happens?")])
    (item,) = job.prompt.items
    order = "(t h w) (mh mw) (c y x) -> (t h mh w mw) c y x"
    frames = family.rig.model.encoders["video"].tower.frames([item])
    pixels = rearrange(family.rig.patches(*frames), order, t=8, h=3, mh=2, c=3, y=14)
    with torch.inference_mode():
        theirs = family.oracle.get_image_features(pixels, torch.tensor([[4, 6, 8]] * 2))
    assert item.grid == (2, 6, 8)
    theirs = torch.cat([each.view(-1, each.shape[-1]) for each in theirs.pooler_output])
    assert (family.rig.features([item]) - theirs).abs().max() < 2e-4


def test_kimi_k25s_published_template_with_media_and_tools(families, shared, tmp_path):
    folder = shutil.copytree(families("kimi_k25").folder, tmp_path / "model")
    shutil.copyfile(
        shared / "checkpoints/Kimi-K2.5/chat_template.jinja", folder / "chat_template.jinja"
    )
    clip = {"type": "video", "video": [scene(56, 56, i) for i in range(8)], "fps": 2}
    call = {"id": "a1", "type": "function", "function": {"name": "f", "arguments": json.dumps({})}}
    messages = [
        user(scene(56, 56), clip, "What?"),
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "a1", "content": "A dog."},
    ]
    tools = [{"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}]
    text, _ = rendered(Frontend(Checkpoint(folder)), messages, tools=tools)
    span = "<|media_begin|>{}<|media_content|><|media_pad|>*<|media_end|>".format
    assert f"{span('image')}\n00:00:00.000{span('video')}00:00:02.000{span('video')}" in text
    assert "<|tool_call_begin|>functions.f:0<|tool_call_argument_begin|>{}" in text
    assert "## Return of functions.f:0" in text
