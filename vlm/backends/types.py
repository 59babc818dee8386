"""The arguments that attention, rotary and experts take on every backend."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol, TypeVar

import numpy as np
import torch
from torch import Tensor

FP8, FP8_MAX = torch.float8_e4m3fn, 448.0

Result = TypeVar("Result")

# (queries [rows, heads, head_dim], one layer's cache) -> [rows, heads, value_dim]
AttendPaged = Callable[[Tensor, Tensor], Tensor]
# (inputs, attends) -> outputs; see Backend.replayed
RowPass = Callable[[Sequence[Tensor], Sequence[Callable[..., Tensor]]], Sequence[Tensor]]


@dataclass(frozen=True)
class Angles:
    """Rotary angles for each row. They turn the first 2 * `cos.shape[1]` values of each head."""

    cos: Tensor  # float32 [rows, frequencies]
    sin: Tensor
    pairwise: bool = False  # adjacent values turn together, and not one from each half


class AttendPacked(Protocol):
    def __call__(self, qkv: Tensor, angles: Angles | None, /) -> Tensor:
        """[rows, 3, heads, head_dim] to [rows, heads, head_dim]. It may overwrite `qkv`."""


@dataclass(frozen=True)
class AttentionShape:
    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    latent: int = 0  # if not 0, a token's value is the first so many numbers of its key

    @property
    def value_dim(self) -> int:
        return self.latent or self.head_dim

    def cache_shape(self, pages: int, page_size: int) -> tuple[int, ...]:
        """Of one layer: its keys, then its values unless the keys hold them."""
        return (1 if self.latent else 2, pages, page_size, self.kv_heads, self.head_dim)


@dataclass(frozen=True)
class PagedLayout:
    """Where each sequence of a batch has its rows and pages. All are int32, on the host."""

    row_bounds: np.ndarray  # [sequences + 1]
    page_bounds: np.ndarray  # [sequences + 1], into `pages`
    pages: np.ndarray
    lengths: np.ndarray  # [sequences]: tokens in the cache, this step's included
    decodes: int  # this many sequences come first, with one row each


class PagedAttention(Protocol):
    def plan(self, layout: PagedLayout) -> AttendPaged:
        """Prepares causal attention for all layers of a step. A plan lasts until the next."""


@dataclass(frozen=True)
class Scaled:
    """FP8 values, each row with the factor that restores it."""

    values: Tensor  # [..., rows, width]
    scales: Tensor  # float32 [..., rows, 1]


Rows = Tensor | Scaled


def run_length(inputs: int, group: int) -> int:
    return math.gcd(inputs, group, 128)


@dataclass(frozen=True)
class Quantized:
    """A checkpoint's packed weights: FP8 codes, or 4-bit codes less a zero, times a scale.

    A row is cut into *runs*, each within one group. The words of a run hold its first inputs in
    their lowest *plane* of bits, the next in the plane above, and so on, so that one shift of
    adjacent words gives adjacent inputs.
    """

    words: Tensor  # int32 [..., outputs, inputs * bits / 32]
    scales: Tensor  # float32 [..., outputs, groups]
    zeros: Tensor | None  # uint8 [..., outputs, groups], for 4-bit codes
    group: int  # the inputs that share a scale; a row's last group may be short

    @property
    def bits(self) -> int:
        return 8 if self.zeros is None else 4

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.words.shape[:-1], self.words.shape[-1] * 32 // self.bits)

    @property
    def run(self) -> int:
        return run_length(self.shape[-1], self.group)

    @property
    def tensors(self) -> list[Tensor]:
        return [x for x in (self.words, self.scales, self.zeros) if x is not None]

    def __len__(self) -> int:
        return len(self.words)

    def __getitem__(self, index: int | slice) -> "Quantized":
        zeros = None if self.zeros is None else self.zeros[index]
        return Quantized(self.words[index], self.scales[index], zeros, self.group)


Matrix = Tensor | Quantized


@dataclass(frozen=True)
class Routing:
    """How a row's scores choose its experts."""

    chosen: int
    normalize: bool  # the chosen scores are divided by their sum
    sigmoid: bool = False  # and not softmax. A group then counts its best two, and not its best
    scale: float = 1.0
    groups: int = 1  # experts are in so many equal runs, and are chosen from the best few
    kept_groups: int = 1


@dataclass(frozen=True)
class Router:
    routing: Routing
    weight: Tensor  # [experts, width]
    bias: Tensor | None  # float32 [experts]; it sways the choice, and not the shares


@dataclass(frozen=True)
class Routes:
    ids: Tensor  # int32 [rows, chosen], distinct within a row
    shares: Tensor  # float32 [rows, chosen]


@dataclass(frozen=True)
class Experts:
    gate_up: Matrix  # [experts, 2 * inner, width]
    down: Matrix  # [experts, width, inner]
    scales: tuple[Tensor, Tensor] | None = None  # of the two, if they are FP8; their inputs are not


class ExpertProduct(Protocol):
    def __call__(self, x: Tensor, weights: Matrix, scales: Tensor | None, /) -> Tensor:
        """[rows * chosen, inputs], each times its own expert's in [experts, outputs, inputs]."""


class Download(Protocol):
    """Tensors on their way to the host."""

    def ready(self) -> bool: ...

    def wait(self) -> list[np.ndarray]: ...
