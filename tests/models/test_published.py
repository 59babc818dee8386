"""The families against their publishers' own files, and the real weights that are small enough."""

import asyncio
import itertools
import json
import lzma
import math
import re
import shutil
from functools import cache

import numpy as np
import pytest
import torch
import transformers
from einops import rearrange
from safetensors.torch import load_file

from tests.support.checkpoints import write_json, write_tokenizer
from tests.support.families import sound, write_kimi_vl
from tests.support.parity import film
from tests.support.pictures import scene, user
from tests.support.rig import Rig
from vlm.backends import Backend
from vlm.checkpoint import Checkpoint
from vlm.config import EngineConfig
from vlm.encoders.whisper import WhisperTower
from vlm.engine.frontend import Frontend
from vlm.engine.hub import fetch_weights, find
from vlm.engine.request.decode import read_request
from vlm.errors import LoadError
from vlm.inputs import MediaItem
from vlm.layers.weights import Weights
from vlm.models.loading.loader import Additions, audit, build, outline
from vlm.models.loading.sources import RandomTensors, StoredTensors
from vlm.models.registry import default_model
from vlm.processors.media.policy import MediaPolicy
from vlm.processors.media.sound import open_sound
from vlm.processors.media.sources import locate
from vlm.processors.prompt.tiktoken_file import PATTERN, TiktokenTokenizer
from vlm.runtime.sizing import Room, needs_of, plan_sizes
from vlm.wire import Device, Ready

QWEN2, QWEN3, GLM = "Qwen2-VL-2B-Instruct-AWQ", "Qwen3-VL-4B-Instruct", "GLM-4.1V-9B-Thinking"
KIMI, AUDIO = "Kimi-VL-A3B-Instruct", "Qwen2-Audio-7B-Instruct"
QWEN3_5, GEMMA3, GEMMA4 = "Qwen3.5-0.8B", "gemma-3-4b-it", "gemma-4-E2B-it"
# Each checkpoint, and the one whose small files stand in for those that are not on record.
LISTED = {
    "Qwen2-VL-2B-Instruct": QWEN2,
    "Qwen2-VL-7B-Instruct": QWEN2,
    **{name: name for name in ("Qwen2.5-VL-3B-Instruct", "Qwen2.5-VL-7B-Instruct")},
    **{f"Qwen3-VL-{size}-Instruct": QWEN3 for size in ("2B", "4B", "8B", "30B-A3B")},
    **dict.fromkeys([GLM, "GLM-4.5V"], GLM),
    KIMI: KIMI,
    AUDIO: AUDIO,
    **dict.fromkeys([QWEN3_5, "Qwen3.5-27B", "Qwen3.6-35B-A3B"], QWEN3_5),
    **dict.fromkeys([GEMMA3, "gemma-3-27b-it"], GEMMA3),
    **{f"gemma-4-{size}-it": GEMMA4 for size in ("E2B", "E4B", "12B", "26B-A4B", "31B")},
}
LLAVA, ONEVISION, PIXTRAL = (
    "llava-v1.6-mistral-7b-hf",
    "llava-onevision-qwen2-7b-ov-hf",
    "pixtral-12b",
)
MINISTRAL, INTERNVL = "Ministral-3-8B-Instruct-2512", "InternVL3-8B-hf"
SCOUT = "Llama-4-Scout-17B-16E-Instruct"
LISTED |= {
    **dict.fromkeys(
        [ONEVISION, "llava-onevision-qwen2-0.5b-ov-hf", "llava-1.5-7b-hf", LLAVA], ONEVISION
    ),
    **{x: x for x in (PIXTRAL, "Mistral-Small-3.1-24B-Instruct-2503", MINISTRAL, "InternVL2-2B")},
    "LightOnOCR-2-1B-bbox-soup": "LightOnOCR-2-1B-bbox-soup",
    **dict.fromkeys([INTERNVL, "InternVL3-38B-hf", "Intern-S1-mini"], INTERNVL),
    SCOUT: SCOUT,
    "MiniCPM-V-4.6": "MiniCPM-V-4.6",
}
# These have no tensor list of their own. Each borrows from its predecessors, in this order.
SUCCESSORS = {
    "GLM-4.6V": [GLM, "GLM-4.5V"],
    "GLM-4.6V-Flash": [GLM],
    "Qwen3.8-27B": [QWEN3_5, "Qwen3.5-27B"],
}


