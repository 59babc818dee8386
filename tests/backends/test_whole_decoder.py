"""Each kind of decoder on the CUDA backend, against the reference backend in float32."""

import pytest
import torch

from tests.support.backbones import write_backbone
from tests.support.kernels import DEVICE, GPU, fast_backend
from tests.support.pictures import user
from tests.support.rig import Rig
from vlm.backends import Backend

HEADS = {"hidden_size": 256, "head_dim": 128, "moe_intermediate_size": 192}
LATENT = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "v_head_dim": 128}
PUBLISHED_SIZES = {
    "qwen2_moe": HEADS,
    "qwen3_moe": HEADS,
    "glm4_moe": HEADS,
    "deepseek_v3": {**LATENT, "num_attention_heads": 16, "num_key_value_heads": 16},
    "gpt_oss": {"head_dim": 64, "num_attention_heads": 16},
    "hunyuan_v1_dense": HEADS,
    "hunyuan_v1_moe": HEADS,
    "phi3": {"hidden_size": 4 * 96, "partial_rotary_factor": 24 / 96},
    "phimoe": {"hidden_size": 4 * 128, "partial_rotary_factor": 24 / 128},
}
QUESTIONS = ["The quick brown fox? " * 20, "Zebras", "0123456789"] if GPU else ["fox"]


def jobs_for(rig):
    """The reply is forced, so that two backends see the same tokens throughout."""
    options = {"max_tokens": 12 if GPU else 2, "logit_bias": {70: 100}}
    return [rig.prepare([user(question)], **options) for question in QUESTIONS]


def logits(rig):
    jobs = jobs_for(rig)
    results = rig.run(jobs[0]) + rig.run(*jobs[1:])  # a single row has kernels of its own
    return torch.cat([result.logits for result in results])


def errors(ours, exact):
    return (ours - exact).square().mean(1).sqrt() / exact.std()


@pytest.mark.skipif(GPU, reason="the kernels run for real here")
@pytest.mark.parametrize("kind", ["qwen3_moe", "deepseek_v3"])
def test_in_the_interpreter(tmp_path, monkeypatch, kind):
    folder = write_backbone(tmp_path, kind, num_hidden_layers=2)
    exact = logits(Rig(folder))
    monkeypatch.setattr("vlm.runtime.worker.open_backend", lambda *_: fast_backend())
    assert errors(logits(Rig(folder)), exact).max() < 1e-4


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("kind", "library"),
    [*((kind, "flashinfer") for kind in PUBLISHED_SIZES), ("deepseek_v3", "triton")],
)
def test_on_the_gpu(tmp_path, monkeypatch, kind, library):
    monkeypatch.setenv("VLM_ATTENTION", library)
    folder = write_backbone(tmp_path, kind, **PUBLISHED_SIZES[kind])
    exact, sizes = logits(Rig(folder)), {"max_running": 4, "kv_tokens": 1024, "step_tokens": 100}
    rig = Rig(folder, str(DEVICE), "bfloat16", **sizes)
    ours = errors(logits(rig), exact)
    with monkeypatch.context() as patch:
        plain = Backend(DEVICE, torch.bfloat16)
        patch.setattr("vlm.runtime.worker.open_backend", lambda *_: plain)
        rounding = errors(logits(Rig(folder, str(DEVICE), **sizes)), exact)
    # Rounding now and then changes a row's experts, so the largest errors say little.
    print(f"median error {ours.median():.4f}, and {rounding.median():.4f} in plain torch")
    assert ours.median() < 2 * rounding.median()
    assert ours.view(len(QUESTIONS), -1).amin(1).max() < 3 * rounding.median()

    ids = [rig.add(job) for job in jobs_for(rig)]
    torch.cuda.set_sync_debug_mode("error")
    try:
        while rig.turn():
            pass
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert [rig.result(i).last.finish_reason for i in ids] == ["length"] * len(ids)
