"""Every layout of ranks gives one rank's greedy tokens, whatever befalls the requests."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.engine.adapted import write_adapter
from tests.support.adapters import tune
from tests.support.backbones import write_backbone
from tests.support.checkpoints import write_qwen2_5_vl
from tests.support.drafts import add_nextn, narrow, write_eagle
from tests.support.families import WRITERS
from tests.support.pictures import scene, user
from tests.support.quantized import quantize
from tests.support.ranks import (
    GREEDY,
    answers,
    assert_answers,
    assert_gone,
    assert_same,
    decodes_are_padded,
    forking,
    link_of,
    meeting_hangs,
    processes_of,
    start,
    tall_pictures_do_not_fit,
)
from tests.support.rig import Rig
from tests.support.server import eventually
from vlm import EngineError, LoadError
from vlm.engine.transport.link import Link

PIPELINE, TENSOR, DATA = ({f"{x}_parallel": 2} for x in ("pipeline", "tensor", "data"))
EXPERTS = {"expert_parallel": True}
LAYOUTS = {
    "pipeline": PIPELINE,
    "tensor x pipeline": TENSOR | PIPELINE | {"fuse_all_reduce": True},
    "data": DATA,
    "experts": TENSOR | EXPERTS,
    "data x experts": DATA | EXPERTS,
    "data x experts x pipeline": DATA | EXPERTS | PIPELINE | {"overlap_experts": True},
    "data x experts x tensor": DATA | EXPERTS | TENSOR | {"overlap_experts": True},
}
DENSE, LATENT, HYBRID = "qwen3_vl", "kimi_vl", "qwen3_5_moe"
CASES = [(name, layout) for name in (LATENT, HYBRID) for layout in list(LAYOUTS)[:5]]
CASES += [(DENSE, layout) for layout in list(LAYOUTS)[:3]]
CASES += [(LATENT, "data x experts x pipeline"), (HYBRID, "data x experts x tensor")]

TIGHT = {"page_size": 4, "kv_tokens": 104, "step_tokens": 36, "feature_tokens": 64}
REQUESTS = [
    ([user(scene(200, 150, 1), "What is this?")], {}),
    ([user(scene(90, 130, 2), scene(60, 60, 3), "And these?")], {}),
    ([user("Count")], {"repetition_penalty": 1.3, "prompt_logprobs": 0}),
    # Their picture takes these to one group. They can start together, but not all end in its pool.
    *(([user(scene(112, 112, 4), text)], {"max_tokens": 24}) for text in "ABCD"),
]
TEXTS = [([user("The quick brown fox")], {}), ([user("The lazy dog " * 6)], {})]


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """By family: its folder, and one rank's answers to REQUESTS."""

    @cache
    def make(name):
        folder = WRITERS[name](tmp_path_factory.mktemp(name))
        return folder, answers(Rig(folder), REQUESTS)

    return make


@pytest.mark.parametrize(("name", "layout"), CASES)
def test_one_ranks_tokens_under_chunking_preemption_and_aborts(tiny, name, layout):
    folder, expected = tiny(name)

    def abandon(seed):
        stream = model.stream([user(scene(60, 90, seed), "?")], max_tokens=60, ignore_eos=True)
        next(stream)
        stream.close()

    first = None if name == DENSE else decodes_are_padded
    with start(folder, TIGHT, first, **LAYOUTS[layout]) as model, ThreadPoolExecutor(2) as threads:
        abandoned = threads.map(abandon, (7, 8))
        link = link_of(model)
        for _ in range(5):  # on a busy machine, they may have come too far apart
            assert_answers(model, REQUESTS, expected)
            if link.gauges.preemptions:
                break
        list(abandoned)
        assert eventually(lambda: not (link.gauges.running or link.gauges.pages_used))
        assert link.gauges.preemptions and not link.gauges.feature_tokens_used


def test_follow_ups_go_to_the_group_that_has_their_prefix(tiny):
    folder, _ = tiny(LATENT)
    chats = [[user(scene(140, 140, seed), "What is this?")] for seed in range(4)]
    with start(folder, **DATA, **EXPERTS) as model:
        firsts = [model.chat(chat, max_tokens=2) for chat in chats]  # each wakes the idle group
        assert [len(link._held) for link in link_of(model).leaders] == [2, 2]
        for chat, first in zip(chats[::-1], firsts[::-1], strict=True):
            later = [*chat, {"role": "assistant", "content": "A scene."}, user("Sure?")]
            assert (
                model.chat(later, max_tokens=2).usage.cached_tokens > first.usage.prompt_tokens - 16
            )


def test_three_stages_with_an_adapter_a_tied_head_and_ngram_drafts(tmp_path):
    folder = write_qwen2_5_vl(tmp_path / "model", num_hidden_layers=4, tie_word_embeddings=True)
    adapter = write_adapter(tmp_path / "tuned", narrow(folder))
    requests = [
        *REQUESTS[:3],
        *((asked, {"model": "tuned", "max_tokens": 24}) for asked, _ in REQUESTS[:3]),
    ]
    options = {"lora": {"tuned": adapter}, "draft_model": "ngram", "pipeline_parallel": 3}
    with start(folder, {"least_accepted": 0, "step_tokens": 24}, **options) as model:
        assert_same(model, Rig(folder, adapters=[adapter]), requests)
        assert link_of(model).gauges.accepted


