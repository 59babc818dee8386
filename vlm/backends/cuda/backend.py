"""The backend for NVIDIA cards. Nothing in a step waits for the device."""

import logging
import os
from collections.abc import Callable
from functools import cached_property
from importlib.util import find_spec

import numpy as np
import torch
from torch import Tensor

from vlm.backends.cuda.attention import Kernel, SplitPaged
from vlm.backends.cuda.kernels import rowwise
from vlm.backends.cuda.kernels.matvec import matvec
from vlm.backends.cuda.kernels.packed import Packed
from vlm.backends.cuda.kernels.paged import TritonPaged
from vlm.backends.cuda.kernels.rotary import rotate
from vlm.backends.reference.backend import Backend
from vlm.backends.types import (
    Angles,
    AttendPacked,
    AttentionShape,
    Download,
    PagedAttention,
    PagedLayout,
)

log = logging.getLogger("vlm")


class _Download:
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
    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(device, dtype)
        torch.set_num_threads(min(4, torch.get_num_threads()))  # the front needs the other cores
        self._cores = torch.cuda.get_device_properties(device).multi_processor_count
        self._graph_pool, self._graph_stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()
        self._flashinfer_works: dict[AttentionShape, bool] = {}

    def upload(self, array: np.ndarray) -> Tensor:
        # Torch reuses a pinned block only once its copy is done, so each step owns its staging.
        return torch.from_numpy(array).pin_memory().to(self.device, non_blocking=True)

    def download(self, tensors: list[Tensor]) -> Download:
        return _Download(tensors)

    def graph_sizes(self, seats: int) -> list[int]:
        sizes = [1, 2, 4, 8, 16, 24, 32, 48, 64, 80, 96, *range(128, 513, 32)]
        return [size for size in sizes if size < seats] + [seats] * (seats <= sizes[-1])

    def capture(self, step: Callable[[], Tensor]) -> Callable[[], Tensor]:
        graph, stream = torch.cuda.CUDAGraph(), self._graph_stream
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            step()  # compiles whatever needs it
            graph.capture_begin(self._graph_pool)
            try:
                result = step()
            finally:
                graph.capture_end()
        torch.cuda.current_stream().wait_stream(stream)

        def replay() -> Tensor:
            graph.replay()
            return result

        return replay

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if x.shape[:-1] == (1,):
            return matvec(x, weight, bias, gated=False)
        return super().linear(x, weight, bias)

    def gated_linear(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if x.shape[0] == 1:
            return matvec(x, weight, bias, gated=True)
        return super().gated_linear(x, weight, bias)

    def gate(self, x: Tensor) -> Tensor:
        return rowwise.gate(x)

    def norm(
        self, x: Tensor, residual: Tensor | None, weight: Tensor, bias: Tensor | None, eps: float
    ) -> tuple[Tensor, Tensor]:
        return rowwise.norm(x, residual, weight, bias, eps)

    def rotate_and_store(self, qkv: Tensor, angles: Angles, cache: Tensor, slots: Tensor) -> Tensor:
        kv_heads = cache.shape[3]
        rotate(qkv, kv_heads, angles, (cache, slots))
        return qkv[:, : -2 * kv_heads]

    def packed_attention(self, lengths: np.ndarray) -> AttendPacked:
        return Packed(lengths, self.upload)

    def paged_attention(
        self, shape: AttentionShape, page_size: int, fixed: tuple[int, int] | None = None
    ) -> PagedAttention:
        if shape not in self._flashinfer_works:
            self._flashinfer_works[shape] = self._try_flashinfer(shape, page_size)
        if self._flashinfer_works[shape]:
            decode = self._flashinfer(shape, page_size, True, fixed)
            return SplitPaged(
                decode, decode if fixed else self._flashinfer(shape, page_size, False)
            )
        return SplitPaged(
            TritonPaged(shape, page_size, self.upload, self._cores, fixed),
            TritonPaged(shape, page_size, self.upload, self._cores, None),
        )

    @cached_property
    def _workspace(self) -> Tensor:
        return torch.zeros(256 << 20, dtype=torch.uint8, device=self.device)

    def _flashinfer(
        self,
        shape: AttentionShape,
        page_size: int,
        decodes: bool,
        fixed: tuple[int, int] | None = None,
    ) -> Kernel:
        from vlm.backends.cuda.flashinfer_paged import FlashInferPaged

        return FlashInferPaged(shape, page_size, self.dtype, self._workspace, decodes, fixed)

    def _try_flashinfer(self, shape: AttentionShape, page_size: int) -> bool:
        """Planning a batch is what makes it compile its kernels, the first time."""
        wanted = os.environ.get("VLM_ATTENTION") != "triton"
        if not (wanted and shape.head_dim in (128, 256) and find_spec("flashinfer")):
            return False
        bounds = np.arange(3, dtype=np.int32)
        try:
            log.info("preparing FlashInfer; the first start on a machine compiles it, for minutes")
            kernels = (self._flashinfer(shape, page_size, decodes) for decodes in (True, False))
            SplitPaged(*kernels).plan(
                PagedLayout(bounds, bounds, bounds[:2], bounds[1:].clip(1, 1), 1)
            )
        except Exception as error:  # no nvcc, a mismatched toolkit, a broken install
            cause = str(error).strip().partition("\n")[0][:200]
            log.warning("FlashInfer does not work here (%s); attention runs in Triton", cause)
            return False
        return True
