"""Continuous batching: one token budget for chunked prefill and decode, by priority and arrival.

A step may be planned while the one before it is still in flight. What keeps that safe:

1. Steps run on the device, and are committed, in the order that they were planned.
2. A sequence keeps its request slot, cache and pins until none of its steps is in flight.
3. Only what is committed enters the prefix cache, or is released behind the sequence.
4. Preemption waits until no step is in flight, so it never loses a sampled token.
5. A step with drafts is alone in flight: until it is committed, its sequences' lengths are unknown.

A pipeline has a step in flight for each stage. Its first stage cannot read what its last sampled,
so there a sequence decodes only once its last token is committed, which makes rule 5 needless.

At most one running sequence is part of the way through its prefill.
"""

import sys
import time
from bisect import insort
from operator import attrgetter

from vlm.inputs import MediaItem, Request
from vlm.scheduler.budgets import Budgets
from vlm.scheduler.cache.manager import CacheManager
from vlm.scheduler.drafting import Drafting
from vlm.scheduler.encoder_cache import EncoderCache
from vlm.scheduler.sequence import Sequence
from vlm.step import Chunk, FinishReason, Gauges, GrammarMatcher, Progress, StepPlan, StepResult

# Under more load than this, throughput matters more than the gaps in a stream.
_SMOOTH_STREAMS, _SMOOTH_WAITING = 64, 4
_QUEUE_ORDER = attrgetter("queue_order")
_NOT_FINITE = (
    "the model's logits are not finite, so it has no answer; in float16 that is usually an "
    "overflow, which dtype bfloat16 or float32 avoids, and otherwise the weights may be damaged"
)


