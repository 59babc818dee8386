"""Masks tokens so that replies keep to their grammars and thinking budgets, with llguidance."""

import copy
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, lru_cache
from weakref import WeakSet

import numpy as np
from llguidance import LLExecutor, LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
from llguidance.numpy import fill_next_token_bitmask_par

from vlm import host
from vlm.errors import InvalidInput
from vlm.inputs import ThinkingBudget
from vlm.processors.prompt.tokenizer import Tokenizer, any_of
from vlm.runtime.thinking import Thinking

_MOST_DIGITS = 20  # in a row, in a JSON number: more than a double or a 64-bit integer holds
_MOST_LANES = 4
_LANE_REPLIES = 16  # replies go to lanes so many at a time: fewer are not worth a thread

_threads = ThreadPoolExecutor(_MOST_LANES, "vlm-masks")


class Matcher:
    """The token masks of one reply, for its grammar, its thinking budget, or both."""

    def __init__(
        self, grammar: "_Grammar | None", thinking: Thinking | None, vocabulary: "_Vocabulary"
    ) -> None:
        self._grammar, self._thinking, self._vocabulary = grammar, thinking, vocabulary

    def __bool__(self) -> bool:
        return bool(self._grammar or self._thinking)

    def batch_masks(self, batch: Sequence[tuple["Matcher", list[int]]]) -> np.ndarray:
        """Stacks each matcher's `masks` for its drafts. The array lasts until the next call."""
        table = self._vocabulary.table(sum(1 + len(drafts) for _, drafts in batch))
        # The rows where llguidance's mask stands as it is.
        plain, row = defaultdict[_Lane, list[tuple[LLMatcher, int]]](list), 0
        for matcher, drafts in batch:
            grammar = matcher._grammar
            if grammar and not (drafts or grammar.in_long_number or matcher._forced is not None):
                plain[grammar.lane].append((grammar.matcher, row))
            else:
                for place, mask in enumerate(matcher.masks(drafts), row):
                    table[place] = np.frombuffer(mask, np.uint8)
            row += 1 + len(drafts)
        each = _threads.map if len(plain) > 1 else map
        list(each(lambda lane: lane.fill(plain[lane], table), plain))
        return table

    def masks(self, drafts: list[int]) -> list[bytes]:
        """Returns a bit for each token that may come next, and then the same after each draft."""
        masks, ahead = [self._mask()], self
        if drafts:
            grammar = self._grammar and self._grammar.fork()
            ahead = Matcher(grammar, self._thinking, self._vocabulary)
        for token in drafts:
            if not _allows(masks[-1], token) or ahead.advance([token]):
                break  # no token after this draft can be kept, so any mask will do
            masks.append(ahead._mask())
        return masks + masks[-1:] * (len(drafts) + 1 - len(masks))

    def advance(self, tokens: list[int]) -> str | None:
        """Takes sampled tokens. Returns why the grammar cannot go on, if it cannot."""
        for token in tokens:
            if self._thinking:
                self._thinking = self._thinking.after(token, self._vocabulary.shown(token))
        return self._grammar.advance(tokens) if self._grammar else None

    @property
    def _forced(self) -> int | None:
        return self._thinking.forced if self._thinking else None

    def _mask(self) -> bytes:
        mask = self._grammar.mask() if self._grammar else self._vocabulary.everything
        forced = self._forced
        if forced is not None and _allows(mask, forced):  # a grammar ends a character first
            return (1 << forced).to_bytes(len(mask), "little")
        return mask


class _Grammar:
    """llguidance's matcher. JSON lets a number go on for ever, so this also ends long ones."""

    def __init__(self, grammar: str, lane: "_Lane", vocabulary: "_Vocabulary") -> None:
        self.matcher, self.lane = lane.compiled(grammar).deep_copy(), lane
        self._vocabulary, self._is_json, self._digits = vocabulary, "%json" in grammar, 0
        lane.replies.add(self)

    def fork(self) -> "_Grammar":
        other = copy.copy(self)
        other.matcher = self.matcher.deep_copy()
        return other

    @property
    def in_long_number(self) -> bool:
        return self._digits >= _MOST_DIGITS

    def mask(self) -> bytes:
        words = self._vocabulary
        # llguidance's has a spare bit, which takes a further word if the tokens fill their last.
        mask = self.matcher.compute_bitmask()[: len(words.everything)]
        if self.in_long_number and self._number_may_end():
            others = int.from_bytes(mask, "little") & ~words.numerals
            return others.to_bytes(len(mask), "little") if others else mask
        return mask

    def advance(self, tokens: list[int]) -> str | None:
        if self._is_json:
            for raw in (self._vocabulary.tokens[token] for token in tokens):
                self._digits = self._digits + len(raw) if raw.isdigit() else 0
        for token in tokens:
            if not self.matcher.is_stopped():  # else it allowed only an end, and takes none
                self.matcher.consume_token(token)
        if not self.matcher.is_error():
            return None
        self.lane.compiled.cache_clear()  # a lexer that ran out of states fails all later copies
        return _problem(self.matcher)

    def _number_may_end(self) -> bool:
        """Not so in a string, even one whose pattern or length allows no quote yet."""

        def allows(letters: str) -> bool:
            return any(self.matcher.validate_tokens(self._vocabulary(each)) for each in letters)

        return not allows('"aA ') and (allows(",]}\n<") or self.matcher.is_accepting())


