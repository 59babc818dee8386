"""The backend for NVIDIA cards. Nothing in a step waits for the device."""

import logging
import math
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cached_property
from importlib import import_module
from importlib.util import find_spec

import numpy as np
import torch
from torch import Tensor

from vlm.backends.cuda import flashinfer_sum
from vlm.backends.cuda.attention import FEW_ROWS, SplitPaged
from vlm.backends.cuda.delta import TritonDelta
from vlm.backends.cuda.graphs import Replayed, captured, on_stream
from vlm.backends.cuda.kernels import fp8, heads, norms, quantized, quantized_matvec
from vlm.backends.cuda.kernels.activations import activate, clamp_parts, clamped_gate
from vlm.backends.cuda.kernels.card import Card
from vlm.backends.cuda.kernels.experts import Grouped, mix
from vlm.backends.cuda.kernels.gated import gated_matmul, suits
from vlm.backends.cuda.kernels.latent import TritonLatent
from vlm.backends.cuda.kernels.matvec import FEW, matvec
from vlm.backends.cuda.kernels.packed import Packed
from vlm.backends.cuda.kernels.paged import TritonPaged
from vlm.backends.cuda.kernels.rehearsal import rehearsal
from vlm.backends.cuda.kernels.rotary import rotation
from vlm.backends.cuda.kernels.routing import route
from vlm.backends.cuda.kernels.sampling import sample
from vlm.backends.reference.backend import Backend
from vlm.backends.types import (
    FP8,
    Angles,
    AttendPacked,
    AttentionShape,
    DeltaShape,
    Download,
    Draw,
    ExpertProduct,
    Experts,
    GatedDelta,
    HeadNorm,
    PagedAttention,
    PagedLayout,
    Quantized,
    Result,
    Router,
    Routes,
    RowPass,
    Rows,
    Scaled,
)
from vlm.errors import first_line

log = logging.getLogger("vlm")

# In a graph of up to so many rows, shared experts and adapters' ranks run on a second stream.
SIDE_STREAM_ROWS = 32
STREAMED_ROWS = 16  # up to so many, packed weights are unpacked by `quantized_matvec`
_LARGEST_UNPACKED = 180 << 20  # weights: a fused gate saves about the memory that they take
_FEW_LATENT_ROWS = 4  # up to so many, our latent attention decodes faster than FlashInfer's


class _Download:
    """A copy to the host that does not hold up the stream."""

    def __init__(self, tensors: list[Tensor]) -> None:
        self._host = [tensor.to("cpu", non_blocking=True) for tensor in tensors]
        self._done = torch.cuda.Event()
        self._done.record()

    def ready(self) -> bool:
        return bool(self._done.query())

    def wait(self) -> list[np.ndarray]:
        self._done.synchronize()
        return [tensor.numpy() for tensor in self._host]


