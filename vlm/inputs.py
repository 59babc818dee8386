"""What the front hands to the worker: media items, a prompt, and how to sample."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

Modality = Literal["image", "video", "audio"]

LONGEST_NGRAM_WINDOW = 1024


class MediaItem(Struct, frozen=True, eq=False):
    """One picture, page, video or recording, as a tower takes it.

    All but `data` follows from a file's header, so a prompt is built and checked before anything
    is decoded. The `grid[0]` slices (frame groups, tiles) are independent of each other: each has
    an equal share of `data` and of `tokens`, and a tower may be given any run of them.
    """

    modality: Modality
    digest: bytes  # covers the content, and every option that changes the features or their timing
    size: tuple[int, int]  # the width and height that the tower resizes each frame to
    grid: tuple[int, int, int]  # slices, then the rows and columns of patches in each
    tokens: int
    times: tuple[float, ...] = ()  # of each frame, in seconds from the file's start
    data: np.ndarray | None = None  # uint8 [frames, height, width, 3], or a float32 waveform
    adapter: int = 0  # that of its prompt

    @property
    def key(self) -> int:
        """Stands for the item in cache keys. It is negative, so no token id equals it."""
        return -1 - (int.from_bytes(self.digest[:8]) >> 1)

    def cut(self, first: int, end: int) -> "MediaItem":
        """Returns a run of its slices, which has data only if all their frames are decoded."""
        (slices, rows, columns), data = self.grid, self.data
        if data is not None:
            frames = max(len(data), len(self.times)) // slices  # `times` has those to come too
            data = data[first * frames : end * frames] if len(data) >= end * frames else None
        timed = len(self.times) // slices
        return replace(
            self,
            grid=(end - first, rows, columns),
            tokens=(end - first) * (self.tokens // slices),
            times=self.times[first * timed : end * timed],
            data=data,
        )


class Span(Struct, frozen=True):
    """A run of prompt tokens whose embeddings are rows of one item's features."""

    start: int
    length: int
    item: int  # an index into Prompt.items
    first_row: int
    two_way: bool = False  # its tokens attend to each other, so no step may end inside it

    @property
    def end(self) -> int:
        """The index after its last token."""
        return self.start + self.length


class Prompt(Struct, frozen=True, eq=False):
    """A request's tokens, with the media items whose features replace some of them."""

    token_ids: np.ndarray  # int64 [n]: real ids, with the family's placeholder on spans
    keys: np.ndarray  # int64 [n]: what the prefix cache compares; the item's key on spans
    positions: np.ndarray  # int64 [3, n]: time, height and width
    items: tuple[MediaItem, ...] = ()
    spans: tuple[Span, ...] = ()  # in prompt order; those of one item follow each other
    adapter: int = 0  # 0 is none. Keys and digests must differ from those under any other

    def __len__(self) -> int:
        return len(self.token_ids)


class ThinkingBudget(Struct, frozen=True):
    """The most tokens that a reply may think for. The worker then forces the closer."""

    tokens: int
    opener: str  # empty where the prompt has opened the thinking
    closer: str


class NgramBan(Struct, frozen=True):
    """No run of `size` tokens may be written again while it lies within the last `window`."""

    size: int
    window: int
    spared: tuple[int, ...] = ()  # the tokens that may end such a run all the same


class Sampling(Struct, frozen=True):
    """How to choose tokens and when to stop, with every default resolved."""

    max_tokens: int
    stop_ids: frozenset[int] = frozenset()
    temperature: float = 0.0  # 0 is greedy
    top_p: float = 1.0
    top_k: int = 0  # 0 is off
    min_p: float = 0.0
    seed: int = 0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: tuple[tuple[int, float], ...] = ()
    logprobs: int | None = None  # how many alternatives to report; None reports nothing
    prompt_logprobs: int | None = None  # the same, for the prompt's tokens
    min_tokens: int = 0  # none of `stop_ids` is chosen until there are so many
    grammar: str | None = None  # in llguidance's Lark
    thinking_budget: ThinkingBudget | None = None
    ngram_ban: NgramBan | None = None
    embeds: bool = False  # report the last token's final state

    @property
    def penalised(self) -> bool:
        """Whether any penalty is set, so that tokens must be counted."""
        return bool(self.repetition_penalty != 1 or self.presence_penalty or self.frequency_penalty)


class Request(Struct, frozen=True, eq=False):
    """All that the worker needs to make one reply."""

    id: int
    prompt: Prompt
    sampling: Sampling
    priority: int = 0  # a larger one runs later


@dataclass(frozen=True)
class SeenMedia:
    """What the model was given for one picture, page, video or recording."""

    kind: str
    tokens: int
    size: tuple[int, int] | None = None  # width and height, as displayed
    seen_size: tuple[int, int] | None = None
    frame_times: tuple[float, ...] | None = None  # seconds from the file's start
    transcript: str | None = None
    shrunk: bool = False  # `seen_size` was lowered to fit the context or the encoder's memory
    pruned_tokens: int = 0  # left out by `video_pruning_rate`, and not counted in `tokens`
