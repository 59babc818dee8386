"""CUDA graphs for prefill and the towers, whose launches can take longer than their kernels.

Attention is the only step there that is not the same for every batch of a size. So a pass is
captured as the pieces between its attention calls, and those calls are made anew at each replay.
"""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from vlm.backends.types import RowPass

Attend = Callable[..., Tensor]

_OTHER_THREADS_GO_ON = "thread_local"  # or a photo that is being decoded would break a capture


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
        """The first call runs as it is, and shows the shapes at which to capture every size."""

        def watch(attend: int, *arguments: object) -> Tensor:
            result = attends[attend](*arguments)
            if attend not in self._attended:
                self._attended[attend] = result.new_zeros(self._sizes[-1], *result.shape[1:])
            return result

        outputs = self._body(inputs, [partial(watch, i) for i in range(len(attends))])
        buffers = [each.new_zeros(self._sizes[-1], *each.shape[1:]) for each in inputs]
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            # The largest is captured first, so that the others fit in its memory.
            recordings = [self._record(buffers, n, len(attends)) for n in reversed(self._sizes)]
        torch.cuda.current_stream().wait_stream(self._stream)
        self._forms[form] = buffers, recordings[::-1]
        return outputs

    def _record(self, buffers: list[Tensor], size: int, attends: int) -> _Recording:
        inputs, recording = [buffer[:size] for buffer in buffers], _Recording()

        def attended(attend: int, *_: object) -> Tensor:
            return self._attended[attend][:size]

        def pause(attend: int, x: Tensor, *constants: object) -> Tensor:
            recording.last.capture_end()
            recording.pauses.append(_Pause(recording.last, attend, _unowned(x), constants))
            recording.last = torch.cuda.CUDAGraph()
            recording.last.capture_begin(self._pool, _OTHER_THREADS_GO_ON)
            return attended(attend)

        # A run outside the capture compiles whatever this size needs.
        self._body(inputs, [partial(attended, i) for i in range(attends)])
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
