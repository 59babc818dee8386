"""Opens a request's media parts, and chooses how the model sees each."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from vlm.errors import InvalidInput
from vlm.inputs import MediaItem
from vlm.processors.base import Processor, Run, View
from vlm.processors.media.pictures import open_pictures
from vlm.processors.media.policy import MediaPolicy
from vlm.processors.media.sources import read
from vlm.processors.messages import MediaPart
from vlm.processors.options import MediaOptions
from vlm.wire import Ready

log = logging.getLogger("vlm")


@contextmanager
def blaming(part: MediaPart) -> Iterator[None]:
    try:
        yield
    except InvalidInput as error:
        raise InvalidInput(f"{part.where}: {error}", part.where) from None


class MediaOpener:
    def __init__(self, processor: Processor, policy: MediaPolicy, limits: Ready, gpu: bool) -> None:
        self._processor, self._policy, self._limits = processor, policy, limits
        self._auto_is_low = processor.tiles and not gpu
        self._said_low = False

    def open(self, part: MediaPart, defaults: MediaOptions) -> list[View]:
        """Reads headers, and decodes nothing. It blocks on the disk or the network."""
        options = self._with_detail(defaults | part.options)
        with blaming(part):
            pictures = open_pictures(read(part.source, self._policy), self._policy)
            return [self._processor.picture(picture, options) for picture in pictures]

    def check_fits(self, part: MediaPart, views: list[View]) -> None:
        with blaming(part):
            for run in (piece for view in views for piece in view.layout if isinstance(piece, Run)):
                self._check_item(run.source.item)

    def _check_item(self, item: MediaItem) -> None:
        for tokens, most in (
            (item.tokens, self._limits.max_item_tokens),
            (item.tokens // item.grid[0], self._limits.max_slice_tokens),
        ):
            if tokens > most:
                raise InvalidInput(
                    f"it takes {tokens} tokens, and the encoder has memory for {most}; "
                    "lower max_pixels or detail"
                )

    def _with_detail(self, options: MediaOptions) -> MediaOptions:
        sized = "min_pixels" in options or "max_pixels" in options
        if options.get("detail", "auto") != "auto" or sized or not self._auto_is_low:
            return options
        if not self._said_low:
            self._said_low = True
            log.warning("on a CPU each picture is one tile; detail=high reads finer print, slowly")
        return options | MediaOptions(detail="low")