class Scheduler:
    """Decides what each step computes.

    It takes only requests that fit an empty cache, with items that fit an empty encoder cache.
    """

    def __init__(self, budgets: Budgets) -> None:
        self.budgets = budgets
        self.cache = CacheManager(budgets)
        self.features = EncoderCache(budgets.feature_tokens)
        self.waiting: list[Sequence] = []  # in queue order
        self.running: dict[int, Sequence] = {}
        self.preemptions = self.drafted = self.accepted = 0
        self._request_slots = list(reversed(range(budgets.max_running)))
        self._steps_in_flight, self._verifying = 0, False
        self._smooth = 0  # `Budgets.smooth_tokens` if it applies to the step being planned

    def add(self, request: Request, matcher: GrammarMatcher | None = None) -> None:
        """Queue a request."""
        sequence = Sequence(request, matcher, self.budgets.reply_window)
        insort(self.waiting, sequence, key=_QUEUE_ORDER)

    def gauges(self) -> Gauges:
        """Report how full the queue and the caches are."""
        return Gauges(
            len(self.running),
            len(self.waiting),
            *self.cache.usage(),
            self.features.capacity - self.features.available,
            self.features.capacity,
            self.preemptions,
            self.drafted,
            self.accepted,
        )

    def abort(self, request_id: int) -> None:
        """End a request, which may have finished already."""
        if sequence := self.running.get(request_id):
            sequence.finished = True
            if not sequence.steps_in_flight:
                self._release(sequence)
        else:
            self.waiting = [each for each in self.waiting if each.id != request_id]

    def plan(self, decodes_only: bool = False) -> StepPlan | None:
        """Plan the next step. None if nothing can be done before a commit or a new request."""
        if (
            self._verifying
            or not self._restart_outgrown()
            or not self._preempt_for_priority()
            or (decoding := self._reserve_decode_pages()) is None
        ):
            return None
        plan = StepPlan([], [], [], [])
        light = 0 < len(decoding) <= _SMOOTH_STREAMS and len(self.waiting) <= _SMOOTH_WAITING
        self._smooth = self.budgets.smooth_tokens * light
        if not decodes_only:
            if self._smooth and self._encode_ahead(plan):
                return plan
            self._add_prefills(plan, (self._smooth or self.budgets.step_tokens) - len(decoding))
        if any(chunk.start < self.running[chunk.id].alone_until for chunk in plan.prefills):
            decoding = []
        # A prefill keeps the device busy, so drafts would not come for free beside it.
        drafts = {} if plan.prefills else self._drafts(decoding)
        alone = bool(drafts) and self.budgets.stages == 1
        if (alone and self._steps_in_flight) or not (decoding or plan.prefills):
            return None
        plan.decodes.extend(self._decode(each, *drafts.get(each.id, ())) for each in decoding)
        self._steps_in_flight += 1
        self._verifying = alone
        return plan

    def commit(self, plan: StepPlan, result: StepResult) -> list[Progress]:
        """Take the result of the oldest step in flight. Returns what it adds to each request."""
        self._steps_in_flight -= 1
        self._verifying = False
        progress = [x for each in result.unencoded.items() for x in self._end_users_of(*each)]
        for chunk in plan.chunks:
            sequence = self.running[chunk.id]
            sequence.steps_in_flight -= 1
            if not sequence.finished and chunk.id in result.not_finite:
                sequence.finished = True
                progress.append(Progress(chunk.id, [], error=_NOT_FINITE))
            if not sequence.finished:
                sequence.committed = chunk.end
                if chunk.scoring:
                    sequence.prompt_logprobs[chunk.start :] = result.prompt_logprobs[chunk.id]
                if chunk.sampling is not None:
                    progress.append(self._extend(sequence, result))
                if chunk.drafted:
                    self._roll_back(sequence, chunk)
                self.cache.commit(sequence, chunk)
                if sequence.pins:
                    self._unpin(sequence, sequence.spent_pins())
            if sequence.finished and not sequence.steps_in_flight:
                self._release(sequence)
        return progress

    def fail(self, plan: StepPlan, error: str) -> list[Progress]:
        """Take back a step that raised an error. It must be the only one in flight.

        A sequence that was alone in it ends. Otherwise all go back to the queue, and the suspects
        are each tried alone: its prefills, or if it had none, its decodes (twice at most).
        """
        self._steps_in_flight, self._verifying = 0, False
        ended = []
        chunks = {chunk.id: chunk for chunk in plan.chunks}
        failed = [self.running[i] for i in chunks]
        if not chunks:  # the item's sequence, unless it was preempted meanwhile
            failed = [each for each in self.running.values() if each.pins]
        for sequence in failed:
            self._release(sequence)
            if sequence.finished:
                continue
            sequence.failures += not plan.prefills
            if len(chunks) < 2 or sequence.failures > 2:
                ended.append(Progress(sequence.id, [], error=error))
                continue
            sequence.pending = sequence.steps_in_flight = 0
            if (chunk := chunks[sequence.id]).token_ids is not None or not plan.prefills:
                sequence.alone_until = max(sequence.alone_until, min(chunk.end, sequence.length))
            insort(self.waiting, sequence, key=_QUEUE_ORDER)
        for item in plan.encode:
            self.features.forget(item.digest)
        return ended

    def _end_users_of(self, digest: bytes, error: str) -> list[Progress]:
        """End the sequences whose steps in flight read an item that could not be encoded."""
        self.features.spoil(digest)
        ended = []
        for sequence in self.running.values():
            pinned = (sequence.prompt.items[index].digest for index in sequence.pins)
            if digest in pinned and not sequence.finished:
                sequence.finished = True
                ended.append(Progress(sequence.id, [], error=error))
        return ended

    def _short_room(self, sequence: Sequence) -> int:
        """How many more tokens it can compute before LongRoPE changes its frequencies."""
        short = self.budgets.short_context
        return short - sequence.scheduled if short and not sequence.is_long else sys.maxsize

    def _restart_outgrown(self) -> bool:
        """Requeue the sequences whose cache LongRoPE now makes stale. False to await a commit."""
        if not self.budgets.short_context:
            return True
        decoding = (s for s in self.running.values() if s.decoding and s.wants_token)
        for sequence in [s for s in decoding if self._short_room(s) < 1]:
            if self._steps_in_flight:
                return False
            self._requeue(sequence)
        return True

    def _preempt_for_priority(self) -> bool:
        """Preempt lower priorities until the first in line can start. False to await a commit."""
        while self.waiting:
            lower = [s for s in self.running.values() if s.priority > self.waiting[0].priority]
            partial = self._partial_prefill()
            if not lower or not self.cache.could_admit_without(self.waiting[0], lower):
                break
            if partial not in lower if partial else self._admit():
                break
            if self._steps_in_flight:
                return False
            self._preempt(partial or max(lower, key=_QUEUE_ORDER))
        return True

    def _reserve_decode_pages(self) -> list[Sequence] | None:
        """Make room for each decoding sequence's next token. None to await a commit."""
        while True:
            decoding = [s for s in self.running.values() if s.decoding and s.wants_token]
            if (stages := self.budgets.stages) > 1:  # each step takes its share of those ready
                decoding = [s for s in decoding if not s.pending][: -(-len(decoding) // stages)]
            if self.cache.grow_all(decoding):
                return decoding
            if self._steps_in_flight:
                return None
            self._preempt(max(self.running.values(), key=_QUEUE_ORDER))

    def _preempt(self, sequence: Sequence) -> None:
        """Send a sequence back to the queue. It recomputes what the prefix cache loses by then."""
        self._requeue(sequence)
        self.preemptions += 1

    def _requeue(self, sequence: Sequence) -> None:
        self._release(sequence)
        insort(self.waiting, sequence, key=_QUEUE_ORDER)

    def _partial_prefill(self) -> Sequence | None:
        """The sequence that is part of the way through its prefill."""
        return next((s for s in self.running.values() if not (s.decoding or s.finished)), None)

    def _encode_ahead(self, plan: StepPlan) -> bool:
        """Plan only the encoding of the next item, if that is too large for a short step."""
        if not (sequence := self._partial_prefill() or self._admit()):
            return False
        start = sequence.scheduled
        for span in sequence.prompt.spans:
            if span.end > start and span.item not in sequence.pins:
                item = sequence.prompt.items[span.item]
                due = span.start < start + self._smooth and item not in self.features
                return due and item.tokens > self._smooth and self._pin(sequence, span.item, plan)
        return False

    def _add_prefills(self, plan: StepPlan, budget: int) -> None:
        """Go on with the unfinished prompt, and then admit others while the budget lasts."""
        partial = self._partial_prefill()
        while budget > 0 and (sequence := partial or self._admit()):
            alone = sequence.scheduled < sequence.alone_until
            if alone and plan.prefills:
                return
            budget -= self._prefill(sequence, budget, plan)
            # Later arrivals do not overtake a prompt that waits for the encoder or for pages.
            if alone or not sequence.decoding:
                return
            if self.waiting and self.waiting[0].priority > sequence.priority:
                return  # a longer step would delay this one's first token
            partial = None

    def _admit(self) -> Sequence | None:
        """Start the first waiting sequence, if there is room for it."""
        if not self.waiting or not self._request_slots:
            return None
        sequence, short = self.waiting[0], self.budgets.short_context
        if 0 < short < sequence.length and not sequence.is_long:
            sequence.lengthen(short)
        # A spare page for each running sequence keeps a newcomer from being preempted at once.
        if not self.cache.admit(sequence, spare=len(self.running)):
            return None
        if sequence.cached_tokens is None:
            sequence.cached_tokens = sequence.committed
            sequence.queued = time.monotonic() - sequence.arrived
        sequence.request_slot = self._request_slots.pop()
        self.running[sequence.id] = self.waiting.pop(0)
        return sequence

    def _prefill(self, sequence: Sequence, budget: int, plan: StepPlan) -> int:
        """Add as long a chunk as the budget, cache and encoder allow. Returns its length."""
        start, reach = sequence.scheduled, self.cache.reach(sequence)
        end = min(sequence.length, self.cache.chunk_end(start, start + budget), reach)
        for span in sequence.prompt.spans:
            first = max(span.start, start)
            if first >= end:
                break
            if span.two_way and span.end > end:
                # It cannot be cut. It waits to be first in a step, and may then exceed the budget.
                if first > start or plan.prefills or span.end > reach:
                    end = first
                    break
                end = span.end
            item = sequence.prompt.items[span.item]
            if span.end > start and not (
                self._fits(item, plan) and self._pin(sequence, span.item, plan)
            ):
                end = first
        if end <= start:
            return 0
        plan.prefills.append(sequence.prefill_chunk(end, self.cache.allocate(sequence, end)))
        return end - start

    def _fits(self, item: MediaItem, plan: StepPlan) -> bool:
        """Whether the step's budget for the encoder allows the item, if it has to be encoded."""
        tokens = sum(each.tokens for each in plan.encode) + item.tokens
        if item in self.features or not (plan.encode or self._smooth):
            return True
        return tokens <= (self._smooth or self.budgets.encode_tokens)

    def _pin(self, sequence: Sequence, index: int, plan: StepPlan) -> bool:
        """Make sure that an item's features are there for this step. False if they cannot be."""
        if index in sequence.pins:
            return True
        item = sequence.prompt.items[index]
        if not self.features.can_pin(item):
            return False
        if item not in self.features:
            plan.encode.append(item)
        plan.evict.extend(self.features.pin(item))
        sequence.pins.add(index)
        return True

    def _drafts(self, decoding: list[Sequence]) -> dict[int, tuple[int, tuple[int, ...]]]:
        """By sequence, how many drafts it should try, and any that the host has made."""
        speculation, drafts = self.budgets.speculation, {}
        if not (speculation and decoding and (share := speculation.rows // len(decoding) - 1) > 0):
            return {}
        for sequence in decoding:
            sequence.drafting = sequence.drafting or Drafting(speculation, sequence.prompt)
            left = sequence.sampling.max_tokens - len(sequence.output) - sequence.pending - 1
            left = min(left, self._short_room(sequence) - 1)
            if (made := sequence.drafting.propose(sequence.output, min(share, left)))[0]:
                drafts[sequence.id] = made
        # The whole batch loses its overlap, which a few drafts in a large one do not pay for.
        return drafts if 2 * sum(count for count, _ in drafts.values()) > len(decoding) else {}

    def _decode(self, sequence: Sequence, count: int = 0, drafts: tuple[int, ...] = ()) -> Chunk:
        """Make a decode chunk, with as many of its `count` drafts as the cache has room for."""
        count = count and min(count, self.cache.room_for_drafts(sequence))
        end = sequence.scheduled + 1 + count
        return sequence.decode_chunk(end, self.cache.allocate(sequence, end, count), drafts[:count])

    def _roll_back(self, sequence: Sequence, chunk: Chunk) -> None:
        """Step back over rejected drafts, whose places in the cache will be written again."""
        sequence.scheduled = sequence.committed = sequence.length - 1
        accepted = sequence.committed - chunk.start - 1
        self.drafted += chunk.drafted
        self.accepted += accepted
        assert sequence.drafting is not None
        sequence.drafting.note(accepted, len(sequence.output))

    def _extend(self, sequence: Sequence, result: StepResult) -> Progress:
        """Append the sampled tokens to the output, up to the first that ends it."""
        sequence.pending -= 1
        reason: FinishReason | None = None
        tokens = []
        for token in result.tokens[sequence.id]:
            tokens.append(token)
            if token in sequence.sampling.stop_ids:
                reason = "stop"
            elif len(sequence.output) + len(tokens) == sequence.sampling.max_tokens:
                reason = "length"
            if reason:
                sequence.finished = True
                break
        prompt_logprobs = sequence.prompt_logprobs if sequence.scores_prompt else None
        sequence.output += tokens
        sequence.length += len(tokens)
        if sequence.matcher and (error := sequence.matcher.advance(tokens)):
            sequence.finished = True
            return Progress(sequence.id, [], error=error, callers_fault=True)
        logprobs = result.logprobs.get(sequence.id)
        return Progress(
            sequence.id,
            tokens,
            sequence.cached_tokens or 0,
            reason,
            logprobs and logprobs[: len(tokens)],
            embedding=result.embeddings.get(sequence.id),
            queued=sequence.queued,
            prompt_logprobs=prompt_logprobs,
        )

    def _unpin(self, sequence: Sequence, indices: list[int]) -> None:
        for index in indices:
            sequence.pins.remove(index)
            self.features.unpin(sequence.prompt.items[index])

    def _release(self, sequence: Sequence) -> None:
        del self.running[sequence.id]
        self._unpin(sequence, list(sequence.pins))
        self.cache.release(sequence)
        self._request_slots.append(sequence.request_slot)
        sequence.decoding = False
