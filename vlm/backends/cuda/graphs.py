"""CUDA graphs, for passes whose launches can take longer than their kernels.

A decode step is captured whole. In a prefill or a tower, attention is the only step that is not the
same for every batch of a size. So such a pass is captured as the pieces between its attention
calls, and those calls are made anew at each replay.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from vlm.backends.cuda.kernels.rehearsal import rehearsal
from vlm.backends.types import Result, RowPass

Attend = Callable[..., Tensor]

_OTHER_THREADS_GO_ON = "thread_local"  # or a photo that is being decoded would break a capture


@contextmanager
def on_stream(stream: torch.cuda.Stream) -> Iterator[None]:
    """Run the block on another stream, in its place among the work of the current one."""
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        yield
    torch.cuda.current_stream().wait_stream(stream)


def captured(step: Callable[[], Result], pool: Any) -> Callable[[], Result]:
    """Capture a whole step, which has been rehearsed. Returns its replay."""
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin(pool)
    try:
        result = step()
    finally:
        graph.capture_end()

    def replay() -> Result:
        graph.replay()
        return result

    return replay


@dataclass(frozen=True)
class _Pause:
    """A piece of a pass, and the call to attention that follows it."""

    graph: torch.cuda.CUDAGraph  # all since the last pause
    attend: int
    x: Tensor
    constants: tuple[object, ...]


@dataclass
class _Recording:
    """A pass, captured at one size."""

    pauses: list[_Pause] = field(default_factory=list)
    last: torch.cuda.CUDAGraph = field(default_factory=torch.cuda.CUDAGraph)
    outputs: Sequence[Tensor] = ()


class Replayed:
    """Stands in for a pass. What it returns is valid until the pool's next graph runs."""

    def __init__(
        self, body: RowPass, sizes: Sequence[int], pool: Any, stream: torch.cuda.Stream
    ) -> None:
        self._body, self._sizes, self._pool, self._stream = body, sizes, pool, stream
        self._forms: dict[tuple[torch.Size, ...], tuple[list[Tensor], list[_Recording]]] = {}
        # Where the graphs read each of the `attends`' results. Padding rows start as zeros.
        self._attended: dict[int, Tensor] = {}

    def __call__(self, inputs: Sequence[Tensor], attends: Sequence[Attend]) -> Sequence[Tensor]:
        rows = len(inputs[0])
        if (index := bisect_left(self._sizes, rows)) == len(self._sizes):
            return self._body(inputs, attends)
        form = tuple(each.shape[1:] for each in inputs)
        if form not in self._forms:
            return self._learn(form, inputs, attends)
        buffers, recordings = self._forms[form]
        for buffer, each in zip(buffers, inputs, strict=True):
            buffer[:rows] = each
            buffer[rows : self._sizes[index]].zero_()
        recording = recordings[index]
        attended = {attend: buffer[:rows] for attend, buffer in self._attended.items()}
        for pause in recording.pauses:
            pause.graph.replay()
            attends[pause.attend](pause.x[:rows], *pause.constants, out=attended[pause.attend])
        recording.last.replay()
        return [output[:rows] for output in recording.outputs]

    def _learn(
        self, form: tuple[torch.Size, ...], inputs: Sequence[Tensor], attends: Sequence[Attend]
    ) -> Sequence[Tensor]:
        """Serve the first call. Its rehearsal shows the shapes at which to capture each size."""

        def watch(attend: int, *arguments: object) -> Tensor:
            result = attends[attend](*arguments)
            if attend not in self._attended:
                self._attended[attend] = result.new_zeros(self._sizes[-1], *result.shape[1:])
            return result

        count, sizes = len(attends), self._sizes[::-1]  # the others fit in the largest's memory
        buffers = [each.new_zeros(sizes[0], *each.shape[1:]) for each in inputs]
        with rehearsal():
            self._body([each.clone() for each in inputs], [partial(watch, i) for i in range(count)])
            with on_stream(self._stream):
                for size in sizes:
                    idle = [partial(self._attended_rows, i, size) for i in range(count)]
                    self._body([buffer[:size] for buffer in buffers], idle)
        with on_stream(self._stream):
            recordings = [self._record(buffers, size, count) for size in sizes]
        self._forms[form] = buffers, recordings[::-1]
        return self._body(inputs, attends)

    def _attended_rows(self, attend: int, size: int, *_: object) -> Tensor:
        return self._attended[attend][:size]

    def _record(self, buffers: list[Tensor], size: int, attends: int) -> _Recording:
        inputs, recording = [buffer[:size] for buffer in buffers], _Recording()

        def pause(attend: int, x: Tensor, *constants: object) -> Tensor:
            recording.last.capture_end()
            recording.pauses.append(_Pause(recording.last, attend, _unowned(x), constants))
            recording.last = torch.cuda.CUDAGraph()
            recording.last.capture_begin(self._pool, _OTHER_THREADS_GO_ON)
            return self._attended_rows(attend, size)

        recording.last.capture_begin(self._pool, _OTHER_THREADS_GO_ON)
        try:
            outputs = self._body(inputs, [partial(pause, i) for i in range(attends)])
        finally:
            recording.last.capture_end()
        recording.outputs = [_unowned(output) for output in outputs]
        return recording


def _unowned(tensor: Tensor) -> Tensor:
    """The same memory, without keeping later layers and sizes from reusing it."""
    storage = tensor.untyped_storage()
    description = {"shape": (storage.nbytes(),), "typestr": "|u1", "version": 2}
    holder = SimpleNamespace(
        __cuda_array_interface__=description | {"data": (storage.data_ptr(), False)}
    )
    flat = torch.as_tensor(holder, device=tensor.device).view(tensor.dtype)
    return flat.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
