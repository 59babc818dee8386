"""The running softmax that the attention kernels share."""

import math

import triton
import triton.language as tl

LOG2_E = math.log2(math.e)  # scores are scaled by it, since exp2 is the card's own instruction


@triton.jit
def absorb(
    scores: tl.tensor, scale: float, peak: tl.tensor, total: tl.tensor
) -> tuple[tl.tensor, ...]:
    """Takes in a block of scores, of which each row has seen at least one that is finite.

    Returns their weights, the factor by which earlier sums shrink, and the new peak and total.
    """
    higher = tl.maximum(peak, tl.max(scores, 1) * scale)
    weights = tl.exp2(scores * scale - higher[:, None])
    shrink = tl.exp2(peak - higher)
    return weights, shrink[:, None], higher, total * shrink + tl.sum(weights, 1)