class CudaBackend(Backend):
    """Triton kernels, FlashInfer and CUDA graphs, in place of the reference's plain torch."""

    _capturing = False  # a decode step
    _fused_sum: flashinfer_sum.SumNorm | None = None

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(device, dtype)
        torch.set_num_threads(min(4, torch.get_num_threads()))  # the front needs the other cores
        properties = torch.cuda.get_device_properties(device)
        shared = properties.shared_memory_per_block_optin  # type: ignore[attr-defined,unused-ignore]
        self._card = Card(
            properties.multi_processor_count, shared, 10 * properties.major + properties.minor
        )
        self._graph_pool, self._graph_stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()
        self._side_stream = torch.cuda.Stream()
        self._flashinfer_works: dict[AttentionShape, bool] = {}

    @contextmanager
    def preparing(self, vocab_size: int, shapes: Iterable[AttentionShape]) -> Iterator[None]:
        """Uses threads. What fails on one fails again at its first real use, which reports it."""

        def compile_sampler() -> None:
            with torch.cuda.device(self.device):  # each thread has its own current device
                counts = torch.zeros(1, vocab_size, dtype=torch.int32, device=self.device)
                table = self.upload(np.array([Draw()], np.float64))
                sample(counts.to(self.dtype), table, counts, None, launch=False)

        with ThreadPoolExecutor() as threads:
            threads.submit(compile_sampler)
            if any(map(self._suits_flashinfer, shapes)):
                threads.submit(import_module, "flashinfer")
            yield

    def upload(self, array: np.ndarray, into: Tensor | None = None) -> Tensor:
        # Torch reuses a pinned block only once its copy is done, so each step owns its staging.
        host = torch.from_numpy(array).pin_memory()
        if into is None:
            return host.to(self.device, non_blocking=True)
        return into.copy_(host, non_blocking=True)

    def download(self, tensors: list[Tensor]) -> Download:
        return _Download(tensors)

    def graph_sizes(self, max_running: int) -> list[int]:
        sizes = [1, 2, 4, 8, 16, 24, 32, 48, 64, 80, 96, *range(128, 513, 32)]
        return [size for size in sizes if size < max_running] + [max_running] * (
            max_running <= sizes[-1]
        )

    def capture(self, steps: Sequence[Callable[[], Result]]) -> list[Callable[[], Result]]:
        with on_stream(self._graph_stream), self._capture_mode():
            with rehearsal():
                for step in steps:
                    step()
            return [captured(step, self._graph_pool) for step in steps]

    def _captured(self, body: RowPass, sizes: Sequence[int]) -> RowPass:
        return Replayed(body, sizes, self._graph_pool, self._graph_stream)

    @contextmanager
    def _capture_mode(self) -> Iterator[None]:
        self._capturing = True
        try:
            yield
        finally:
            self._capturing = False

    def start(self, work: Callable[[Tensor], Tensor], x: Tensor) -> Callable[[], Tensor]:
        """Outside a graph, changing streams would cost the host more than it saves the device."""
        if not self._capturing or len(x) > SIDE_STREAM_ROWS:
            return super().start(work, x)
        side = self._side_stream
        # Each stream waits for the other before it can reuse memory that the other has read.
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            result = work(x)

        def join() -> Tensor:
            torch.cuda.current_stream().wait_stream(side)
            return result

        return join

    def _streams(self, x: Tensor, weight: Tensor) -> bool:
        """Whether our kernel beats cuBLAS. Outside a graph, a new shape would wait to compile."""
        if x.ndim != 2 or len(x) > FEW:
            return False
        return len(x) == 1 or (self._capturing and len(weight) >= FEW * self._card.cores)

    def _fuses_gate(self, rows: int, shape: tuple[int, ...]) -> bool:
        return self.dtype != torch.float32 and suits(rows, shape, self._card)

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if self._streams(x, weight):
            return matvec(x, weight, bias, gate=None)
        return super().linear(x, weight, bias)

    def gated_linear(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, activation: str = "silu"
    ) -> Tensor:
        if self._streams(x, weight):
            return matvec(x, weight, bias, activation)
        if x.ndim == 2 and self._fuses_gate(len(x), weight.shape):
            return gated_matmul(x, weight, bias, activation, self._card)
        return super().gated_linear(x, weight, bias, activation)

    def apply_gate(self, x: Tensor, gate: Tensor, activation: str) -> Tensor:
        return activate(gate, activation, x)

    clamp_parts, clamped_gate = staticmethod(clamp_parts), staticmethod(clamped_gate)

    def activate(self, x: Tensor, name: str) -> Tensor:
        if name != "quick_gelu":  # the only one that takes torch more than one pass
            return super().activate(x, name)
        return activate(x.contiguous().view(-1, x.shape[-1]), name).view(x.shape)

    def norm(
        self, x: Tensor, residual: Tensor | None, weight: Tensor, bias: Tensor | None, eps: float
    ) -> tuple[Tensor, Tensor]:
        return norms.norm(x, residual, weight, bias, eps)

    def prepare_sum_norm(self, width: int) -> None:
        def plain(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
            return Backend.sum_norm(self, x, residual, weight, None, eps)

        row = torch.empty(width, dtype=self.dtype, device=self.device)
        self._fused_sum = flashinfer_sum.checked_kernel(self.group, row, plain)

    def sum_norm(
        self, x: Tensor, residual: Tensor | None, weight: Tensor, bias: Tensor | None, eps: float
    ) -> tuple[Tensor, Tensor]:
        fits = bias is None and weight.dtype == x.dtype and len(x) <= flashinfer_sum.MOST_ROWS
        if self._fused_sum and fits and residual is not None:
            return self._fused_sum(x, residual, weight, eps)
        return super().sum_norm(x, residual, weight, bias, eps)

    def sandwich_norm(
        self, x: Tensor, residual: Tensor, post: Tensor, pre: Tensor, eps: float, scale: float = 1.0
    ) -> tuple[Tensor, Tensor]:
        return norms.norm(x, residual, pre, None, eps, post, scale)

    def linear_quantized(
        self,
        x: Tensor,
        weight: Quantized,
        bias: Tensor | None,
        gated: bool,
        activation: str = "silu",
    ) -> Tensor:
        if weight.order is not None:
            x = x.index_select(1, weight.order)
        gate = activation if gated else None
        if len(x) == 1 and weight.code == "fp8" and self._card.has_fp8 and len(weight) % 16 == 0:
            return fp8.matvec(x, weight, bias, gate)
        if len(x) <= STREAMED_ROWS:
            return quantized_matvec.matvec(x, weight, bias, gate, self._card)
        # Unpacking to memory first pays from fewer rows on where that memory is fast.
        if len(x) <= (192 if self._card.takes_large_tiles else 512):
            out = quantized.matmul(x, weight, bias, self._card)
        elif gated and self._unpacks_whole(weight) and self._fuses_gate(len(x), weight.shape):
            whole = quantized.unpack(weight, x.new_empty(weight.shape))
            return gated_matmul(x, whole, bias, activation, self._card)
        else:
            out = quantized.matmul_unpacked(x, weight, bias)
        return self.gate(out, activation) if gated else out

    def _unpacks_whole(self, weight: Quantized) -> bool:
        return not self.lean and math.prod(weight.shape) <= _LARGEST_UNPACKED

    def quantize(self, x: Tensor) -> Scaled:
        return fp8.quantize(x, gate=None)

    def norm_fp8(
        self, x: Tensor, residual: Tensor | None, weight: Tensor, eps: float
    ) -> tuple[Rows, Tensor]:
        if len(x) == 1:
            return self.norm(x, residual, weight, None, eps)
        return fp8.norm(x, residual, weight, eps)

    def linear_fp8(self, x: Rows, weight: Scaled, bias: Tensor | None) -> Tensor:
        if isinstance(x, Tensor):
            if len(x) == 1:  # only the weights' bytes matter, so the row keeps its precision
                return fp8.matvec(x, weight, bias, gate=None)
            x = self.quantize(x)
        return self._scaled_product(x, weight, bias)

    def gated_linear_fp8(
        self, x: Rows, weight: Scaled, bias: Tensor | None, activation: str = "silu"
    ) -> Rows:
        if isinstance(x, Tensor) and len(x) == 1:
            return fp8.matvec(x, weight, bias, activation)
        return fp8.quantize(self.linear_fp8(x, weight, bias), activation)

    def _scaled_product(self, x: Scaled, weight: Scaled, bias: Tensor | None) -> Tensor:
        # With a scale for each row, bfloat16 is the one output that every card's kernel has.
        operands = x.values, weight.values.T, x.scales, weight.scales.T
        bias = None if bias is None else bias.bfloat16()
        out = torch._scaled_mm(*operands, bias, out_dtype=torch.bfloat16, use_fast_accum=True)
        return out.to(self.dtype)

    def route(self, x: Tensor, router: Router) -> Routes:
        return route(x, router)

    def mix(
        self, x: Tensor, routes: Routes, experts: Experts, shared: Callable[[], Tensor] | None
    ) -> Tensor:
        return mix(x, routes, experts, shared, self._card)

    def expert_product(self, routes: Routes, experts: Experts) -> ExpertProduct:
        return Grouped(routes.ids, experts, self._card)

    norm_heads = staticmethod(heads.norm_heads)
    store_latent = staticmethod(heads.store_latent)

    def rotate_and_store(
        self,
        qkv: Tensor,
        angles: Angles,
        cache: Tensor | None,
        slots: Tensor,
        norm: HeadNorm | None = None,
    ) -> Tensor:
        kv_heads = 0 if cache is None else cache.shape[3]
        rotation(qkv, kv_heads, angles, None if cache is None else (cache, slots), norm)(qkv)
        return qkv[:, : qkv.shape[1] - 2 * kv_heads]

    def sample(
        self, logits: Tensor, draws: list[Draw], counts: Tensor, masks: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        return sample(logits, self.upload(np.array(draws, np.float64)), counts, masks)

    def gated_delta(self, shape: DeltaShape, fixed_rows: int | None = None) -> GatedDelta:
        return TritonDelta(shape, self.upload, fixed_rows)

    def packed_attention(self, lengths: np.ndarray) -> AttendPacked:
        return Packed(lengths, self.upload, self._offer_pause)

    def paged_attention(
        self, shape: AttentionShape, page_size: int, fixed: tuple[int, int] | None = None
    ) -> PagedAttention:
        if shape not in self._flashinfer_works:
            self._flashinfer_works[shape] = self._try_flashinfer(shape, page_size)
        return self._paged(shape, page_size, fixed, self._flashinfer_works[shape])

    def _paged(
        self, shape: AttentionShape, page_size: int, fixed: tuple[int, int] | None, flashinfer: bool
    ) -> PagedAttention:
        ours = shape, page_size, self.upload, self._card
        if shape.latent and flashinfer and not (fixed and fixed[0] <= _FEW_LATENT_ROWS):
            from vlm.backends.cuda.flashinfer_latent import FlashInferLatent

            return FlashInferLatent(shape, page_size, self.dtype, self._workspace, fixed)
        if shape.latent:
            return TritonLatent(*ours, fixed)
        decode = TritonPaged(*ours, fixed)  # faster than FlashInfer's at every batch size
        prefill = TritonPaged(*ours, None)
        if flashinfer and not fixed:
            from vlm.backends.cuda.flashinfer_paged import FlashInferPaged

            causal = FlashInferPaged(shape, page_size, self.dtype, self._workspace)
            return SplitPaged(decode, prefill, causal)
        return SplitPaged(decode, prefill)

    @cached_property
    def _workspace(self) -> Tensor:
        return torch.zeros(256 << 20, dtype=torch.uint8, device=self.device)

    def _suits_flashinfer(self, shape: AttentionShape) -> bool:
        wanted = os.environ.get("VLM_ATTENTION") != "triton" and not self.lean
        # Models with larger heads have few full layers, which would not repay minutes of compiling.
        known = (shape.head_dim, shape.latent) in ((128, 0), (576, 512))
        known &= not (shape.window or shape.has_extras)
        known &= self.cache_dtype != FP8  # Triton's kernels read that
        return bool(wanted and known and find_spec("flashinfer"))

    def _try_flashinfer(self, shape: AttentionShape, page_size: int) -> bool:
        """Planning a batch is what makes it compile its kernels, the first time."""
        if not self._suits_flashinfer(shape):
            return False
        rows, pages = FEW_ROWS + 1, FEW_ROWS // page_size + 1
        arrays = [0, rows], [0, pages], range(pages), [rows]
        row_bounds, page_bounds, own, lengths = (np.array(x, np.int32) for x in arrays)
        try:
            log.info("preparing FlashInfer; the first start on a machine compiles it, for minutes")
            self._paged(shape, page_size, None, flashinfer=True).plan(
                PagedLayout(row_bounds, page_bounds, own, lengths, 0)
            )
        except Exception as error:  # no nvcc, a mismatched toolkit, a broken install
            cause = first_line(error)
            log.warning("FlashInfer does not work here (%s); attention runs in Triton", cause)
            if not any(self._flashinfer_works.values()):
                vars(self).pop("_workspace", None)
            return False
        return True
