"""The operations that layers are made of. A faster backend overrides those that it can beat."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import numpy as np
import psutil
import torch
import torch.nn.functional as F
from torch import Tensor

from vlm import host
from vlm.backends.group import Group
from vlm.backends.mesh import SOLE
from vlm.backends.reference.activations import ACTIVATIONS
from vlm.backends.reference.attention import ReferencePaged, attend_packed, rotate, store
from vlm.backends.reference.delta import ReferenceDelta
from vlm.backends.reference.experts import by_expert, choose, mix
from vlm.backends.reference.quantized import dequantize
from vlm.backends.reference.sampling import sample
from vlm.backends.types import (
    FP8,
    FP8_MAX,
    Angles,
    AttendPacked,
    AttentionShape,
    Bounds,
    DeltaShape,
    Download,
    Draw,
    ExpertProduct,
    Experts,
    GatedDelta,
    HeadNorm,
    PagedAttention,
    Quantized,
    Result,
    Router,
    Routes,
    RowPass,
    Rows,
    Scaled,
)
from vlm.errors import LoadError

# Device memory that torch does not count: the driver's context, kernels and graphs.
CUDA_CONTEXT = 800 << 20


@dataclass(frozen=True)
class _Arrived:
    """A download that is already complete."""

    arrays: list[np.ndarray]

    def ready(self) -> bool:
        return True

    def wait(self) -> list[np.ndarray]:
        return self.arrays


class Backend:
    """The reference backend: plain torch, on any device."""

    mesh = SOLE
    lockstep_rows = 0  # what each data-parallel group pads this step's rows to, for shared experts
    fp8_encoders = False  # the encoders' blocks are rounded to FP8 as well as the decoder's
    lean = False  # memory is short, so do without what trades it for speed
    _pause: Callable[[int], None] | None = None

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device, self.dtype = device, dtype
        self.is_gpu = device.type == "cuda"
        self.fp8_weights, self.cache_dtype = False, dtype  # the decoder's; `use_fp8` changes them

    @property
    def group(self) -> Group:
        """The tensor-parallel ranks, which are all that most layers need to know of the mesh."""
        return self.mesh.tensor

    def use_fp8(self, weights: bool, cache: bool) -> None:
        """Call it before the model is built. A CPU only emulates FP8, saving memory and no time."""
        if (weights or cache) and self.is_gpu and torch.cuda.get_device_capability() < (8, 9):
            flag = "--quantization" if weights else "--kv-cache-dtype"
            raise LoadError(f"the {self.name} has no FP8; {flag} fp8 needs Ada, Hopper or later")
        self.fp8_weights, self.cache_dtype = weights, FP8 if cache else self.dtype

    @contextmanager
    def preparing(self, vocab_size: int, shapes: Iterable[AttentionShape]) -> Iterator[None]:
        """While the block runs, make the imports and first calls that such a decoder needs."""
        yield

    # The device

    @property
    def name(self) -> str:
        """The device's name, for messages."""
        return torch.cuda.get_device_name(self.device) if self.is_gpu else "CPU"

    def total_memory(self) -> int:
        """Return the device's bytes of memory."""
        return torch.cuda.mem_get_info()[1] if self.is_gpu else host.total_memory()

    def free_memory(self) -> int:
        """Return the bytes that no process is using."""
        if not self.is_gpu:
            return host.free_memory()
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info()[0]

    def used_memory(self) -> int:
        """By this process. On a GPU, the gaps between tensors are not counted."""
        if not self.is_gpu:
            return psutil.Process().memory_info().rss
        return torch.cuda.memory_allocated() + CUDA_CONTEXT

    def limit_memory(self, limit: int) -> None:
        """On a GPU, an allocation beyond the limit then fails."""
        if self.is_gpu:
            share = (limit - CUDA_CONTEXT) / self.total_memory()
            torch.cuda.set_per_process_memory_fraction(min(max(share, 0.0), 1.0))

    def rest(self) -> None:
        """There is no work, so memory that was kept only for speed may be given back."""

    def synchronize(self) -> None:
        """Raises if the device is in a state that it cannot recover from."""
        if self.is_gpu:
            torch.cuda.synchronize()

    def upload(self, array: np.ndarray, into: Tensor | None = None) -> Tensor:
        """The caller must not change `array` afterwards, or write to a result not its own."""
        tensor = torch.from_numpy(array)
        return tensor.to(self.device) if into is None else into.copy_(tensor)

    def indices(self, values: Sequence[int] | Sequence[tuple[int, ...]]) -> Tensor:
        """Uploads them as int64, with a row for each tuple."""
        return self.upload(np.array(values, np.int64))

    def download(self, tensors: list[Tensor]) -> Download:
        """Start to copy tensors to the host."""
        return _Arrived([tensor.cpu().numpy() for tensor in tensors])

    def graph_sizes(self, max_running: int) -> list[int]:
        """The batch sizes at which decode steps are worth capturing."""
        return []

    def capture(self, steps: Sequence[Callable[[], Result]]) -> list[Callable[[], Result]]:
        """Returns what repeats each of `steps`, whose inputs and shapes never change place."""
        return list(steps)

    def replayed(self, body: RowPass, sizes: Sequence[int]) -> RowPass:
        """Returns what stands in for `body(inputs, attends)`, whose tensors have rows first.

        The body must treat each row alone, except in its calls to `attends[i](x, *constants)`.
        A backend may pad the rows with zeros to one of `sizes`, and replay a capture. It then
        gives each attend the keyword `out`, to write its result to. Its own attends take that.
        """
        captured = self._captured(body, sizes)

        def run(
            inputs: Sequence[Tensor], attends: Sequence[Callable[..., Tensor]]
        ) -> Sequence[Tensor]:
            if self._pause:  # what runs in a pause would overwrite a graph's memory
                return body(inputs, [partial(self._pause_before, each) for each in attends])
            return (body if self.lean else captured)(inputs, attends)

        return run

    def _captured(self, body: RowPass, sizes: Sequence[int]) -> RowPass:
        return body

    @contextmanager
    def pausing(self, pause: Callable[[int], None] | None) -> Iterator[None]:
        """Within this, a `replayed` pass calls `pause(rows)` in each layer, at least once."""
        outer, self._pause = self._pause, pause
        try:
            yield
        finally:
            self._pause = outer

    def _pause_before(self, attend: Callable[..., Tensor], x: Tensor, *constants: object) -> Tensor:
        self._offer_pause(len(x))
        return attend(x, *constants)

    def _offer_pause(self, rows: int) -> None:
        if pause := self._pause:
            with self.pausing(None):
                pause(rows)

    def start(self, work: Callable[[Tensor], Tensor], x: Tensor) -> Callable[[], Tensor]:
        """May run `work(x)` beside what follows. The caller must ask for the result, once."""
        return lambda: work(x)

    # Layers. Each takes [rows, width].

    def arrange(self, weight: Tensor) -> Tensor:
        """The same matrix, laid out in memory as suits products with few rows."""
        return weight

    def compact(self, weight: Tensor, bias: Tensor | None) -> Callable[[Tensor], Tensor] | None:
        """The layer with its own copy of `weight`, if a smaller form is quicker for few rows."""
        return None

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """Return x times the transposed weight, plus any bias."""
        return F.linear(x, weight, bias)

    def gated_linear(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, activation: str = "silu"
    ) -> Tensor:
        """The first half of a gated MLP. `weight` is the gate's rows, then the up projection's."""
        return self.gate(self.linear(x, weight, bias), activation)

    def activated_linear(self, x: Tensor, weight: Tensor, bias: Tensor | None, name: str) -> Tensor:
        """Return `linear`, and then the activation of this name."""
        return self.activate(self.linear(x, weight, bias), name)

    def gate(self, x: Tensor, activation: str = "silu") -> Tensor:
        """The activation of the first half of each row, times the second half."""
        gate, up = x.chunk(2, dim=-1)
        return self.apply_gate(up, gate, activation)

    def apply_gate(self, x: Tensor, gate: Tensor, activation: str) -> Tensor:
        """`x` times the activation of `gate`. Both are [rows, width] views."""
        return ACTIVATIONS[activation](gate).mul_(x)

    def clamp_parts(self, x: Tensor, bounds: Sequence[Bounds]) -> Tensor:
        """Cut contiguous rows into equal parts, and clamp each to its own bounds, in place."""
        for part, own in zip(x.chunk(len(bounds), 1), bounds, strict=True):
            part.clamp_(*own)
        return x

    def clamped_gate(self, x: Tensor, activation: str, bounds: Sequence[Bounds]) -> Tensor:
        """`gate`, with bounds on each half of `x`, which it may overwrite, and on the result."""
        return self.gate(self.clamp_parts(x, bounds[:2]), activation).clamp_(*bounds[2])

    def activate(self, x: Tensor, name: str) -> Tensor:
        """Apply the activation of this name."""
        return ACTIVATIONS[name](x)

    def norm(
        self, x: Tensor, residual: Tensor | None, weight: Tensor, bias: Tensor | None, eps: float
    ) -> tuple[Tensor, Tensor]:
        """Returns the norm of x + residual, and that sum. It may overwrite `residual`.

        It is LayerNorm where there is a bias, and otherwise RMSNorm. RMSNorm's weight may be
        float32 whatever `x` is, and the result is then rounded only once, after the multiplication.
        """
        total = x if residual is None else x + residual
        if bias is not None:
            return F.layer_norm(total, weight.shape, weight, bias, eps), total
        wide = total.float()
        scaled = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)
        return (weight * scaled.to(weight.dtype)).to(x.dtype), total

    def prepare_sum_norm(self, width: int) -> None:
        """Set up any faster `sum_norm` for rows of this width. All ranks call it together."""

    def sum_norm(
        self, x: Tensor, residual: Tensor | None, weight: Tensor, bias: Tensor | None, eps: float
    ) -> tuple[Tensor, Tensor]:
        """Like `norm`, of the sum of the tensor-parallel ranks' `x`, which it may overwrite."""
        return self.norm(self.group.sum(x), residual, weight, bias, eps)

    def sandwich_norm(
        self, x: Tensor, residual: Tensor, post: Tensor, pre: Tensor, eps: float, scale: float = 1.0
    ) -> tuple[Tensor, Tensor]:
        """The two RMSNorms around a residual add, with the weights `post` and `pre`.

        With total = (norm(x, post) + residual) * scale, it returns norm(total, pre) and total.
        It may overwrite `residual`.
        """
        total = (self.norm(x, None, post, None, eps)[0] + residual) * scale
        return self.norm(total, None, pre, None, eps)

    def linear_quantized(
        self,
        x: Tensor,
        weight: Quantized,
        bias: Tensor | None,
        gated: bool,
        activation: str = "silu",
    ) -> Tensor:
        """It restores a slice of the weight at a time, to need little memory."""
        slices = (weight[at : at + 1024] for at in range(0, len(weight), 1024))
        out = torch.cat([F.linear(x, dequantize(each, x.dtype)) for each in slices], -1)
        out = out if bias is None else out + bias
        return self.gate(out, activation) if gated else out

    # FP8. Where these return Rows, a backend may leave them unquantized.

    def quantize(self, x: Tensor) -> Scaled:
        """Round to FP8, with a scale for each row."""
        wide = x.float()
        scales = wide.abs().amax(-1, keepdim=True).clamp_min(1e-12) / FP8_MAX
        return Scaled((wide / scales).to(FP8), scales)

    def norm_fp8(
        self, x: Tensor, residual: Tensor | None, weight: Tensor, eps: float
    ) -> tuple[Rows, Tensor]:
        """Like `norm`, for a layer with FP8 weights."""
        return self.norm(x, residual, weight, None, eps)

    def linear_fp8(self, x: Rows, weight: Scaled, bias: Tensor | None) -> Tensor:
        """Like `linear`, with both sides in FP8."""
        x = x if isinstance(x, Scaled) else self.quantize(x)
        out = F.linear(x.values.float(), weight.values.float()) * x.scales * weight.scales.T
        return (out if bias is None else out + bias).to(self.dtype)

    def gated_linear_fp8(
        self, x: Rows, weight: Scaled, bias: Tensor | None, activation: str = "silu"
    ) -> Rows:
        """Like `gated_linear`, with both sides in FP8."""
        return self.gate(self.linear_fp8(x, weight, bias), activation)

    # Experts

    def route(self, x: Tensor, router: Router) -> Routes:
        """Choose each row's experts, and their shares."""
        return choose(F.linear(x.float(), router.weight.float()), router)

    def mix(
        self, x: Tensor, routes: Routes, experts: Experts, shared: Callable[[], Tensor] | None
    ) -> Tensor:
        """The sum of each row's experts by their shares, and of what `shared` returns."""
        return mix(x, routes, experts) + (shared() if shared else 0)

    def expert_product(self, routes: Routes, experts: Experts) -> ExpertProduct:
        """For a mixture that is put together from single products, as adapters need."""
        return partial(by_expert, routes.ids)

    # Attention

    def norm_heads(self, qkv: Tensor, gains: Tensor, eps: float) -> None:
        """RMSNorm in place, on as many of the first heads as `gains` has rows."""
        heads = qkv[:, : len(gains)]
        heads.copy_(self.norm(heads, None, gains, None, eps)[0])

    def rotate_and_store(
        self,
        qkv: Tensor,
        angles: Angles,
        cache: Tensor | None,
        slots: Tensor,
        norm: HeadNorm | None = None,
    ) -> Tensor:
        """Norms heads, applies RoPE, writes keys and values to their slots, and returns queries.

        `qkv` is [rows, heads + 2 * kv_heads, head_dim]. Its rows may be strided, and it may be
        overwritten. A layer that reads another's KV cache passes only queries, and no cache.
        """
        if norm is not None:
            self.norm_heads(qkv, norm.weight, norm.eps)
        kv_heads = 0 if cache is None else cache.shape[3]
        heads = qkv.shape[1] - 2 * kv_heads
        queries, keys = rotate(qkv[:, : heads + kv_heads], angles).tensor_split([heads], 1)
        if cache is not None:
            store(cache[0], slots, keys)
            store(cache[1], slots, qkv[:, -kv_heads:])
        return queries if angles.query_gains is None else queries.mul_(angles.query_gains)

    def store_latent(
        self,
        q: Tensor,
        kv: Tensor,
        gain: Tensor,
        eps: float,
        angles: Angles,
        cache: Tensor,
        slots: Tensor,
        queries: Tensor,
    ) -> None:
        """`kv` is [rows, latent + turning]: its parts are normed and turned, and go to the slots.

        `q` is [rows, heads, turning], and is turned into the last columns of `queries`.
        """
        rank = len(gain)
        latent = self.norm(kv[:, None, :rank], None, gain, None, eps)[0]
        key = torch.cat([latent, rotate(kv[:, None, rank:], angles)], dim=-1)
        store(cache[0], slots, key)
        queries[..., rank:] = rotate(q, angles)

    def paged_attention(
        self, shape: AttentionShape, page_size: int, fixed: tuple[int, int] | None = None
    ) -> PagedAttention:
        """With `fixed` (sequences, most pages) it plans only decodes, for use inside `capture`."""
        return ReferencePaged(shape, page_size, self.upload)

    def packed_attention(self, lengths: np.ndarray) -> AttendPacked:
        """Attention within consecutive segments of rows, in both directions."""
        segments = lengths.tolist()
        return lambda qkv, angles: attend_packed(qkv, angles, segments)

    # Linear attention

    def gated_delta(self, shape: DeltaShape, fixed_rows: int | None = None) -> GatedDelta:
        """Gated delta layers. With `fixed_rows` it plans so many decode rows, for `capture`."""
        return ReferenceDelta(shape)

    # Sampling

    def sample(
        self, logits: Tensor, draws: list[Draw], counts: Tensor, masks: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Return each row's token, and its best score, which is not finite if the row is broken.

        `counts` is int32: twice the times that a token was generated, plus one if the prompt has
        it. `masks` is uint8, with a bit set for each token that is allowed.
        """
        return sample(logits, draws, self.upload(np.array(draws, np.float64)), counts, masks)

    # Pixels

    def resize(self, frames: Tensor, width: int, height: int) -> Tensor:
        """Bicubic, from uint8 [frames, h, w, 3] to float32 [frames, 3, height, width], 0 to 255.

        Like Pillow it goes across and then down, and rounds to a byte after each. A single pass
        keeps the overshoot at sharp edges, and so changes the look of text.
        """
        x = frames.permute(0, 3, 1, 2).to(torch.float32, memory_format=torch.contiguous_format)
        for size in ((x.shape[2], width), (height, width)):
            if size != x.shape[2:]:
                x = F.interpolate(x, size, mode="bicubic", antialias=True).clamp_(0, 255).round_()
        return x
