"""A thread of the worker that decodes photographs for the front. It takes no part in the loop."""

import logging
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue
from threading import Thread

import numpy as np

from vlm.backends import Backend
from vlm.backends.photos import PhotoDecoder, photo_decoder, pixel_count
from vlm.wire import Photo, Pixels

log = logging.getLogger("vlm")

_BATCH_PIXELS = 26_000_000  # a batch takes no more photos once it has so many


def serve_photos(
    backend: Backend, photos: SimpleQueue[Photo], send: Callable[[Pixels], None]
) -> bool:
    """Start to answer each of `photos`. False if the device cannot decode them."""
    if decoder := photo_decoder(backend):
        Thread(target=answer, args=(decoder, photos, send), daemon=True).start()
    return decoder is not None


def answer(
    decoder: PhotoDecoder, photos: SimpleQueue[Photo], send: Callable[[Pixels], None]
) -> None:
    """Decode photos for ever. One that fails is left to the front, which can tell what is wrong."""
    level = logging.WARNING
    while True:
        batch = [photos.get()]
        while not photos.empty() and sum(map(pixel_count, batch)) < _BATCH_PIXELS:
            batch.append(photos.get())
        results: list[np.ndarray | None] = [None] * len(batch)
        try:
            results = decoder(batch)
        except Exception as error:
            log.log(level, "the GPU could not decode a photo, so the CPU does: %.200s", error)
            level = logging.DEBUG
        for photo, pixels in zip(batch, results, strict=True):
            send(Pixels(photo.id, pixels))
        if photos.empty():  # the next is likely to come alone, and from the same camera
            with suppress(Exception):  # it is then tried again, and reported
                decoder.wipe(batch[-1:])
