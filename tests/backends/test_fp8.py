"""FP8: the reference backend's emulation, and the kernels against it."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from tests.support.backbones import write_backbone
from tests.support.kernels import DEVICE, GELU, GPU, fast_backend, random, reference_backend, wide
from tests.support.pictures import user
from tests.support.ranks import start
from tests.support.rig import Rig
from vlm.backends import Backend
from vlm.backends.types import FP8, Angles, AttentionShape, Experts, PagedLayout, Routes
from vlm.checkpoint import Checkpoint
from vlm.errors import LoadError
from vlm.models.loading.loader import audit

reference = reference_backend()

QUESTION = "What is the quick brown fox?"
# Every expert is always chosen: with random weights, one changed route would swamp the rounding.
MODELS = {
    "llama": {"head_dim": 128},
    "deepseek_v3": {"n_routed_experts": 3, "n_group": 1, "topk_group": 1},
}


@pytest.fixture
def fast(monkeypatch):
    if GPU and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("this card has no FP8")
    if not GPU:  # the interpreter's own rounding halves a value that rounds up to a power of two
        from triton.runtime import interpreter

        convert = interpreter._convert_float

        def rounded(array, source, target, mode):
            if not target.is_fp8():
                return convert(array, source, target, mode)
            return torch.tensor(array).clamp(-448, 448).to(FP8).view(torch.uint8).numpy()

        monkeypatch.setattr(interpreter, "_convert_float", rounded)
    torch.manual_seed(0)
    return fast_backend()


def restored(rows):
    return rows.values.float() * rows.scales


def error(ours, exact):
    """Of the worst row, relative to its size."""
    return float(((ours.float() - exact).norm(dim=-1) / exact.norm(dim=-1)).max())


def assert_quantizes(ours, exact):
    torch.testing.assert_close(ours.scales, exact.abs().amax(-1, True) / 448, rtol=1e-3, atol=0)
    assert ours.values.dtype == FP8
    assert error(restored(ours), exact) < 0.04  # three bits of mantissa give 0.027


def uneven(rows, width):
    """Rows that no single scale would suit."""
    return random(rows, width) * torch.logspace(-4, 2, rows, device=DEVICE).to(random(1))[:, None]


@pytest.mark.parametrize("width", [3584, 4096, 18944, 48])
def test_quantize(fast, width):
    x = uneven(4, width)
    assert_quantizes(reference.quantize(x), wide(x))
    assert_quantizes(fast.quantize(x), wide(x))


def test_a_row_of_zeros_stays_zero(fast):
    for backend in (reference, fast):
        assert restored(backend.quantize(random(2, 64) * 0)).count_nonzero() == 0


@pytest.mark.parametrize("adds", [False, True])
def test_norm(fast, adds):
    x, gain, residual = random(3, 3584), random(3584), random(3, 3584) if adds else None
    normed, total = reference.norm(wide(x), wide(residual), wide(gain), None, 1e-6)
    ours, our_total = fast.norm_fp8(x, residual, gain, 1e-6)
    assert_quantizes(ours, normed)
    assert error(our_total, total) < 0.01


def test_gate(fast):
    from vlm.backends.cuda.kernels.fp8 import quantize

    x = random(3, 2 * 18944)
    assert_quantizes(quantize(x, GELU), reference.gate(wide(x), GELU))


@pytest.mark.parametrize("gate", [None, "silu", GELU])
@pytest.mark.parametrize(("inputs", "biased"), [(1104, True), (8208, False)])
def test_a_single_row(fast, gate, inputs, biased):
    x, weight = random(1, inputs), reference.quantize(random(32, inputs) * inputs**-0.5)
    bias = random(32) if biased else None
    exact = F.linear(wide(x), restored(weight), wide(bias))
    ours = (
        fast.gated_linear_fp8(x, weight, bias, gate) if gate else fast.linear_fp8(x, weight, bias)
    )
    assert error(ours, reference.gate(exact, gate) if gate else exact) < 0.01


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [2, 37, 700])
def test_many_rows(fast, rows):
    x, weight, bias = uneven(rows, 3584), fast.quantize(uneven(512, 3584)), random(512)
    exact = reference.linear_fp8(fast.quantize(x), weight, wide(bias))
    assert error(fast.linear_fp8(x, weight, bias), exact) < 0.02


@pytest.mark.parametrize("rows", [1, 40, *([300] if GPU else [])])
def test_experts(fast, rows):
    first, second = map(reference.quantize, (random(4, 160, 144) / 12, random(4, 144, 80) / 9))
    experts = Experts(first, second)
    x, best = random(rows, 144), torch.rand(rows, 4, device=DEVICE).topk(2)
    routes = Routes(best.indices.int(), best.values)
    exact = reference.mix(wide(x), routes, Experts(restored(first), restored(second)), None)
    assert error(reference.mix(wide(x), routes, experts, None), exact) < 1e-5
    assert error(fast.mix(x, routes, experts, None), exact) < 0.02


@pytest.mark.parametrize("latent", [0, 32])
def test_attention_over_an_fp8_cache(fast, latent):
    shape = AttentionShape(4, 1, 48 if latent else 64, 0.2, latent)
    arrays = [0, 1, 8], [0, 2, 3], [2, 0, 1], [20, 9]
    layout = PagedLayout(*(np.array(each, np.int32) for each in arrays), decodes=1)
    cache, queries = random(*shape.cache_shape(3, 16)).to(FP8), random(8, 4, shape.head_dim)
    exact = reference.paged_attention(shape, 16).plan(layout)(wide(queries), wide(cache))
    fast.use_fp8(False, True)
    assert error(fast.paged_attention(shape, 16).plan(layout)(queries, cache), exact) < 0.02


def test_the_cache_saturates(fast):
    qkv, turns = random(2, 4, 64), torch.zeros(2, 32, device=DEVICE)
    qkv[0, 2:, 0] = 9000
    for backend in (reference, fast):
        cache = torch.zeros(2, 1, 2, 1, 64, device=DEVICE).to(FP8)
        slots = torch.arange(2, device=DEVICE)
        backend.rotate_and_store(qkv.clone(), Angles(turns + 1, turns), cache, slots)
        assert error(cache[:, 0, :, 0], wide(qkv)[:, 2:].transpose(0, 1).clamp(max=448)) < 0.04


@pytest.mark.parametrize(("weights", "flag"), [(True, "quantization"), (False, "kv-cache-dtype")])
def test_a_card_without_it_is_refused_by_name(monkeypatch, weights, flag):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (8, 0))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "NVIDIA A100")
    with pytest.raises(LoadError, match=f"A100 has no FP8; --{flag} fp8"):
        Backend(torch.device("cuda"), torch.bfloat16).use_fp8(weights, not weights)


def run(monkeypatch, folder, backend, weights, cache):
    """The rig, and its logits over a forced reply."""
    backend.use_fp8(weights, cache)
    monkeypatch.setattr("vlm.runtime.worker.open_backend", lambda *_: backend)
    rig = Rig(folder, str(backend.device), max_running=2, kv_tokens=512)
    job = rig.prepare([user(QUESTION)], logit_bias={70: 100})
    return rig, torch.cat([result.logits for result in rig.run(job) + rig.run(job, job)])


def typical_error(ours, exact):
    return float(((ours - exact).norm(dim=-1) / exact.norm(dim=-1)).median())


@pytest.mark.parametrize("kind", MODELS)
def test_an_emulated_model_is_smaller_and_close(tmp_path, monkeypatch, kind):
    folder = write_backbone(tmp_path, kind, **MODELS[kind])
    _, exact = run(monkeypatch, folder, reference_backend(), False, False)
    rig, ours = run(monkeypatch, folder, Backend(DEVICE, torch.float32), True, False)
    layer = rig.model.decoder.layers[0]
    linears = layer.mixer.qkv, layer.mixer.out, layer.mlp.gate_up, layer.mlp.down
    assert {each.weight.values.dtype for each in linears} == {FP8}
    assert 0.01 < typical_error(ours, exact) < 0.5
    whole, ends = audit(Checkpoint(folder), None), 2 * 384 * 96 + 96
    assert audit(Checkpoint(folder), None, "fp8") == pytest.approx((whole + ends) / 2, abs=2)

    # Random weights magnify rounding. Without it, the same path must change nothing.
    monkeypatch.setattr("vlm.backends.reference.backend.FP8", torch.float32)
    _, ours = run(monkeypatch, folder, Backend(DEVICE, torch.float32), True, False)
    assert typical_error(ours, exact) < 1e-4


def test_both_options_from_python(tmp_path, monkeypatch):
    folder = write_backbone(tmp_path, "deepseek_v3", **MODELS["deepseek_v3"])
    options = {"quantization": "fp8", "kv_cache_dtype": "fp8"}
    with start(folder, **options) as model:
        reply = model.chat([user(QUESTION)], max_tokens=1, temperature=0, logprobs=True)
    for weights, cache in [(True, True), (True, False), (False, True)]:
        backend = Backend(torch.device("cpu"), torch.float32)
        best = float(run(monkeypatch, folder, backend, weights, cache)[1][0].log_softmax(0).max())
        assert (abs(reply.logprobs[0].logprob - best) < 1e-4) == (weights and cache)


@pytest.mark.gpu
@pytest.mark.parametrize(("weights", "cache"), [(True, False), (False, True)])
@pytest.mark.parametrize("kind", MODELS)
def test_a_model_loses_no_more_than_its_emulation(
    fast, tmp_path, monkeypatch, kind, weights, cache
):
    monkeypatch.setenv("VLM_ATTENTION", "triton")
    folder = write_backbone(tmp_path, kind, **MODELS[kind])
    _, exact = run(monkeypatch, folder, reference_backend(), False, False)
    _, emulated = run(monkeypatch, folder, Backend(DEVICE, torch.bfloat16), weights, cache)
    _, ours = run(monkeypatch, folder, fast, weights, cache)
    assert typical_error(ours, exact) < 1.5 * typical_error(emulated, exact)
