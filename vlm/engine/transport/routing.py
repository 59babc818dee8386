"""Chooses the data-parallel group for each request: the one that has its prefix, if any has."""

from collections import OrderedDict
from collections.abc import Sequence

from vlm.inputs import Prompt

_BLOCK = 16  # tokens, as in a page of the prefix cache
_TEMPLATE_TAIL = 8  # a template may drop so many of a prompt's last tokens from the next turn
_TOKENS_PER_REQUEST = 512  # of a common prefix, which are worth one more open request
_NOTHING, _PROMPT, _MEDIA = range(3)


class Router:
    """Remembers which prompts each group was sent. It only guesses at their caches.

    A request that goes on from an earlier prompt, or repeats one as far as a picture, is a
    follow-up. It goes to that prompt's group, unless that has over `slack` more open requests than
    another. Other common prefixes, such as a system prompt, count only by their length.
    """

    def __init__(self, groups: int, kv_tokens: int, slack: int) -> None:
        self._capacity, self._slack, self._turn = kv_tokens // _BLOCK, slack, 0
        # For each group, by the hash of a prefix: what ends there. The oldest are first.
        self._sent: list[OrderedDict[int, int]] = [OrderedDict() for _ in range(groups)]

    def choose(self, prompt: Prompt, loads: Sequence[int]) -> int:
        """Return the group for a prompt, given each one's open requests, and remember it there."""
        keys, step, prefixes = prompt.keys.tobytes(), _BLOCK * prompt.keys.itemsize, [0]
        for start in range(0, len(keys) - step + 1, step):
            prefixes.append(hash((prefixes[-1], keys[start : start + step])))

        def cost(group: int) -> tuple[float, int]:
            blocks, branch, sent = 0, 0, self._sent[group]
            while blocks + 1 < len(prefixes) and prefixes[blocks + 1] in sent:
                blocks += 1
                branch = blocks if sent[prefixes[blocks]] else branch
            worth = min(blocks * _BLOCK / _TOKENS_PER_REQUEST, self._slack)
            if branch:  # of two that have earlier turns, the later turn wins
                worth = self._slack + branch / len(prefixes)
            return loads[group] - worth, (group - self._turn) % len(loads)

        group = min(range(len(loads)), key=cost)
        self._turn, sent = group + 1, self._sent[group]
        ends = {(len(prompt) - _TEMPLATE_TAIL) // _BLOCK: _PROMPT}
        ends |= {x.end // _BLOCK: _MEDIA for x in prompt.spans if x.end % _BLOCK < x.length}
        # Backwards, so that a prefix outlasts what follows it. An earlier prompt's end is used up:
        # that of a very short one may be no more than the system prompt.
        for blocks in reversed(range(1, len(prefixes))):
            sent.pop(prefixes[blocks], None)
            sent[prefixes[blocks]] = ends.get(blocks, _NOTHING)
        while len(sent) > self._capacity:
            sent.popitem(last=False)
        return group
