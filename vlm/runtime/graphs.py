"""CUDA graphs of a decode step, one for each batch size that the backend finds worth it."""

from bisect import bisect_left
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import partial
from typing import Generic

from torch import Tensor

from vlm.backends import Backend
from vlm.backends.types import Result
from vlm.llm.batch import CacheGroup
from vlm.runtime.caches import Kernels, Planner
from vlm.runtime.sizing import Sizes
from vlm.step import SCRATCH_PAGE, Chunk, StateSlots, WindowPages


@dataclass(frozen=True)
class _Graph(Generic[Result]):
    """Write its inputs and plan its kernels, then run it."""

    size: int
    inputs: Tensor
    planner: Planner
    run: Callable[[], Result]


class Graphs(Generic[Result]):
    """A pass over one-row chunks. A batch is padded up to the next size that was captured."""

    def __init__(
        self,
        backend: Backend,
        groups: Collection[CacheGroup],
        sizes: Sizes,
        rows: int,
        body: Callable[[Tensor, Kernels], Result],
    ) -> None:
        """`body` takes what `Planner.plan` gives. It is captured for up to `rows` chunks."""
        self._backend = backend
        self.padding = Chunk(
            id=-1,
            request_slot=sizes.budgets.max_running,
            start=0,
            end=1,
            pages=(SCRATCH_PAGE,),
            mrope_delta=0,
            sampling=None,
            window=WindowPages(0, (SCRATCH_PAGE,)),
            state=StateSlots(None, ()),
        )

        def plan(size: int) -> _Graph[Result]:
            planner = Planner(backend, groups, sizes.budgets.page_size, (size, sizes.max_model_len))
            padding, kernels = planner.plan([self.padding] * size, [])
            inputs = backend.upload(padding).clone()
            return _Graph(size, inputs, planner, partial(body, inputs, kernels))

        # The largest is captured first, so that the others fit in its memory.
        worthwhile = backend.graph_sizes(rows) if backend.mesh.capturable else []
        planned = [plan(size) for size in reversed(worthwhile)]
        replays = backend.capture([each.run for each in planned])
        self._graphs = [replace(x, run=run) for x, run in zip(planned, replays, strict=True)][::-1]
        self.most = self._graphs[-1].size if self._graphs else 0

    def load(self, chunks: list[Chunk], rows: int = 0) -> Callable[[], Result]:
        """Return the replay of a graph for the chunks, or for more `rows`.

        Its result ends in padding, and lasts until the next graph runs.
        """
        rows = max(rows, len(chunks))
        graph = self._graphs[bisect_left(self._graphs, rows, key=lambda each: each.size)]
        inputs, _ = graph.planner.plan(chunks + [self.padding] * (graph.size - len(chunks)), [])
        self._backend.upload(inputs, graph.inputs)
        return graph.run
