"""The recipes against their publishers' configs and tensor lists, and Whisper's real weights."""

import math
import re

import numpy as np
import pytest
import torch
import transformers

from tests.support.checkpoints import write_json
from tests.support.published import (
    AUDIO,
    GEMMA3,
    GLM,
    KIMI,
    LISTED,
    QWEN2,
    QWEN3,
    gather,
    listed_tensors,
)
from vlm.backends import Backend
from vlm.checkpoint import Checkpoint
from vlm.config import EngineConfig
from vlm.encoders.whisper import WhisperTower
from vlm.engine.hub import fetch_weights, find
from vlm.inputs import MediaItem
from vlm.layers.weights import Weights
from vlm.models.loading.loader import Additions, audit, build, outline
from vlm.models.loading.sources import RandomTensors, StoredTensors
from vlm.models.registry import default_model
from vlm.processors.media.policy import MediaPolicy
from vlm.processors.media.sound import open_sound
from vlm.processors.media.sources import locate
from vlm.runtime.sizing import Room, needs_of, plan_sizes
from vlm.wire import Device


@pytest.mark.parametrize("name", [*LISTED, "GLM-4.6V-Flash"])
def test_a_recipe_takes_exactly_the_published_tensors(shared, tmp_path, name):
    checkpoint, shapes = gather(shared, name, tmp_path), listed_tensors(tmp_path)
    (elements,) = re.findall(r"(\d+) elements", (tmp_path / "tensors.txt").read_text())
    assert sum(map(math.prod, shapes.values())) == int(elements)
    text, unused = checkpoint.text_config, ["inv_freq"]
    if name.startswith("llava"):
        unused.append("post_layernorm")
    checkpoint.config.pop("quantization_config", None)  # Ministral's list is its 16-bit release's
    for back in range(1, 1 + text.get("num_kv_shared_layers", 0)):
        layer = rf"language_model.layers.{text['num_hidden_layers'] - back}\."
        unused.append(layer + "self_attn.[kv]_")
    taken = {
        x: math.prod(shape) for x, shape in shapes.items() if not re.search("|".join(unused), x)
    }
    # Where keys and values come from one projection, it is loaded as both.
    twice = [x for x in taken if "k_proj" in x and x.replace("k_proj", "v_proj") not in taken]
    twice = sum(taken[x] for x in twice if "language_model" in x)
    drafts = Additions(nextn="mtp.fc.weight" in shapes)
    assert audit(checkpoint, shapes, additions=drafts) == sum(taken.values()) + twice


def test_experts_weigh_the_same_without_files_as_one_by_one(shared, tmp_path):
    checkpoint, shapes = gather(shared, KIMI, tmp_path), listed_tensors(tmp_path)
    assert audit(checkpoint, None, "int4") == audit(checkpoint, shapes, "int4")


def test_glm_4_6v_takes_its_predecessors_tensors(shared, tmp_path):
    """No list of its own is on record, and its sizes are GLM-4.5V's."""
    checkpoint, shapes = gather(shared, "GLM-4.6V", tmp_path), listed_tensors(tmp_path)
    assert audit(checkpoint, shapes) == sum(map(math.prod, shapes.values()))


def test_gemma3_27b_needs_under_a_third_of_the_cache_that_full_layers_would(shared, tmp_path):
    """At a context of 32,768, with the window pages that a step's chunk takes as well."""
    needs = needs_of(outline(gather(shared, "gemma-3-27b-it", tmp_path), None)[0], 2, 2)
    config = EngineConfig(max_model_len=32768, max_running=1)
    sizes = plan_sizes(needs, Room(9 << 30, True, "here"), config)
    full = 62 * 2 * 16 * 128 * 2  # bytes for a token: layers, keys and values, heads, head size
    assert needs.kv + needs.window_kv == full
    assert (
        32768 * needs.kv + (1024 + sizes.budgets.step_tokens) * needs.window_kv < 0.3 * 32768 * full
    )
    assert sizes.max_model_len == 32768  # in 9 GiB, where full layers would take 15.5


