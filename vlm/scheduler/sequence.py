"""One request's progress through the scheduler."""

import time

import numpy as np
from msgspec.structs import replace

from vlm.inputs import Request
from vlm.scheduler.cache.radix import Node
from vlm.scheduler.drafting import Drafting
from vlm.step import (
    Chunk,
    FeatureRows,
    GrammarMatcher,
    History,
    Logprobs,
    Scoring,
    StateSlots,
    WindowPages,
)

# A chunk's part of each cache group
Allocation = tuple[tuple[int, ...], WindowPages | None, StateSlots | None]
# A template ends a prompt with up to so many tokens that it drops from the next turn's history,
# such as those that open or close the thinking.
_TEMPLATE_TAIL = 8


class Sequence:
    """A request, from its arrival to its last token.

    It counts tokens at three stages: committed <= scheduled <= length + pending.
    `length` tokens are known to the host, and `pending` more are being sampled by steps in
    flight. Steps have been planned for the keys and values of `scheduled` tokens, and have
    finished for `committed`.
    """

    def __init__(
        self, request: Request, matcher: GrammarMatcher | None = None, reply_window: int = 0
    ) -> None:
        self.id, self.prompt, self.sampling = request.id, request.prompt, request.sampling
        self.matcher, self.priority = matcher, request.priority
        self.arrived, self.queued = time.monotonic(), 0.0
        self.output: list[int] = []
        self.prompt_logprobs: list[Logprobs] = []  # so far, if it asked for them
        self.length = len(self.prompt)
        self.pending = self.scheduled = self.committed = 0
        self.steps_in_flight = 0
        self.cached_tokens: int | None = None  # set on first admission
        self.matched = 0  # tokens in the radix tree at admission, which may be more than its hit
        self.alone_until = 0  # after a failed step, its prefill has no batch mates up to this token
        self.failures = 0  # decode steps that failed with it among them
        self.finished = False
        self.is_long = False  # see `lengthen`
        self.drafting: Drafting | None = None

        # Held only while it runs.
        self.request_slot = -1
        self.decoding = False  # its last token is in its request slot, on the device
        self.pages: list[int] = []  # those of `path`, then private ones
        self.path: list[Node] = []
        self.pins: set[int] = set()  # indices of the items that it keeps in the encoder cache

        # A generated token sits at its index plus this.
        self._mrope_delta = int(self.prompt.positions.max()) + 1 - len(self.prompt)
        self._reply_window = reply_window
        self._item_ends = {span.item: span.end for span in self.prompt.spans}

    @property
    def wants_token(self) -> bool:
        """Whether it needs a token beyond those that are being sampled."""
        return not self.finished and len(self.output) + self.pending < self.sampling.max_tokens

    @property
    def queue_order(self) -> tuple[int, float]:
        """Its place in line. The first is admitted first, and the last is preempted first."""
        return self.priority, self.arrived

    @property
    def scores_prompt(self) -> bool:
        """Whether it has yet to report the log probabilities of its prompt."""
        return self.sampling.prompt_logprobs is not None and not self.output

    @property
    def longest_hit(self) -> int:
        """How many tokens a prefix hit may skip: none whose logits are still needed."""
        return len(self.prompt_logprobs) if self.scores_prompt else self.length - 1

    def branches(self, page_size: int) -> set[int]:
        """The page boundaries in its prompt at which a later request is likely to part from it.

        They are before the ends of the prompt, of its last media, and of what was found shared.
        """
        media = [span.end for span in self.prompt.spans[-1:]]
        places = len(self.prompt) - _TEMPLATE_TAIL, self.matched, *media
        return {place - place % page_size for place in places}

    def lengthen(self, short_context: int) -> None:
        """Move it to LongRoPE's long frequencies. It must hold no cache.

        Its positions are shifted to where the decoder applies those, and its first key is changed
        so that it shares pages only with other long sequences.
        """
        keys = self.prompt.keys.copy()
        keys[0] = ~keys[0]
        self.prompt = replace(
            self.prompt, keys=keys, positions=self.prompt.positions + short_context
        )
        self._mrope_delta += short_context
        self.is_long = True

    def spent_pins(self) -> list[int]:
        """List the pinned items that it is past."""
        return [item for item in self.pins if self._item_ends[item] <= self.committed]

    def edge(self, page: int, page_size: int) -> bytes:
        """Return the key under which the radix tree files one of its pages.

        Past a reply window, what a token saw depends on where the prompt ended, so the key says.
        """
        start, prompt = page * page_size, len(self.prompt)
        keys = self._joined(self.prompt.keys, start, start + page_size).tobytes()
        slid = 0 < self._reply_window < start + page_size - prompt
        return keys + prompt.to_bytes(4) if slid else keys

    def decode_chunk(self, end: int, allocation: Allocation, drafts: tuple[int, ...] = ()) -> Chunk:
        """Schedule its next token, and drafts up to `end`: those given, or a draft head's."""
        start, (pages, window, state) = self.scheduled, allocation
        self._advance(end, samples=True)
        return Chunk(
            id=self.id,
            request_slot=self.request_slot,
            start=start,
            end=end,
            pages=pages,
            mrope_delta=self._mrope_delta,
            sampling=self.sampling,
            matcher=self.matcher,
            adapter=self.prompt.adapter,
            prompt_length=len(self.prompt),
            token=self.output[-1] if self.pending == 1 else None,
            drafts=drafts,
            min_stop_index=len(self.prompt) + self.sampling.min_tokens,
            window=window,
            state=state,
        )

    def prefill_chunk(self, end: int, allocation: Allocation) -> Chunk:
        """Schedule its known tokens up to `end`: the prompt, and after a preemption the output."""
        pages, window, state = allocation
        start, prompt, samples = self.scheduled, self.prompt, end == self.length
        positions = prompt.positions[:, start:end]
        if end > len(prompt):
            generated = np.arange(max(start, len(prompt)), end) + self._mrope_delta
            positions = np.concatenate([positions, np.tile(generated, (3, 1))], axis=1)
        features = []
        for span in prompt.spans:
            first, last = max(span.start, start), min(span.end, end)
            if first < last:
                digest, row = prompt.items[span.item].digest, span.first_row + first - span.start
                features.append(FeatureRows(first - start, last - first, digest, row, span.two_way))
        history = scoring = None
        if self.scores_prompt and len(targets := prompt.token_ids[start + 1 : end + 1]):
            scoring = Scoring(targets, self.sampling.prompt_logprobs or 0)
        if samples and (self.sampling.penalised or self.sampling.ngram_ban):
            history = History(self._joined(prompt.token_ids, 0, end), len(prompt))
        self._advance(end, samples)
        return Chunk(
            id=self.id,
            request_slot=self.request_slot,
            start=start,
            end=end,
            pages=pages,
            mrope_delta=self._mrope_delta,
            sampling=self.sampling if samples else None,
            matcher=self.matcher,
            adapter=prompt.adapter,
            prompt_length=len(prompt),
            token_ids=self._joined(prompt.token_ids, start, end),
            positions=positions,
            features=tuple(features),
            history=history,
            scoring=scoring,
            min_stop_index=len(prompt) + self.sampling.min_tokens,
            window=window,
            state=state,
        )

    def _advance(self, end: int, samples: bool) -> None:
        self.scheduled = end
        self.steps_in_flight += 1
        self.pending += samples
        self.decoding = samples

    def _joined(self, head: np.ndarray, start: int, end: int) -> np.ndarray:
        """A slice of `head`, which is as long as the prompt, followed by the output."""
        if end <= len(head):
            return head[start:end]
        tail = self.output[max(start - len(head), 0) : end - len(head)]
        return np.concatenate([head[start:], np.array(tail, np.int64)])
