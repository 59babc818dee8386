"""The reference backend with oneDNN's matrix products, for x86 processors."""

import torch
from torch import Tensor

from vlm.backends.reference.backend import Backend

_WORTHWHILE = 1 << 17  # values in a weight; below that, the call costs more than it saves


class CpuBackend(Backend):
    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """In float32 torch would call MKL, which runs at half the speed on AMD's processors."""
        if x.dtype != torch.float32 or weight.numel() < _WORTHWHILE or not weight.is_contiguous():
            return super().linear(x, weight, bias)
        product: Tensor = torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
        return product