def test_stages_with_windows_shared_keys_and_per_layer_inputs(tmp_path):
    folder = write_backbone(tmp_path, "gemma4_text")
    with start(folder, {"step_tokens": 8}, **PIPELINE) as model:
        assert_same(model, Rig(folder), TEXTS, max_tokens=30)


def test_shared_experts_with_an_adapter_and_a_draft_layer_of_experts(tmp_path):
    folder = narrow(write_backbone(tmp_path / "model", "deepseek_v3"))
    base = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    targets = ["experts.gate_up_proj", "experts.down_proj"]
    adapter = tune(tmp_path / "a", base, target_modules=[], target_parameters=targets)
    add_nextn(folder)
    requests = TEXTS + [(asked, {"model": "a"}) for asked, _ in TEXTS[:1]]
    options = {"lora": {"a": adapter.folder}, "draft_model": "nextn", "data_parallel": 3}
    with start(folder, **options, **EXPERTS) as model:
        assert_same(model, Rig(folder, adapters=[adapter.folder]), requests, max_tokens=24)
        assert link_of(model).gauges.accepted


@pytest.mark.parametrize(("name", "scheme"), [("kimi_vl", "awq"), ("qwen3_vl_moe", "block")])
def test_quantized_experts_stored_one_by_one_or_fused(tmp_path, name, scheme):
    (tmp_path / "plain").mkdir()
    folder = quantize(WRITERS[name](tmp_path / "plain"), scheme)
    with start(folder, **DATA, **EXPERTS, **PIPELINE) as model:
        assert_same(model, Rig(folder), REQUESTS[:2], max_tokens=4)


def test_fused_sums_under_a_draft_head_that_reads_the_stream(tmp_path):
    folder = narrow(write_qwen2_5_vl(tmp_path / "model", num_hidden_layers=4))
    head, drafts = write_eagle(tmp_path / "head", 96), []
    for fused in (False, True):
        with start(folder, **TENSOR, draft_model=head, fuse_all_reduce=fused) as model:
            reply = model.chat(TEXTS[0][0], **GREEDY | {"max_tokens": 30})
            drafts.append((reply.token_ids, link_of(model).gauges.accepted))
    assert drafts[0] == drafts[1] and drafts[0][1]


@pytest.mark.parametrize("layout", ["experts", "tensor x pipeline", "data x experts"])
def test_an_encoder_out_of_memory_fails_one_request(tiny, layout):
    folder, expected = tiny(LATENT)
    heavy = [user(scene(60, 60, 5), scene(60, 300, 6), "Too much")]
    with start(folder, TIGHT, tall_pictures_do_not_fit, **LAYOUTS[layout]) as model:
        with ThreadPoolExecutor(3) as threads:
            failing = [threads.submit(model.chat, heavy, **GREEDY) for _ in range(3)]
            assert_answers(model, REQUESTS[:3], expected[:3])
        for each in failing:
            with pytest.raises(EngineError, match="ran out of memory; try again, or send less"):
                each.result()
        assert not model._model._engine.stats.restarts and not link_of(model).failure


@pytest.mark.parametrize(
    ("layout", "victim", "fate", "cause"),
    [
        ("pipeline", 1, signal.SIGKILL, "rank 1 was killed"),
        ("data x experts", 1, signal.SIGSTOP, "the ranks finished no step for 300 seconds"),
    ],
)
def test_a_lost_or_hung_rank_fails_requests_and_the_model_restarts(
    tiny, monkeypatch, layout, victim, fate, cause
):
    (folder, expected), silence = tiny(LATENT), Link.silence.fget
    with start(folder, **LAYOUTS[layout]) as model:
        processes = processes_of(model)
        stream = model.stream([user("Go on")], max_tokens=4000, ignore_eos=True)
        next(stream)
        os.kill(processes[victim].pid, fate)
        if fate == signal.SIGSTOP:  # seconds then count as minutes
            monkeypatch.setattr(Link, "silence", property(lambda link: 100 * silence(link)))
        with pytest.raises(EngineError, match=cause):
            list(stream)
        assert_gone(processes)
        monkeypatch.undo()
        with forking():
            assert_answers(model, REQUESTS[:1], expected[:1])


def test_ranks_that_cannot_meet_say_so(tiny):
    with pytest.raises(LoadError, match=r"could not reach each other in 0\.5 seconds"):
        start(tiny(LATENT)[0], {"hung_seconds": 0.5}, meeting_hangs, **PIPELINE)


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        (DENSE, TENSOR | EXPERTS, "expert_parallel needs a mixture of experts"),
        (DENSE, {"pipeline_parallel": 3}, "4 layers allow at most 2; layers stay with"),
        (LATENT, PIPELINE | {"draft_model": "nextn"}, "does not combine with a draft head"),
        (LATENT, PIPELINE | EXPERTS, "one of those must be above 1"),
        (LATENT, TENSOR | EXPERTS | {"overlap_experts": True}, "data_parallel above 1"),
        (LATENT, DATA | {"fuse_all_reduce": True}, "needs tensor_parallel above 1"),
        (LATENT, {"ray": "head"}, "auto or the head's HOST:PORT"),
    ],
)
def test_what_cannot_work_is_refused_by_name(tiny, name, options, cause):
    with pytest.raises(LoadError, match=cause):
        start(tiny(name)[0], **options)
