"""Runs planned steps on the device. It owns the KV pool, and never waits for a result."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from vlm.backends import Backend
from vlm.backends.types import AttendPaged, PagedAttention
from vlm.llm.batch import ForwardBatch
from vlm.models.model import Model
from vlm.runtime.batches import PADDING, POSITIONS, SLOT, TOKEN, lay_out
from vlm.runtime.features import Features
from vlm.runtime.sampler import Sampled, Sampler
from vlm.runtime.sizing import Sizes
from vlm.step import Chunk, StepPlan


@dataclass(frozen=True)
class _Graph:
    """A captured decode step. Write its inputs and plan its attention, then replay it."""

    size: int
    inputs: Tensor
    attention: PagedAttention
    replay: Callable[[], Tensor]


class Runner:
    def __init__(self, backend: Backend, model: Model, sizes: Sizes) -> None:
        config, budgets = model.decoder.config, sizes.budgets
        self.backend, self._decoder, self._page_size = backend, model.decoder, budgets.page_size
        self.features = Features(model.tower, sizes.tower_tokens)
        self._sampler = Sampler(backend, budgets.seats, config.vocab_size)
        self._states: Tensor | None = None  # of the last forward pass, if it could be embedding
        # Zeros, since attention may multiply the unused slots of a page by a zero weight.
        shape = config.attention.cache_shape(budgets.pages, budgets.page_size)
        self._caches = [
            torch.zeros(shape, dtype=backend.cache_dtype, device=backend.device)
            for _ in range(config.layers)
        ]
        self._attention = backend.paged_attention(config.attention, budgets.page_size)
        pages_each = -(-sizes.max_model_len // budgets.page_size)
        # The largest is captured first, so that the others fit in its memory.
        graph_sizes = reversed(backend.graph_sizes(budgets.seats))
        self._graphs = [self._capture(size, pages_each) for size in graph_sizes][::-1]

    def forward(self, plan: StepPlan) -> Tensor:
        """Logits, with a row for each chunk that samples."""
        self.features.forget(plan.evict)
        index = bisect_left(self._graphs, len(plan.decodes), key=lambda graph: graph.size)
        if plan.prefills or index == len(self._graphs):
            self._states = self._run(plan)
            return self._decoder.head(self._states)
        self._states = None
        return self._decoder.head(self._replay(self._graphs[index], plan.decodes))

    def sample(self, plan: StepPlan, logits: Tensor) -> Sampled:
        return self._sampler(
            logits, [chunk for chunk in plan.chunks if chunk.sampling], self._states
        )

    def _run(self, plan: StepPlan) -> Tensor:
        if plan.encode:
            self.features.encode(plan.encode)
        inputs, layout = lay_out(plan.decodes, plan.prefills, self._page_size)
        bounds = layout.row_bounds.tolist()
        features = [
            (first + rows.offset, self.features.rows(rows))
            for chunk, first in zip(plan.prefills, bounds[layout.decodes :], strict=False)
            for rows in chunk.features
        ]
        # A step that samples nothing still returns a row, so that no kernel gets an empty batch.
        wanted = [end - 1 for c, end in zip(plan.chunks, bounds[1:], strict=True) if c.sampling]
        attend = self._attention.plan(layout)
        batch = self._batch(self.backend.upload(inputs), layout.decodes, attend)
        rows = self.backend.upload(np.array(wanted or [0], np.int64))
        return self._decoder(replace(batch, features=features, wanted=rows))

    def _replay(self, graph: _Graph, decodes: list[Chunk]) -> Tensor:
        padded = decodes + [PADDING] * (graph.size - len(decodes))
        inputs, layout = lay_out(padded, [], self._page_size)
        graph.attention.plan(layout)
        graph.inputs.copy_(self.backend.upload(inputs))
        return graph.replay()[: len(decodes)]

    def _capture(self, size: int, pages_each: int) -> _Graph:
        shape, fixed = self._decoder.config.attention, (size, size * pages_each)
        attention = self.backend.paged_attention(shape, self._page_size, fixed)
        padding, layout = lay_out([PADDING] * size, [], self._page_size)
        inputs, attend = self.backend.upload(padding).clone(), attention.plan(layout)
        replay = self.backend.capture(lambda: self._decoder(self._batch(inputs, size, attend)))
        return _Graph(size, inputs, attention, replay)

    def _batch(self, inputs: Tensor, decodes: int, attend: AttendPaged) -> ForwardBatch:
        tokens = inputs[TOKEN]
        if decodes:
            sampled = self._sampler.last_tokens[tokens[:decodes]]
            tokens = sampled if decodes == len(tokens) else torch.cat([sampled, tokens[decodes:]])
        return ForwardBatch(tokens, inputs[POSITIONS], inputs[SLOT], self._caches, attend)
