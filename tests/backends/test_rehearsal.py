"""A rehearsal compiles kernels, and launches none."""

import pytest
import torch

from tests.support.kernels import assert_close, fast_backend, random, reference_backend, wide
from vlm.backends.cuda.kernels.rehearsal import rehearsal
from vlm.backends.types import Router, Routing


def test_nothing_is_written_until_it_ends_even_by_an_error():
    x, residual, weight = random(3, 72), random(3, 72), random(72)
    backend, before = fast_backend(), residual.clone()
    with pytest.raises(KeyError), rehearsal():
        backend.norm(x, residual, weight, None, 1e-6)
        raise KeyError
    assert torch.equal(residual, before)
    backend.norm(x, residual, weight, None, 1e-6)
    assert_close(residual, wide(before) + wide(x))


def test_routes_can_still_be_used_as_indices(monkeypatch):
    x, router = random(5, 64), Router(Routing(2, normalize=True), random(6, 64), None, None)
    monkeypatch.setattr(
        torch.Tensor, "new_empty", lambda x, *shape, **more: x.new_full(shape, 99, **more)
    )
    with rehearsal():
        ids = fast_backend().route(x, router).ids
    assert 0 <= ids.min() <= ids.max() < 6


@pytest.mark.gpu
def test_the_first_real_launch_has_nothing_to_compile_or_load(monkeypatch):
    from triton import knobs

    backend, calls = fast_backend(), [(random(1, n), random(40, n), None) for n in (168, 184)]
    with rehearsal():
        for call in calls:
            backend.linear(*call)
    for hook in ("jit_cache_hook", "kernel_load_start_hook"):
        monkeypatch.setattr(knobs.runtime, hook, lambda *_, **__: pytest.fail("too late"))
    for x, weight, _ in calls:
        expected = reference_backend().linear(wide(x), wide(weight), None)
        assert_close(backend.linear(x, weight, None), expected)
