"""The CUDA backend in bfloat16 against the reference backend in float32, for each family."""

import pytest
import torch

from tests.support import families, remote_code
from tests.support.families import sound
from tests.support.parity import film
from tests.support.pictures import scene, user
from tests.support.rig import Rig

WRITERS, HEARING = families.WRITERS | remote_code.WRITERS, families.HEARING + remote_code.HEARING


def conversations(name):
    if name == "qwen2_audio":
        media = [sound(5), sound(0.6)]
    else:
        media = [scene(420, 300), scene(70, 120, 1)]  # the second is within one block of keys
    if name in ("minicpm_v4_5", "nvila_lite"):  # their towers treat frames unlike pictures
        return [[user(media[0], "What?")], [user(film(), "And this?")], [user("Hello.")]]
    last = [sound(3), sound(0.6)] if name in HEARING else []
    return [[user(*media, "What differs?")], [user(media[1], "And this?")], [user(*last, "Hello.")]]


def outputs(rig, name):
    """The bias makes both backends decode the same tokens. The logits are taken before it."""
    jobs = [rig.prepare(each, logit_bias={"70": 100}) for each in conversations(name)]
    with torch.inference_mode():
        features = [
            rig.features(job.prompt.items).float().cpu() for job in jobs if job.prompt.items
        ]
    results = [*rig.run(*jobs), *rig.run(jobs[0])]  # in a batch, and then alone
    return [torch.cat(features), *(result.logits for result in results)]


@pytest.mark.gpu
@pytest.mark.parametrize("name", WRITERS)
def test_cuda_agrees_with_the_reference(tmp_path, name):
    folder, sizes = WRITERS[name](tmp_path), {"max_running": 4, "kv_tokens": 2048, "length": 1024}
    fast = Rig(folder, "cuda", "bfloat16", **sizes)
    assert type(fast.backend).__name__ == "CudaBackend"
    exact = outputs(Rig(folder, **sizes), name)
    for i, (ours, theirs) in enumerate(zip(outputs(fast, name), exact, strict=True)):
        errors = (ours - theirs).norm(dim=1) / theirs.norm(dim=1)
        if i and fast.has_experts:
            # Rounding can tip the choice of an expert, which changes a row by a fifth or more.
            assert errors.median() < 0.08
        else:
            assert errors.max() < 0.05  # the reference in bfloat16 reaches 0.03
