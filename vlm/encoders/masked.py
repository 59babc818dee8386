"""Attention for towers whose queries do not simply see all of their own segment."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from vlm.backends.types import Angles

# cuDNN's attention would stop to build a plan for each new shape.
_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def attend(q: Tensor, k: Tensor, v: Tensor, scale: float, mask: Tensor | None = None) -> Tensor:
    """Attend within each of a batch of equal sequences. All are [batch, heads, length, dim]."""
    with sdpa_kernel(_KERNELS):
        return F.scaled_dot_product_attention(q, k, v, mask, scale=scale)


@dataclass(frozen=True)
class BiasedAttention:
    """Attention within segments, whose scores gain a bias by the places of query and key."""

    lengths: Sequence[int]
    bias: Tensor  # [heads or 1, queries, keys], for the longest segment or more. -inf masks

    def __call__(
        self, qkv: Tensor, angles: Angles | None = None, out: Tensor | None = None
    ) -> Tensor:
        results = []
        for segment in qkv.split(list(self.lengths)):
            q, k, v = segment.permute(1, 2, 0, 3)[:, None]
            bias = self.bias[None, :, : len(segment), : len(segment)]
            results.append(attend(q, k, v, q.shape[-1] ** -0.5, bias)[0].transpose(0, 1))
        return torch.cat(results, out=out)
