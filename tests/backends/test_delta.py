"""The gated delta rule: the reference against transformers, and Triton against the reference."""

import pytest
import torch
from transformers import Qwen3_5TextConfig
from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5GatedDeltaNet

from tests.support.kernels import DEVICE, GPU, fast_backend, random, reference_backend, wide
from tests.support.layouts import state_layout
from vlm.backends import Backend
from vlm.backends.types import FRESH, DeltaShape, DeltaWeights
from vlm.errors import LoadError


@torch.no_grad()
def test_the_reference_matches_transformers_from_any_snapshot():
    torch.manual_seed(0)
    shape = DeltaShape(key_heads=2, value_heads=6, key_dim=8, value_dim=12, taps=4)
    config = Qwen3_5TextConfig(
        hidden_size=32,
        linear_num_key_heads=2,
        linear_num_value_heads=6,
        linear_key_head_dim=8,
        linear_value_head_dim=12,
    )
    layer, x = Qwen3_5GatedDeltaNet(config, 0), torch.randn(90, 32)
    for parameter in layer.parameters():
        parameter.normal_(std=0.4)
    layer.A_log -= 2  # a long memory
    expected = layer(x[None])[0]

    parts = layer.in_proj_qkv, layer.in_proj_z, layer.in_proj_b, layer.in_proj_a
    projected = torch.cat([part(x) for part in parts], 1)
    weights = DeltaWeights(
        layer.conv1d.weight[:, 0], layer.A_log, layer.dt_bias, layer.norm.weight, 1e-6
    )
    pools = [torch.randn(size) for size in shape.state_shapes(4)]
    delta = Backend(torch.device("cpu"), torch.float32).gated_delta(shape)

    def check(rows, runs):
        out = delta.plan(state_layout(runs))(projected[rows], weights, *pools)
        torch.testing.assert_close(layer.out_proj(out), expected[rows], atol=1e-4, rtol=1e-4)

    check([*range(70)], [(FRESH, 70, {1: 1, 40: 2, 69: 3})])
    check([70, *range(2, 9), *range(41, 90)], [(3, 1, {0: 3}), (1, 7, {}), (2, 49, {})])
    check([71, 72, 2], [(3, 2, {0: 3}), (1, 1, {})])


SHAPE = DeltaShape(16, 48, 128, 128, 4) if GPU else DeltaShape(2, 4, 16, 16, 4)


class Layer:
    """A random layer, with one pair of pools for the kernels and one for the reference."""

    def __init__(self, shape=SHAPE):
        torch.manual_seed(0)
        self.shape, heads = shape, shape.value_heads
        rates = torch.linspace(-7, 2, heads, device=DEVICE)  # memories from long to none
        conv, gain = random(shape.channels, shape.taps) / 2, random(shape.value_dim)
        self.weights = DeltaWeights(conv, rates, random(heads), gain, 1e-6)
        conv_size, state_size = shape.state_shapes(20)
        self.pools = random(*conv_size)[::2], wide(random(*state_size))[::2]
        # The value heads of a key head each keep a copy of its inputs.
        copies = self.pools[0].unflatten(2, (shape.key_heads, -1))[..., : 2 * shape.key_dim]
        copies[:] = copies[:, :, :, :1].clone()
        self.exact_pools = [wide(pool) for pool in self.pools]

    def projected(self, rows):
        heads = self.shape.value_heads
        width = self.shape.channels + heads * self.shape.value_dim + 2 * heads
        return (random(rows, width + 16) + random(width + 16))[:, :width]  # keys are alike

    def check(self, layout, projected, ours):
        run = reference_backend().gated_delta(self.shape).plan(layout)
        exact = run(wide(projected), self.weights, *self.exact_pools)
        # Each row and each slot is judged alone, so that one wrong one cannot hide among many.
        for mine, theirs in zip((ours, *self.pools), (exact, *self.exact_pools), strict=True):
            errors = (mine - theirs).flatten(1).norm(dim=1) / theirs.flatten(1).norm(dim=1)
            assert errors.max() < (0.015 if GPU else 1e-4)


STEPS = {
    "decodes": ([(1, 1, {0: 1}), (FRESH, 1, {0: 2}), (3, 1, {0: 4}), (3, 1, {})], 4),
    "drafts": ([(1, 5, {0: 1, 1: 2, 2: 3, 3: 4, 4: 5}), (6, 2, {0: 7, 1: 6})], 7),
    "a short prefill": ([(1, 1, {0: 1}), (2, 11, {4: 3, 10: 2})], 1),
    "a prompt": ([(FRESH, 4000 if GPU else 129, {128: 1})], 0),
    "snapshots": ([(1, 150, {0: 1, 1: 2, 65: 3, 149: 4})], 0),
    "a mixed step": ([(1, 2, {0: 1, 1: 2}), (3, 64, {63: 4}), (3, 1, {0: 5}), (6, 70, {69: 6})], 2),
}


@pytest.mark.parametrize("name", STEPS)
def test_the_kernels_match_the_reference(name):
    layer, layout = Layer(), state_layout(*STEPS[name])
    projected = layer.projected(len(layout.sources))
    run = fast_backend().gated_delta(SHAPE).plan(layout)
    layer.check(layout, projected, run(projected, layer.weights, *layer.pools))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("backend", [reference_backend, fast_backend])
def test_nan_stays_in_its_own_run(backend):
    layer, fine = Layer(), [1, *range(5, 22)]
    runs = [(1, 1, {0: 1}), (FRESH, 1, {0: 2}), (3, 3, {2: 3}), (FRESH, 17, {16: 4}), (5, 2, {})]
    projected = layer.projected(24)
    projected[[0, 2, 3, 4, 22, 23]] = layer.pools[0][:] = layer.pools[1][:] = torch.nan
    run = backend().gated_delta(SHAPE).plan(state_layout(runs, 2))
    assert run(projected, layer.weights, *layer.pools)[fine].isfinite().all()
    assert all(pool[[2, 4]].isfinite().all() for pool in layer.pools)


def test_the_published_head_size():
    shape = DeltaShape(1, 1, 128, 128, 4)
    layer, layout = Layer(shape), state_layout([(1, 1, {0: 1}), (2, 70, {69: 2})], 1)
    projected, run = layer.projected(71), fast_backend().gated_delta(shape).plan(layout)
    layer.check(layout, projected, run(projected, layer.weights, *layer.pools))


def test_a_captured_decode_follows_later_plans():
    layer, backend = Layer(), fast_backend()
    projected, delta = layer.projected(3), backend.gated_delta(SHAPE, fixed_rows=3)
    run = delta.plan(state_layout([(0, 1, {})] * 3, 3))
    [replay] = backend.capture([lambda: run(projected, layer.weights, *layer.pools)])
    for runs in ([(1, 3, {0: 1, 2: 2})], [(2, 1, {0: 2}), (1, 1, {0: 3}), (FRESH, 1, {0: 4})]):
        layout = state_layout(runs, 3)
        delta.plan(layout)
        layer.check(layout, projected, replay())


def test_other_head_sizes_are_refused():
    with pytest.raises(LoadError, match="keys of 128 and values of 96"):
        fast_backend().gated_delta(DeltaShape(2, 4, 128, 96, 4))
