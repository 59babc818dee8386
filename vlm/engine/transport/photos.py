"""The front's end of decoding photographs on the GPU."""

import itertools
import logging
from collections.abc import Callable
from concurrent.futures import Future
from threading import Lock

import numpy as np

from vlm.wire import Photo, Pixels

log = logging.getLogger("vlm")

_PATIENCE = 30.0  # seconds, for what takes milliseconds


class Photos:
    """Sends files to the worker, and hands its answers to the threads that wait for them."""

    def __init__(self, send: Callable[[Photo], None]) -> None:
        self._send, self._ids, self._lock, self._closed = send, itertools.count(), Lock(), False
        self._waiting: dict[int, Future[np.ndarray | None]] = {}

    def decode(
        self, file: bytes, orientation: int, scale: int, size: tuple[int, int]
    ) -> np.ndarray | None:
        """Blocks for the pixels, as `Photo` describes them. None leaves the file to the host."""
        photo = Photo(next(self._ids), np.frombuffer(file, np.uint8), orientation, scale, size)
        with self._lock:
            if self._closed:
                return None
            self._waiting[photo.id] = future = Future[np.ndarray | None]()
        self._send(photo)
        try:
            return future.result(_PATIENCE)
        except TimeoutError:
            log.warning("the GPU's JPEG decoder does not answer; the CPU decodes from now on")
            with self._lock:
                self._closed = True
            return None

    def deliver(self, answer: Pixels) -> None:
        """Wakes the thread that asked."""
        self._waiting.pop(answer.id).set_result(answer.pixels)

    def close(self) -> None:
        """The worker is gone, so nothing more will be delivered."""
        with self._lock:
            self._closed = True
        for number in list(self._waiting):
            self.deliver(Pixels(number, None))