def gather(shared, name, folder):
    for source in (*(SUCCESSORS.get(name) or [LISTED[name]]), name):
        for path in (shared / "checkpoints" / source).iterdir():
            shutil.copyfile(path, folder / path.name.replace(".trimmed", ""))
    return Checkpoint(folder)


def numbers(span):
    """Those of a list such as 0..2,5."""
    ends = (part.split("..") for part in span.strip(",.").split(","))
    return [i for each in ends for i in range(int(each[0]), int(each[-1]) + 1)]


def listed_tensors(folder):
    shapes = {}
    for line in (folder / "tensors.txt").read_text().splitlines():
        if match := re.match(r"([^#\s]+) +(\[.*\])(.*)", line):
            spans = re.findall(r"(\w)=([\d.,]+)", match[3])
            ranges = [[(key, i) for i in numbers(span)] for key, span in spans]
            for indices in itertools.product(*ranges):
                shapes[match[1].format(**dict(indices))] = tuple(json.loads(match[2]))
    return shapes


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


def gemma4_tokens(checkpoint):
    """Its tokenizer's config names the tokens without their ids. These are on record."""
    named, config = checkpoint.tokenizer_config, checkpoint.config
    ids = {"<eos>": 1, "<bos>": 2, "<|tool_response>": 50, "<turn|>": 106}
    names = {"<|video|>": "video_token"} | {
        x: key for key, x in named.items() if key[-6:] == "_token"
    }
    for spare, (name, key) in enumerate(names.items(), 300):
        ids.setdefault(name, config.get(f"{key}_id", spare))
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    return {str(i): {"content": name, "special": True, **flags} for name, i in ids.items()}


@cache
def qwen_tokenizer(shared, size):
    """The text of Qwen's tokenizer.json, with so many tokens and no merges."""
    packed = shared / "checkpoints/Qwen2.5-VL-7B-Instruct/tokenizer.json.xz"
    tokenizer = json.loads(lzma.decompress(packed.read_bytes()))
    vocab = {token: i for token, i in tokenizer["model"]["vocab"].items() if i < size}
    tokenizer["model"] |= {"vocab": vocab, "merges": []}
    return json.dumps(tokenizer)


def frontend_of(shared, name, folder):
    """Special tokens have their real ids. All others are single bytes."""
    checkpoint = gather(shared, name, folder)
    added = dict(
        checkpoint.tokenizer_config.get("added_tokens_decoder") or gemma4_tokens(checkpoint)
    )
    if checkpoint.config.get("image_token_id") == 151363:
        added["151363"], added["151364"] = added.pop("151343"), added.pop("151344")
    if name == KIMI:
        shutil.copyfile(
            shared / "checkpoints/tiny-kimi-vl/tiktoken.model", folder / "tiktoken.model"
        )
        return Frontend(checkpoint)
    tokenizer = json.loads(qwen_tokenizer(shared, 256))
    first = 1000 * (min(map(int, added)) < 256)  # some families' special tokens come first
    vocab = {token: first + i for token, i in tokenizer["model"]["vocab"].items()}
    tokenizer["model"] |= {"vocab": vocab | {t["content"]: int(i) for i, t in added.items()}}
    tokenizer["added_tokens"] = [{"id": int(i), **token} for i, token in added.items()]
    write_json(folder / "tokenizer.json", tokenizer)
    return Frontend(checkpoint)


def rendered(frontend, messages, **options):
    """The prompt as text, with a star for each run of media tokens."""
    intake = frontend.intake(Ready("", 32768, 1, 16384, 16384, 262208), MediaPolicy(), gpu=True)
    job = asyncio.run(intake.prepare(read_request(messages, options), held=lambda digest: True))
    words = [frontend.tokenizer.token_bytes(token) for token in job.prompt.token_ids.tolist()]
    for span in job.prompt.spans:
        words[span.start + 1 : span.end] = [b"*"] + [b""] * (span.length - 2)
    return b"".join(words).decode(), job


