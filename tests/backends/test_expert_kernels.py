"""Routing, experts and latent attention on the CUDA backend, against the reference backend."""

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
from tests.support.layouts import paged_layout
from vlm.backends.types import ELSEWHERE, Angles, AttentionShape, Experts, Router, Routes, Routing

reference = reference_backend()

ROUTINGS = {
    "softmax": (60, Routing(4, normalize=False)),
    "normalized": (128, Routing(8, normalize=True)),
    "biased": (64, Routing(6, normalize=True, sigmoid=True, scale=2.446)),
    "best of a group": (160, Routing(6, False, scale=16, groups=8, kept_groups=3)),
    "best two of a group": (18, Routing(5, True, sigmoid=True, groups=3, kept_groups=2)),
    "capped, with its own bias": (6, Routing(2, normalize=False, cap=1.5)),
}


@pytest.fixture
def fast():
    torch.manual_seed(0)
    return fast_backend()


def router(name, width):
    count, routing = ROUTINGS[name]
    bias = wide(random(count)) * 0.3 - 1 if routing.sigmoid else None  # merits below zero too
    return Router(
        routing,
        random(count, width) * width**-0.5,
        bias,
        wide(random(count)) if routing.cap else None,
    )


@pytest.mark.parametrize("name", ROUTINGS)
def test_routing(fast, name):
    x, chooser = random(19, 328), router(name, 328)
    ours, expected = fast.route(x, chooser), reference.route(x, chooser)
    assert ours.ids.tolist() == expected.ids.tolist()
    torch.testing.assert_close(ours.shares, expected.shares, atol=1e-4, rtol=1e-4)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", ["softmax", "best two of a group"])
def test_rows_of_nan_and_of_ties_still_choose_distinct_experts(fast, name):
    x, (count, routing) = random(2, 328), ROUTINGS[name]
    x[0], x[1] = torch.nan, 0
    for ids in fast.route(x, router(name, 328)).ids.tolist():
        assert len(set(ids) & set(range(count))) == routing.chosen


@pytest.mark.parametrize(
    ("rows", "count", "shared"),
    [(1, 6, True), (2, 6, False), (20, 6, True), (90, 5, False), (2048 if GPU else 150, 5, True)],
)
def test_experts(fast, rows, count, shared):
    width, inner = (2048, 1408) if GPU else (136, 72)
    x, extra = random(rows, width), random(rows, width)
    gate_up, down = random(count, 2 * inner, width), random(count, width, inner)
    gate_up, down = gate_up * width**-0.5, down * inner**-0.5
    merit = torch.rand(rows, count, device=DEVICE)
    merit[:, 1], merit[:, 2] = -1, 0.9  # one expert is idle, and one has several blocks
    routes = Routes(merit.topk(3).indices.int(), torch.rand(rows, 3, device=DEVICE) / 2)
    activation = "silu" if shared else GELU
    exact = Experts(wide(gate_up), wide(down), activation)
    expected = reference.mix(wide(x), routes, exact, None) + shared * wide(extra)
    ours = fast.mix(
        x, routes, Experts(gate_up, down, activation), (lambda: extra) if shared else None
    )
    assert_close(ours, expected)


@pytest.mark.parametrize("rows", [1, 20])
def test_the_experts_of_two_ranks_add_up(fast, rows):
    gate_up, down = random(6, 144, 136) / 11, random(6, 136, 72) / 8
    x, (shares, ids) = random(rows, 136), torch.rand(rows, 6, device=DEVICE).topk(3)
    ids[0] = torch.arange(3)  # the second rank has nothing to do for this row

    def part(first):
        own = torch.where((ids >= first) & (ids < first + 3), ids - first, ELSEWHERE).int()
        experts = Experts(gate_up[first : first + 3], down[first : first + 3], ranks=2)
        return wide(fast.mix(x, Routes(own, shares / 2), experts, None))

    whole = Experts(wide(gate_up), wide(down))
    assert_close(part(0) + part(3), reference.mix(wide(x), Routes(ids, shares / 2), whole, None))


@pytest.mark.parametrize("rows", [1, 20])
def test_experts_with_biases_and_a_limit(fast, rows):
    stored = random(5, 144, 136) / 11, random(5, 136, 72) / 8, random(5, 144), random(5, 136)
    ours, exact = (
        Experts(gate_up, down, "quick_gelu", 0.8, *biases)
        for gate_up, down, *biases in (stored, map(wide, stored))
    )
    x, best = random(rows, 136), torch.rand(rows, 5, device=DEVICE).topk(3)
    routes = Routes(best.indices.int(), best.values / 2)
    assert_close(fast.mix(x, routes, ours, None), reference.mix(wide(x), routes, exact, None))


