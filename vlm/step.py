"""What the scheduler and the runtime say to each other about one step. Plain data, on the host."""

from collections.abc import Sequence
from typing import Literal, Protocol, Self

import numpy as np
from msgspec import Struct

from vlm.inputs import MediaItem, Sampling

FinishReason = Literal["stop", "length"]

# No sequence owns this page. Rows that only pad a batch read and write it.
SCRATCH_PAGE = 0  # the same number is the scratch slot of recurrent state
MOST_DRAFTS = 7  # for one sequence in one step
HEAD_DRAFTS = 3  # the same, from a draft head


class FeatureRows(Struct, frozen=True):
    """The part of a media span that lies within a chunk, and where its features are."""

    offset: int  # from the chunk's first token
    length: int
    digest: bytes
    first_row: int
    two_way: bool = False  # its tokens attend to each other; then the span ends within the chunk


class History(Struct, frozen=True, eq=False):
    """The tokens that penalties count, for a sequence that is new to its request slot."""

    token_ids: np.ndarray
    prompt_length: int


class GrammarMatcher(Protocol):
    """Keeps one sequence within its grammar. It is false once it has nothing left to enforce."""

    def batch_masks(self, batch: Sequence[tuple[Self, list[int]]]) -> np.ndarray:
        """Stack bit masks: for each matcher, of its next token, and then one after each draft."""

    def advance(self, tokens: list[int]) -> str | None:
        """Take sampled tokens. Returns why the grammar cannot go on, if it cannot."""


class WindowPages(Struct, frozen=True):
    """The pages of sliding-window layers that a chunk reads or writes."""

    first: int  # how many of the sequence's pages lie behind the window, and are not listed
    pages: tuple[int, ...]


class StateSlots(Struct, frozen=True):
    """Where a chunk's recurrent state comes from, and where it is saved."""

    source: int | None  # None at the start of a sequence, where the state is zero
    saves: tuple[tuple[int, int], ...]  # (n, slot): the state after n tokens goes to that slot


class Scoring(Struct, frozen=True, eq=False):
    """Asks for the log probabilities of the prompt's own tokens."""

    targets: np.ndarray  # the token that follows each of the chunk's first rows
    top_logprobs: int  # how many of the likeliest tokens to report beside each


class Chunk(Struct, frozen=True, eq=False):
    """The tokens of one sequence that one step computes.

    A decode chunk is the token that was sampled last, and then any drafts of those to come.
    The host may not know them yet, so it has no `token_ids`, and no `positions` either.
    """

    id: int
    request_slot: int  # the sequence's row in the runtime's tables, for as long as it runs
    start: int
    end: int
    pages: tuple[int, ...]  # of full attention: exactly those that hold tokens 0 to `end`
    mrope_delta: int  # a generated token's position less its index
    sampling: Sampling | None  # None where the prompt goes on past this chunk
    matcher: GrammarMatcher | None = None
    adapter: int = 0
    prompt_length: int = 0
    token: int | None = None  # a decode's first, if the host knows it, as it does in a pipeline
    drafts: tuple[int, ...] = ()  # if the host made them, and not a draft head
    token_ids: np.ndarray | None = None
    positions: np.ndarray | None = None
    features: tuple[FeatureRows, ...] = ()
    history: History | None = None
    scoring: Scoring | None = None
    min_stop_index: int = 0  # the index of the first token that may be one of `stop_ids`
    window: WindowPages | None = None  # if the model has sliding-window layers
    state: StateSlots | None = None  # if it has recurrent layers

    @property
    def drafted(self) -> int:
        """How many of its tokens are drafts."""
        return self.end - self.start - 1 if self.token_ids is None else 0


class Lockstep(Struct, frozen=True):
    """What the steps of data-parallel groups that share their experts come to, taken together."""

    rows: int  # of the largest
    prefills: bool  # whether any has a prefill


class StepPlan(Struct, frozen=True, eq=False):
    """Forget the features in `evict`, make those of `encode`, then compute the chunks.

    An encode-only plan has no chunks and one large item, and is never committed. Decode steps
    run between the encoder's layers. An idle plan has only a `lockstep`, and is not committed
    either: the group runs a row of padding, so that its experts serve the others.
    """

    decodes: list[Chunk]
    prefills: list[Chunk]
    encode: list[MediaItem]
    evict: list[bytes]
    lockstep: Lockstep | None = None

    @property
    def chunks(self) -> list[Chunk]:
        """All chunks, in the order of the batch's rows."""
        return self.decodes + self.prefills

    @property
    def rows(self) -> int:
        """How many tokens it computes."""
        return sum(chunk.end - chunk.start for chunk in self.chunks)


class Logprobs(Struct, frozen=True):
    """Log probabilities of a token and its likeliest rivals, before any sampling settings."""

    chosen: float
    top: list[tuple[int, float]]
    rank: int = 0  # of a prompt's token among all tokens, from 1


class StepResult(Struct, frozen=True):
    """What a step sampled, by sequence id."""

    tokens: dict[int, list[int]]
    logprobs: dict[int, list[Logprobs]] = {}
    embeddings: dict[int, bytes] = {}  # float32, of length 1
    not_finite: set[int] = set()  # sequences whose logits held NaN or infinity
    prompt_logprobs: dict[int, list[Logprobs]] = {}  # of each `Scoring`'s targets
    # By digest, why the step ran with zeros for an item's features
    unencoded: dict[bytes, str] = {}


class Progress(Struct, frozen=True, array_like=True):
    """What a step added to one request. The last has a `finish_reason` or an `error`."""

    id: int
    tokens: list[int]
    cached_tokens: int = 0
    finish_reason: FinishReason | None = None
    logprobs: list[Logprobs] | None = None
    error: str | None = None
    callers_fault: bool = False
    embedding: bytes | None = None
    queued: float = 0.0  # seconds that it waited to be admitted
    prompt_logprobs: list[Logprobs] | None = None  # from the second token on; sent with the first


class Gauges(Struct, frozen=True, array_like=True):
    """How full the scheduler is. What is only cached does not count as used."""

    running: int = 0
    waiting: int = 0
    pages_used: int = 0
    pages: int = 0
    feature_tokens_used: int = 0
    feature_tokens: int = 0
    preemptions: int = 0
    drafted: int = 0
    accepted: int = 0
