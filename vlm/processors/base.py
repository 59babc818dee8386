"""What each family's processor provides: how its model takes a piece of media."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from PIL import Image

from vlm.inputs import MediaItem, Modality, SeenMedia
from vlm.processors.media.pictures import Picture
from vlm.processors.options import MediaOptions

# Beyond these, resizing on the device would cost more memory than it saves time.
_DEVICE_PIXELS = 32_000_000
_DEVICE_SHRINK = 16


@dataclass(frozen=True, eq=False)
class LazyItem:
    """An item without its data, which is decoded only if the worker lacks it."""

    item: MediaItem
    load: Callable[[], np.ndarray]


@dataclass(frozen=True)
class Run:
    """Tokens that stand for consecutive rows of an item's features. It becomes a Span."""

    source: LazyItem
    token: str  # the control token that fills it
    length: int
    first_row: int = 0
    offsets: np.ndarray | None = None  # [3, length] from its first position; None counts as text


@dataclass(frozen=True)
class View:
    """What takes the place of a template's placeholder. Its strings count as the template's."""

    layout: Sequence[str | Run]
    seen: SeenMedia


class Processor(Protocol):
    placeholders: Mapping[Modality, str]  # what the template writes for a part of each kind
    tiles: bool  # whether high detail runs the tower many times over

    def picture(self, picture: Picture, options: MediaOptions) -> View:
        """Decodes nothing."""


def digest_of(content: bytes, *choices: object) -> bytes:
    """`choices` are all else that shapes the features or their positions."""
    return hashlib.sha256(content + repr(choices).encode()).digest()


def still_frames(picture: Picture, size: tuple[int, int]) -> np.ndarray:
    """One frame, for a tower to resize to `size` bicubically."""
    image = picture.decode()
    shrink = max(image.width / size[0], image.height / size[1])
    if image.width * image.height > _DEVICE_PIXELS or shrink > _DEVICE_SHRINK:
        image = image.resize(size, Image.Resampling.BICUBIC)
    return np.asarray(image)[None]
