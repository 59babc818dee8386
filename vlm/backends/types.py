"""The arguments that attention, rotary and experts take on every backend."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, Protocol, TypeVar

import numpy as np
import torch
from torch import Tensor

FP8, FP8_MAX = torch.float8_e4m3fn, 448.0

Result = TypeVar("Result")

# (queries [rows, heads, head_dim], one layer's cache) -> [rows, heads, value_dim]
# Where the shape has sinks, the layer's own follow its cache, as float32 [heads].
AttendPaged = Callable[..., Tensor]
# (inputs, attends) -> outputs; see Backend.replayed
RowPass = Callable[[Sequence[Tensor], Sequence[Callable[..., Tensor]]], Sequence[Tensor]]
Bounds = tuple[float, float]  # the least and the most that a clamp lets through


@dataclass(frozen=True)
class Angles:
    """Rotary angles for each row. They turn the first 2 * `cos.shape[1]` values of each head."""

    cos: Tensor  # float32 [rows, frequencies]
    sin: Tensor
    pairwise: bool = False  # adjacent values turn together, and not one from each half
    query_gains: Tensor | None = None  # float32 [rows, 1, 1]: `rotate_and_store` scales queries


class AttendPacked(Protocol):
    """A tower's attention, planned for one batch of segments."""

    def __call__(self, qkv: Tensor, angles: Angles | None) -> Tensor:
        """[rows, 3, heads, head_dim] to [rows, heads, head_dim]. It may overwrite `qkv`."""


@dataclass(frozen=True)
class AttentionShape:
    """The sizes of one attention layer on one rank."""

    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    latent: int = 0  # if not 0, a token's value is the first so many numbers of its key
    window: int = 0  # if not 0, layers slide over so many keys, and every layout has `key_ranges`
    reply_window: int = 0  # if not 0, a row sees the prompt and only so many keys of the reply
    sinks: bool = False  # each head has a logit that joins its softmax, and has no value
    cap: float = 0.0  # if not 0, scaled scores become cap * tanh(score / cap)
    # If not 0, a row whose index is above it then multiplies its scores by the index's logarithm
    # to this base. Attention must be causal.
    sharpens_from: int = 0

    @property
    def has_extras(self) -> bool:
        """Whether its softmax is more than that of scaled scores."""
        return bool(self.sinks or self.cap or self.sharpens_from)

    @property
    def value_dim(self) -> int:
        """The size of a head's values."""
        return self.latent or self.head_dim

    def cache_shape(self, pages: int, page_size: int) -> tuple[int, ...]:
        """Of one layer: its keys, then its values unless the keys hold them."""
        return (1 if self.latent else 2, pages, page_size, self.kv_heads, self.head_dim)


@dataclass(frozen=True)
class PagedLayout:
    """Where each sequence of a batch has its rows and pages. All are int32, on the host.

    Attention is causal unless there are `key_ranges`. With them, a row attends to the keys
    start <= j < end, counted like `lengths` from the first of its sequence's listed pages. Neither
    column decreases within a sequence, and each range holds its own row and ends within the
    sequence. Without a window, only steps that have prefills may have ranges. Latent
    attention is always causal.

    A shape with a reply window may have `gaps` in place of ranges: a row does not see the keys
    start <= j < end. A sequence's gaps share their start, their ends never decrease, and one that
    is not empty lies before its row.

    Slots beyond a sequence's length may hold anything, even NaN, and never affect its result.
    """

    row_bounds: np.ndarray  # [sequences + 1]
    page_bounds: np.ndarray  # [sequences + 1], into `pages`
    pages: np.ndarray
    lengths: np.ndarray  # [sequences]: tokens in the cache, this step's included
    decodes: int  # this many sequences come first, with one row each
    key_ranges: np.ndarray | None = None  # [rows, 2]: start and end
    gaps: np.ndarray | None = None  # [rows, 2]: start and end

    def ranges(self) -> np.ndarray:
        """`key_ranges`, or without them the causal ones."""
        if self.key_ranges is not None:
            return self.key_ranges
        bounds = self.row_bounds
        ranges = np.zeros((bounds[-1], 2), np.int32)
        offsets = (self.lengths - bounds[1:]).repeat(bounds[1:] - bounds[:-1])
        ranges[:, 1] = np.arange(1, len(ranges) + 1) + offsets
        return ranges


