"""The activation that torch would take three passes over."""

import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def _quick_gelu(x: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> None:
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    cells = tl.program_id(0).to(tl.int64) * WIDTH + columns
    part = tl.load(x + cells, columns < WIDTH).to(tl.float32)
    tl.store(out + cells, part * tl.sigmoid(1.702 * part), columns < WIDTH)


def quick_gelu(x: Tensor) -> Tensor:
    out, width = x.new_empty(x.shape), x.shape[-1]
    _quick_gelu[(x.numel() // width, -(-width // 1024))](x.contiguous(), out, width, 1024)
    return out
