"""`vlm verify` passes a sound checkpoint, and names the stage of each fault that is planted."""

import re
from dataclasses import replace

import pytest
from safetensors.torch import load_file

from tests.processors.media.drawn import movie
from tests.support.backbones import write_backbone
from tests.support.checkpoints import write_json
from tests.support.families import WRITERS, sound
from tests.support.pictures import scene
from vlm.backends import Backend
from vlm.checkpoint import Checkpoint
from vlm.engine.request import media
from vlm.layers.norm import Norm, RMSNormConfig
from vlm.layers.rotary import Rotary
from vlm.processors.parts import open_part
from vlm.processors.prompt.template import Template
from vlm_api.cli import main


@pytest.fixture
def verify(capsys):
    def run(folder, *words, dtype="float32"):
        flags = ["--model", folder, "--device", "cpu", "--dtype", dtype, "--max-tokens", 3]
        status = main(["verify", *map(str, (*flags, *words))])
        out, err = capsys.readouterr()
        lines = re.findall(r"^(ok|differs) +(.{15})", out, re.MULTILINE)
        return status, {name.strip(): word == "ok" for word, name in lines}, out + err

    return run


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_every_stage_passes_and_is_dumped(tiny_qwen, verify, tmp_path, dtype):
    status, stages, _ = verify(tiny_qwen, "--dump", tmp_path, dtype=dtype)
    layers = [name for name in stages if name.startswith("layer")]
    assert status == 0 and all(stages.values()) and len(layers) > 1
    first = ["prompt ids", "pixels", "features", "embeddings"]
    assert list(stages) == [*first, *layers, "logits", "greedy tokens"]
    saved = load_file(tmp_path / "vlm.safetensors")
    assert saved["logits"].argmax(1).tolist() == saved["tokens"].tolist()
    assert len(saved["layers.0"]) == len(saved["prompt_ids"]) + len(saved["tokens"]) - 1
    assert len(saved["pixel_values"]) == 4 * len(saved["features"])
    assert "already has" in verify(tiny_qwen, "--dump", tmp_path)[2]


def wrong_rotary(patch):
    build = Rotary.__init__

    def faster(self, backend, rates, axes, *rest, **named):
        build(self, backend, rates * (2 if max(axes) == 2 else 1), axes, *rest, **named)

    patch.setattr(Rotary, "__init__", faster)


def wrong_norm(patch, owner=RMSNormConfig, name="build", place="layers.1.post_attention"):
    """One norm's weights are read as if they were centred on zero."""
    load = getattr(owner, name)

    def offset(*arguments):
        norm = load(*arguments)
        chosen = any(place in getattr(each, "prefix", "") for each in arguments)
        return replace(norm, weight=norm.weight + 1) if chosen else norm

    patch.setattr(owner, name, offset)


def wrong_tower_norm(patch):
    wrong_norm(patch, Norm, "rms", "blocks.0.norm1")