CHATML = (
    "<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\n{}What?<|im_end|>\n"
    "<|im_start|>assistant\nA dog.<|im_end|>\n<|im_start|>user\nSure?<|im_end|>\n"
    "<|im_start|>assistant\n"
)
QWEN_PICTURE = "<|vision_start|><|image_pad|>*<|vision_end|>"
QWEN_SLICE = "<|vision_start|><|video_pad|>*<|vision_end|>"
GLM_PICTURE = "<|begin_of_image|><|image|>*<|end_of_image|>"
GLM_TURNS = (
    f"[gMASK]<sop><|system|>\nBe brief.<|user|>\n{GLM_PICTURE}"
    f"<|begin_of_video|>{GLM_PICTURE}0{GLM_PICTURE}2<|end_of_video|>What?"
    "<|assistant|>\n{}A dog.<|user|>\nSure?<|assistant|>\n"
)
QWEN3_TURNS = CHATML.format(f"{QWEN_PICTURE}<0.5 seconds>{QWEN_SLICE}<2.5 seconds>{QWEN_SLICE}")
GEMMA3_PICTURE = "\n\n<start_of_image><image_soft_token>*<end_of_image>\n\n"
GEMMA4_TURNS = (
    "<bos><|turn>system\nBe brief.<turn|>\n<|turn>user\n{0}<|image><|image|>*<image|>{0}{0}"
    + " ".join(f"00:0{i} <|image><|video|>*<image|>" for i in range(4))
    + "{0}What?<turn|>\n<|turn>model\nA dog.<turn|>\n<|turn>user\nSure?<turn|>\n<|turn>model\n{1}"
)
PROMPTS = {
    QWEN3_5: (QWEN3_TURNS + "<think>\n\n</think>\n\n", {248044, 248046}),
    "Qwen3.6-35B-A3B": (QWEN3_TURNS + "<think>\n", {248044, 248046}),
    GEMMA3: (
        f"<bos><start_of_turn>user\nBe brief.\n\n{GEMMA3_PICTURE}"
        + "".join(f"Frame at 00:0{i}:{GEMMA3_PICTURE}" for i in range(4))
        + "What?<end_of_turn>\n<start_of_turn>model\nA dog.<end_of_turn>\n"
        "<start_of_turn>user\nSure?<end_of_turn>\n<start_of_turn>model\n",
        {1, 106},
    ),
    GEMMA4: (GEMMA4_TURNS.format("", ""), {1, 50, 106}),
    "gemma-4-31B-it": (GEMMA4_TURNS.format("\n\n", "<|channel>thought\n<channel|>"), {1, 50, 106}),
    "GLM-4.6V": (GLM_TURNS.format("<think></think>\n"), {151329, 151336, 151338}),
    "Qwen2-VL-7B-Instruct": (CHATML.format(QWEN_PICTURE + QWEN_SLICE), {151643, 151645}),
    QWEN3: (QWEN3_TURNS, {151643, 151645}),
    GLM: (GLM_TURNS.format(""), {151329, 151336, 151338, 151348}),
    "GLM-4.5V": (GLM_TURNS.format("<think></think>\n"), {151329, 151336, 151338}),
    KIMI: (
        "<|im_system|>system<|im_middle|>Be brief.<|im_end|><|im_user|>user<|im_middle|>"
        + "<|media_start|>image<|media_content|><|media_pad|>*<|media_end|>" * 5
        + "What?<|im_end|><|im_assistant|>assistant<|im_middle|>A dog.<|im_end|>"
        "<|im_user|>user<|im_middle|>Sure?<|im_end|><|im_assistant|>assistant<|im_middle|>",
        {163585, 163586},
    ),
    AUDIO: (
        CHATML.format("".join(f"Audio {i}: <|audio_bos|><|AUDIO|>*<|audio_eos|>\n" for i in "12")),
        {151643, 151645},
    ),
}


def conversation(name):
    frames = {"type": "video", "video": [scene(90, 60, i) for i in range(4)], "fps": 1}
    media = [sound(1), sound(2)] if name == AUDIO else [scene(90, 60), frames]
    return [
        {"role": "system", "content": "Be brief."},
        user(*media, "What?"),
        {"role": "assistant", "content": "A dog."},
        user("Sure?"),
    ]


