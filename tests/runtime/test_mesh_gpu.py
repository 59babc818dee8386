"""Two ranks on one card, in bfloat16, against one rank in float32 on the CPU.

Through gloo, tensors travel by way of the host. Through NCCL, which is told that the ranks are on
two machines, the collectives also run inside CUDA graphs. Neither says anything about speed.
"""

from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec

import pytest
import torch

from tests.support.families import WRITERS
from tests.support.pictures import scene, user
from tests.support.ranks import GREEDY, tuned
from tests.support.rig import Rig
from vlm import VLM

pytestmark = pytest.mark.gpu

EXPERTS = {"expert_parallel": True}
CASES = {
    "tensor": ("qwen3_vl", {"tensor_parallel": 2}),
    "pipeline": ("qwen3_5_moe", {"pipeline_parallel": 2}),
    "data": ("qwen3_vl", {"data_parallel": 2}),
    "experts": ("qwen3_vl_moe", {"tensor_parallel": 2, **EXPERTS}),
    "lockstep": ("kimi_vl", {"data_parallel": 2, "overlap_experts": True, **EXPERTS}),
}
CHATS = [
    [user(scene(420, 300), scene(70, 120, 1), "What differs?")],
    [user(scene(70, 120, 1), "And this?")],
    [user("Hello.")],
]


def errors(rig, chat, reply):
    """For each token, how far the top logprobs are off, as a share of their spread."""
    told = iter(reply.token_ids)
    rig.runner._sampler._choose = lambda *_: (torch.tensor([next(told)]), torch.zeros(1))
    exact = rig.run(rig.prepare(chat, max_tokens=len(reply.token_ids)))[0].logits.log_softmax(-1)
    ours = torch.tensor([[rival.logprob for rival in each.top_logprobs] for each in reply.logprobs])
    ids = torch.tensor([[rival.token_id for rival in each.top_logprobs] for each in reply.logprobs])
    return (ours - exact.gather(1, ids)).square().mean(1).sqrt() / exact.std(1)


def check(folder, **options):
    sizes = {"max_running": 4, "max_model_len": 1024, "max_memory": "4GB"}
    with (
        tuned(kv_tokens=2048, step_tokens=96),
        VLM(folder, device="cuda", **sizes, **options) as model,
    ):

        def ask(chat):
            return model.chat(chat, **GREEDY, top_logprobs=10)

        with ThreadPoolExecutor(len(CHATS)) as threads:
            replies = [*threads.map(ask, CHATS), ask(CHATS[0])]  # together, and then one alone
    rig = Rig(folder)
    for chat, reply in zip([*CHATS, CHATS[0]], replies, strict=True):
        off = errors(rig, chat, reply)
        print(f"median {off.median():.3f}, most {off.max():.3f}")
        # Rounding can tip the choice of an expert, which changes a row by a fifth or more.
        assert off.median() < 0.12 if rig.has_experts else off.max() < 0.08


@pytest.mark.parametrize("transport", ["gloo", "nccl"])
@pytest.mark.parametrize("mode", CASES)
def test_two_ranks_on_one_card(tmp_path, monkeypatch, mode, transport):
    monkeypatch.setenv("VLM_SHARE_CARD", transport)
    name, options = CASES[mode]
    check(WRITERS[name](tmp_path), **options)


@pytest.mark.skipif(not find_spec("flashinfer"), reason="needs FlashInfer")
def test_the_fused_all_reduce_passes_its_check(tmp_path, monkeypatch, capfd, caplog):
    monkeypatch.setenv("VLM_SHARE_CARD", "nccl")
    caplog.set_level("INFO", "vlm")
    check(WRITERS["qwen2_vl"](tmp_path), tensor_parallel=2, fuse_all_reduce=True)
    assert "fused all-reduce agrees with the plain one" in (log := capfd.readouterr().err), log
