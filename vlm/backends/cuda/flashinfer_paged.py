"""FlashInfer's paged attention. Importing this needs the `cuda` extra."""

import numpy as np
import torch
from flashinfer import BatchPrefillWithPagedKVCacheWrapper
from torch import Tensor

from vlm.backends.types import AttentionShape, PagedLayout


class FlashInferPaged:
    """Attends for a run of prefills, with FlashAttention 3 where the card has it."""

    def __init__(
        self, shape: AttentionShape, page_size: int, dtype: torch.dtype, workspace: Tensor
    ) -> None:
        self._shape, self._page_size, self._dtype = shape, page_size, dtype
        self._planned = torch.cuda.Event()
        self._wrapper = BatchPrefillWithPagedKVCacheWrapper(workspace, "NHD")

    def plan(self, layout: PagedLayout) -> None:
        """Prepare for these prefills."""
        shape = self._shape
        last_page = (layout.lengths - 1) % self._page_size + 1
        arrays = [layout.row_bounds, layout.page_bounds, last_page, layout.pages]
        # On the host and pinned, or planning would wait for the device.
        host = torch.from_numpy(np.concatenate(arrays, dtype=np.int32)).pin_memory()
        rows, bounds, last, pages = host.split([len(array) for array in arrays])
        # The wrapper has one staging buffer. Its last copy is normally long done.
        self._planned.synchronize()
        self._wrapper.plan(
            *(rows, bounds, pages, last),
            *(shape.heads, shape.kv_heads, shape.head_dim, self._page_size),
            causal=True,
            sm_scale=shape.scale,
            q_data_type=self._dtype,
            kv_data_type=self._dtype,
        )
        self._planned.record()

    def run(self, queries: Tensor, cache: Tensor, out: Tensor, sinks: Tensor | None) -> None:
        """Attend as last planned, into `out`. Shapes with sinks never come here."""
        self._wrapper.run(queries, cache.unbind(), out=out)
