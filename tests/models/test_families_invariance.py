"""Each kind of cache gives the same output with media, however the work is scheduled."""

import pytest
import torch

from tests.support import families, remote_code
from tests.support.pictures import scene, user
from tests.support.rig import Rig

# Windows with two-way spans in all layers, or sliding ones; shared keys; recurrent state; chunks
NAMES = ["gemma3", "gemma4_31b", "gemma4_e", "qwen3_5", "llama4"]
NAMES += ["phi4mm", "minicpm_o", "nvila"]  # built-in adapters; spans of few tokens; unequal items
WRITERS = families.WRITERS | remote_code.WRITERS
CAT, DOG = scene(200, 150, 1), scene(150, 200, 2)
ANSWER = {"role": "assistant", "content": "A dog."}
CONVERSATIONS = [
    [user(CAT, "What is this?")],
    [user("Look: ", DOG)],
    [user(CAT, "Describe the first.", DOG)],
    [user(CAT, "What is this?"), ANSWER, user("The quick brown fox, the quick brown")],
]


def jobs(rig):
    """With three likely tokens and a penalty, drafts are often right and often wrong."""
    few = {"logit_bias": dict.fromkeys(["70", "71", "200"], 50), "frequency_penalty": 1.0}
    return [rig.prepare(x, max_tokens=24, max_pixels=20 * 48**2, **few) for x in CONVERSATIONS]


@pytest.fixture(scope="module", params=NAMES)
def case(request, tmp_path_factory):
    """A family's folder, and each request's result on an engine of its own."""
    folder = WRITERS[request.param](tmp_path_factory.mktemp(request.param))
    rigs = (Rig(folder, kv_tokens=256) for _ in CONVERSATIONS)
    return folder, [rig.run(jobs(rig)[i])[0] for i, rig in enumerate(rigs)]


def assert_same(results, alone):
    for result, wanted in zip(results, alone, strict=True):
        assert result.tokens == wanted.tokens
        assert torch.allclose(result.logits, wanted.logits, atol=1e-3)


def test_chunks_batch_mates_and_a_warm_cache(case):
    folder, alone = case
    rig = Rig(folder, overlap=True, step_tokens=7, page_size=4, kv_tokens=1024)
    assert_same(rig.run(*jobs(rig)), alone)
    assert_same(again := rig.run(*jobs(rig)), alone)
    for result, job in zip(again, jobs(rig), strict=True):
        assert result.last.cached_tokens > job.prompt.spans[-1].end - 4


def test_a_second_question_recomputes_no_picture(case):
    folder, alone = case
    rig = Rig(folder, page_size=1, kv_tokens=1024)
    results = [rig.run(job)[0] for job in jobs(rig)]
    assert_same(results, alone)
    picture = jobs(rig)[0].prompt.spans[0]
    assert min(results[i].last.cached_tokens for i in (2, 3)) >= picture.end


def test_preemption(case):
    folder, alone = case
    longest = max(len(job.prompt) for job in jobs(Rig(folder, kv_tokens=256)))
    rig = Rig(folder, overlap=True, page_size=2, kv_tokens=longest + 30)
    assert_same(rig.run(*jobs(rig)), alone)
    assert rig.scheduler.preemptions


def test_ngram_drafts(case):
    folder, alone = case
    rig = Rig(folder, draft="ngram", page_size=4, kv_tokens=1024, least_accepted=0)
    assert_same(rig.run(*jobs(rig)), alone)
    assert rig.scheduler.accepted < rig.scheduler.drafted
