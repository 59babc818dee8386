"""What the prefix cache, its groups and the cache of features keep, and what they evict."""

import gc

import pytest

from tests.scheduler.device import Device, make_prompt
from vlm.inputs import Request, Sampling
from vlm.scheduler.budgets import Budgets
from vlm.scheduler.cache.radix import RadixTree
from vlm.scheduler.drafting import Speculation
from vlm.scheduler.scheduler import Scheduler


def test_cached_pages_give_the_garbage_collector_nothing_to_walk():
    tree, path = RadixTree(2001), []
    before = len(gc.get_objects())
    for page in tree.take(2000):
        tree.share(path, b"keys", page)
    assert len(gc.get_objects()) < before + 100
    assert tree.match([b"keys"] * 2001) == path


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

    def test_the_windows_at_branches_outlast_a_long_prompt(self):
        self.start(window=6, window_pages=37)
        picture, question = ([1] * 10, (1, 9, 1)), [4] * 20
        reply = self.run(*picture, question, tokens=12)[1]
        self.run([2] * 100)  # more pages than the pool has
        assert self.run(*picture, question, reply, [7])[0] == 50
        assert self.run(*picture, question[:-4], [8])[0] == 32
        assert self.run(*picture, [6])[0] == 18
        assert self.run([1] * 10, [6])[0] == 0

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
