"""The parts of parallel serving that need no second process: stages, routing and checks."""

import itertools
import random

import numpy as np
import pytest
import torch
from torch import Tensor

from tests.support.families import WRITERS
from vlm.backends import Backend
from vlm.backends.cuda import flashinfer_sum
from vlm.backends.group import ALONE
from vlm.backends.mesh import Mesh
from vlm.checkpoint import Checkpoint
from vlm.engine.transport.routing import Router
from vlm.inputs import Prompt, Span
from vlm.layout import Layout
from vlm.models.loading.loader import build, outline
from vlm.models.loading.sources import StoredTensors
from vlm.models.loading.stages import Parts, contents

CPU = torch.device("cpu")


def test_a_stage_is_on_consecutive_ranks_and_leaders_are_on_the_last():
    layout = Layout(tensor=2, pipeline=3, data=4)
    places = [layout.place_of(rank) for rank in range(24)]
    assert [*map(layout.rank_at, places)] == [*range(24)]
    assert [place.stage for place in places] == [2] * 8 + [1] * 8 + [0] * 8
    assert layout.leaders == [0, 2, 4, 6]


@pytest.mark.parametrize("seed", range(20))
def test_no_other_cuts_make_the_fullest_stage_smaller(seed):
    rng = random.Random(seed)
    layers, cuts = [rng.choice([1, 9, 10]) for _ in range(10)], sorted(rng.sample(range(1, 10), 6))
    parts = Parts(rng.randrange(30), tuple(layers), rng.randrange(15), False, tuple(cuts))
    stages = parts.split(count := rng.randint(2, 5))
    assert [index for stage in stages for index in stage] == [*range(10)] and len(stages) == count
    assert {stage.start for stage in stages[1:]} <= {*cuts}
    assert max(map(parts.on, stages)) == min(
        max(parts.on(range(*ends)) for ends in itertools.pairwise([0, *chosen, 10]))
        for chosen in itertools.combinations(cuts, count - 1)
    )


def test_a_stage_holds_what_was_counted_for_it_and_no_more(tmp_path):
    checkpoint = Checkpoint(WRITERS["qwen3_vl_moe"](tmp_path))
    whole, count = outline(checkpoint, None)
    parts = Parts.of(whole, count, None)
    assert parts.cuts == (3,) and parts.on(range(4)) == count  # three layers get deepstack features
    backend = Backend(CPU, torch.float32)
    backend.mesh = Mesh(layers=range(3, 4))
    model = build(checkpoint, StoredTensors(checkpoint), backend)
    held = sum(x.numel() for x in contents(model) if isinstance(x, Tensor) and not x.is_meta)
    assert held == pytest.approx(parts.on(range(3, 4)), rel=0.01) and not model.encoders
    assert [*model.decoder.cached_layers] == [3]


def prompt(*keys, picture=None):
    keys = np.array([key for run in keys for key in run])
    spans = (Span(picture[0], picture[1], 0, 0),) if picture else ()
    return Prompt(keys, keys, np.zeros((3, len(keys))), spans=spans)


def test_follow_ups_stay_with_their_group_unless_it_is_much_busier():
    router, system = Router(3, 10_000, slack=8), [1] * 40
    chats = [[system, [i] * 30] for i in (2, 3, 4)]
    groups = [
        router.choose(prompt(*chat), loads)
        for chat, loads in zip(chats, np.tri(3, k=-1), strict=True)
    ]
    assert groups == [0, 1, 2]  # a system prompt does not hold them together
    assert router.choose(prompt(*chats[1], [5] * 500), [0, 8, 0]) == 1
    assert router.choose(prompt(*chats[2], [5] * 500), [1, 0, 9]) == 1


def test_another_question_about_a_picture_is_a_follow_up_until_it_is_forgotten():
    router = Router(2, 256, slack=8)

    def ask(question, loads):
        return router.choose(prompt([1] * 5, [-7] * 50, [question] * 40, picture=(5, 50)), loads)

    assert [ask(2, [1, 0]), ask(3, [0, 5]), ask(4, [0, 5])] == [1, 1, 1]
    assert router.choose(prompt([9] * 300), [5, 0]) == 1
    assert ask(5, [0, 5]) == 0


@pytest.mark.parametrize("flaw", [None, "wrong", "not a number", "missing"])
def test_the_fused_all_reduce_is_used_only_if_it_agrees(monkeypatch, caplog, flaw):
    def plain(x, residual, weight, eps):
        return Backend(CPU, torch.float32).sum_norm(x, residual, weight, None, eps)

    def fused(x, *rest):
        normed, total = plain(x, *rest)
        if len(x) > 100:
            total[-20:] *= {"wrong": 0, "not a number": torch.nan}.get(flaw, 1)
        return normed, total

    def compile_it():
        if flaw == "missing":
            raise ImportError("no nvcc")

    monkeypatch.setattr(flashinfer_sum, "_compile", compile_it)
    monkeypatch.setattr(flashinfer_sum, "open_kernel", lambda *_: fused)
    assert flashinfer_sum.checked_kernel(ALONE, torch.empty(64), plain) is (None if flaw else fused)
    assert ("is not used" in caplog.text) == bool(flaw)
