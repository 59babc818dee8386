"""The reference backend, tuned for float32 on x86 processors.

A decode streams the weights through the caches, after which even a tiny torch call is slow. So
beside choosing the quicker matrix product, this does the same sums in fewer calls.
"""

import ctypes
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from vlm.backends.reference.attention import ReferencePaged
from vlm.backends.reference.backend import Backend
from vlm.backends.types import (
    Angles,
    AttendPaged,
    AttentionShape,
    HeadNorm,
    PagedAttention,
    PagedLayout,
)

_WORTHWHILE = 1 << 17  # values in a weight; below that, oneDNN's call costs more than it saves
_NARROW = 768  # a wider matrix takes FBGEMM seconds to pack, and its prefill is a third slower
_FEW_ROWS = 3  # on Intel's processors, MKL streams a weight faster for up to so many
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_LIBC = ctypes.CDLL(None)  # only glibc has the functions that are called


class CpuBackend(Backend):
    """The reference backend, with faster matmuls and decode steps for x86 processors."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(device, dtype)
        # glibc would hand each layer's activations back to the system, and fault them in again.
        with suppress(AttributeError):
            _LIBC.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
            _LIBC.mallopt(_M_TRIM_THRESHOLD, 256 << 20)

    def rest(self) -> None:
        with suppress(AttributeError):
            _LIBC.malloc_trim(0)

    def arrange(self, weight: Tensor) -> Tensor:
        """Given a weight by columns, MKL on Intel's processors beats oneDNN up to 16 rows."""
        return weight.T.contiguous().T if weight.dtype == torch.float32 and _intel() else weight

    def compact(self, weight: Tensor, bias: Tensor | None) -> Callable[[Tensor], Tensor] | None:
        """Most weights were trained in 16 bits. FBGEMM streams them so, and computes in 32."""
        suits = weight.numel() >= _WORTHWHILE and min(weight.shape) <= _NARROW
        if not (suits and _has_fbgemm() and _fits_float16(weight)):
            return None
        packed = torch.ops.quantized.linear_prepack_fp16(weight, bias)
        product = torch.ops.quantized.linear_dynamic_fp16.op  # without the checks in Python
        return lambda x: product(x, packed)

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """In float32 torch would call MKL, which runs at half the speed on AMD's processors."""
        if not _suits_onednn(x, weight):
            return F.linear(x, weight, bias)
        product: Tensor = torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
        return product

    def activated_linear(self, x: Tensor, weight: Tensor, bias: Tensor | None, name: str) -> Tensor:
        if name != "gelu_pytorch_tanh" or not _suits_onednn(x, weight):
            return super().activated_linear(x, weight, bias, name)
        product: Tensor = torch.ops.mkldnn._linear_pointwise(x, weight, bias, "gelu", [], "tanh")
        return product

    def norm(
        self, x: Tensor, residual: Tensor | None, weight: Tensor, bias: Tensor | None, eps: float
    ) -> tuple[Tensor, Tensor]:
        if bias is not None or x.dtype != torch.float32:
            return super().norm(x, residual, weight, bias, eps)
        total = x if residual is None else x + residual
        length = torch.linalg.vector_norm(total, dim=-1, keepdim=True)
        if length.numel() == 1:
            factor = (length.item() ** 2 / x.shape[-1] + eps) ** -0.5
            return torch.addcmul(_scalar(0.0), total, weight, value=factor), total
        scale = torch.addcmul(_scalar(eps), length, length, value=1 / x.shape[-1]).rsqrt_()
        return (total * scale).mul_(weight), total

    def rotate_and_store(
        self,
        qkv: Tensor,
        angles: Angles,
        cache: Tensor | None,
        slots: Tensor,
        norm: HeadNorm | None = None,
    ) -> Tensor:
        (_, heads, dim), half = qkv.shape, angles.cos.shape[1]
        if cache is None or cache.dtype != torch.float32 or angles.pairwise or 2 * half < dim:
            return super().rotate_and_store(qkv, angles, cache, slots, norm)
        if norm is not None:
            self.norm_heads(qkv, norm.weight, norm.eps)
        kv_heads = cache.shape[3]
        a, b = qkv.narrow(1, 0, heads - kv_heads).transpose(0, 1).chunk(2, dim=-1)
        crossed = a * angles.sin
        a.mul_(angles.cos).addcmul_(b, angles.sin, value=-1)
        torch.addcmul(crossed, b, angles.cos, out=b)
        q, kv = qkv.split_with_sizes([heads - 2 * kv_heads, 2 * kv_heads], 1)
        kv = kv.view(-1, 2, kv_heads * dim).transpose(0, 1)
        cache.view(2, -1, kv_heads * dim).index_copy_(1, slots, kv)
        return q if angles.query_gains is None else q.mul_(angles.query_gains)

    def paged_attention(
        self, shape: AttentionShape, page_size: int, fixed: tuple[int, int] | None = None
    ) -> PagedAttention:
        plain = shape.latent or shape.has_extras or self.cache_dtype != torch.float32
        return (ReferencePaged if plain else _Paged)(shape, page_size, self.upload)


class _Paged(ReferencePaged):
    """In a step of decodes, every layer gathers its KV into one buffer, with its views ready."""

    def plan(self, layout: PagedLayout) -> AttendPaged:
        attend, shape, count = super().plan(layout), self._shape, layout.decodes
        self._gathered: tuple[Tensor, ...] = ()
        if count == len(layout.lengths):
            both = torch.empty(2, len(self._groups[0].slots), shape.kv_heads, shape.head_dim)
            halves = both.view(2, count, -1, shape.kv_heads, shape.head_dim).transpose(2, 3)
            self._gathered = both, *halves
        return attend

    def _attend(self, queries: Tensor, cache: Tensor, sinks: Tensor | None = None) -> Tensor:
        if not self._gathered:
            return super()._attend(queries, cache)
        (both, keys, values), group, shape = self._gathered, self._groups[0], self._shape
        torch.index_select(cache.flatten(1, 2), 1, group.slots, out=both)
        q = queries.view(len(queries), shape.kv_heads, -1, shape.head_dim)
        out = F.scaled_dot_product_attention(q, keys, values, group.mask, scale=shape.scale)
        return out.flatten(1, 2)


def _suits_onednn(x: Tensor, weight: Tensor) -> bool:
    large = weight.is_contiguous() and weight.numel() >= _WORTHWHILE
    return large and x.dtype == torch.float32 and not (len(x) <= _FEW_ROWS and _intel())


def _fits_float16(weight: Tensor) -> bool:
    """Whether it loses only the last bits of values near zero, as a bfloat16 weight does."""
    if weight.dtype != torch.float32:
        return False
    lost, largest = 0.0, 0.0
    for rows in weight.split(256):
        lost = max(lost, (rows - rows.half()).abs_().max().item())
        largest = max(largest, rows.abs().max().item())
    return lost <= min(2**-25, 1e-6 * largest)


def _has_fbgemm() -> bool:
    usable = torch.backends.quantized.engine in ("x86", "fbgemm")
    return usable and hasattr(torch.ops.quantized, "linear_prepack_fp16")


@cache
def _scalar(value: float) -> Tensor:
    return torch.tensor(value)


@cache
def _intel() -> bool:
    listing = Path("/proc/cpuinfo")
    return listing.exists() and "GenuineIntel" in listing.read_text()
