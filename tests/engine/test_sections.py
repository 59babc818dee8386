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
from vlm.engine.transport.link import Link
from vlm.processors.media import video

OPTIONS = {"max_tokens": 4, "temperature": 0, "logprobs": True}


def clip(seed):
    frames = np.stack([np.asarray(scene(112, 84, seed + i)) for i in range(12)])
    return [user({"type": "video", "video": frames}, "What happens?")]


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
