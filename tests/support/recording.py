"""CUDA graphs, imitated on a CPU around Triton's interpreter.

As in a real one, a replay repeats the recorded operations on the same memory and runs none of the
Python around them. What it cannot show is memory that graphs share.
"""

from contextlib import nullcontext
from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from tests.support.kernels import DEVICE, DTYPE, Interpreted
from vlm.backends.cuda import graphs
from vlm.backends.cuda.backend import CudaBackend
from vlm.backends.cuda.kernels import matvec
from vlm.backends.cuda.kernels.card import Card


class Graph(TorchDispatchMode):
    recording = None

    def capture_begin(self, pool, mode=None):
        Graph.recording, self.steps = self.__enter__(), []

    def capture_end(self):
        Graph.recording = self.__exit__(None, None, None)

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        name = operation.overloadpacket.__name__
        assert name not in ("item", "_local_scalar_dense", "is_nonzero", "nonzero"), "it waits"
        assert not name.startswith("lift_fresh"), "it copies from the host"
        result = operation(*arguments, **options or {})

        def again():
            new = operation(*arguments, **options or {})
            for old, fresh in zip(tree_leaves(result), tree_leaves(new), strict=True):
                if old.data_ptr() != fresh.data_ptr():
                    old.copy_(fresh)

        self.steps.append(again)
        return result

    def replay(self):
        for step in self.steps:
            step()


class Recorded(Interpreted):
    _graph_pool = None
    _graph_stream = _side_stream = SimpleNamespace(wait_stream=lambda other: None)
    capture, _captured = CudaBackend.capture, CudaBackend._captured

    def __init__(self, device, dtype):
        super().__init__(device, dtype)
        self._card = Card(1, 99 << 10)  # so attention has few programs, each of which is slow here

    def graph_sizes(self, rows):
        return [1, 4]


def use_recorded_graphs(monkeypatch):
    """Each Rig that is made afterwards runs the CUDA backend, with graphs of a few sizes."""
    from triton.runtime.interpreter import InterpretedFunction

    launch = InterpretedFunction.run

    def run(*arguments, **options):
        if Graph.recording:
            Graph.recording.steps.append(lambda: launch(*arguments, **options))
        with _disable_current_modes():
            launch(*arguments, **options)

    monkeypatch.setattr(InterpretedFunction, "run", run)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: Recorded._graph_stream)
    monkeypatch.setattr(torch.cuda, "stream", nullcontext)
    monkeypatch.setattr(graphs, "_Recording", lambda kind=graphs._Recording: kind(last=Graph()))
    monkeypatch.setattr(graphs, "_unowned", lambda tensor: tensor)
    monkeypatch.setattr(matvec, "tiling_for", lambda *_: (64, 256))  # few programs, here too
    monkeypatch.setattr("vlm.llm.forward._REPLAYED_ROWS", (24,))
    monkeypatch.setattr("vlm.encoders.block._REPLAYED_ROWS", (24,))
    monkeypatch.setattr("vlm.runtime.worker.open_backend", lambda *_: Recorded(DEVICE, DTYPE))
