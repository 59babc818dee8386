"""Random workloads on the fake device, against brute force."""

import random
from collections import defaultdict, deque

import numpy as np
import pytest

from tests.scheduler.device import BROKEN, STOP, Device, fold, make_prompt, next_token
from vlm.inputs import Request, Sampling
from vlm.scheduler.budgets import Budgets
from vlm.scheduler.drafting import Speculation
from vlm.scheduler.scheduler import Scheduler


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


def assert_empty(scheduler):
    pool, features = scheduler.cache.tree, scheduler.features
    assert not scheduler.running and not scheduler.waiting
    assert sorted(scheduler._request_slots) == list(range(scheduler.budgets.max_running))
    assert features.available == features.capacity
    for side in pool.side_pools:
        assert side.available == side.capacity
    taken = []
    while pool.available:  # no node may outlast its parent
        taken += pool.take(1)
        parents = {bytes(8), *(node.id for node in pool._nodes.values())}
        assert all(link[:8] in parents for link in pool._nodes)
    assert sorted(taken) == list(range(1, scheduler.budgets.pages)) and not pool._nodes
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
