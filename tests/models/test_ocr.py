"""The OCR families against transformers and their published files, and the ban on n-grams."""

import re
import shutil
from functools import cache
from types import SimpleNamespace

import pytest
import torch
import transformers
from einops import rearrange

from tests.support.checkpoints import write_json
from tests.support.ocr import BOS, MARKUP, WRITERS, oracle_and_processor
from tests.support.oracle import hf_greedy, hf_inputs
from tests.support.pictures import page, scene, user
from tests.support.published import listed_tensors
from tests.support.rig import Rig
from vlm import InvalidInput, LoadError
from vlm.checkpoint import Checkpoint
from vlm.engine.reply.answer import Answer
from vlm.inputs import NgramBan
from vlm.models.loading.loader import audit
from vlm.step import Progress

TASK = "<|grounding|>Read <td> this."


@pytest.fixture(scope="module")
def families(tmp_path_factory):
    @cache
    def family(name):
        folder = WRITERS[name](tmp_path_factory.mktemp(name))
        return SimpleNamespace(folder=folder, rig=Rig(folder))

    return family


def our_pixels(name, rig, items):
    """The oracle's inputs, as our towers see them."""
    if name == "glm_ocr":
        return {"pixel_values": torch.cat([*map(rig.patches, items)]).flatten(0, 1)}
    tower = rig.model.encoders["image"].tower
    if name == "paddleocr_vl":
        order = "1 c (h y) (w x) -> (h w) c y x"
        patches = [rearrange(rig.pixels(item), order, y=14, x=14) for item in items]
        return {"pixel_values": torch.cat(patches)}
    cut = [rearrange(tower.pixels(x), "r c y (a x) -> (r a) c y x", x=x.size[1]) for x in items]
    return {
        "pixel_values": torch.cat([x for x in cut if x.shape[-1] == 1024]),
        "pixel_values_local": torch.cat([x for x in cut if x.shape[-1] != 1024]),
    }


@pytest.mark.parametrize("name", [x for x in WRITERS if x != "unlimited_ocr"])
def test_prompt_pixels_and_logits(families, name):
    """DeepSeek gets tiles in two rows, and a picture that needs none. Steps cut through spans."""
    family, pictures = families(name), [page(700, 1040), scene(300, 20)]
    oracle, processor = oracle_and_processor(name, family.folder)
    rig, messages = Rig(family.folder, step_tokens=150), [user(*pictures, TASK)]
    job = rig.prepare(messages)
    if name.startswith("deepseek"):
        text = f"{BOS}<image>\n<image>\n{TASK}"
        inputs = dict(processor(text=[text], images=pictures, return_tensors="pt"))
    else:
        inputs = dict(hf_inputs(processor, messages))
    assert job.prompt.token_ids.tolist() == inputs["input_ids"][0].tolist()
    for key, ours in our_pixels(name, rig, job.prompt.items).items():
        assert (ours - inputs[key]).abs().mean() < 0.005
        inputs[key] = ours  # to keep the resizers' rounding out
    (ours,), (tokens, logits) = rig.run(job), hf_greedy(oracle, inputs, 8)
    assert (ours.logits - logits).abs().max() < 1e-3 and ours.tokens == tokens


@pytest.mark.gpu
@pytest.mark.parametrize("name", WRITERS)
def test_the_gpu_is_as_close_to_float32_as_the_cpus_bfloat16(families, name):
    family, messages = families(name), [user(page(700, 1040), scene(300, 20), TASK)]
    rigs = [
        family.rig,
        Rig(family.folder, dtype="bfloat16"),
        Rig(family.folder, "cuda", "bfloat16"),
    ]
    items = family.rig.prepare(messages).prompt.items
    exact, rounded, ours = (rig.features(items).float().cpu() for rig in rigs)
    assert (ours - exact).norm() < 1.5 * (rounded - exact).norm()
    ban = {"ngram_size": 1, "window_size": 64, "whitelist_token_ids": []}
    (result,) = rigs[2].run(rigs[2].prepare(messages, max_tokens=60, vllm_xargs=ban))
    assert result.logits.isfinite().all() and len(set(result.tokens)) == 60


