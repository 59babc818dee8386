"""How the families that cut pictures up size them, and InternVL's original layout."""

import math
import re
import shutil

import pytest
import torch

from tests.support import tiled
from tests.support.backbones import rewrite
from tests.support.checkpoints import write_json
from tests.support.parity import check, expected, film
from tests.support.pictures import scene, user
from tests.support.rig import Rig
from vlm import InvalidInput
from vlm.checkpoint import Checkpoint

SHAPES = [(31, 7), (56, 56), (300, 290), (700, 40), (61, 330), (230, 120)]
SIZING = ["llava", "llava_next", "llava_onevision", "ministral3", "internvl", "llama4", "minicpm_v"]


@pytest.mark.parametrize("name", [*SIZING, "minicpm_v4_7_moe"])
def test_pictures_of_every_shape(families, name):
    """Each is alone in its prompt, since OneVision tiles only then."""
    for size in SHAPES:
        check(families(name), [user(scene(*size), "What?")], max_tokens=1)


def test_minicpm_4_7_lays_pictures_and_the_newlines_after_them_on_canvases(families):
    family = families("minicpm_v4_7_moe")
    messages = [user(scene(300, 290), "\nAnd", scene(61, 330), film(), "\n", film(1), "What?")]
    job = family.rig.prepare(messages)
    ids, items = torch.tensor(job.prompt.token_ids)[None], job.prompt.items
    config = family.oracle.config
    kinds = (ids == config.image_token_id) + 2 * (ids == config.video_token_id)
    sizes = [
        torch.tensor([x.grid[1:] for x in items if x.modality == kind for _ in range(x.grid[0])])
        for kind in ("image", "video")
    ]
    theirs, _ = family.oracle.model.get_rope_index(ids, kinds, *sizes)
    assert job.prompt.positions.tolist() == theirs[:, 0].tolist()


def test_onevision_takes_several_pictures_as_a_tile_each(families):
    family, messages = families("llava_onevision"), [user(scene(300, 290), scene(90, 200))]
    assert [each.tokens for each in check(family, messages).media] == [26, 26]
    assert min(each.tokens for each in family.rig.prepare(messages, detail="high").media) > 26


@pytest.mark.parametrize("name", SIZING[1:])
def test_the_caller_bounds_the_size(families, name):
    def area(picture, **options):
        rig = families(name).rig
        job = rig.prepare([user(picture)], max_tokens=1, **options)
        assert rig.run(job)[0].logits.isfinite().all()
        return math.prod(job.media[0].seen_size)

    assert area(scene(600, 400), max_pixels=12_000) <= 12_000 < area(scene(600, 400))
    assert area(scene(60, 40), min_pixels=12_000) >= 12_000
    with pytest.raises(InvalidInput, match="max_pixels is 500"):
        area(scene(600, 400), max_pixels=500)


@pytest.mark.parametrize("name", ["llava", "llava_next", "pixtral", "lighton_ocr", "llama4"])
def test_a_model_with_no_form_for_video_sees_every_frame(families, name):
    rig = families(name).rig
    job = rig.prepare([user(film(size=(60, 40)), "What happens?")], max_tokens=1)
    (item,), spans = job.prompt.items, job.prompt.spans
    assert {span.first_row * item.grid[0] // item.tokens for span in spans} == {0, 1, 2, 3}
    assert sum(span.length for span in spans) == job.media[0].tokens
    assert rig.run(job)[0].logits.isfinite().all()


@pytest.mark.parametrize(
    ("name", "change"),
    [("llama4", {"attention_chunk_size": 4096}), ("llama4", {"attn_scale": 0})],
    ids=["chunks", "query growth"],
)
def test_the_weights_are_sharp_enough_to_show(families, tmp_path, name, change):
    family = families(name)
    job, _, _, logits = expected(family, [user(scene(300, 170), "What is it?")])
    folder, config = (
        shutil.copytree(family.folder, tmp_path / "x"),
        Checkpoint(family.folder).config,
    )
    write_json(folder / "config.json", config | {"text_config": config["text_config"] | change})
    assert (Rig(folder).run(job)[0].logits[0] - logits[0]).abs().max() > 0.01


ORIGINAL = {
    "vision_tower": "vision_model",
    "cls_token": "class_embedding",
    r"patch_embeddings\.projection": "patch_embedding",
    "position_embeddings": "position_embedding",
    r"encoder\.layer\.": "encoder.layers.",
    r"\.attention\.": ".attn.",
    "projection_layer": "proj",
    "layernorm_before": "norm1",
    "layernorm_after": "norm2",
    "lambda_": "ls",
    r"multi_modal_projector\.layer_norm": "mlp1.0",
    r"multi_modal_projector\.linear_1": "mlp1.1",
    r"multi_modal_projector\.linear_2": "mlp1.3",
}
INTERNLM2 = {
    "embed_tokens": "tok_embeddings",
    "lm_head": "output",
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "ffn_norm",
    r"self_attn\.o_proj": "attention.wo",
    r"self_attn\.qkv": "attention.wqkv",
    r"mlp\.gate_proj": "feed_forward.w1",
    r"mlp\.down_proj": "feed_forward.w2",
    r"mlp\.up_proj": "feed_forward.w3",
}


def as_its_makers_store_it(tensors):
    for name in [name for name in tensors if "q_proj" in name]:
        parts = [tensors.pop(name.replace("q_proj", f"{x}_proj")) for x in "qkv"]
        groups = 2 if "language_model" in name else 1
        fused = torch.cat([part.unflatten(0, (groups, -1)) for part in parts], 1).flatten(0, 1)
        tensors[name.replace("q_proj", "qkv")] = fused
    for name in list(tensors):
        new = name
        for pattern, replacement in (ORIGINAL | INTERNLM2).items():
            new = re.sub(pattern, replacement, new)
        tensors[new] = tensors.pop(name)


def test_internvls_original_layout_with_internlm2(tmp_path):
    """Its template knows only text, and it has no preprocessor's config."""
    (converted := tmp_path / "converted").mkdir()
    text = {
        "model_type": "llama",
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 32,
    }
    config = Checkpoint(tiled.write_internvl(converted, text)).config
    folder = shutil.copytree(
        converted, tmp_path / "x", ignore=shutil.ignore_patterns("*processor*")
    )
    original = {
        "model_type": "internvl_chat",
        "dynamic_image_size": True,
        "ps_version": "v2",
        "llm_config": config["text_config"] | {"model_type": "internlm2", "bias": False},
        "vision_config": config["vision_config"] | {"qkv_bias": True},
    }
    write_json(rewrite(folder, as_its_makers_store_it) / "config.json", original)
    (folder / "chat_template.jinja").write_text(
        "{% for turn in messages %}{{ '<|im_start|>' + turn.role + '\n' + turn.content }}"
        "<|im_end|>\n{% endfor %}{{ '<|im_start|>assistant\n' }}"
    )
    rigs, messages = [Rig(folder), Rig(converted)], [user(scene(230, 120), film(), "What?")]
    jobs = [rig.prepare(messages) for rig in rigs]
    assert jobs[0].prompt.token_ids.tolist() == jobs[1].prompt.token_ids.tolist()
    ours, wanted = (rig.run(job)[0].logits for rig, job in zip(rigs, jobs, strict=True))
    assert torch.allclose(ours, wanted, atol=1e-4)
