"""Random workloads against a fake device that records what each page and state slot holds."""

import random
from collections import defaultdict, deque

import numpy as np
import pytest

from vlm.inputs import MediaItem, Prompt, Request, Sampling, Span
from vlm.scheduler.budgets import Budgets
from vlm.scheduler.drafting import Speculation
from vlm.scheduler.scheduler import Scheduler
from vlm.step import SCRATCH_PAGE, StepResult

STOP, TWO_WAY, BROKEN = 0, (6, 7), 8  # a token; the names of items


def fold(state, token):
    """Like a key and a value, the result depends on the token and on all before it."""
    return hash((state, token))


def next_token(state):
    return min(state % 23, 12)  # it often repeats itself, so that some n-gram drafts are right


def make_prompt(pieces):
    """A piece is a list of token ids, or (an item's name, its tokens, in how many spans)."""
    ids, keys, items, spans = [], [], [], []
    for piece in pieces:
        if isinstance(piece, list):
            ids, keys = ids + piece, keys + piece
            continue
        name, tokens, parts = piece
        items.append(MediaItem("image", bytes([name]) * 32, (1, 1), (1, 1, 1), tokens))
        for part in range(parts):
            length = tokens // parts
            spans.append(
                Span(len(ids), length, len(items) - 1, part * length, two_way=name in TWO_WAY)
            )
            ids, keys = [*ids, *[99] * length, 98], [*keys, *[items[-1].key] * length, 98]
    positions = np.tile(np.arange(len(ids)), (3, 1))
    return Prompt(np.array(ids), np.array(keys), positions, tuple(items), tuple(spans))


def brute_force(request):
    inputs = request.prompt.token_ids.tolist()
    for span in request.prompt.spans:
        digest = request.prompt.items[span.item].digest
        inputs[span.start : span.end] = [(digest, span.first_row + i) for i in range(span.length)]
    state, output = 0, []
    for each in inputs:
        state = fold(state, each)
    while len(output) < request.sampling.max_tokens and STOP not in output:
        output.append(next_token(state))
        state = fold(state, output[-1])
    return output


