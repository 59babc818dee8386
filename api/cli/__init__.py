"""The `vlm` command. Results go to stdout, and all else to stderr."""

import os
import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

_INTERRUPTED = 128 + signal.SIGINT


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs one command, and returns its exit status."""
    try:
        with _ending_on_ctrl_c():  # so the imports at the top of this file must stay few
            from vlm_api.cli import dispatch

            given = sys.argv[1:] if arguments is None else arguments
            dispatch.command_of(given)
        return dispatch.run(given)
    except KeyboardInterrupt:
        return _INTERRUPTED


@contextmanager
def _ending_on_ctrl_c() -> Iterator[None]:
    """Ends the process with no exception, which an import might swallow or turn into another."""
    usual = signal.getsignal(signal.SIGINT) is signal.default_int_handler
    if not usual or threading.current_thread() is not threading.main_thread():
        yield
        return
    signal.signal(signal.SIGINT, lambda *_: os._exit(_INTERRUPTED))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