def wrong_resize(patch):
    def nearest(self, frames, width, height):
        rows, columns = (
            [i * n // size for i in range(size)]
            for n, size in zip(frames.shape[1:3], (height, width), strict=True)
        )
        return frames[:, rows][:, :, columns].permute(0, 3, 1, 2).float()

    patch.setattr(Backend, "resize", nearest)


@pytest.mark.parametrize(
    ("plant", "dtype", "stage", "sound_stage"),
    [
        (wrong_rotary, "float32", "layer 0", "features"),
        (wrong_rotary, "bfloat16", "layer 0", "features"),
        (wrong_norm, "bfloat16", "layer 1", "layer 0"),
        (wrong_tower_norm, "float32", "features", "layer 1"),
        (wrong_resize, "float32", "pixels", "logits"),
    ],
)
def test_a_planted_fault_is_named(tiny_qwen, verify, monkeypatch, plant, dtype, stage, sound_stage):
    plant(monkeypatch)
    status, stages, out = verify(tiny_qwen, dtype=dtype)
    assert status == 3 and f"The first stage that differs is: {stage}\n" in out
    assert stages[sound_stage]


def test_other_prompt_ids_end_the_comparison(tiny_qwen, verify, monkeypatch):
    build = Template.__init__
    monkeypatch.setattr(
        Template, "__init__", lambda self, a, b, source, c: build(self, a, b, f"x{source}", c)
    )
    status, stages, out = verify(tiny_qwen)
    assert (status, stages) == (3, {"prompt ids": False}) and "from token 0 ours are 'x" in out


def test_pictures_video_and_sound_together(verify, tmp_path):
    folder, names = WRITERS["gemma4_e"](tmp_path), [tmp_path / x for x in "abc"]
    scene(150, 260).save(names[0], "PNG")
    names[1].write_bytes(movie([0, 0.5, 1, 1.5], draw=lambda i: scene(96, 64, i)))
    names[2].write_bytes(sound(1.2)["audio_url"]["url"])
    status, stages, out = verify(folder, *names)
    assert status == 0 and stages["pixels"] and stages["frames"], out


def test_transformers_is_given_its_masks_for_generation(verify, tmp_path):
    """Without them, Gemma 4 12B's pictures attend both ways in its full layers too."""
    status, stages, out = verify(WRITERS["gemma4_12b"](tmp_path))
    assert status == 0 and stages["layer 1"], out


def test_a_text_model_and_the_cost_of_quantizing_it(verify, tmp_path):
    status, stages, out = verify(folder := write_backbone(tmp_path, "llama"))
    assert status == 0 and "features" not in stages and stages["layer 2"], out
    costs = [verify(folder, "--quantization", kind)[2] for kind in ("fp8", "int4")]
    fp8, int4 = (float(re.search(r"KL divergence of (\S+)", out)[1]) for out in costs)
    assert 0 < fp8 < int4


def test_a_reply_ends_where_longrope_would_recompute_it(verify, tmp_path):
    status, stages, out = verify(write_backbone(tmp_path, "phi3"), "--max-tokens", 30)
    assert status == 0 and stages["layer 2"], out


def test_a_checkpoint_that_is_published_under_a_relatives_type(verify, tmp_path):
    folder = WRITERS["lighton_ocr"](tmp_path)
    for name, changes in {
        "config.json": {"model_type": "mistral3", "architectures": ["LightOnOCRFor"]},
        "processor_config.json": {"processor_class": "PixtralProcessor"},
    }.items():
        write_json(folder / name, Checkpoint(folder).json(name) | changes)
    status, stages, out = verify(folder)
    assert status == 0 and stages["features"], out


def test_a_request_that_transformers_cannot_take_opens_each_file_once(
    verify, tmp_path, monkeypatch
):
    """Its GLM takes pictures or video, but not both."""
    folder, names, opened = WRITERS["glm4v"](tmp_path), [tmp_path / x for x in "ab"], []
    scene(150, 260).save(names[0], "PNG")
    names[1].write_bytes(movie([0, 0.5, 1, 1.5], draw=lambda i: scene(96, 64, i)))
    monkeypatch.setattr(media, "open_part", lambda *given: opened.append(1) or open_part(*given))
    status, stages, out = verify(folder, *names)
    assert status == 1 and stages["pixels"] and "transformers' model fails on this request" in out
    assert len(opened) == 2


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["qwen3_5", "gemma3", "llava_next", "internvl"])
def test_the_fast_kernels_and_graphs_pass(verify, tmp_path, name):
    status, stages, out = verify(WRITERS[name](tmp_path), "--device", "cuda", dtype="bfloat16")
    assert status == 0 and stages["layer 1"], out


def test_a_family_that_transformers_lacks(verify, tmp_path):
    folder = WRITERS["kimi_vl"](tmp_path)
    status, stages, out = verify(folder, "--dump", tmp_path / "out")
    assert (status, stages) == (1, {}) and "has no model of type 'kimi_vl'" in out
    assert "features" in load_file(tmp_path / "out/vlm.safetensors")
