"""The kernels for packed weights against the reference backend, which restores them."""

from dataclasses import replace

import pytest
import torch

from tests.support.backbones import write_backbone
from tests.support.kernels import (
    DEVICE,
    GELU,
    GPU,
    fast_backend,
    reference_backend,
    wide,
)
from tests.support.pictures import user
from tests.support.quantized import quantize
from tests.support.rig import Rig
from vlm.backends import Backend
from vlm.backends.reference.quantized import TABLES, Codes, dequantize
from vlm.backends.types import FP8, Experts, Routes, bits_of

reference = reference_backend()


@pytest.fixture(params=[torch.float16, torch.bfloat16] if GPU else [torch.float16])
def dtype(request):
    """The interpreter has no bfloat16 products."""
    torch.manual_seed(0)
    return request.param


def drawn(dtype, code, group, zeros, *shape, ordered=False):
    grid = (*shape[:-1], -(-shape[-1] // group))
    codes, points = (
        torch.randint(1 << bits_of(code), x, device=DEVICE).byte() for x in (shape, grid)
    )
    if code == "fp8":
        codes = (6.5 * torch.randn(shape, device=DEVICE)).to(FP8).view(torch.uint8)
    scales = (0.5 + torch.rand(grid, device=DEVICE)) / 100
    order = torch.rand(*shape[:-2], shape[-1], device=DEVICE).argsort() if ordered else None
    return Codes(code, codes, scales, points if zeros else None, group, order).packed(dtype)


def random(dtype, *shape):
    return (torch.randn(shape, device=DEVICE) * shape[-1] ** -0.5).to(dtype)


def assert_close(ours, exact):
    worst = ((ours.float() - exact).norm(dim=-1) / exact.norm(dim=-1)).max()
    assert worst < (2e-2 if ours.dtype == torch.bfloat16 else 3e-3)


# The code, the group, whether there are zero points, and the inputs
FORMS = [
    ("int4", 128, True, 4736 if GPU else 1152),
    ("int4", 32, False, 96),
    ("int8", 160, True, 160),
    ("fp8", 128, False, 448),
    ("fp4", 16, False, 160),
    ("nf4", 64, False, 192),
]


@pytest.mark.parametrize("rows", [1, 11, 30, 50, 140, 600] if GPU else [1, 11, 50, 600])
@pytest.mark.parametrize(("code", "group", "zeros", "inputs"), FORMS)
def test_a_layer(dtype, code, group, zeros, inputs, rows):
    outputs, gated = 4100 if GPU else 20, rows % 10 == 1 and code != "int8"
    weight = drawn(dtype, code, group, zeros, outputs, inputs, ordered=group == 32)
    x, bias = random(dtype, rows, inputs), random(dtype, outputs) / 10
    exact = reference.linear_quantized(wide(x), weight, wide(bias), gated, GELU)
    assert_close(fast_backend().linear_quantized(x, weight, bias, gated, GELU), exact)


@pytest.mark.parametrize("group", [128, 2496])
def test_fp8_on_one_row_where_the_card_converts_it(dtype, group):
    backend = fast_backend()
    if not GPU:
        backend._card = replace(backend._card, capability=89)
    weight, x = drawn(dtype, "fp8", group, False, 4096 if GPU else 16, 2496), random(dtype, 1, 2496)
    for bias, gated in ((random(dtype, len(weight)) / 10, True), (None, False)):
        exact = reference.linear_quantized(wide(x), weight, wide(bias), gated, GELU)
        assert_close(backend.linear_quantized(x, weight, bias, gated, GELU), exact)


def test_many_rows_and_a_weight_that_is_unpacked_in_slices(dtype, monkeypatch):
    monkeypatch.setattr("vlm.backends.cuda.kernels.quantized._SLICE", 256 * 64)
    weight, x = drawn(dtype, "int4", 32, True, 280, 64), random(dtype, 600, 64)
    exact = reference.linear_quantized(wide(x), weight, None, False)
    assert_close(fast_backend().linear_quantized(x, weight, None, False), exact)


@pytest.mark.gpu
def test_enough_rows_to_fuse_the_gate(dtype):
    weight, x = drawn(dtype, "int4", 128, True, 8448, 512), random(dtype, 1000, 512)
    exact = reference.linear_quantized(wide(x), weight, None, True)
    assert_close(fast_backend().linear_quantized(x, weight, None, True), exact)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("code", ["int4", "int8", "fp8", "fp4", "nf4"])
def test_every_code_is_exact(code, dtype):
    codes = (torch.arange(512, device=DEVICE) % (1 << bits_of(code))).byte()
    if code == "fp8":
        codes[127::128] = 0  # NaN
        exact = codes.view(FP8).float()
    elif code in TABLES:
        exact = torch.tensor(TABLES[code], device=DEVICE).repeat(32)
    else:
        exact = codes - 2.0 ** (bits_of(code) - 1)
    scales = torch.ones(16, 1, device=DEVICE)
    weight = Codes(code, codes.view(16, 32), scales, None, 32).packed(dtype)
    assert torch.equal(dequantize(weight, torch.float32).flatten(), exact)
    halves = torch.eye(32).to(DEVICE, dtype).split(16)
    ours = torch.cat([fast_backend().linear_quantized(x, weight, None, False) for x in halves])
    assert torch.equal(ours.T.flatten(), exact.to(dtype))


@pytest.mark.parametrize("rows", [1, 100] if GPU else [1, 5])
@pytest.mark.parametrize(("code", "ordered"), [("int4", True), ("fp8", False), ("fp4", False)])
def test_experts(dtype, code, ordered, rows):
    gate_up = drawn(dtype, code, 64, ordered, 3, 64, 64, ordered=ordered)
    experts = Experts(gate_up, drawn(dtype, code, 16, False, 3, 64, 32, ordered=ordered))
    x, best = 30 * random(dtype, rows, 64), torch.rand(rows, 3, device=DEVICE).topk(2)
    routes = Routes(best.indices.int(), best.values)
    exact = reference.mix(wide(x), routes, experts, None)
    assert_close(fast_backend().mix(x, routes, experts, None), exact)


@pytest.mark.parametrize("rows", [1, 100] if GPU else [1, 5])
def test_experts_with_biases_and_a_limit(dtype, rows):
    width = 2880 if GPU else 32
    matrices = [drawn(dtype, "fp4", 32, False, 3, n * width, width) for n in (2, 1)]
    biases = [random(dtype, 3, n * width) for n in (2, 1)]
    x, best = 30 * random(dtype, rows, width), torch.rand(rows, 3, device=DEVICE).topk(2)
    routes = Routes(best.indices.int(), best.values)
    ours, exact = (
        Experts(*matrices, "quick_gelu", 0.7, *each) for each in (biases, map(wide, biases))
    )
    assert_close(
        fast_backend().mix(x, routes, ours, None), reference.mix(wide(x), routes, exact, None)
    )


@pytest.mark.gpu
@pytest.mark.parametrize(("scheme", "dtype"), [("awq", "float16"), ("block", "bfloat16")])
def test_a_whole_model_in_graphs(tmp_path, monkeypatch, scheme, dtype):
    def logits(*where):
        rig = Rig(folder, *where, max_running=2, kv_tokens=512)
        job = rig.prepare([user("What is the quick brown fox?")], logit_bias={70: 100})
        return torch.cat([result.logits for result in rig.run(job) + rig.run(job, job)])

    monkeypatch.setenv("VLM_ATTENTION", "triton")
    folder = quantize(write_backbone(tmp_path / "plain", "llama", head_dim=128), scheme)
    exact, ours = logits(), logits(str(DEVICE), dtype)
    plain = Backend(DEVICE, getattr(torch, dtype))
    monkeypatch.setattr("vlm.runtime.worker.open_backend", lambda *_: plain)
    rounding = (logits(str(DEVICE)) - exact).norm(dim=1).median()
    assert (ours - exact).norm(dim=1).median() < 2 * rounding
