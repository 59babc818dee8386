"""Paged attention: the reference against its definition, and the GPU's against the reference."""

import math
import sys
from types import SimpleNamespace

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
from tests.support.layouts import paged_layout, with_gaps
from vlm.backends.cpu import CpuBackend
from vlm.backends.types import AttentionShape

reference = reference_backend()


@pytest.fixture
def fast():
    torch.manual_seed(0)
    return fast_backend()


def test_the_reference_attends_within_each_rows_range():
    shape, layout = (
        AttentionShape(1, 1, 8, 0.5, window=9),
        paged_layout([40, 3], [(5, 33)], 9, 9, [(8, 21)]),
    )
    cache, queries = wide(random(*shape.cache_shape(9, 16))), wide(random(30, 1, 8))
    ours = reference.paged_attention(shape, 16).plan(layout)(queries, cache)
    for row, (start, end) in enumerate(layout.key_ranges):
        pages = layout.pages[layout.page_bounds[min(row, 2)] :].tolist()
        keys, values = cache[:, pages].view(2, -1, 8)[:, start:end]
        torch.testing.assert_close(ours[row], (queries[row] @ keys.T * 0.5).softmax(1) @ values)


def test_the_reference_follows_gaps_sinks_a_cap_and_sharpening():
    shape = AttentionShape(4, 2, 8, 0.5, reply_window=6, sinks=True, cap=1.5, sharpens_from=9)
    layout, sinks = with_gaps(paged_layout([40, 3], [(5, 33)], 9), [7, 2, 11], 6), wide(random(4))
    cache, queries = wide(random(*shape.cache_shape(9, 16))), wide(random(30, 4, 8))
    ours = reference.paged_attention(shape, 16).plan(layout)(queries, cache, sinks)
    for row, (prompt, index) in enumerate([(7, 39), (2, 2), *((11, i) for i in range(5, 33))]):
        pages = layout.pages[layout.page_bounds[min(row, 2)] :].tolist()
        seen = [j for j in range(index + 1) if j < prompt or j > index - 6]
        for head in range(4):
            keys, values = cache[:, pages].view(2, -1, 2, 8)[:, seen, head // 2]
            scores = 1.5 * torch.tanh(keys @ queries[row, head] * 0.5 / 1.5)
            scores *= max(math.log(index, 9), 1)
            weights = torch.cat([scores, sinks[head, None]]).softmax(0)
            torch.testing.assert_close(ours[row, head], weights[:-1] @ values)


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
        ([], [(800, 805)]),
    ],
    ids=["one long decode", "many decodes", "a prompt", "a mixed step", "a follow-up"],
)
def test_paged_attention(attention_library, fast, decodes, prefills):
    shape, layout = AttentionShape(14, 2, 128, 0.1), paged_layout(decodes, prefills, 512)
    cache = random(*shape.cache_shape(512, 16))
    queries = random(layout.row_bounds[-1], 18, 128)[:, :14]  # as it lies among keys and values
    attention = fast.paged_attention(shape, 16)
    assert attention_library in type(attention._causal).__name__.lower()
    expected = reference.paged_attention(shape, 16).plan(layout)(wide(queries), wide(cache))
    assert_close(attention.plan(layout)(queries, cache), expected)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim"), [(9, 3, 64), (2, 2, 80), (32, 1, 16), (4, 2, 256), (8, 1, 512)]
)
def test_paged_attention_with_other_heads(fast, heads, kv_heads, dim):
    shape, layout = AttentionShape(heads, kv_heads, dim, 0.1), paged_layout([70], [(60, 75)], 12)
    cache, queries = random(*shape.cache_shape(12, 16)), random(16, heads, dim)
    expected = reference.paged_attention(shape, 16).plan(layout)(wide(queries), wide(cache))
    assert_close(fast.paged_attention(shape, 16).plan(layout)(queries, cache), expected)


@pytest.mark.parametrize(
    ("dim", "window", "decodes", "prefills", "spans"),
    [
        (128, 300, [700, 2], [(330, 480)], [(350, 450)]),
        (128, 0, [20], [(0, 190), (185, 200)], [(30, 170)]),
        (256, 5, [90], [(0, 100)], []),
        (256, 600, [], [(900, 910)], []),
        (512, 100, [333], [(120, 160)], [(130, 150)]),
    ],
    ids=["a window and a span", "a span", "a tiny window", "split keys", "the largest heads"],
)
def test_key_ranges(attention_library, fast, dim, window, decodes, prefills, spans):
    shape = AttentionShape(4, 2, dim, 0.1, window=window)
    layout = paged_layout(decodes, prefills, 80, window, spans)
    cache, queries = random(*shape.cache_shape(80, 16)), random(layout.row_bounds[-1], 4, dim)
    expected = reference.paged_attention(shape, 16).plan(layout)(wide(queries), wide(cache))
    assert_close(fast.paged_attention(shape, 16).plan(layout)(queries, cache), expected)


