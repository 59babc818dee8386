"""Unlimited-OCR, whose tokens see the whole prompt and only the latest part of the reply."""

import shutil

import numpy as np
import pytest
import torch
from msgspec.structs import replace

from tests.models.test_ocr import our_pixels
from tests.support.checkpoints import write_json
from tests.support.ocr import BOS, REPLY_WINDOW, oracle_and_processor, write_unlimited_ocr
from tests.support.oracle import hf_greedy
from tests.support.pictures import page, scene, user
from tests.support.rig import Rig
from vlm import LoadError
from vlm.checkpoint import Checkpoint
from vlm.config import EngineConfig
from vlm.inputs import NgramBan, Prompt, Request
from vlm.runtime.examiner import predict
from vlm.wire import Load

TASK = "document parsing."
TEXTS = ["The quick brown fox", "The lazy dog, 0123456789 times", "ab ab ab ab", "The quick brown"]
# With three likely tokens and a penalty, drafts are often right and often wrong.
FEW = {"logit_bias": dict.fromkeys([70, 71, 200], 50), "frequency_penalty": 1.0, "max_tokens": 30}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_unlimited_ocr(tmp_path_factory.mktemp("unlimited"))


@pytest.fixture(scope="module")
def rig(folder):
    return Rig(folder, step_tokens=150, page_size=2)


def jobs(rig):
    return [rig.prepare([user(text)], **FEW) for text in TEXTS]


@pytest.fixture(scope="module")
def alone(folder):
    rig = Rig(folder, kv_tokens=256, page_size=64)  # no page fills, so none is shared
    return [rig.run(job)[0] for job in jobs(rig)]


def assert_same(results, alone):
    for result, wanted in zip(results, alone, strict=True):
        assert result.tokens == wanted.tokens
        assert torch.allclose(result.logits, wanted.logits, atol=1e-3)


def with_window(folder, copy, window):
    shutil.copytree(folder, copy, dirs_exist_ok=True)
    write_json(copy / "config.json", Checkpoint(folder).config | {"sliding_window": window})
    return copy


def test_prompt_pixels_and_logits_past_the_window(folder, rig):
    oracle, processor = oracle_and_processor("unlimited_ocr", folder)
    picture = page(660, 330)
    job = rig.prepare([user(picture, TASK)], max_tokens=4 * REPLY_WINDOW)
    inputs = dict(processor(text=[f"{BOS}<image>{TASK}"], images=[picture], return_tensors="pt"))
    assert job.prompt.token_ids.tolist() == inputs["input_ids"][0].tolist()
    for key, ours in our_pixels("unlimited_ocr", rig, job.prompt.items).items():
        assert (ours - inputs[key]).abs().mean() < 0.005
        inputs[key] = ours  # to keep the resizers' rounding out
    (ours,), (tokens, logits) = rig.run(job), hf_greedy(oracle, inputs, 4 * REPLY_WINDOW)
    assert (ours.logits - logits).abs().max() < 1e-3 and ours.tokens == tokens


def test_a_window_that_is_one_longer_shows_from_where_they_part(folder, alone, tmp_path):
    rig = Rig(with_window(folder, tmp_path, REPLY_WINDOW + 1), kv_tokens=256)
    errors = (rig.run(jobs(rig)[0])[0].logits - alone[0].logits).abs().amax(1)
    assert errors[: REPLY_WINDOW + 1].max() < 1e-3 and errors[REPLY_WINDOW + 1] > 0.01
    with pytest.raises(LoadError, match="sliding_window is None"):
        Rig(with_window(folder, tmp_path, None))


