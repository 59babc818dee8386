"""Passes a step's hidden states from one stage of a pipeline to the next."""

from collections import deque

import torch
from torch import Tensor

from vlm.backends import Backend
from vlm.backends.group import Pending


class Relay:
    """One rank's ends of the links to its counterparts in the stages before and after."""

    def __init__(self, backend: Backend, width: int, graph_rows: int) -> None:
        self._backend, self._width, mesh = backend, width, backend.mesh
        self._before, self._after, self._stages = mesh.before, mesh.after, mesh.layout.pipeline
        self._sending: deque[Pending] = deque()
        self.latest = self._empty(graph_rows).zero_()  # where decode graphs read what came

    def receive(self, rows: int, for_graph: bool) -> Tensor:
        """Return the states that the stage before made of this step's rows."""
        if for_graph:
            self.latest[rows:].zero_()
        states = self.latest[:rows] if for_graph else self._empty(rows)
        return self._before.broadcast(states, 1 - self._before.rank)

    def send(self, states: Tensor) -> None:
        """Send a copy on, without waiting for the next stage to finish the step before."""
        if len(self._sending) > self._stages:  # that step has left the pipeline
            self._sending.popleft()()
        self._sending.append(self._after.post(states.clone()))

    def _empty(self, rows: int) -> Tensor:
        backend = self._backend
        return torch.empty(rows, self._width, dtype=backend.dtype, device=backend.device)