@pytest.mark.parametrize(
    ("decodes", "prefills", "prompts"),
    [
        ([400, 90, 30], [(0, 70)], [150, 60, 20, 70]),
        ([], [(130, 260), (300, 304)], [140, 3]),
        ([], [(700, 704)], [600]),
    ],
    ids=["decodes beside a prompt", "replies that are recomputed", "split keys"],
)
def test_gaps(attention_library, fast, decodes, prefills, prompts):
    shape = AttentionShape(2, 1, 128, 0.1, reply_window=20)
    layout = with_gaps(paged_layout(decodes, prefills, 64), prompts, 20)
    cache, queries = random(*shape.cache_shape(64, 16)), random(layout.row_bounds[-1], 2, 128)
    expected = reference.paged_attention(shape, 16).plan(layout)(wide(queries), wide(cache))
    assert_close(fast.paged_attention(shape, 16).plan(layout)(queries, cache), expected)


@pytest.mark.parametrize("prefills", [[(0, 20)], [(600, 602)]], ids=["a prompt", "split keys"])
@pytest.mark.parametrize(
    "shape",
    [
        AttentionShape(16, 2, 64, 0.1, sinks=True),
        AttentionShape(16, 2, 64, 0.1, window=9, sinks=True),
        AttentionShape(4, 2, 128, 0.3, cap=2.0, sharpens_from=6),
    ],
    ids=["sinks", "sinks in a window", "a cap and sharpening"],
)
def test_sinks_and_a_cap(attention_library, fast, shape, prefills):
    layout = paged_layout([150, 1], prefills, 64, shape.window)
    cache = random(*shape.cache_shape(64, 16))
    queries = random(layout.row_bounds[-1], shape.heads, shape.head_dim)
    ours, exact = (each.paged_attention(shape, 16).plan(layout) for each in (fast, reference))
    for _ in range(1 + GPU):  # each layer has its own sinks
        sinks = [3 + 3 * wide(random(shape.heads))] * shape.sinks
        assert_close(ours(queries, cache, *sinks), exact(wide(queries), wide(cache), *sinks))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("prefills", [[], [(2, 5), (3, 21)]], ids=["decodes", "a mixed step"])
@pytest.mark.parametrize(
    "shape",
    [AttentionShape(4, 2, 128, 0.1), AttentionShape(16, 1, 576, 0.1, latent=512)],
    ids=["GQA", "MLA"],
)
def test_nan_elsewhere_in_the_cache_changes_nothing(attention_library, fast, shape, prefills):
    layout = paged_layout([20, 3, 35], prefills, 12)
    cache = random(*shape.cache_shape(12, 16))
    queries = random(layout.row_bounds[-1], shape.heads, shape.head_dim)
    expected = reference.paged_attention(shape, 16).plan(layout)(wide(queries), wide(cache))
    queries[0] = cache[:, layout.pages[:2].tolist()] = torch.nan  # all of the first sequence
    cache[:, sorted({*range(12)} - {*layout.pages})] = torch.nan
    for length, end in zip(layout.lengths, layout.page_bounds[1:], strict=True):
        cache[:, layout.pages[end - 1], length % 16 :] = torch.nan
    for backend in [reference, fast] + [CpuBackend(DEVICE, torch.float32)] * (not GPU):
        attend = backend.paged_attention(shape, 16).plan(layout)
        assert_close(attend(queries.to(backend.dtype), cache.to(backend.dtype))[1:], expected[1:])


@pytest.mark.parametrize("window", [0, 150])
def test_a_captured_decode_follows_later_plans(attention_library, fast, window):
    shape = AttentionShape(14, 2, 128, 0.1, window=window)
    cache, queries = random(*shape.cache_shape(64, 16)), random(2, 14, 128)
    attention = fast.paged_attention(shape, 16, fixed=(2, 64))
    attend = attention.plan(paged_layout([1, 1], [], 64, window))
    [replay] = fast.capture([lambda: attend(queries, cache)])
    for lengths in ([700, 3], [20, 200]):
        layout = paged_layout(lengths, [], 64, window)
        attention.plan(layout)
        expected = reference.paged_attention(shape, 16).plan(layout)(wide(queries), wide(cache))
        assert_close(replay(), expected)


def test_a_plan_serves_several_layers(fast):
    shape, layout = AttentionShape(4, 2, 256, 0.1), paged_layout([40], [(600, 603)], 48)
    ours, exact = (each.paged_attention(shape, 16).plan(layout) for each in (fast, reference))
    for heads in (8, 8, 4):  # a layer that shares another's cache has only queries
        cache, queries = random(*shape.cache_shape(48, 16)), random(4, heads, 256)[:, :4]
        out = random(4, 4, 256)
        ours(queries, cache, out=out)
        assert_close(out, exact(wide(queries), wide(cache)))


def test_a_flashinfer_that_fails_leaves_triton_and_no_workspace(fast, monkeypatch, caplog):
    def plan(layout):
        assert layout.row_bounds[-1] == layout.lengths[0] <= 16 * len(layout.pages)
        raise RuntimeError("no nvcc")

    def broken(shape, page_size, dtype, workspace):
        return SimpleNamespace(plan=plan)  # which is when it compiles

    monkeypatch.delenv("VLM_ATTENTION", raising=False)
    monkeypatch.setattr("vlm.backends.cuda.backend.find_spec", lambda name: True)
    stand_in = SimpleNamespace(FlashInferPaged=broken)
    monkeypatch.setitem(sys.modules, "vlm.backends.cuda.flashinfer_paged", stand_in)
    fast._workspace = torch.zeros(1)
    attention = fast.paged_attention(AttentionShape(4, 2, 128, 0.1), 16)
    assert "no nvcc" in caplog.text and "_workspace" not in vars(fast)
    assert type(attention._causal).__name__ == "TritonPaged"