class _Lane:
    """The replies whose masks one thread computes, with their own compiled grammars.

    All copies of a compiled grammar share its lexer's cache behind a lock, so threads that
    worked on the same one would only take turns.
    """

    def __init__(self, compile_grammar: Callable[[str], LLMatcher]) -> None:
        self.compiled = lru_cache(maxsize=32)(compile_grammar)
        self.replies = WeakSet[_Grammar]()
        self._executor = LLExecutor(1)

    def fill(self, rows: list[tuple[LLMatcher, int]], table: np.ndarray) -> None:
        """Writes each matcher's mask to its row, with the GIL released."""
        fill_next_token_bitmask_par(self._executor, rows, table.view(np.int32))


class Matchers:
    """Makes the matchers for one model's vocabulary, and caches compiled grammars."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, eos_ids: frozenset[int]) -> None:
        self._eos_ids = sorted(i for i in eos_ids if 0 <= i < vocab_size)
        self._vocabulary = _Vocabulary(tokenizer, vocab_size, self._eos_ids)
        self._lanes = [_Lane(self._compile) for _ in range(min(_MOST_LANES, host.cores()))]

    def start(self, grammar: str | None, budget: ThinkingBudget | None = None) -> Matcher:
        """Returns a new reply's matcher. `grammar` is Lark that has passed the front's check."""
        words, form, thinking = self._vocabulary, None, None
        if grammar:
            lane = min(self._lanes, key=lambda each: len(each.replies) // _LANE_REPLIES)
            form = _Grammar(grammar, lane, words)
        if budget:
            thinking = Thinking(budget, tuple(words(budget.closer)), inside=not budget.opener)
        return Matcher(form, thinking, words)

    @cached_property
    def _tokenizer(self) -> LLTokenizer:
        """It needs an end token, which a thinking budget alone does not."""
        return LLTokenizer(TokenizerWrapper(self._vocabulary), eos_token=self._eos_ids)

    def _compile(self, grammar: str) -> LLMatcher:
        limits = LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(self._tokenizer, grammar, log_level=0, limits=limits)
        matcher.compute_bitmask()  # the first is the slowest, and every copy gains from it
        if matcher.is_error():
            raise InvalidInput(_problem(matcher))
        return matcher


class _Vocabulary:
    """The tokenizer, as llguidance takes it.

    A control token that the reply's parser reads, such as <think>, counts as its characters. So a
    grammar and the parser agree, however the model spells a marker.
    """

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, eos_ids: Sequence[int]) -> None:
        self._tokenizer, self.eos_token_id = tokenizer, min(eos_ids, default=None)
        self.tokens = [tokenizer.token_bytes(i) for i in range(vocab_size)]
        hidden = self._hidden = (tokenizer.special_ids - tokenizer.marker_ids).union(eos_ids)
        self.special_token_ids = [i for i in hidden if i < vocab_size]
        self._shown = {name: i for name, i in tokenizer.controls.items() if i not in hidden}
        self._markers = re.compile(f"({any_of(self._shown)})")
        self.everything = b"\xff" * 4 * -(-vocab_size // 32)  # a mask, in 32-bit words
        self.numerals = sum(1 << i for i, raw in enumerate(self.tokens) if raw.isdigit())  # a mask
        self._bytes = {raw[0]: i for i, raw in enumerate(self.tokens) if len(raw) == 1}
        self._table = np.empty((0, len(self.everything)), np.uint8)

    def table(self, rows: int) -> np.ndarray:
        """Room for so many masks. Fresh memory would cost more than computing them."""
        if rows > len(self._table):
            self._table = np.empty((2 * rows, len(self.everything)), np.uint8)
        return self._table[:rows]

    def shown(self, token: int) -> bytes:
        return b"" if token in self._hidden else self.tokens[token]

    def __call__(self, text: str) -> list[int]:
        """How the model would spell text that a grammar forces."""
        ids: list[int] = []
        for i, piece in enumerate(self._markers.split(text)):
            ids += [self._shown[piece]] if i % 2 else self._tokenizer.encode(piece)
        if b"".join(self.tokens[i] for i in ids) != text.encode():  # the tokenizer normalises
            return [self._bytes[byte] for byte in text.encode()]
        return ids


def _allows(mask: bytes, token: int) -> bool:
    return bool(mask[token >> 3] >> (token & 7) & 1)


def _problem(matcher: LLMatcher) -> str:
    cause = matcher.get_error().partition("\n")[0]
    return f"the reply cannot be kept to the format that was asked for: {cause:.200}"
