"""Which sequences a step takes: in a pipeline, by priority, and after a failure."""

from collections import deque

import pytest

from tests.scheduler.device import Device, make_prompt
from vlm.inputs import Request, Sampling
from vlm.scheduler.budgets import Budgets
from vlm.scheduler.scheduler import Scheduler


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