class PagedAttention(Protocol):
    """Attention over the paged KV cache."""

    def plan(self, layout: PagedLayout) -> AttendPaged:
        """Prepares attention for all layers of a cache group. A plan lasts until the next."""


@dataclass(frozen=True)
class HeadNorm:
    """RMSNorm over each of the first `len(weight)` heads of queries, keys and values."""

    weight: Tensor  # [heads, head_dim], in the model's dtype or float32
    eps: float


@dataclass(frozen=True)
class DeltaShape:
    """The sizes of a gated delta layer on one rank. Neighbouring value heads share a key head."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int  # of the causal convolution

    @property
    def channels(self) -> int:
        """The width of the convolution: all queries, then all keys, then all values."""
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim

    def state_shapes(self, slots: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The shapes of one layer's pools: convolution inputs (model dtype) and state (float32).

        Each value head keeps its own copy of its query's and key's inputs. That adds under 2% to a
        slot, and lets one kernel update every head in place with no race between them.
        """
        inputs = slots, self.taps - 1, self.value_heads, 2 * self.key_dim + self.value_dim
        return inputs, (slots, self.value_heads, self.key_dim, self.value_dim)


@dataclass(frozen=True)
class DeltaWeights:
    """A gated delta layer's weights between its projections. Each is contiguous, in any dtype."""

    conv: Tensor  # [channels, taps]
    A_log: Tensor  # [value_heads]
    dt_bias: Tensor  # [value_heads]
    norm: Tensor  # [value_dim], the output norm's weight
    eps: float


FRESH, CONTINUES = -1, -2  # in `StateLayout.sources`: zeros; the state after the row above
NO_SLOT = -1  # in `StateLayout.targets`: the state after this row is not kept


@dataclass(frozen=True)
class StateLayout:
    """Which state slot each row of a step starts from and is saved to. int32, on the host.

    A *run* is a row and those after it that CONTINUE it. Any row may have a target, which is how
    snapshots and drafts keep their states. A run may write its own source, but no other run's.
    The exception is slot 0, which padding rows read and write, and whose contents mean nothing.
    """

    sources: np.ndarray  # [rows]: a slot, FRESH or CONTINUES
    targets: np.ndarray  # [rows]: a slot or NO_SLOT
    decodes: int  # this many rows come first, in short runs: a token and its drafts

    def run_bounds(self) -> np.ndarray:
        """[runs + 1]: the first row of each run, and then the number of rows."""
        return np.append(np.flatnonzero(self.sources != CONTINUES), len(self.sources))


# (projected [rows, q | k | v | z | b | a], weights, one layer's convolution and state pools)
# -> [rows, value_heads * value_dim]. Rows of `projected` and slots of the pools may be strided.
RunDelta = Callable[[Tensor, DeltaWeights, Tensor, Tensor], Tensor]


class GatedDelta(Protocol):
    """All that a gated delta layer does between its input and output projections."""

    def plan(self, layout: StateLayout) -> RunDelta:
        """Prepares all gated delta layers of a step. A plan lasts until the next."""


