"""The prompts and end tokens that publishers' own templates and tokenizer settings give."""

import json
import lzma
import shutil
from functools import cache

import pytest

from tests.support.checkpoints import write_json, write_tokenizer
from tests.support.families import sound
from tests.support.parity import film
from tests.support.pictures import scene, user
from tests.support.published import (
    AUDIO,
    GEMMA3,
    GEMMA4,
    GLM,
    KIMI,
    LLAVA,
    MINISTRAL,
    QWEN3,
    QWEN3_5,
    gather,
    rendered,
)
from vlm.checkpoint import Checkpoint
from vlm.engine.frontend import Frontend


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
