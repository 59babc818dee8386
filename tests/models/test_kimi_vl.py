"""Kimi-VL against the outputs of Moonshot's code, and its tokenizer."""

import pytest
import torch
from einops import rearrange
from safetensors.torch import load_file

from tests.support.checkpoints import write_json
from tests.support.families import write_kimi_vl
from tests.support.pictures import user
from tests.support.published import KIMI
from tests.support.rig import Rig
from vlm.checkpoint import Checkpoint
from vlm.engine.frontend import Frontend
from vlm.errors import LoadError
from vlm.processors.prompt.tiktoken_file import PATTERN, TiktokenTokenizer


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
