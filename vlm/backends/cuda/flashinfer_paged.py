"""FlashInfer's paged attention. Importing this needs the `cuda` extra."""

import numpy as np
import torch
from flashinfer import BatchPrefillWithPagedKVCacheWrapper
from torch import Tensor

from vlm.backends.types import AttentionShape, PagedLayout


class FlashInferPaged:
    """Attends for a run of sequences that all decode, or all prefill.

    Decodes go through the prefill kernel of FlashAttention 2 as well: it has the tensor cores
    take a KV head's whole group of queries, whatever the group's size.
    """

    def __init__(
        self,
        shape: AttentionShape,
        page_size: int,
        dtype: torch.dtype,
        workspace: Tensor,
        decodes: bool,
        fixed: tuple[int, int] | None,
    ) -> None:
        self._shape, self._page_size, self._dtype = shape, page_size, dtype
        self._device, self._planned = workspace.device, torch.cuda.Event()
        buffers = {}
        if fixed:
            sizes = {
                "qo_indptr_buf": fixed[0] + 1,
                "paged_kv_indptr_buf": fixed[0] + 1,
                "paged_kv_indices_buf": fixed[1],
                "paged_kv_last_page_len_buf": fixed[0],
            }
            buffers = {name: workspace.new_zeros(n, dtype=torch.int32) for name, n in sizes.items()}
        self._wrapper = BatchPrefillWithPagedKVCacheWrapper(
            workspace, "NHD", bool(fixed), backend="fa2" if decodes else "auto", **buffers
        )

    def plan(self, layout: PagedLayout) -> None:
        shape = self._shape
        last_page = (layout.lengths - 1) % self._page_size + 1
        arrays = [layout.row_bounds, layout.page_bounds, last_page, layout.pages]
        # On the host and pinned, or planning would wait for the device.
        host = torch.from_numpy(np.concatenate(arrays, dtype=np.int32)).pin_memory()
        rows, bounds, last, pages = host.split([len(array) for array in arrays])
        # The wrapper has one staging buffer. Its last copy is normally long done.
        self._planned.synchronize()
        self._wrapper.plan(
            *(rows, bounds, pages.to(self._device, non_blocking=True), last),
            *(shape.heads, shape.kv_heads, shape.head_dim, self._page_size),
            causal=not layout.decodes,
            sm_scale=shape.scale,
            q_data_type=self._dtype,
            kv_data_type=self._dtype,
            max_token_per_sequence=int(np.diff(layout.row_bounds).max()),
        )
        self._planned.record()

    def run(self, queries: Tensor, cache: Tensor, out: Tensor) -> None:
        self._wrapper.run(queries, cache.unbind(), out=out)
