"""A long video is cut into sections, and the first are prefilled while the rest are decoded."""

import threading
from dataclasses import replace

import numpy as np
import pytest
from msgspec import structs

from tests.support.families import WRITERS
from tests.support.pictures import scene, user
from tests.support.rig import Rig
from vlm import InvalidInput
from vlm.engine.request import sections
from vlm.engine.request.sections import Sections, leading
from vlm.engine.transport import link
from vlm.engine.transport.ahead import Ahead
from vlm.engine.transport.link import Link
from vlm.processors.media import video

OPTIONS = {"max_tokens": 4, "temperature": 0, "logprobs": True}
RESIZED = video.resized


def frames(seed, count=12):
    stack = np.stack([np.asarray(scene(112, 84, seed + i)) for i in range(count)])
    return {"type": "video", "video": stack}


def clip(seed):
    return [user(frames(seed), "What happens?")]


@pytest.fixture
def short(monkeypatch):
    monkeypatch.setattr(sections, "_TOKENS", 24)


@pytest.fixture
def sent(monkeypatch, short):
    """The requests that the worker gets. Decoding waits at its sixth frame for the first."""
    requests, submit, resized, count = [], Link.submit, video.resized, iter(range(10**6))
    started = threading.Event()

    def noted(link, request, mailbox):
        requests.append(request)
        started.set()
        return submit(link, request, mailbox)

    def slow(*given):
        if next(count) == 5:
            started.wait(30)
        return resized(*given)

    monkeypatch.setattr(Link, "submit", noted)
    monkeypatch.setattr(video, "resized", slow)
    return requests


def test_the_start_runs_ahead_and_the_reply_is_the_same(qwen, sent, monkeypatch):
    reply = qwen.chat(clip(100), **OPTIONS)
    first, whole = sent[0].prompt, sent[-1].prompt
    assert (len(first.items), len(whole.items)) == (1, 3) and len(first) < len(whole)
    assert reply.usage.cached_tokens < first.spans[0].end - 16  # its own work is no cache hit

    sent.clear()
    again = qwen.chat(clip(100), **OPTIONS)
    assert [item.data for request in sent for item in request.prompt.items] == [None] * 3
    assert again.usage.cached_tokens > len(first)

    monkeypatch.setattr(sections, "_TOKENS", 2048)
    plain = qwen.chat(clip(100), cache_salt="apart", **OPTIONS)
    assert len(sent[-1].prompt.items) == 1 and plain.token_ids == reply.token_ids
    logprobs = [[each.logprob for each in x.logprobs] for x in (reply, plain)]
    assert logprobs[0] == pytest.approx(logprobs[1], abs=1e-4)


@pytest.mark.parametrize("pictures", [0, 1])
def test_a_short_video_before_a_long_one_goes_only_whole(qwen, short, monkeypatch, pictures):
    requests, submit, started = [], Link.submit, threading.Event()

    def noted(link, request, mailbox):
        requests.append(request)
        started.set()
        return submit(link, request, mailbox)

    def slow(image, *rest):
        for seed, seconds in {302: 0.2, 321: 30}.items():
            if np.array_equal(image, scene(112, 84, seed)):
                started.wait(seconds)
        return RESIZED(image, *rest)

    monkeypatch.setattr(Link, "submit", noted)
    monkeypatch.setattr(video, "resized", slow)
    messages = [user(*[scene(56, 56)] * pictures, frames(300, 4), frames(310), "What happens?")]
    reply = qwen.chat(messages, cache_salt=f"before {pictures}", **OPTIONS)
    videos = [x for each in requests for x in each.prompt.items if x.modality == "video"]
    assert len(requests) > 1 and all(len(x.data) == len(x.times) for x in videos)
    assert reply.token_ids == qwen.chat(messages, **OPTIONS).token_ids


def test_hits_are_counted_when_only_the_frames_were_dropped(qwen, short, monkeypatch, request):
    monkeypatch.setattr(link, "_HELD_ITEMS", 0)
    qwen.chat(clip(400), **OPTIONS)
    sent = request.getfixturevalue("sent")
    cached = qwen.chat(clip(400), **OPTIONS).usage.cached_tokens
    assert len(sent) > 1 and cached > len(sent[0].prompt)


def test_an_embeddings_own_start_is_no_cache_hit(qwen, sent):
    before = qwen._model._engine.stats.tokens["cached"]
    qwen.embed([clip(500)], cache_salt="new")
    assert len(sent) > 1 and qwen._model._engine.stats.tokens["cached"] == before


def test_nothing_runs_ahead_of_a_prompt_that_is_scored(qwen, short, monkeypatch):
    """Such a prompt takes no prefix hit."""
    offers = []
    monkeypatch.setattr(Ahead, "offer", lambda _, prompt: offers.append(prompt))
    assert qwen.chat(clip(600), prompt_logprobs=0, **OPTIONS).token_ids and not offers


def test_no_section_has_the_digest_of_its_video_pruned(qwen, short, monkeypatch):
    """Twelve tokens are kept, and a section begins at slice twelve."""
    messages = [user(frames(700, 28), "What happens?")]
    options = OPTIONS | {"do_sample_frames": False}
    qwen.chat(messages, **options)
    pruned = [
        qwen.chat(messages, video_pruning_rate=0.99, **options, **salt).logprobs[0].logprob
        for salt in ({}, {"cache_salt": "apart"})
    ]
    assert pruned[0] == pytest.approx(pruned[1], abs=1e-4)


def test_damage_in_a_later_section_is_still_the_callers_error(qwen, sent, monkeypatch):
    resized, count = video.resized, iter(range(10**6))

    def failing(*given):
        if next(count) == 9:
            raise InvalidInput("the video is damaged")
        return resized(*given)

    monkeypatch.setattr(video, "resized", failing)
    with pytest.raises(InvalidInput, match="damaged"):
        qwen.chat(clip(200), **OPTIONS)
    assert sent and qwen.chat(clip(200), **OPTIONS).token_ids


@pytest.mark.parametrize("family", ["qwen3_5", "gemma3"])
def test_sections_give_the_same_logits(tmp_path, monkeypatch, family):
    """These have a span for each slice: one with recurrent state, and one with two-way spans."""
    monkeypatch.setattr(sections, "_TOKENS", 1)
    rig = Rig(WRITERS[family](tmp_path))
    job = rig.prepare(clip(0), max_tokens=2, nframes=4)
    (item,) = job.prompt.items
    cut = Sections(job.prompt, [item.digest])
    half = structs.replace(item, data=item.data[:2])
    start = leading(cut.prompt({item.digest: half}), lambda _: False)
    assert start.spans[0].end <= len(start) < job.prompt.spans[-1].start
    (whole,) = rig.run(job)
    apart = cut.prompt({})
    apart.keys[0] = -7  # no prefix hit
    (ours,) = rig.run(replace(job, prompt=apart))
    assert len(apart.items) > 1 and (ours.logits - whole.logits).abs().max() < 1e-4
