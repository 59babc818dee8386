"""Runs the functions of `drawing` in a pool of processes, which start when they are needed."""

import json
import os
import signal
import socket
import subprocess
import sys
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection

import psutil

from vlm import host
from vlm.errors import EngineError, InvalidInput
from vlm.processors.media import drawing
from vlm.processors.media.blob import Blob
from vlm.processors.media.sharing import checkpoint, core

PROCESS_BYTES = 60_000_000  # what one usually takes, beside its bitmap
_SECONDS = 30.0  # of processor time, for one call
_USUAL_SECONDS = 0.25  # a slower call goes on beside the others, and no longer counts as a core
_KEPT_BYTES = 400_000_000  # a process that has grown past this is not used again


class _Drawer:
    """One process, which one thread at a time uses. It is killed once nothing refers to it."""

    def __init__(self) -> None:
        self._link, theirs = socket.socketpair()
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", drawing.__file__, str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
                stdin=subprocess.DEVNULL,
                stdout=2,  # stdout is for results
                start_new_session=True,  # Ctrl-C is for the front to handle
            )
        self.answers = Connection(os.dup(self._link.fileno()))
        self.kill = weakref.finalize(self, _kill, self.process, self._link)

    def send(self, call: list[object], descriptor: int) -> None:
        with suppress(ConnectionError):  # it has ended, which reading its answer will show
            socket.send_fds(self._link, [json.dumps(call).encode()], [descriptor])

    def receive(self) -> tuple[bytes, bytes]:
        """Returns the reason for a refusal, which may be empty, and the result."""
        head, result = self.answers.recv_bytes(), b""
        while missing := int.from_bytes(head[:8]) - len(result):
            # One call for a whole page, so that the interpreter's lock is taken once.
            if not (more := self._link.recv(missing, socket.MSG_WAITALL)):
                raise EOFError
            result += more
        return head[8:], result

    def is_lean(self) -> bool:
        with suppress(psutil.Error):
            return psutil.Process(self.process.pid).memory_info().rss < _KEPT_BYTES
        return False


def _kill(process: "subprocess.Popen[bytes]", link: socket.socket) -> None:
    process.kill()
    process.wait()
    link.close()


_idle: deque[_Drawer] = deque(maxlen=2 * host.cores())


def _forget_after_fork() -> None:
    while _idle:
        _idle.pop().kill.detach()  # they are the parent's


os.register_at_fork(after_in_child=_forget_after_fork)


def run(function: Callable[..., object], blob: Blob, what: str, *arguments: int) -> bytes:
    """Returns `function(file, *arguments)`. `what` names the page or file in errors."""
    call, reuse = [function.__name__, _SECONDS, *arguments], True
    while True:
        drawer = None
        try:
            with core(_USUAL_SECONDS):
                with suppress(IndexError):
                    drawer = _idle.pop() if reuse else None
                reuse, drawer = drawer is not None, drawer or _Drawer()
                drawer.send(call, blob.descriptor())
                drawer.answers.poll(_USUAL_SECONDS)
            while not drawer.answers.poll(0.05):
                checkpoint()
            try:
                reason, result = drawer.receive()
            except (EOFError, OSError):
                status = drawer.process.wait()
                if reuse and status != -signal.SIGPROF:  # it may have ended while it was idle
                    reuse = False
                    continue
                raise _failure(status, what) from None
            if drawer.is_lean():
                _idle.append(drawer)
                drawer = None
        finally:
            if drawer:
                drawer.kill()
        if reason:
            raise InvalidInput(reason.decode())
        return result


def _failure(status: int, what: str) -> Exception:
    if status == -signal.SIGPROF:
        return InvalidInput(f"{what} takes over {_SECONDS:g} seconds to draw")
    if -status in (signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS, signal.SIGILL, signal.SIGTRAP):
        most = drawing.MOST_BYTES / 1e9
        return InvalidInput(
            f"{what} crashed the renderer: it is damaged, or needs over {most:g} GB"
        )
    return EngineError(f"the process that draws {what} stopped with exit status {status}")