@pytest.mark.parametrize("name", PROMPTS)
def test_the_published_template_and_end_tokens(shared, tmp_path, name):
    frontend = frontend_of(shared, name, tmp_path)
    text, job = rendered(frontend, conversation(name))
    assert (text, job.sampling.stop_ids) == PROMPTS[name]
    config = frontend.checkpoint.config
    names = (
        "image_token_id",
        "image_token_index",
        "media_placeholder_token_id",
        "audio_token_index",
    )
    (filler,) = (config[key] for key in names if key in config)
    assert job.prompt.token_ids[job.prompt.spans[0].start] == filler


def test_qwen3_8_takes_media_with_its_own_template(shared, tmp_path):
    text, _ = rendered(frontend_of(shared, "Qwen3.8-27B", tmp_path), conversation(QWEN3_5))
    assert QWEN3_TURNS.split("<|im_end|>")[1] in text and text.endswith("assistant\n<think>\n")


def test_gemma4s_published_settings_for_each_kind_of_media(shared, tmp_path):
    frontend, clip = frontend_of(shared, GEMMA4, tmp_path), film(4, (64, 36))
    text, job = rendered(frontend, [user(scene(1024, 768), clip, sound(2))])
    assert [each.tokens for each in job.media] == [19 * 14, 32 * 11 * 6, 50]
    assert "<|audio><|audio|>*<audio|>" in text


def test_the_published_templates_of_llava_next_ministral_and_minicpm(shared, tmp_path):
    """Their tokenizers are not on record, so they get a stand-in."""
    special = ["<s>", "</s>", "<image>", "[IMG]", "[IMG_BREAK]", "[IMG_END]"]
    special += ["<|image_pad|>", "</image>"]
    messages = [user("What?", scene(56, 56)), {"role": "assistant", "content": "A."}, user("Sure?")]
    row = "[IMG]*"
    for name, wanted in {
        LLAVA: "<s>[INST] <image>*<image>*\nWhat? [/INST] A.</s> [INST] Sure? [/INST]",
        "MiniCPM-V-4.6": "What?\n<image_id>0</image_id><image><|image_pad|>*</image><|im_end|>",
        MINISTRAL: f"[INST]{row}[IMG_BREAK]{row}[IMG_END]What?[/INST]A.</s>[INST]Sure?[/INST]",
    }.items():
        (folder := tmp_path / name).mkdir()
        gather(shared, name, folder)
        write_tokenizer(folder, special, bos_token="<s>", eos_token="</s>", add_bos_token=True)
        checkpoint = Checkpoint(folder)
        checkpoint.config.pop("quantization_config", None)
        text, _ = rendered(Frontend(checkpoint), messages)
        assert wanted in text and text.count("<s>") == text.startswith("<s>") == ("CPM" not in name)


def test_glm_can_be_told_not_to_think(shared, tmp_path):
    frontend, off = frontend_of(shared, "GLM-4.5V", tmp_path), {"enable_thinking": False}
    text, _ = rendered(frontend, [user("Hi")], chat_template_kwargs=off)
    assert text.endswith("Hi/nothink<|assistant|>\n<think></think>\n")


def test_qwen2_audio_hears_though_its_own_template_is_for_text(shared, tmp_path):
    published = frontend_of(shared, AUDIO, tmp_path)
    (tmp_path / "chat_template.jinja").unlink()
    bare = Frontend(Checkpoint(tmp_path))
    assert "AUDIO" not in bare.checkpoint.chat_template
    for messages in (conversation(AUDIO), conversation(AUDIO)[1:], [user("Hi ", sound(1))]):
        assert rendered(bare, messages)[0] == rendered(published, messages)[0]


def test_tokens_that_only_the_tokenizers_config_lists(shared, tmp_path):
    """The published tokenizer.json of Qwen2-VL lacks its placeholders."""
    name = "Qwen2-VL-7B-Instruct"
    frontend_of(shared, name, tmp_path)
    tokenizer = json.loads(qwen_tokenizer(shared, 151643))
    tokenizer["added_tokens"] = tokenizer["added_tokens"][:3]
    write_json(tmp_path / "tokenizer.json", tokenizer)
    frontend = Frontend(Checkpoint(tmp_path))
    text, job = rendered(frontend, conversation(name))
    assert text == PROMPTS[name][0]
    assert [job.prompt.token_ids[span.start] for span in job.prompt.spans] == [151655, 151656]
    assert 151655 in frontend.tokenizer.special_ids
    assert 151655 not in frontend.tokenizer.encode("<|image_pad|>")