@pytest.mark.parametrize("draft", [None, "ngram"])
@pytest.mark.parametrize("graphs", [[], [2, 32]], ids=["eager", "graphs"])
def test_chunks_preemption_and_drafts(folder, alone, monkeypatch, draft, graphs):
    monkeypatch.setattr("vlm.backends.Backend.graph_sizes", lambda self, most: graphs)
    sizes = {"page_size": 2, "step_tokens": 9, "kv_tokens": 70, "least_accepted": 0}
    rig = Rig(folder, overlap=True, draft=draft, max_running=4, **sizes)
    assert_same(rig.run(*jobs(rig)), alone)
    chunks = [chunk for plan in rig.plans for chunk in plan.prefills]
    assert any(chunk.end > chunk.prompt_length + 2 * REPLY_WINDOW for chunk in chunks)
    assert not draft or 0 < rig.scheduler.accepted < rig.scheduler.drafted


def test_a_reply_serves_as_a_prefix_only_as_far_as_its_window(folder, alone):
    def reply_as_prompt(rig):
        job = jobs(rig)[0]
        ids = np.append(job.prompt.token_ids, alone[0].tokens)
        prompt = Prompt(ids, ids, np.tile(np.arange(len(ids)), (3, 1)))
        rig.scheduler.add(Request(99, prompt, replace(job.sampling, max_tokens=2)))
        rig.run()
        return rig.result(99)

    cold, warm = (Rig(folder, max_running=1, page_size=1, kv_tokens=256) for _ in range(2))
    warm.run(job := jobs(warm)[0])
    result = reply_as_prompt(warm)
    assert result.last.cached_tokens == len(job.prompt) + REPLY_WINDOW
    assert_same([result], [reply_as_prompt(cold)])

    # Nor does that prompt serve a reply that was preempted.
    request = cold.add(job)
    while len(cold.progress[request]) < 20:
        cold.turn()
    cold.scheduler.add(Request(98, job.prompt, replace(job.sampling, max_tokens=1), priority=-1))
    cold.run()
    assert cold.scheduler.preemptions
    assert_same([cold.result(request)], alone[:1])


@pytest.mark.gpu
@pytest.mark.parametrize("draft", [None, "ngram"])
def test_on_the_gpu_in_graphs_with_preemption(folder, draft):
    """The replies are forced. A window that is one off would give errors of 0.08 and more."""
    forced = {"logit_bias": {70: 100}, "max_tokens": 30}
    sizes = {"max_running": 4, "kv_tokens": 112, "least_accepted": 0}
    rigs = Rig(folder, kv_tokens=256), Rig(folder, "cuda", "bfloat16", draft=draft, **sizes)
    exact, ours = (rig.run(*(rig.prepare([user(x)], **forced) for x in TEXTS)) for rig in rigs)
    for mine, theirs in zip(ours, exact, strict=True):
        errors = (mine.logits - theirs.logits).norm(dim=1) / theirs.logits.norm(dim=1)
        assert errors.median() < 0.04  # rounding can tip the choice of an expert
    assert rigs[1].scheduler.preemptions and (not draft or rigs[1].scheduler.accepted)


def test_its_makers_requests(rig):
    picture, tokenizer = scene(700, 900), rig.frontend.tokenizer
    plain, marked = (rig.prepare([user(text, picture)]) for text in (TASK, f"<image>{TASK}"))
    assert marked.prompt.token_ids.tolist() == plain.prompt.token_ids.tolist()
    assert plain.sampling.ngram_ban == NgramBan(35, 128)
    assert rig.frontend.chat_format.pages.prompt == TASK
    pages = rig.prepare([user(picture, scene(700, 900, 1), "<image>Multi page parsing.")])
    assert [each.seen_size for each in pages.media] == [(1024, 1024)] * 2
    ending = tokenizer.encode("Multi page parsing.")
    assert pages.prompt.token_ids[1 + 2 * 273 :].tolist() == ending
    assert rig.prepare([user("<image>")]).prompt.token_ids[1:].tolist() == tokenizer.encode(
        "<image>"
    )


def test_the_doctor_plans_the_published_config(shared):
    fit = predict(EngineConfig(), Load(str(shared / "checkpoints/Unlimited-OCR"), []), 24 << 30)
    assert (round(fit.weights_bytes / 1e8), fit.context, fit.window) == (67, 32768, 0)
