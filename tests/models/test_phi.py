"""Phi-3 and Phi-MoE, where the shared tests do not reach."""

import math
import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.support.backbones import write_backbone
from tests.support.checkpoints import write_stand_in_tokenizer
from tests.support.pictures import user
from tests.support.published import listed_tensors, rendered
from tests.support.rig import Rig
from vlm.checkpoint import Checkpoint
from vlm.engine.frontend import Frontend
from vlm.models.loading.loader import outline

MINI, MOE = "Phi-3-mini-128k-instruct", "Phi-3.5-MoE-instruct"


@pytest.mark.parametrize(("name", "gain"), [(MINI, 1.1902), (MOE, 1.2432)])
def test_the_published_tensors_rope_template_and_end_tokens(shared, tmp_path, name, gain):
    for source in (MINI, name):
        for path in (shared / "checkpoints" / source).iterdir():
            shutil.copyfile(path, tmp_path / path.name)
    shapes = listed_tensors(tmp_path)
    model, parameters = outline(Checkpoint(tmp_path), shapes)
    assert parameters == sum(map(math.prod, shapes.values()))
    config = model.decoder.config
    attention = config.layers[0].mixer
    assert (config.short_context, config.max_positions, attention.shape.window) == (4096, 131072, 0)
    assert [attention.rope.gain, attention.rope.long.gain] == pytest.approx([gain] * 2, abs=1e-4)

    write_stand_in_tokenizer(tmp_path)
    text, job = rendered(Frontend(Checkpoint(tmp_path)), [user("Hi")])
    assert text == "<|user|>Hi<|end|><|assistant|>"  # each of these swallows the newline after it
    assert job.sampling.stop_ids == {32000, 32007}


@pytest.fixture(scope="module")
def phi3(tmp_path_factory):
    folder = write_backbone(tmp_path_factory.mktemp("phi3"), "phi3")
    return folder, AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


@pytest.mark.parametrize("options", [{"overlap": True}, {"draft": "ngram", "least_accepted": 0}])
@torch.inference_mode()
def test_a_reply_that_outgrows_the_short_context_is_recomputed(phi3, options):
    """Up to 32 tokens every position has the short factors, and from then on the long ones."""
    folder, oracle = phi3
    rig = Rig(folder, page_size=4, step_tokens=16, kv_tokens=256, **options)
    settings = {"max_tokens": 24, "logit_bias": {70: 50}}  # so that drafts are accepted
    jobs = [rig.prepare([user(text)], **settings) for text in ("The lazy dog", "The lazy dog, 01")]
    first, again = rig.run(*jobs), rig.run(*jobs)  # the cache then has both kinds of pages
    for job, ours, cached in zip(jobs, first, again, strict=True):
        assert len(job.prompt) < 30 and cached.last.cached_tokens
        ids, start = torch.tensor([[*job.prompt.token_ids, *ours.tokens[:-1]]]), len(job.prompt) - 1
        short, long = oracle(ids[:, :32]).logits[0], oracle(ids).logits[0]
        assert (short - long[:32]).abs().max() > 0.1
        for each in (ours, cached):
            assert (each.logits - torch.cat([short[start:], long[32:]])).abs().max() < 1e-3
    assert bool(rig.scheduler.accepted) == ("draft" in options)