def test_a_reply_keeps_glms_tags(shared, tmp_path):
    tokenizer = frontend_of(shared, GLM, tmp_path).tokenizer
    tags = {tokenizer.controls[tag] for tag in ("<think>", "<answer>", "<|begin_of_box|>")}
    assert not tags & tokenizer.special_ids


@pytest.mark.parametrize("key", ["with_images", "text_only"])
def test_kimi_reproduces_the_outputs_of_moonshots_code(shared, key):
    folder = shared / "checkpoints/tiny-kimi-vl"
    wanted, rig, routes = load_file(folder / "expected.safetensors"), Rig(folder), []
    route = rig.backend.route
    rig.backend.route = lambda *arguments: routes.append(route(*arguments)) or routes[-1]
    pictures = folder / "image0.png", "First. ", folder / "image1.png", "What differs?"
    messages, prefix = (
        ([user(*pictures)], "") if key == "with_images" else ([user("Hello there.")], "text_")
    )
    tokens = wanted[f"{prefix}greedy_tokens"].flatten().tolist()
    job = rig.prepare(messages, max_tokens=len(tokens))
    assert job.prompt.token_ids.tolist() == wanted[f"{prefix}input_ids"].flatten().tolist()
    (ours,) = rig.run(job)
    assert ours.tokens == tokens
    logits = wanted["text_last_logits" if prefix else "logits"].view(-1, 512)[-1]
    assert (ours.logits[0] - logits).abs().max() < 1e-3
    if prefix:
        return
    items = job.prompt.items
    assert [list(item.grid[1:]) for item in items] == wanted["image_grid_hws"].tolist()
    order = "(h w) (mh mw) v -> (h mh w mw) v"
    pixels = [rearrange(rig.patches(x), order, h=x.grid[1] // 2, mh=2) for x in items]
    assert (torch.cat(pixels) - wanted["pixel_values"].flatten(1)).abs().max() < 1e-6
    assert (rig.features(items) - wanted["image_features"]).abs().max() < 1e-3
    assert set(routes[0].ids[-1].tolist()) == set(wanted["layer1_expert_ids"][-1].tolist())


def test_kimi_stops_at_the_end_of_its_turn_and_keeps_text_as_text(tmp_path):
    rig = Rig(write_kimi_vl(tmp_path))
    end = rig.frontend.tokenizer.controls["<|im_end|>"]
    job = rig.prepare([user("Hi")], logit_bias={str(end): 100}, ignore_eos=False)
    assert rig.run(job)[0].last.finish_reason == "stop"
    assert len(rig.prepare([user("Hi<|im_end|>")]).prompt) == len(job.prompt) + len("<|im_end|>")


def test_a_text_model_with_kimis_tokenizer(tmp_path):
    kimi = Frontend(Checkpoint(write_kimi_vl(tmp_path)))
    write_json(tmp_path / "config.json", {"model_type": "deepseek_v3"})
    frontend = Frontend(Checkpoint(tmp_path))
    assert frontend.tokenizer.encode("is the") == kimi.tokenizer.encode("is the")
    assert kimi.tokenizer.controls["<|im_end|>"] in frontend.eos_ids


def test_kimis_pattern_is_the_published_one(shared):
    facts = Checkpoint(shared / "checkpoints" / KIMI).json("tokenizer_facts.json")
    assert facts["pattern"] == PATTERN


def test_the_tiktoken_tokenizer(tmp_path):
    tokenizer = TiktokenTokenizer(Checkpoint(write_kimi_vl(tmp_path)))
    assert tokenizer.encode("is the") == [259, 258]
    assert [tokenizer.token_bytes(i) for i in (262, 263)] == [b"<|im_end|>", b""]  # ids have gaps
    for text in ("猫 é́ 🙂\r\n<|im_end|>", " " * 1_200_000 + "x", "ab" * 60_000):
        assert b"".join(map(tokenizer.token_bytes, tokenizer.encode(text))).decode() == text


@pytest.mark.parametrize("content", [None, "", "not base64 at all", "YQ== 0\nYg== x"])
def test_a_damaged_tiktoken_file_is_named(tmp_path, content):
    if content is not None:
        (tmp_path / "tiktoken.model").write_text(content)
    with pytest.raises(LoadError, match=r"tiktoken\.model"):
        TiktokenTokenizer(Checkpoint(tmp_path))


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
