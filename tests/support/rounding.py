"""Holds a text model's error on the CUDA backend to that of plain torch in bfloat16."""

import torch

from tests.support.pictures import user
from tests.support.rig import Rig
from vlm.backends import Backend


def check_rounding_on_gpu(folder, texts, monkeypatch, **sizes):
    """The first text runs alone, and then all in a batch. A bias makes all decode one token."""

    def logits(*where):
        rig = Rig(folder, *where, step_tokens=100, **sizes)
        jobs = [rig.prepare([user(text)], logit_bias={70: 100}) for text in texts]
        return torch.cat([result.logits for result in rig.run(jobs[0]) + rig.run(*jobs)])

    exact, ours = logits(), logits("cuda", "bfloat16")
    plain = Backend(torch.device("cuda:0"), torch.bfloat16)
    monkeypatch.setattr("vlm.runtime.worker.open_backend", lambda *_: plain)
    rounding = (logits("cuda") - exact).norm(dim=1).median()
    errors = (ours - exact).norm(dim=1)
    alone, batched = errors[:8].median(), errors[8:].median()
    assert max(alone, batched) < 2 * rounding, (alone, batched, rounding)
