"""Opens a suspect input in a child process, where a crash of the decoder costs nothing.

Media is decoded by C libraries in the job's own process, so a file that crashes one ends the job.
Each input has a marker file while it is decoded. One whose marker a dead run left is tried here.
"""

import pickle
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from pathlib import Path
from subprocess import Popen
from threading import Lock

from vlm.batch.outage import Stopped
from vlm.errors import InvalidInput
from vlm.wire import cause_of_death, spawn

_ours: Counter[str] = Counter()  # this process's markers; an input may be listed twice
_marking = Lock()


def is_suspect(marker: str | None) -> bool:
    """Return whether an earlier process died while it decoded the input with this marker."""
    with _marking:
        return marker is not None and marker not in _ours and Path(marker).exists()


@contextmanager
def marked(marker: str | None) -> Iterator[None]:
    """Keep a marker file in being for the block, unless the process dies inside it."""
    if marker is None:
        yield
        return
    with _marking, suppress(OSError):  # a full disk is for the store to report
        _ours[marker] += 1
        Path(marker).touch()
    try:
        yield
    finally:
        with _marking, suppress(OSError):
            _ours[marker] -= 1
            if not _ours[marker]:
                del _ours[marker]
                Path(marker).unlink()


class Trials:
    """A child process for work that may crash. It starts on first use, and ends with its owner."""

    def __init__(self) -> None:
        self._lock = Lock()
        self._child: tuple[Popen[bytes], Connection] | None = None

    def survive(self, work: Callable[[], object]) -> None:
        """Run `work` in the child, and raise InvalidInput if that kills it. It blocks."""
        try:
            packed = pickle.dumps(work)
        except (pickle.PicklingError, TypeError):  # no file, so there is nothing to decode
            return
        with self._lock:
            process, connection = self._child = self._child or self._start()
            try:
                connection.send_bytes(packed)
                connection.recv()
            except (EOFError, OSError):
                self._child = None
                cause = cause_of_death(process, "the decoder")
                raise InvalidInput(f"it kills the decoder, even alone: {cause}") from None

    def _start(self) -> tuple[Popen[bytes], Connection]:
        process, ours = spawn("vlm.batch.trial_process")
        connection = Connection(ours.detach())
        try:
            connection.recv()
        except (EOFError, OSError):
            raise Stopped(f"{cause_of_death(process, 'a decoder')} as it started") from None
        return process, connection
