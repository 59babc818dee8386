"""A fake device that records what each page and state slot holds, and prompts for it."""

import numpy as np

from vlm.inputs import MediaItem, Prompt, Span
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
