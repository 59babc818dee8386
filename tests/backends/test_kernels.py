"""Each operation of the CUDA backend against the reference backend."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from tests.support.kernels import (
    DEVICE,
    GELU,
    GPU,
    assert_close,
    fast_backend,
    random,
    reference_backend,
    wide,
)
from vlm.backends.reference.activations import ACTIVATIONS
from vlm.backends.types import Angles, HeadNorm

reference = reference_backend()


@pytest.fixture
def fast():
    torch.manual_seed(0)
    return fast_backend()


def angles(rows, count, pairwise=False):
    turns = torch.rand(rows, count, device=DEVICE) * 6
    return Angles(turns.cos(), turns.sin(), pairwise)


@pytest.mark.parametrize(
    ("width", "biased", "adds"), [(1280, False, True), (3584, False, False), (72, True, True)]
)
def test_norm(fast, width, biased, adds):
    x, weight = random(5, width) + 1, random(width)
    residual, bias = random(5, width) if adds else None, random(width) if biased else None
    expected = reference.norm(wide(x), wide(residual), wide(weight), wide(bias), 1e-6)
    for ours, theirs in zip(fast.norm(x, residual, weight, bias, 1e-6), expected, strict=True):
        assert_close(ours, theirs)


def test_a_float32_weight_is_not_rounded_before_it_multiplies():
    x, weight = torch.randn(4, 64).bfloat16(), 1 + torch.randn(64) / 300
    exact = torch.nn.functional.rms_norm(x.float(), [64], weight, 1e-6)
    assert torch.equal(reference.norm(x, None, weight, None, 1e-6)[0], exact.bfloat16())


def test_sandwich_norm(fast):
    x, residual, post, pre = random(3, 5376) * 5, random(3, 5376), *wide(random(2, 5376))
    expected = reference.sandwich_norm(wide(x), wide(residual), post, pre, 0.1, 0.3)
    ours = fast.sandwich_norm(x, residual, post, pre, 0.1, 0.3)
    for each, theirs in zip(ours, expected, strict=True):
        assert_close(each, theirs)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations_and_gates(fast, name):
    x, other = random(3, 2 * 3456) * 3, random(3, 100)
    assert_close(fast.activate(x, name), reference.activate(wide(x), name))
    assert_close(fast.gate(x, name), reference.gate(wide(x), name))
    expected = reference.apply_gate(wide(other), wide(x[:, -100:]), name)
    assert_close(fast.apply_gate(other, x[:, -100:], name), expected)


@pytest.mark.parametrize("operation", ["linear", "gated_linear"])
@pytest.mark.parametrize(
    ("inputs", "outputs", "biased"), [(1100, 38, True), (64, 16, False), (8200, 6, True)]
)
def test_a_single_row(fast, operation, inputs, outputs, biased):
    x, weight = random(1, inputs), random(outputs, inputs) * inputs**-0.5
    bias = random(outputs) if biased else None
    expected = getattr(reference, operation)(wide(x), wide(weight), wide(bias))
    assert_close(getattr(fast, operation)(x, weight, bias), expected)


@pytest.mark.parametrize("gate", [None, "silu", GELU])
@pytest.mark.parametrize(("rows", "inputs", "outputs"), [(3, 1100, 38), (16, 64, 32)])
def test_a_few_rows(gate, rows, inputs, outputs):
    from vlm.backends.cuda.kernels.matvec import matvec

    torch.manual_seed(0)
    x, weight, bias = random(rows, inputs), random(outputs, inputs) * inputs**-0.5, random(outputs)
    exact = reference.linear(wide(x), wide(weight), wide(bias))
    assert_close(matvec(x, weight, bias, gate), reference.gate(exact, gate) if gate else exact)


@pytest.mark.parametrize("biased", [False, True])
def test_a_gate_in_the_epilogue_of_a_matmul(fast, biased):
    from vlm.backends.cuda.kernels.gated import gated_matmul

    if GPU and not fast._card.is_hopper:
        pytest.skip("needs a Hopper card")
    rows, inputs, outputs = (2300, 1296, 3472) if GPU else (150, 80, 144)  # none fills its tiles
    x, weight = random(rows, inputs), random(2 * outputs, inputs) * inputs**-0.5
    bias = random(2 * outputs) if biased else None
    expected = reference.gated_linear(wide(x), wide(weight), wide(bias), GELU)
    card = fast._card if GPU else replace(fast._card, cores=3)
    assert_close(gated_matmul(x, weight, bias, GELU, card), expected)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "half", "pairwise", "normed"),
    [
        (28, 4, 128, 64, False, 0),
        (4, 2, 128, 32, True, 0),
        (9, 3, 80, 24, False, 0),
        (9, 3, 80, 24, True, 14),
        (24, 4, 256, 32, False, 28),
        (8, 2, 512, 256, False, 12),
        (8, 0, 256, 128, False, 8),
    ],
)
def test_rotate_and_store(fast, heads, kv_heads, dim, half, pairwise, normed):
    qkv = (random(5, heads + 2 * kv_heads + 3, dim) * 2)[:, :-3]  # as it lies beside a gate
    cache = random(2, 3, 4, kv_heads, dim) if kv_heads else None
    norm = HeadNorm(wide(random(normed, dim)), 0.1) if normed else None
    turns, slots = angles(5, half, pairwise), torch.tensor([9, 2, 3, 11, 0], device=DEVICE)
    if not pairwise:
        turns = replace(turns, query_gains=1 + torch.rand(5, 1, 1, device=DEVICE))
    expected_cache = wide(cache)
    expected = reference.rotate_and_store(wide(qkv), turns, expected_cache, slots, norm)
    assert_close(fast.rotate_and_store(qkv, turns, cache, slots, norm), expected)
    if kv_heads:
        assert_close(cache, expected_cache)


@pytest.mark.parametrize(
    ("lengths", "dim", "rotary"),
    [
        ([64, 16, 4, 48], 80, "halves"),
        ([64, 7], 72, "pairs"),
        ([200, 1, 64], 80, "halves"),
        ([130, 65], 72, "pairs"),
        ([128, 30], 64, None),
    ],
    ids=str,
)
def test_packed_attention(fast, lengths, dim, rotary):
    lengths, qkv = np.array(lengths), random(sum(lengths), 3, 2, dim)
    turns = rotary and angles(len(qkv), dim // 2, rotary == "pairs")
    expected = reference.packed_attention(lengths)(wide(qkv), turns)
    assert_close(fast.packed_attention(lengths)(qkv, turns), expected)


def test_a_long_attention_pauses_between_its_launches(fast, monkeypatch):
    monkeypatch.setattr("vlm.backends.cuda.kernels.packed._PAIRS", 50_000)
    lengths, qkv, pauses = np.array([300, 70]), random(370, 3, 1, 16), []
    expected = reference.packed_attention(lengths)(wide(qkv), None)
    with fast.pausing(pauses.append):
        assert_close(fast.packed_attention(lengths)(qkv, None), expected)
    assert pauses == [370]


def test_clamps(fast):
    x, bounds = 2 * random(3, 1032 * 2), [(-1.0, 0.5), (-float("inf"), 1.5), (-0.25, 0.5)]
    assert_close(fast.clamp_parts(x.clone(), bounds), reference.clamp_parts(wide(x), bounds))
    exact = reference.clamped_gate(wide(x), GELU, bounds)
    assert_close(fast.clamped_gate(x, GELU, bounds), exact)
    assert (exact.min(), exact.max()) == bounds[2]