@dataclass(frozen=True)
class Scaled:
    """FP8 values, each row with the factor that restores it."""

    values: Tensor  # [..., rows, width]
    scales: Tensor  # float32 [..., rows, 1]

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the values."""
        return self.values.shape

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, index: int | slice) -> "Scaled":
        return Scaled(self.values[index], self.scales[index])


Rows = Tensor | Scaled

# What a weight is stored as. Integers count from a zero point, and `fp4` and `nf4` index a table.
Code = Literal["int4", "int8", "fp8", "fp4", "nf4"]
PIECE, LEAST_GROUP = 32, 16  # a `Quantized` row and its groups have multiples of so many inputs


def bits_of(code: Code) -> int:
    """Return the width of one code."""
    return 8 if code in ("int8", "fp8") else 4


@dataclass(frozen=True)
class Quantized:
    """Packed weights, in the layout that every format is loaded into. Inputs keep their dtype.

    A weight is its code's value, times its group's scale. Codes of 8 bits are in plain order. From
    its low end, a word of 4-bit codes has the inputs 0, 2, 4, 6, 1, 3, 5 and 7, so that one shift
    and mask gives two adjacent ones.
    """

    code: Code
    words: Tensor  # int32 [..., outputs, inputs * bits / 32]
    scales: Tensor  # [..., outputs, groups] in the model's dtype. In memory, outputs are adjacent
    zeros: Tensor | None  # uint8, laid out alike. Without them, integers count from their middle
    group: int  # the columns that share a scale; a row's last group may be short
    order: Tensor | None = None  # int64 [..., inputs]: each column's input, for activation order

    @property
    def bits(self) -> int:
        """The width of one code."""
        return bits_of(self.code)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the matrix that it stands for."""
        return (*self.words.shape[:-1], self.words.shape[-1] * 32 // self.bits)

    @property
    def tensors(self) -> list[Tensor]:
        """All the memory that it takes."""
        return [x for x in (self.words, self.scales, self.zeros, self.order) if x is not None]

    @property
    def nbytes(self) -> int:
        """Its size in a model of a 16-bit dtype."""
        groups = self.scales.numel()
        return self.words.nbytes + (2 if self.zeros is None else 3) * groups

    def __len__(self) -> int:
        return len(self.words)

    def __getitem__(self, index: int | slice) -> "Quantized":
        """Select experts, or the outputs of a single matrix."""
        zeros = None if self.zeros is None else self.zeros[index]
        order = self.order[index] if self.order is not None and self.order.ndim > 1 else self.order
        words, scales = self.words[index], self.scales[index]
        return replace(self, words=words, scales=scales, zeros=zeros, order=order)


# A layer's weight. With `Scaled`, a dense layer rounds its inputs to FP8 as well.
Matrix = Tensor | Scaled | Quantized


@dataclass(frozen=True)
class Routing:
    """How a row's scores choose its experts."""

    chosen: int
    normalize: bool  # the chosen scores are divided by their sum
    sigmoid: bool = False  # and not softmax. A group then counts its best two, and not its best
    scale: float = 1.0
    groups: int = 1  # experts are in so many equal runs, and are chosen from the best few
    kept_groups: int = 1
    cap: float = 0.0  # if not 0, logits first become cap * tanh(logit / cap)


@dataclass(frozen=True)
class Router:
    """The layer that scores the experts for each row."""

    routing: Routing
    weight: Tensor  # [experts, width]
    bias: Tensor | None  # float32 [experts]; it sways the choice, and not the shares
    logit_bias: Tensor | None = None  # float32 [experts]; it is the layer's own, so it sways both


ELSEWHERE = -1  # in `Routes.ids`: an expert that another rank holds, and that adds nothing here


@dataclass(frozen=True)
class Routes:
    """Each row's chosen experts, and the weight of each."""

    ids: Tensor  # int32 [rows, chosen], distinct within a row but for ELSEWHERE
    shares: Tensor  # float32 [rows, chosen]


@dataclass(frozen=True)
class Experts:
    """The gated MLPs of a mixture, stacked."""

    gate_up: Matrix  # [experts, 2 * inner, width]
    down: Matrix  # [experts, width, inner]
    activation: str = "silu"  # of the gate
    limit: float = 0.0  # if not 0: activation(min(gate, limit)) * (clamp(up, -limit, limit) + 1)
    gate_up_bias: Tensor | None = None  # [experts, 2 * inner]
    down_bias: Tensor | None = None  # [experts, width]
    ranks: int = 1  # if more, these are one rank's share of a layer's, and routes may go ELSEWHERE


class ExpertProduct(Protocol):
    """A grouped matmul, for one step's routes."""

    def __call__(self, x: Tensor, weights: Matrix, /) -> Tensor:
        """[rows * chosen, inputs], each times its own expert's in [experts, outputs, inputs]."""


class Draw(NamedTuple):
    """How to choose one row's token. The sampling kernel reads the fields in this order."""

    temperature: float = 0.0  # 0 takes the best token
    top_k: int = 0  # 0 is off. Tokens that tie with the k-th are kept, as in transformers
    top_p: float = 1.0
    min_p: float = 0.0
    repetition: float = 1.0
    presence: float = 0.0
    frequency: float = 0.0
    counts_row: int = -1  # of the counts that its penalties read; -1 where it has no penalty
    mask_row: int = -1  # of the grammars' masks; -1 where it has no grammar
    key_low: int = 0  # two halves of the 64 bits that its noise is made from
    key_high: int = 0


class Download(Protocol):
    """Tensors on their way to the host."""

    def ready(self) -> bool:
        """Whether `wait` would return at once."""

    def wait(self) -> list[np.ndarray]:
        """Return the arrays, once they have arrived."""