@pytest.mark.parametrize("name", ["deepseek_ocr", "deepseek_ocr2", "unlimited_ocr"])
def test_tiles_are_chosen_as_transformers_chooses_them(families, name):
    side, most = {"deepseek_ocr": (640, 9), "deepseek_ocr2": (768, 6)}.get(name, (640, 32))
    choose = transformers.models.deepseek_ocr2.image_processing_deepseek_ocr2
    processor = families(name).rig.frontend.processor
    for width in (769, 905, 1224, 1700, 2500, 9000):
        for height in (30, 769, 1224, 1584, 2500):
            picture = SimpleNamespace(size=(width, height), digest=b"", decode=None)
            grid = choose.get_optimal_tiled_canvas((height, width), (side, side), 2, most)
            assert processor.picture(picture, {}).seen.seen_size == tuple(side * x for x in grid)
    assert processor.picture(picture, {"detail": "low"}).seen.seen_size == (1024, 1024)
    assert processor.picture(picture, {"max_pixels": 3 * side**2}).seen.seen_size == (
        3 * side,
        side,
    )


def test_markup_is_kept_in_replies_and_a_pictures_token_stays_text(families):
    rig = families("deepseek_ocr").rig
    tokenizer, job = rig.frontend.tokenizer, rig.prepare([user("<image>")])
    assert tokenizer.controls["<image>"] not in job.prompt.token_ids
    tokens = tokenizer.encode("".join(MARKUP))
    reply = Answer(job, tokenizer).extend([Progress(0, tokens, finish_reason="length")]).reply
    assert (len(tokens), reply.text) == (len(MARKUP), "".join(MARKUP))
    assert job.sampling.ngram_ban == NgramBan(30, 90, tuple(tokens[-2:]))
    assert not rig.prepare([user("Hi")], vllm_xargs={"ngram_size": 0}).sampling.ngram_ban
    with pytest.raises(InvalidInput, match="over window_size"):
        rig.prepare([user("Hi")], vllm_xargs={"window_size": 9})


@pytest.mark.parametrize(
    "options", [{"overlap": True}, {"draft": "ngram"}, {"max_running": 2}], ids=str
)
def test_the_ban_is_what_brute_force_gives(families, options):
    """A bias leaves six likely tokens, so that n-grams would repeat all the time."""
    rig, bias = Rig(families("deepseek_ocr").folder, **options), dict.fromkeys(range(6), 30)
    rules = [(2, 9, [3]), (3, 40, []), (1, 3, []), (0, 9, [])]
    keys = "ngram_size", "window_size", "whitelist_token_ids"
    bans = [dict(zip(keys, rule, strict=True)) for rule in rules]
    jobs = [rig.prepare([user("Hi")], max_tokens=50, logit_bias=bias, vllm_xargs=x) for x in bans]
    for (size, window, spared), result in zip(rules, rig.run(*jobs), strict=True):
        changed = 0
        for end, scores in enumerate(result.logits):
            scores[:6] += 30
            free, seen = scores.argmax(), result.tokens[max(0, end - window) : end]
            for i in range(len(seen) - size + 1) if size else ():
                *start, last = seen[i : i + size]
                if start == seen[len(seen) - size + 1 :] and last not in spared:
                    scores[last] = -torch.inf
            assert result.tokens[end] == scores.argmax()
            changed += free != scores.argmax()
        assert bool(changed) == bool(size)


@pytest.mark.parametrize(
    "name", ["DeepSeek-OCR", "DeepSeek-OCR-2", "Unlimited-OCR", "GLM-OCR", "PaddleOCR-VL-1.5"]
)
def test_a_recipe_takes_exactly_the_published_tensors(shared, name):
    shapes = listed_tensors(folder := shared / "checkpoints" / name)
    unused = r"model\.embeddings\.patch_embedding.*1024|layers\.16\..*GLM|(packing_|model\.head\.)"
    taken = [
        torch.Size(shape).numel()
        for key, shape in shapes.items()
        if not re.search(unused, f"{key} {shape} {name}")
    ]
    assert audit(Checkpoint(folder), shapes) == sum(taken)


def test_deepseek_vl2_is_refused_by_name(families, tmp_path):
    folder = shutil.copytree(families("deepseek_ocr").folder, tmp_path / "vl2")
    config = Checkpoint(folder).config | {"architectures": ["DeepseekVLV2ForCausalLM"]}
    write_json(folder / "config.json", config)
    with pytest.raises(LoadError, match="DeepseekVLV2ForCausalLM is not one of"):
        Rig(folder)