class Device:
    def __init__(self, budgets):
        self.budgets, self.slots, self.features, self.last_tokens = budgets, {}, {}, {}
        self.encoded, self.window, self.states = [], {}, {}
        self.blank = set()  # the items whose features are zeros

    def run(self, plan, unencoded=()):
        budgets, size = self.budgets, self.budgets.page_size
        rows = sum(c.end - c.start for c in plan.chunks)
        if any(chunk.drafted for chunk in plan.chunks):
            assert rows <= budgets.speculation.rows and not plan.prefills
        else:
            assert rows <= max(budgets.step_tokens, budgets.max_running) + 5 * any(
                x.two_way for c in plan.prefills[:1] for x in c.features
            )
        assert len({chunk.request_slot for chunk in plan.chunks}) == len(plan.chunks)
        for digest in plan.evict:
            del self.features[digest]
        for item in plan.encode:
            assert item.digest not in self.features
            self.features[item.digest] = item.tokens
            self.encoded.append(item.digest[0])
            (self.blank.add if item.digest in unencoded else self.blank.discard)(item.digest)
        assert sum(self.features.values()) <= budgets.feature_tokens
        most = max(budgets.encode_tokens, budgets.smooth_tokens)
        assert len(plan.encode) < 2 or sum(i.tokens for i in plan.encode) <= most

        tokens, scores = {}, {}
        if budgets.state_slots:  # a kernel computes the chunks in any order
            used = [{c.state.source, *dict(c.state.saves).values()} for c in plan.chunks]
            for chunk in plan.chunks:
                for _, slot in chunk.state.saves:
                    assert 0 < slot < budgets.state_slots and sum(slot in x for x in used) == 1
        for chunk in plan.chunks:
            assert len(chunk.pages) == -(-chunk.end // size) and SCRATCH_PAGE not in chunk.pages
            if chunk.token_ids is None:
                assert chunk.mrope_delta == 0
                assert chunk.token == self.last_tokens[chunk.request_slot] or (
                    chunk.token is None and budgets.stages == 1
                )
                inputs = [self.last_tokens[chunk.request_slot], *chunk.drafts]
            else:
                assert chunk.positions[0].tolist() == list(range(chunk.start, chunk.end))
                inputs = chunk.token_ids.tolist()
            for rows in chunk.features:
                assert rows.first_row + rows.length <= self.features[rows.digest]
                if rows.two_way:
                    assert rows.first_row + rows.length in (5, 10), "the span was cut"
                for i in range(rows.length):
                    feature = rows.digest, rows.first_row + i
                    inputs[rows.offset + i] = 0 if rows.digest in self.blank else feature
            slots = [(chunk.pages[i // size], i % size) for i in range(chunk.end)]
            state, states = 0, []
            for slot in slots[: chunk.start]:  # each must follow from those before it
                token, held = self.slots[slot]
                state = fold(state, token)
                assert held == state
                states.append(state)
            sampled = []
            for i, slot in enumerate(slots[chunk.start :]):
                if i == len(inputs):  # a draft head's turn, and it is mostly right
                    assert budgets.speculation.head
                    inputs.append(sampled[-1] + (state % 5 == 0))
                self.slots[slot] = inputs[i], (state := fold(state, inputs[i]))
                sampled.append(next_token(state))
                states.append(state)
            self.run_other_groups(chunk, states)
            if chunk.scoring:
                scores[chunk.id] = list(enumerate(chunk.scoring.targets.tolist(), chunk.start + 1))
            if chunk.sampling:
                kept = tokens[chunk.id] = [sampled[-1 - chunk.drafted]]
                while len(kept) <= chunk.drafted and inputs[len(kept)] == kept[-1]:
                    kept.append(sampled[len(kept)])
                self.last_tokens[chunk.request_slot] = kept[-1]
        return StepResult(tokens, prompt_logprobs=scores, unencoded=dict(unencoded))

    def run_other_groups(self, chunk, states):
        """They must hold what the full pages do: `states[i]`, after token i."""
        size, window = self.budgets.page_size, self.budgets.window
        for i in range(max(chunk.start + 1 - window, 0), chunk.end) if window else ():
            assert i // size >= chunk.window.first
            page = chunk.window.pages[i // size - chunk.window.first]
            assert 0 < page < self.budgets.window_pages
            if i >= chunk.start:
                self.window[page, i % size] = states[i]
            assert self.window[page, i % size] == states[i]
        if self.budgets.state_slots:
            source = chunk.state.source
            assert (0 if source is None else self.states[source]) == [0, *states][chunk.start]
            self.states.update({slot: states[length - 1] for length, slot in chunk.state.saves})


def assert_empty(scheduler):
    pool, features = scheduler.cache.tree, scheduler.features
    assert not scheduler.running and not scheduler.waiting
    assert sorted(scheduler._request_slots) == list(range(scheduler.budgets.max_running))
    assert features.available == features.capacity
    for side in pool.side_pools:
        assert side.available == side.capacity
    assert sorted(pool.take(pool.available)) == list(range(1, scheduler.budgets.pages))
    for side in pool.side_pools:
        assert not side.attached
        assert sorted(side.take() for _ in range(side.available)) == [*range(1, side.capacity + 1)]


def random_request(rng, request_id, capacity):
    items = [(1, 4, 1), (2, 4, 1), (3, 9, 3), (4, 12, 1), (5, 2, 2), (6, 5, 1), (7, 10, 2)]
    texts = [[1, 2, 3, 4, 5], [1, 2, 3], [6], [7, 7, 7, 7, 7, 7, 7, 7]]
    while True:
        prompt = make_prompt(rng.choices(items + texts, k=rng.randint(1, 4)))
        if rng.random() < 0.03:
            prompt = make_prompt([rng.choice(texts), (BROKEN, 4, 1)])
        if len(prompt) < capacity:
            limit = rng.randint(1, min(20, capacity - len(prompt)))
            sampling = Sampling(
                limit, frozenset([STOP]), prompt_logprobs=rng.choice([None] * 7 + [0])
            )
            return Request(request_id, prompt, sampling, priority=rng.choice([0] * 6 + [-1, 1]))


def is_broken(items):
    return any(item.digest[0] == BROKEN for item in items)


def simulate(seed, speculation, stages=0):
    """With `stages` there are several ranks, whose steps go on when an encoder fails."""
    rng = random.Random(seed)
    size, tokens = rng.choice([1, 2, 4]), rng.choice([24, 40, 120])
    window, step = rng.choice([0, 1, 5, 8]), rng.choice([3, 8, 32])
    least_window = window + max(step, 5) + 3 * size  # a two-way span has 5 tokens
    budgets = Budgets(
        max_running=rng.randint(1, 6),
        pages=tokens // size + 1,
        page_size=size,
        step_tokens=step,
        encode_tokens=rng.choice([1, 16]),
        feature_tokens=rng.choice([12, 17, 40]),
        speculation=speculation,
        smooth_tokens=min(step, rng.choice([0, 3, 8])) * (not stages),
        window=window,
        window_pages=min(tokens, least_window + rng.choice([0, 20, 200])) // size + 1,
        state_slots=rng.choice([0, 3, 6, 30]),
        stages=stages or 1,
    )
    scheduler, device, overlap = Scheduler(budgets), Device(budgets), rng.choice([0, 0.5, 1])
    requests = [random_request(rng, i, tokens) for i in range(30)]
    arrivals, in_flight, ahead = deque(requests), deque(), 0
    outputs, ended, cut, hits = defaultdict(list), set(), set(), set()

    def take(progress):
        for each in progress:
            assert each.id not in ended | cut
            asked = requests[each.id]
            if each.tokens and asked.sampling.prompt_logprobs == 0 and not outputs[each.id]:
                assert each.prompt_logprobs == list(enumerate(asked.prompt.token_ids))[1:]
            else:
                assert each.prompt_logprobs is None
            outputs[each.id] += each.tokens
            if each.cached_tokens and budgets.window and budgets.state_slots:
                hits.add(each.id)
            if each.error == "broken":
                assert is_broken(requests[each.id].prompt.items), "it failed for another's fault"
            if each.finish_reason or each.error:
                (cut if each.error else ended).add(each.id)

    def land():
        plan = in_flight.popleft()  # it runs as late as it can, after all that came since
        lost = {x.digest: "broken" for x in plan.encode if is_broken([x])}
        if stages:
            lost |= {x.digest: "no memory" for x in plan.encode if rng.random() < 0.05}
        take(scheduler.commit(plan, device.run(plan, lost)))

    while arrivals or scheduler.waiting or scheduler.running:
        while arrivals and rng.random() < 0.3:
            scheduler.add(arrivals.popleft())
        if rng.random() < 0.05 and (victim := rng.randrange(30)) < 30 - len(arrivals):
            scheduler.abort(victim)
            cut |= {victim} - ended
        if in_flight and rng.random() >= overlap:
            land()
        if stages:
            while len(in_flight) <= stages and (plan := scheduler.plan()):
                in_flight.append(plan)
            assert in_flight or not (scheduler.waiting or scheduler.running), "stuck"
            ahead += len(in_flight) > stages
            if in_flight:
                land()
            continue
        plan = scheduler.plan()
        assert plan or in_flight or not (scheduler.waiting or scheduler.running), "stuck"
        if in_flight:
            land()
        if plan and not plan.chunks:  # steps go on while its item is encoded
            ahead += 1
            for _ in range(rng.randrange(4)):
                step = scheduler.plan(decodes_only=True)
                if in_flight:
                    land()
                in_flight.extend(filter(None, [step]))
            if in_flight and is_broken(plan.encode):
                land()
            if not is_broken(plan.encode):
                device.run(plan)
                continue
        if plan and (is_broken(plan.encode) or rng.random() < 0.01):
            for digest in plan.evict:
                del device.features[digest]
            take(scheduler.fail(plan, "broken" if is_broken(plan.encode) else "no memory"))
        elif plan:
            in_flight.append(plan)

    assert not in_flight and ended | cut == set(range(30))
    for request in requests:
        expected, output = brute_force(request), outputs[request.id]
        assert output == (expected if request.id in ended else expected[: len(output)])
    assert_empty(scheduler)
    drafts = (scheduler.accepted, scheduler.drafted - scheduler.accepted) if speculation else ()
    return scheduler.preemptions, len(cut), len(ended), len(hits), ahead, *drafts


@pytest.mark.parametrize(
    ("first", "speculation"),
    [(0, None), (200, Speculation(9, True, 0.5)), (400, Speculation(12, False, 0))],
)
def test_random_workloads(first, speculation):
    totals = np.sum([simulate(seed, speculation) for seed in range(first, first + 200)], axis=0)
    assert totals.min() > 20, (
        "preemption, aborts, endings, hits, large items and drafts must all have been tried"
    )


@pytest.mark.parametrize(
    ("stages", "speculation"), [(1, None), (2, Speculation(12, False, 0)), (4, None)]
)
def test_random_workloads_with_a_step_in_flight_for_each_stage(stages, speculation):
    seeds = range(1000 * stages, 1000 * stages + 60)
    totals = np.sum([simulate(seed, speculation, stages) for seed in seeds], axis=0)
    assert totals.min() > 10, (
        "preemption, aborts, endings, hits, a full pipeline and drafts must all have been tried"
    )


def test_decodes_are_spread_evenly_over_a_pipeline():
    budgets = Budgets(12, 201, 2, step_tokens=128, encode_tokens=64, feature_tokens=16, stages=3)
    scheduler, device, in_flight, sizes = Scheduler(budgets), Device(budgets), deque(), []
    for i in range(12):
        scheduler.add(Request(i, make_prompt([[i] * 5]), Sampling(9)))
    while scheduler.running or scheduler.waiting:
        while len(in_flight) < 3 and (plan := scheduler.plan()):
            in_flight.append(plan)
        sizes.append([len(plan.decodes) for plan in in_flight])
        scheduler.commit(plan := in_flight.popleft(), device.run(plan))
    assert sizes[1:21] == [[4, 4, 4]] * 20


@pytest.mark.parametrize(
    ("slots", "pages", "length"),
    [(2, 101, 3), (8, 16, 9), (8, 401, 200)],
    ids=["no request slot", "no pages", "a long prefill"],
)
def test_a_higher_priority_starts_in_the_next_step_with_no_other_prefill(slots, pages, length):
    budgets = Budgets(slots, pages, 2, step_tokens=32, encode_tokens=64, feature_tokens=16)
    scheduler, device = Scheduler(budgets), Device(budgets)
    for i in range(6):
        scheduler.add(Request(i, make_prompt([[i] * length]), Sampling(8), priority=5))
    for _ in range(2):
        scheduler.commit(plan := scheduler.plan(), device.run(plan))
    scheduler.add(Request(9, make_prompt([[9] * 12]), Sampling(8)))
    assert [(c.id, c.end) for c in scheduler.plan().prefills] == [(9, 12)]
    assert scheduler.preemptions


def test_nobody_is_preempted_for_a_request_that_could_not_start_anyway():
    budgets = Budgets(8, 51, 2, step_tokens=128, encode_tokens=64, feature_tokens=16)
    scheduler, device = Scheduler(budgets), Device(budgets)
    for i, (length, priority) in enumerate([(60, 0), (10, 5), (50, 0)]):
        scheduler.add(Request(i, make_prompt([[i] * length]), Sampling(8), priority=priority))
        scheduler.commit(plan := scheduler.plan(), device.run(plan))
    assert [*scheduler.running] == [0, 1] and not scheduler.preemptions


def test_after_a_failed_decode_step_each_sequence_is_tried_alone():
    budgets = Budgets(8, 51, 2, step_tokens=128, encode_tokens=64, feature_tokens=16)
    scheduler, device, progress = Scheduler(budgets), Device(budgets), []
    requests = [Request(i, make_prompt([[i] * 5]), Sampling(8)) for i in range(3)]
    for request in requests:
        scheduler.add(request)
    while plan := scheduler.plan():
        if any(chunk.id == 1 and chunk.end > 7 for chunk in plan.chunks):
            progress += scheduler.fail(plan, "broken")
        else:
            progress += scheduler.commit(plan, device.run(plan))
    assert [each.id for each in progress if each.error] == [1]
    assert sorted(each.id for each in progress if each.finish_reason) == [0, 2]


class TestCaches:
    def setup_method(self):
        budgets = Budgets(4, 41, 2, step_tokens=64, encode_tokens=64, feature_tokens=16)
        self.scheduler, self.device = Scheduler(budgets), Device(budgets)

    def run(self, *prompts):
        """Returns each prompt's cached tokens."""
        cached, self.steps = {}, 0
        for i, pieces in enumerate(prompts):
            self.scheduler.add(Request(i, make_prompt(pieces), Sampling(1)))
        while plan := self.scheduler.plan():
            progress = self.scheduler.commit(plan, self.device.run(plan))
            cached |= {each.id: each.cached_tokens for each in progress}
            self.steps += 1
        return [cached[i] for i in range(len(prompts))]

    def test_another_picture_shares_only_the_text_before_it(self):
        self.run([[1, 2, 3, 4], (1, 8, 1), [5]])
        assert self.run([[1, 2, 3, 4], (2, 8, 1), [5]], [[1, 2, 3, 4], (1, 8, 1), [6]]) == [4, 12]

    def test_an_item_inside_a_cached_prefix_is_not_encoded(self):
        self.run([(1, 8, 1), [5]], [(2, 16, 1)])
        assert bytes([1]) * 32 not in self.device.features
        assert self.run([(1, 8, 1), [6]]) == [8]
        assert self.device.encoded == [1, 2]

    def test_features_serve_a_picture_after_other_text(self):
        assert self.run([[1], (1, 8, 1)]) == self.run([[2], (1, 8, 1)]) == [0]
        assert self.device.encoded == [1]

    def test_requests_are_encoded_together(self):
        self.run([(1, 4, 1)], [(2, 4, 1)], [[7], (1, 4, 1)])
        assert (self.steps, self.device.encoded) == (1, [1, 2])

    def test_the_least_recently_used_pages_go_first(self):
        old, used, large = [[1] * 21], [[2] * 21], [[3] * 59]
        self.run(used, old)
        self.run(used)
        self.run(large)
        assert self.run(used) + self.run(old) == [20, 0]


class TestGroups:
    def start(self, **groups):
        budgets = Budgets(4, 101, 2, step_tokens=8, encode_tokens=64, feature_tokens=16, **groups)
        self.scheduler, self.device = Scheduler(budgets), Device(budgets)

    def run(self, *pieces, tokens=1):
        """Returns the cached tokens and the reply."""
        self.scheduler.add(Request(0, make_prompt(pieces), Sampling(tokens)))
        progress, self.most_held = [], 0
        while plan := self.scheduler.plan():
            for pool in self.scheduler.cache.tree.side_pools:
                self.most_held = max(self.most_held, pool.capacity - pool.available)
            progress += self.scheduler.commit(plan, self.device.run(plan))
        return progress[-1].cached_tokens, [token for each in progress for token in each.tokens]

    def test_pages_behind_the_window_are_freed(self):
        self.start(window=6, window_pages=101)
        self.run([1] * 150, tokens=30)
        assert self.most_held == (6 + 8) // 2

    def test_a_hit_is_the_longest_whose_window_is_still_cached(self):
        self.start(window=6, window_pages=13)
        self.run([*range(60)])
        assert self.run([*range(56), 1])[0] == 56
        assert self.run([*range(30), 1])[0] == 0

    def test_state_is_kept_after_the_picture_the_prompt_and_the_reply(self):
        self.start(state_slots=12)
        picture, question, opening = ([1, 2, 3], (1, 9, 1)), [4] * 20, [5, 5, 5]
        reply = self.run(*picture, question, opening, tokens=22)[1]
        assert len(self.scheduler.cache.state.pool.attached) == 3
        assert self.run(*picture, question, opening, reply, [7])[0] == 56  # of 58
        assert self.run(*picture, question, [8] * 9)[0] == 28  # the template dropped the opening
        assert self.run(*picture, [6] * 20)[0] == 12

    @pytest.mark.parametrize("speculation", [None, Speculation(16, True, 0)])
    def test_a_long_reply_and_its_drafts_leave_the_pictures_snapshot(self, speculation):
        self.start(state_slots=8 if speculation else 5, speculation=speculation)
        self.run((1, 9, 1), [4] * 20, tokens=40)
        assert self.run((1, 9, 1), [6] * 20)[0] == 8
        assert not speculation or self.scheduler.drafted

    def test_a_prefill_that_is_preempted_again_and_again_keeps_its_progress(self):
        self.start(state_slots=12)
        self.scheduler.add(Request(0, make_prompt([[1] * 80]), Sampling(1), priority=1))
        ended = []
        for step in range(24):
            if step % 2:
                self.scheduler.add(Request(step, make_prompt([[2, step]]), Sampling(1)))
            if plan := self.scheduler.plan():
                ended += self.scheduler.commit(plan, self.device.run(plan))
        assert 0 in [each.id for each in ended] and self.scheduler.preemptions > 5

    def test_a_prefix_that_was_found_shared_gets_a_snapshot(self):
        self.start(state_slots=12)
        assert [self.run([1] * 20, [i] * 20)[0] for i in (2, 3, 4)] == [0, 0, 20]
