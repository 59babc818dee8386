"""How a worker reports a failure: in full in the log, and to the user without its details."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from threading import Timer

import torch

from vlm.config import EngineConfig
from vlm.wire import Failed

log = logging.getLogger("vlm")


def why_failed(error: Exception) -> str:
    """Return what to tell the requests of a step, or of an item, that raised this error."""
    if isinstance(error, torch.OutOfMemoryError):
        log.error("a step ran out of device memory")
        return "the device ran out of memory; try again, or send less media"
    log.error("a step failed", exc_info=error)
    return f"the step failed with {type(error).__name__}; the log has the details"


def why_stopped(rank: int, error: Exception) -> str:
    """Return why a rank cannot go on."""
    if isinstance(error, torch.OutOfMemoryError):
        log.error("rank %d ran out of device memory", rank, exc_info=error)
        return f"rank {rank} ran out of device memory"
    time.sleep(2)  # if the error only follows from another rank's end, this one is killed meanwhile
    log.error("rank %d failed", rank, exc_info=error)
    return f"rank {rank} failed with {type(error).__name__}; the log has the details"


@contextmanager
def deadline(
    config: EngineConfig, tell_front: Callable[[Failed], None], what: str, steps: int = 1
) -> Iterator[None]:
    """Fail the start if several ranks take longer over the block than so many hung steps."""
    seconds = steps * config.tuning.hung_seconds
    reason = (
        f"the ranks {what} in {seconds:g} seconds; "
        "check the network between them, and see what NCCL_DEBUG=INFO logs"
    )
    timer = Timer(seconds, tell_front, [Failed(reason)])
    if config.layout.ranks > 1:
        timer.start()
    try:
        yield
    finally:
        timer.cancel()