@pytest.mark.parametrize("rows", [1, 20])
def test_single_products_of_experts(fast, rows):
    """The last two have an adapter's sizes, far below a tile's."""
    experts = Experts(random(5, 144, 136), random(5, 136, 72))
    ids = torch.rand(rows, 5, device=DEVICE).topk(3).indices.int()
    ours, exact = (x.expert_product(Routes(ids, ids * 1.0), experts) for x in (fast, reference))
    for outputs, inputs in ((144, 136), (16, 136), (136, 16)):
        x, weights = random(rows * 3, inputs), random(5, outputs, inputs) * inputs**-0.5
        assert_close(ours(x, weights), exact(wide(x), wide(weights)))


@pytest.mark.parametrize("dim", [128, 80])
def test_norm_heads(fast, dim):
    qkv, gains = random(3, 13, dim), random(11, dim)
    expected = wide(qkv)
    reference.norm_heads(expected, wide(gains), 0.1)
    fast.norm_heads(qkv, gains, 0.1)
    assert_close(qkv, expected)


@pytest.mark.parametrize(
    ("heads", "rank", "half", "pairwise"), [(16, 512, 32, True), (3, 40, 6, False)]
)
def test_store_latent(fast, heads, rank, half, pairwise):
    dim, turns = rank + 2 * half, torch.rand(4, half, device=DEVICE) * 6
    qkv, gain = random(4, heads * (128 + 2 * half) + dim), random(rank)
    angles = Angles(turns.cos(), turns.sin(), pairwise)
    slots = torch.tensor([9, 2, 11, 0], device=DEVICE)
    ours = random(1, 3, 4, 1, dim), random(4, heads, dim)
    expected = [wide(x) for x in ours]
    for backend, x, (cache, queries) in ((fast, qkv, ours), (reference, wide(qkv), expected)):
        q, kv = x[:, :-dim].unflatten(1, (heads, -1))[..., 128:], x[:, -dim:]
        backend.store_latent(q, kv, gain.to(x.dtype), 0.1, angles, cache, slots, queries)
    for each, exact in zip(ours, expected, strict=True):
        assert_close(each, exact)


@pytest.fixture(params=["triton", pytest.param("flashinfer", marks=pytest.mark.gpu)])
def library(request, monkeypatch):
    if request.param == "flashinfer":
        pytest.importorskip("flashinfer", reason="needs the cuda extra")
    monkeypatch.setenv("VLM_ATTENTION", request.param)
    return request.param


def attended(shape, layout, queries, cache):
    return reference.paged_attention(shape, 16).plan(layout)(wide(queries), wide(cache))


@pytest.mark.parametrize(
    ("decodes", "prefills"),
    [([300], []), ([1, 16, 17, 90] * 2, []), ([33, 5], [(130, 137), (0, 1), (0, 19)])],
    ids=["one long decode", "many decodes", "a mixed step"],
)
def test_latent_attention(library, fast, decodes, prefills):
    shape, layout = (
        AttentionShape(16, 1, 576, 0.05, latent=512),
        paged_layout(decodes, prefills, 64),
    )
    cache, queries = random(*shape.cache_shape(64, 16)), random(layout.row_bounds[-1], 16, 576)
    attention = fast.paged_attention(shape, 16)
    assert library in type(attention).__name__.lower()
    assert_close(attention.plan(layout)(queries, cache), attended(shape, layout, queries, cache))


@pytest.mark.parametrize("prefills", [[], [(60, 75)]], ids=["decodes", "a mixed step"])
def test_latent_attention_of_other_sizes(fast, prefills):
    shape, layout = AttentionShape(20, 1, 52, 0.1, latent=40), paged_layout([70, 3], prefills, 64)
    cache, queries = random(*shape.cache_shape(64, 16)), random(layout.row_bounds[-1], 20, 52)
    ours = fast.paged_attention(shape, 16).plan(layout)(queries, cache)
    assert_close(ours, attended(shape, layout, queries, cache))


def test_a_captured_latent_decode_follows_later_plans(library, fast):
    shape = AttentionShape(16, 1, 576, 0.05, latent=512)
    cache, queries = random(*shape.cache_shape(64, 16)), random(2, 16, 576)
    attention = fast.paged_attention(shape, 16, fixed=(2, 64))
    attend = attention.plan(paged_layout([1, 1], [], 64))
    [replay] = fast.capture([lambda: attend(queries, cache)])
    for layout in (paged_layout([700, 3], [], 64), paged_layout([20, 200], [], 64)):
        attention.plan(layout)
        assert_close(replay(), attended(shape, layout, queries, cache))
