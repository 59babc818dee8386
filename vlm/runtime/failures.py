"""Logs an error in full, and words it for the user without its details."""

import logging
import time

import torch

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
