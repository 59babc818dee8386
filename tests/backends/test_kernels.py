"""Each operation of the CUDA backend against the reference backend."""

import numpy as np
import pytest
import torch

from tests.support.kernels import (
    DEVICE,
    GPU,
    assert_close,
    fast_backend,
    random,
    reference_backend,
    wide,
)
from vlm.backends.types import Angles, AttentionShape
from vlm.runtime.batches import lay_out
from vlm.step import Chunk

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


def test_gate(fast):
    x = random(3, 2 * 3456)
    assert_close(fast.gate(x), reference.gate(wide(x)))


@pytest.mark.parametrize("operation", ["linear", "gated_linear"])
@pytest.mark.parametrize(("inputs", "outputs", "biased"), [(1100, 38, True), (64, 16, False)])
def test_a_single_row(fast, operation, inputs, outputs, biased):
    x, weight = random(1, inputs), random(outputs, inputs) * inputs**-0.5
    bias = random(outputs) if biased else None
    expected = getattr(reference, operation)(wide(x), wide(weight), wide(bias))
    assert_close(getattr(fast, operation)(x, weight, bias), expected)


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize(("rows", "inputs", "outputs"), [(3, 1100, 38), (16, 64, 32)])
def test_a_few_rows(gated, rows, inputs, outputs):
    from vlm.backends.cuda.kernels.matvec import matvec

    torch.manual_seed(0)
    x, weight, bias = random(rows, inputs), random(outputs, inputs) * inputs**-0.5, random(outputs)
    operation = reference.gated_linear if gated else reference.linear
    assert_close(matvec(x, weight, bias, gated), operation(wide(x), wide(weight), wide(bias)))


@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "half", "pairwise"),
    [(28, 4, 128, 64, False), (4, 2, 128, 32, True), (9, 3, 80, 24, False)],
)
def test_rotate_and_store(fast, heads, kv_heads, dim, half, pairwise):
    qkv, cache = random(5, heads + 2 * kv_heads, dim), random(2, 3, 4, kv_heads, dim)
    turns, slots = angles(5, half, pairwise), torch.tensor([9, 2, 3, 11, 0], device=DEVICE)
    expected_cache = wide(cache)
    expected = reference.rotate_and_store(wide(qkv), turns, expected_cache, slots)
    assert_close(fast.rotate_and_store(qkv, turns, cache, slots), expected)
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


def batch(decodes, prefills, pages):
    """Sequences on shuffled pages. A decode is a length; a prefill is a start and an end."""
    free = iter(np.random.default_rng(0).permutation(pages).tolist())

    def chunk(start, end):
        own = tuple(next(free) for _ in range(-(-end // 16)))
        return Chunk(
            0, 0, start, end, own, 0, None, token_ids=np.zeros(end - start, np.int64), positions=0
        )

    return lay_out([chunk(n - 1, n) for n in decodes], [chunk(*each) for each in prefills], 16)[1]


@pytest.fixture(params=["triton", pytest.param("flashinfer", marks=pytest.mark.gpu)])
def attention_library(request, monkeypatch):
    if request.param == "flashinfer":
        pytest.importorskip("flashinfer", reason="needs the cuda extra")
    monkeypatch.setenv("VLM_ATTENTION", request.param)
    return request.param


@pytest.mark.parametrize(
    ("decodes", "prefills"),
    [
        ([300], []),
        ([1, 16, 17, 90] * (40 if GPU else 2), []),
        ([], [(0, 70)]),
        ([33, 5], [(130, 151), (0, 1), (16, 19)]),
    ],
    ids=["one long decode", "many decodes", "a prompt", "a mixed step"],
)
def test_paged_attention(attention_library, fast, decodes, prefills):
    shape, layout = AttentionShape(14, 2, 128, 0.1), batch(decodes, prefills, 512)
    cache = random(*shape.cache_shape(512, 16))
    queries = random(layout.row_bounds[-1], 18, 128)[:, :14]  # as it lies among keys and values
    attention = fast.paged_attention(shape, 16)
    assert attention_library in type(attention._prefill).__name__.lower()
    expected = reference.paged_attention(shape, 16).plan(layout)(wide(queries), wide(cache))
    assert_close(attention.plan(layout)(queries, cache), expected)


@pytest.mark.parametrize(("heads", "kv_heads", "dim"), [(9, 3, 64), (2, 2, 80), (32, 1, 16)])
def test_paged_attention_with_other_heads(fast, heads, kv_heads, dim):
    shape, layout = AttentionShape(heads, kv_heads, dim, 0.1), batch([70], [(60, 75)], 12)
    cache, queries = random(*shape.cache_shape(12, 16)), random(16, heads, dim)
    expected = reference.paged_attention(shape, 16).plan(layout)(wide(queries), wide(cache))
    assert_close(fast.paged_attention(shape, 16).plan(layout)(queries, cache), expected)


def test_a_captured_decode_follows_later_plans(attention_library, fast):
    shape = AttentionShape(14, 2, 128, 0.1)
    cache, queries = random(*shape.cache_shape(64, 16)), random(2, 14, 128)
    attention = fast.paged_attention(shape, 16, fixed=(2, 64))
    attend = attention.plan(batch([1, 1], [], 64))
    replay = fast.capture(lambda: attend(queries, cache))
    for lengths in ([700, 3], [20, 200]):
        layout = batch(lengths, [], 64)
        attention.plan(layout)
        expected = reference.paged_attention(shape, 16).plan(layout)(wide(queries), wide(cache))
        assert_close(replay(), expected)