def test_a_config_with_few_vision_fields_takes_the_defaults(shared, tmp_path):
    gather(shared, "Qwen2-VL-2B-Instruct", tmp_path)
    sparse = dict(Checkpoint(shared / "checkpoints" / QWEN2).config)
    del sparse["quantization_config"]
    write_json(tmp_path / "config.json", sparse)
    assert audit(Checkpoint(tmp_path), listed_tensors(tmp_path)) == 2_208_985_600


def test_glms_nested_config_takes_the_same_tensors(shared, tmp_path):
    gather(shared, GLM, tmp_path)
    (tmp_path / "config.nested.json").replace(tmp_path / "config.json")
    assert audit(Checkpoint(tmp_path), listed_tensors(tmp_path)) == 10_292_777_472


def test_a_stored_head_wins_over_a_config_that_ties(shared, tmp_path):
    config = gather(shared, "Qwen3-VL-8B-Instruct", tmp_path).config
    config["text_config"]["tie_word_embeddings"] = True
    write_json(tmp_path / "config.json", config)
    assert audit(Checkpoint(tmp_path), listed_tensors(tmp_path)) == 8_767_123_696


@pytest.mark.parametrize(
    ("name", "context", "theta", "turning", "pairwise"),
    [
        ("Qwen2-VL-2B-Instruct", 32768, 1e6, 128, False),
        (QWEN3, 262144, 5e6, 128, False),
        (GLM, 65536, 1e4, 64, True),
        ("GLM-4.5V", 65536, 1e4, 64, False),
        ("GLM-4.6V", 131072, 5e5, 64, False),
        ("GLM-4.6V-Flash", 131072, 5e5, 64, True),
        (GEMMA3, 131072, 1e4, 256, False),
        (KIMI, 131072, 8e5, 64, True),
        (AUDIO, 8192, 1e4, 128, False),
    ],
)
def test_what_no_tensor_shows(shared, tmp_path, name, context, theta, turning, pairwise):
    checkpoint, meta = gather(shared, name, tmp_path), Backend(torch.device("meta"), torch.float32)
    checkpoint.text_config["num_hidden_layers"] = 1  # to save time
    config = build(checkpoint, RandomTensors(), meta).decoder.config
    rope = config.layers[0].mixer.rope
    assert (config.max_positions, rope.pairwise) == (context, pairwise)
    assert rope.rates == pytest.approx(theta ** -(np.arange(0, turning, 2) / turning))


@pytest.mark.weights
def test_the_audio_tower_with_whispers_real_weights_on_real_speech(shared):
    name, policy = "openai/whisper-tiny", MediaPolicy()
    fetch_weights(name, checkpoint := find(name, None))
    speech = next((shared / "media").rglob("austen_0880.wav"))
    wave = open_sound(locate(speech, policy), policy).decode()
    extractor = transformers.WhisperFeatureExtractor.from_pretrained(checkpoint.folder)
    mel = extractor(wave, sampling_rate=16000, return_tensors="pt")["input_features"]
    oracle = transformers.WhisperModel.from_pretrained(checkpoint.folder, dtype=torch.float32)

    weights = Weights(StoredTensors(checkpoint), Backend(torch.device("cpu"), torch.float32))
    encoder = WhisperTower(checkpoint.config, 1, weights / "model.encoder")
    # Whisper itself masks nothing, so the item claims the silence up to 30 s as well.
    item = MediaItem("audio", b"", (0, 0), (1, 1, 1500), 1500, data=wave)
    with torch.inference_mode():
        theirs, ours = oracle.encoder(mel).last_hidden_state[0], encoder.norm(encoder([item])[:, 0])
    assert (encoder.mel(wave) - mel[0].T).abs().max() < 1e-3
    assert (ours - theirs).abs().max() < 5e-3  # of values up to 17


def test_the_default_model_follows_the_memory():
    def choice(gibibytes, limit=None):
        memory = Device("", True, int(gibibytes * 2**30)).gpu_memory(EngineConfig(max_memory=limit))
        return default_model(memory).partition("/")[2].split("-")[0]

    sizes = (0, 13.9, 14, 20.9, 21, 80)
    assert [choice(size) for size in sizes] == [*["SmolVLM2"] * 2, *["Qwen3"] * 2, *["Qwen2.5"] * 2]
    assert choice(80, 16 * 2**30) == "Qwen3"
