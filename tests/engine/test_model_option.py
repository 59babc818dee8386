"""The option `model`, which chooses the base or an adapter."""

import asyncio
import itertools
from contextlib import closing
from types import SimpleNamespace

import pytest

from tests.engine.adapted import write_adapter
from tests.support.pictures import scene, user
from tests.support.ranks import start
from vlm import VLM, InvalidInput, LoadError
from vlm.checkpoint import Checkpoint
from vlm.config import EngineConfig
from vlm.engine.engine import Loaded, _warm_up
from vlm.engine.frontend import Frontend
from vlm.engine.request.decode import read_request
from vlm.processors.media.policy import MediaPolicy
from vlm.step import Progress
from vlm.wire import Ready

MESSAGES = [user(scene(84, 56), scene(56, 56, 1), "What?")]


@pytest.fixture(scope="module")
def intake(tiny_qwen):
    limits, frontend = Ready("", 4096, 1, 4096, 4096, 384), Frontend(Checkpoint(tiny_qwen))
    with closing(frontend.intake(limits, MediaPolicy(), True, models=("tiny", "a", "b"))) as made:
        yield made


def prompt_of(intake, held=(), **options):
    return asyncio.run(
        intake.prepare(read_request(MESSAGES, options), lambda digest: digest in held)
    ).prompt


@pytest.mark.parametrize(("model", "number"), [(None, 0), ("tiny", 0), ("a", 1), ("b", 2)])
def test_the_prompt_and_its_items_carry_the_adapter(intake, model, number):
    prompt = prompt_of(intake, model=model)
    assert [prompt.adapter, *(item.adapter for item in prompt.items)] == [number] * 3
    assert prompt.token_ids.tolist() == prompt_of(intake).token_ids.tolist()
    assert (prompt.keys.tolist() == prompt_of(intake).keys.tolist()) == (number == 0)


def test_no_salt_leads_into_another_adapters_caches(intake):
    salts = [None, "a", "1", "\x01", "\0\0\0\x01", "\0\0\0\x01a", "\0\0\0\0"]
    pairs = itertools.product(intake.models, salts)
    prompts = [prompt_of(intake, model=model, cache_salt=salt) for model, salt in pairs]
    assert len({int(prompt.keys[0]) for prompt in prompts}) == len(prompts)
    assert len({item.digest for prompt in prompts for item in prompt.items}) == 2 * len(prompts)


def test_media_is_held_for_one_adapter(intake):
    held = {item.digest for item in prompt_of(intake, model="a").items}
    decoded = [
        prompt_of(intake, held, model=name).items[0].data is not None for name in intake.models
    ]
    assert decoded == [True, False, True]


def test_the_warm_up_goes_through_each_adapter(intake):
    sent = []

    def submit(request, mailbox):
        sent.append((request.prompt.adapter, len(request.prompt.items)))
        mailbox.put(Progress(request.id, [0], finish_reason="length"))

    link = SimpleNamespace(submit=submit)
    asyncio.run(_warm_up(Loaded(EngineConfig(), None, intake, link, None), link))
    assert sent == [(0, 0), (0, 1), (1, 0), (1, 1), (2, 0), (2, 1)]


def test_an_unknown_name_is_refused_with_the_known_ones(intake, qwen):
    with pytest.raises(InvalidInput, match="no model 'c'; choose from 'tiny', 'a', 'b'") as caught:
        prompt_of(intake, model="c")
    assert caught.value.param == "model"
    with pytest.raises(InvalidInput, match=r"^there is no model 'c'"):
        qwen.embed(["Hello"], model="c")
    with pytest.raises(InvalidInput, match=r"^there is no model 'c'"):
        list(qwen.caption([scene(56, 56)], model="c"))


def test_an_adapter_cannot_have_the_served_name(tiny_qwen):
    with pytest.raises(LoadError, match="the adapter 'tiny' has the model's own name"):
        VLM(tiny_qwen, device="cpu", served_model_name="tiny", lora={"tiny": tiny_qwen})


def test_adapters_share_nothing_in_a_real_engine(tiny_qwen, qwen, tmp_path):
    lora = {name: write_adapter(tmp_path / name, tiny_qwen, i) for i, name in enumerate("ab")}
    short, picture = {"max_tokens": 8, "temperature": 0, "ignore_eos": True}, scene(168, 168)
    with start(tiny_qwen, lora=lora) as model:
        first, again = (
            [model.ask("What?", picture, model=name, **short) for name in (None, "a", "b")]
            for _ in range(2)
        )
        (row,) = model.caption([picture], "What?", model="b", output=tmp_path / "o.csv", **short)
        with pytest.raises(InvalidInput, match="begun with another model"):
            list(model.caption([picture], "What?", model="a", output=tmp_path / "o.csv", **short))
    assert [reply.usage.cached_tokens for reply in first] == [0, 0, 0]
    assert all(reply.usage.cached_tokens >= 32 for reply in again)
    assert [reply.token_ids for reply in again] == [reply.token_ids for reply in first]
    assert first[0].token_ids == qwen.ask("What?", picture, **short).token_ids
    assert len({tuple(r.token_ids) for r in first}) == 3
    assert row.text == first[2].text
