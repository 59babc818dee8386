"""The processes that a front starts, as it sees them: a socket, and a way to end them."""

import socket
from typing import Protocol

from vlm.wire import Load, cause_of_death, spawn


class Process(Protocol):
    """A worker, or one rank of a model, on this machine or another."""

    connection: socket.socket

    def localize(self, load: Load) -> Load:
        """Return the message with the folders that hold the same files on its machine."""

    def cause_of_death(self) -> str:
        """Say why it is gone, once its socket has closed."""

    def kill(self) -> None:
        """End it, whatever it is doing."""


class LocalProcess:
    """A child of this process."""

    def __init__(self, name: str = "the worker") -> None:
        self._child, self.connection = spawn("vlm.runtime")
        self._name, self.pid = name, self._child.pid

    def localize(self, load: Load) -> Load:
        """Return the message as it is."""
        return load

    def cause_of_death(self) -> str:
        """Say why it is gone, once its socket has closed."""
        return cause_of_death(self._child, self._name)

    def kill(self) -> None:
        """End it, and wait until its memory is free."""
        self._child.kill()
        self._child.wait()
