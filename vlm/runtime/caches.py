"""The device's side of the cache groups: their tensors, and the kernels that read them."""

import math
from collections.abc import Callable, Iterable, Mapping

import numpy as np
import torch
from torch import Tensor

from vlm.backends import Backend
from vlm.backends.types import GatedDelta, PagedAttention
from vlm.llm.batch import CacheGroup, Caches, KVGroup, StateGroup
from vlm.runtime.batches import (
    WINDOW_SLOT,
    lay_out,
    state_layout,
    window_layout,
    with_reply_window,
    with_two_way_spans,
)
from vlm.scheduler.budgets import Budgets
from vlm.step import Chunk

Kernels = Mapping[CacheGroup, Callable[..., Tensor]]


def allocate(backend: Backend, layers: Mapping[int, CacheGroup], budgets: Budgets) -> Caches:
    """Allocate each layer's cache. Layers of one kind use the same page or slot numbers."""

    def zeros(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return torch.zeros(shape, dtype=dtype, device=backend.device)

    def pools(group: CacheGroup) -> tuple[Tensor, ...]:
        if isinstance(group, StateGroup):
            inputs, state = group.shape.state_shapes(budgets.state_slots)
            return zeros(inputs, backend.dtype), zeros(state, torch.float32)
        pages = budgets.window_pages if group.shape.window else budgets.pages
        return (zeros(group.shape.cache_shape(pages, budgets.page_size), backend.cache_dtype),)

    return {index: pools(group) for index, group in layers.items()}


def unit_bytes(group: CacheGroup, value_bytes: int, cache_bytes: int) -> int:
    """Return what one layer of the group takes for a token, or for a slot of state."""
    if isinstance(group, KVGroup):
        return math.prod(group.shape.cache_shape(1, 1)) * cache_bytes
    inputs, state = group.shape.state_shapes(1)
    return math.prod(inputs) * value_bytes + math.prod(state) * torch.float32.itemsize


class Planner:
    """Prepares every cache group's kernel for a step. A plan lasts until the next."""

    def __init__(
        self,
        backend: Backend,
        groups: Iterable[CacheGroup],
        page_size: int,
        fixed: tuple[int, int] | None = None,
    ) -> None:
        """With `fixed` (rows, longest context), it plans one-row chunks for a CUDA graph."""
        self._page_size = page_size
        self._paged: dict[KVGroup, PagedAttention] = {}
        self._recurrent: dict[StateGroup, GatedDelta] = {}
        for group in dict.fromkeys(groups):
            if isinstance(group, StateGroup):
                self._recurrent[group] = backend.gated_delta(group.shape, fixed and fixed[0])
                continue
            most = None
            if fixed:
                rows, tokens = fixed
                if group.shape.window:  # it may begin within a page
                    tokens = min(tokens, group.shape.window + page_size - 1)
                most = rows, rows * -(-tokens // page_size)
            self._paged[group] = backend.paged_attention(group.shape, page_size, most)

    def plan(self, decodes: list[Chunk], prefills: list[Chunk]) -> tuple[np.ndarray, Kernels]:
        """Return the rows' inputs, as `lay_out` has them, and each group's kernel."""
        chunks, size = decodes + prefills, self._page_size
        inputs, full = lay_out(decodes, prefills, size)
        kernels: dict[CacheGroup, Callable[..., Tensor]] = {}
        for group, attention in self._paged.items():
            layout = full
            if group.shape.window:
                inputs[WINDOW_SLOT], layout = window_layout(
                    chunks, full, group.shape.window, size, group.chunked
                )
            if group.shape.reply_window:
                layout = with_reply_window(chunks, layout, group.shape.reply_window)
            if group.two_way and prefills:
                layout = with_two_way_spans(chunks, layout)
            kernels[group] = attention.plan(layout)
        for state, recurrence in self._recurrent.items():
            kernels[state] = recurrence.plan(state_layout(decodes, prefills))
        return inputs, kernels
