"""Runs planned steps on the device. It owns the KV cache, and never waits for a result."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate

import torch
from msgspec.structs import astuple
from torch import Tensor

from vlm.backends import Backend
from vlm.backends.types import Download
from vlm.llm.batch import ForwardBatch
from vlm.llm.forward import ForwardPass, HiddenStates
from vlm.models.model import Model
from vlm.runtime.batches import ADAPTER, POSITIONS, SLOT, TOKEN, WINDOW_SLOT, buffer_index, row_of
from vlm.runtime.caches import Kernels, Planner, allocate
from vlm.runtime.drafter import Drafter
from vlm.runtime.features import Features
from vlm.runtime.graphs import Graphs
from vlm.runtime.relay import Relay
from vlm.runtime.sampler import Sampled, Sampler
from vlm.runtime.scoring import Scored, score
from vlm.runtime.sizing import Sizes
from vlm.step import Chunk, StepPlan

Pass = tuple[ForwardBatch, HiddenStates]


class Runner:
    """Turns a `StepPlan` into tokens: `forward`, then `sample`, then `finish`."""

    def __init__(
        self, backend: Backend, model: Model, sizes: Sizes, watched: Sequence[int] = ()
    ) -> None:
        """With no draft head, `auxiliary` gets each step's inputs to the `watched` layers."""
        decoder, head, budgets = model.decoder, model.draft_head, sizes.budgets
        backend.lean = sizes.lean
        self.backend, self._head, self._page_size = backend, decoder.head, budgets.page_size
        self.features = Features(backend, model, sizes.tower_tokens)
        self._adapted, self.is_first, self._is_last = (
            model.adapters > 0,
            decoder.is_first,
            decoder.is_last,
        )
        self._relay = Relay(backend, decoder.relayed_width, sizes.decode_rows * (not self.is_first))
        self._sampler = Sampler(backend, budgets.max_running, decoder.config.vocab_size)
        # What sampling needs of the last forward pass, beside its logits
        self._states: Tensor | None = None
        self._drafts: Download | None = None
        self._scored: list[Scored] = []
        self._follow: Callable[[], None] | None = None
        self.auxiliary: list[Tensor] = []

        self._caches = allocate(backend, decoder.cached_layers, budgets)
        auxiliary = head.auxiliary_layers if head else watched
        self._decoder = ForwardPass(decoder, self._caches, self._adapted, auxiliary)
        groups = decoder.cached_layers.values()
        self._planner = Planner(backend, groups, budgets.page_size)
        self._graphs = Graphs(backend, groups, sizes, sizes.decode_rows, self._decode)
        self._drafter = head and Drafter(backend, head, sizes, self._sampler.tokens)

    def forward(self, plan: StepPlan) -> Tensor:
        """Compute logits, with a row for each chunk that samples, and for each draft.

        A stage before a pipeline's last relays its hidden states instead, and returns those.
        """
        self._follow, self._scored = None, []  # a failed step's would hold on to its tensors
        if self.is_first:
            self._prepare_inputs(plan)
        decodes = plan.decodes if plan.decodes or plan.prefills else [self._graphs.padding]
        rows = sum(chunk.end - chunk.start for chunk in decodes)
        self._drafts = self._draft(decodes) if rows > len(decodes) else None
        # Groups that share experts all replay the same graph, or none.
        padded, prefills = astuple(plan.lockstep) if plan.lockstep else (rows, plan.prefills)
        if prefills or padded > self._graphs.most:
            self.backend.lockstep_rows = padded
            batch, states = self._run(decodes, plan.prefills, rows)
            self._states = states.final
        else:
            batch, states = self._replay(decodes, rows, padded)
            self._states = None
        if not self._is_last:
            self._relay.send(states.final)
            return states.final
        if self._drafter and plan.chunks:
            self._follow = partial(self._drafter.follow, plan.chunks, batch, states.auxiliary)
        else:
            self.auxiliary = states.auxiliary
        adapters, wanted = batch.adapters, batch.wanted
        if adapters is not None and wanted is not None:
            adapters = adapters[wanted]
        return self._head(states.final, adapters)

    def sample(self, plan: StepPlan, logits: Tensor) -> Sampled:
        """Choose the step's tokens, and start their download."""
        chunks = [chunk for chunk in plan.chunks if chunk.sampling]
        sampled = self._sampler(logits, chunks, self._states, self._drafts)
        return replace(sampled, prompts=tuple(self._scored)) if self._scored else sampled

    def finish(self) -> None:
        """Update any draft head's cache. The step's tokens need not wait for that."""
        if self._follow:
            self._follow()

    def _prepare_inputs(self, plan: StepPlan) -> None:
        """Get the tokens and the features that the embedding reads. Only a leader samples."""
        self.features.forget(plan.evict)
        if self._is_last:
            self.backend.group.broadcast(self._sampler.tokens)
        elif plan.decodes:
            given = [(buffer_index(c.request_slot, c.start), c.token or 0) for c in plan.decodes]
            self._sampler.tokens.index_copy_(0, *self.backend.indices(given).unbind(1))
        if plan.encode:
            self.features.encode(plan.encode)

    def _draft(self, decodes: list[Chunk]) -> Download:
        """Put the drafts in the token buffer. Returns the tokens of all the step's rows."""
        tokens, indices = self._sampler.tokens, self.backend.indices
        if self._drafter:
            self._drafter.propose(decodes)
        else:
            made = [
                (buffer_index(c.request_slot, i), x)
                for c in decodes
                for i, x in enumerate(c.drafts, c.start + 1)
            ]
            tokens.index_copy_(0, *indices(made).unbind(1))
        places = [buffer_index(c.request_slot, i) for c in decodes for i in range(c.start, c.end)]
        return self.backend.download([tokens[indices(places)]])

    def _run(self, decodes: list[Chunk], prefills: list[Chunk], decoded: int) -> Pass:
        """Run a step that no decode graph fits. Its first `decoded` rows are decodes."""
        inputs, kernels = self._planner.plan(decodes, prefills)
        bounds = [*accumulate((c.end - c.start for c in prefills), initial=decoded)]
        features = [
            (first + rows.offset, self.features.rows(rows))
            for chunk, first in zip(prefills, bounds, strict=False)
            for rows in chunk.features
            if self.is_first
        ]
        wanted = [*range(decoded)]
        wanted += [end - 1 for c, end in zip(prefills, bounds[1:], strict=True) if c.sampling]
        # A step that samples nothing still returns a row, so that no kernel gets an empty batch.
        wanted = wanted or [0]
        batch = self._batch(self.backend.upload(inputs), decoded, kernels)
        batch = replace(batch, features=features, wanted=self.backend.indices(wanted))
        if not self.is_first:
            batch = replace(batch, relayed=self._relay.receive(bounds[-1], for_graph=False))
        if not (self._is_last and any(chunk.scoring for chunk in prefills)):
            return batch, self._decoder(batch)
        states = self._decoder(replace(batch, wanted=self.backend.indices([*range(bounds[-1])])))
        self._scored = [
            score(self._head, chunk, states.final[first:], self._adapted)
            for chunk, first in zip(prefills, bounds, strict=False)
            if chunk.scoring
        ]
        return batch, replace(states, final=states.final[batch.wanted])

    def _replay(self, decodes: list[Chunk], rows: int, padded: int) -> Pass:
        """Replay a decode graph. A draft is one more decode, so it needs no graph of its own."""
        if rows > len(decodes):
            size = self._page_size
            decodes = [row_of(c, index, size) for c in decodes for index in range(c.start, c.end)]
        replay = self._graphs.load(decodes, padded)
        if not self.is_first:
            self._relay.receive(rows, for_graph=True)
        batch, states = replay()
        if self._drafter or self._adapted:  # they read the batch, so its padding is cut off
            batch = replace(
                batch,
                token_ids=batch.token_ids[:rows],
                positions=batch.positions[:, :rows],
                slots=batch.slots[:rows],
                adapters=None if batch.adapters is None else batch.adapters[:rows],
            )
        return batch, HiddenStates(states.final[:rows], states.auxiliary)

    def _decode(self, inputs: Tensor, kernels: Kernels) -> Pass:
        """The pass that decode graphs capture."""
        self.backend.lockstep_rows = rows = inputs.shape[1]
        batch = self._batch(inputs, rows, kernels)
        if not self.is_first:
            batch = replace(batch, relayed=self._relay.latest[:rows])
        return batch, self._decoder(batch)

    def _batch(self, inputs: Tensor, decoded: int, kernels: Kernels) -> ForwardBatch:
        """The first `decoded` rows get their tokens from the token buffer, on the device."""
        tokens = inputs[TOKEN]
        if decoded:
            sampled = self._sampler.tokens[tokens[:decoded]]
            tokens = sampled if decoded == len(tokens) else torch.cat([sampled, tokens[decoded:]])
        return ForwardBatch(
            token_ids=tokens,
            positions=inputs[POSITIONS],
            slots=inputs[SLOT],
            window_slots=inputs[WINDOW_SLOT],
            caches=self._caches,
            kernels=kernels,
            adapters=inputs[ADAPTER] if self._adapted else None,
        )
