"""Threads of the worker that decode photographs for the front. They take no part in the loop."""

import logging
from collections.abc import Callable
from queue import SimpleQueue
from threading import Thread

from vlm.backends import Backend
from vlm.backends.photos import Decode, photo_decoder
from vlm.wire import Photo, Pixels

log = logging.getLogger("vlm")

_THREADS = 2  # one waits for the JPEG engine, while the other waits for its kernels' turn


def serve_photos(
    backend: Backend, photos: SimpleQueue[Photo], send: Callable[[Pixels], None]
) -> bool:
    """Start to answer each of `photos`. False if the device cannot decode them."""
    for _ in range(_THREADS):
        if (decode := photo_decoder(backend)) is None:
            return False
        Thread(target=answer, args=(decode, photos.get, send), daemon=True).start()
    return True


def answer(decode: Decode, take: Callable[[], Photo], send: Callable[[Pixels], None]) -> None:
    """Decode photos for ever. One that fails is left to the front, which can tell what is wrong."""
    level = logging.WARNING
    while True:
        photo, pixels = take(), None
        try:
            pixels = decode(photo)
        except Exception as error:
            log.log(level, "the GPU could not decode a photo, so the CPU does: %.200s", error)
            level = logging.DEBUG
        send(Pixels(photo.id, pixels))
