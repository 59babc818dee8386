"""What each family's processor provides: how its model takes a piece of media."""

import hashlib
import math
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType

import numpy as np
from PIL import Image

from vlm.checkpoint import Checkpoint
from vlm.errors import InvalidInput
from vlm.inputs import MediaItem, Modality, Prompt, SeenMedia
from vlm.processors.media.pictures import LARGE, Picture
from vlm.processors.media.video import Video
from vlm.processors.options import MediaOptions

Size = tuple[int, int]  # width and height

# Beyond this factor, resizing on the device would cost more memory than it saves time.
_DEVICE_SHRINK = 16
# A JPEG larger than this may be decoded at a fraction of its size that is still this much larger
# than wanted. A photograph is then within a level of the full decode, on average.
_LARGE_JPEG = 8_000_000
_MARGIN = 1.5
# The pixels of a JPEG that a GPU is asked to decode; then the most once its sides are divided, and
# once it is resized. They bound the GPU's memory, and the bytes that come back.
_GPU_JPEG, _GPU_REDUCED, _GPU_RESULT = range(4_000_000, 26_000_000), 13_000_000, 4_200_000
_BICUBIC = Image.Resampling.BICUBIC


@dataclass(frozen=True, eq=False)
class LazyItem:
    """An item without its data, which is decoded only if the worker lacks it."""

    item: MediaItem
    load: Callable[[], np.ndarray]
    # As `load`, but it also hands over the first frames as they are done
    stream: Callable[[Callable[[np.ndarray], None]], np.ndarray] | None = None


@dataclass(frozen=True)
class Run:
    """Tokens that stand for consecutive rows of an item's features. It becomes a Span."""

    source: LazyItem
    token: str  # the control token that fills it
    length: int
    first_row: int = 0
    offsets: np.ndarray | None = None  # [3, length] from its first position; None counts as text
    two_way: bool = False  # its tokens attend to each other, and not only backwards
    kept: np.ndarray | None = None  # bool [length]: the tokens that pruning leaves; None is all


class Apart(str):
    """Text of a view that is tokenized alone, and never joins the text beside it."""


@dataclass(frozen=True)
class View:
    """What takes the place of a template's placeholder. Its strings count as the template's."""

    layout: Sequence[str | Run]  # if empty, the template is asked for no placeholder
    seen: SeenMedia
    words: str = ""  # a transcript, which follows as the caller's text
    origin: Picture | Video | None = None  # what is decoded for it; the engine fills this in

    @property
    def sources(self) -> list[LazyItem]:
        """Its items, each once, in the order of their first use."""
        return list(dict.fromkeys(run.source for run in self.layout if isinstance(run, Run)))


@dataclass(frozen=True)
class Room:
    """The tokens that a video has to itself."""

    aim: int  # leaves space for the reply
    most: int
    slice: int = sys.maxsize  # the most that the encoder takes in one pass


class Processor:
    """As it stands, that of a model which reads only text. No method decodes a pixel."""

    # What the template writes for a part of each kind. It may be several tokens long.
    placeholders: Mapping[Modality, str] = MappingProxyType({})
    untemplated: Collection[str] = ()  # unknown to the template: the placeholder goes as text
    label = ""  # goes before each piece of media, with {} for its index among those of its kind
    labelled: Collection[str] = ("image", "video")  # the kinds that get it
    separator = ""  # goes between a piece of media and each neighbouring part of its message
    tiles = False  # whether high detail runs the tower many times over
    tiles_only_alone = False  # whether several pictures in a prompt default to low detail
    sound_rate = 0.0  # tokens for a second of sound; at 0, the model is given transcripts

    def __init__(self, checkpoint: Checkpoint) -> None:
        pass

    def picture(self, picture: Picture, options: MediaOptions) -> View:
        """Choose a picture's size and layout."""
        raise InvalidInput("this model takes no pictures")

    def video(self, video: Video, options: MediaOptions, room: Room) -> View:
        """Choose a video's frames, their size and their layout, within `room`."""
        raise InvalidInput("this model takes no video")

    def sound(self, wave: np.ndarray, digest: bytes) -> View:
        """`wave` is the whole recording: float32, mono, at 16 kHz."""
        raise InvalidInput("this model takes no sound")

    def adapter(self, kinds: Collection[Modality]) -> int:
        """Choose among the checkpoint's own adapters, for a prompt with these kinds of media."""
        return 0

    def positioned(self, prompt: Prompt) -> Prompt:
        """Change a prompt's positions, where its runs' `offsets` cannot express them."""
        return prompt


def digest_of(content: bytes, *choices: object) -> bytes:
    """`choices` are all else that shapes the features or their positions."""
    return hashlib.sha256(content + repr(choices).encode()).digest()


def still_frames(picture: Picture, size: tuple[int, int]) -> np.ndarray:
    """One frame, for a tower to resize to `size` bicubically."""
    if (small := _from_gpu(picture, size)) is not None:
        return small[None]
    scale = _jpeg_scale(picture.size, size) if picture.jpeg else 1
    width, height = picture.size[0] // scale, picture.size[1] // scale
    if width * height > LARGE or max(width / size[0], height / size[1]) > _DEVICE_SHRINK:
        if picture.jpeg and scale > 1:
            return np.asarray(Image.fromarray(picture.jpeg(scale)).resize(size, _BICUBIC))[None]
        return np.asarray(picture.resized(size, _BICUBIC))[None]
    return (picture.jpeg(scale) if picture.jpeg else picture.array())[None]


def decoded_for(picture: Picture, size: Size) -> Image.Image:
    """Decode a picture that the host will resize to `size`. A large one may come out smaller."""
    (width, height), scale = picture.size, _jpeg_scale(picture.size, size) if picture.jpeg else 1
    excess = min(width / size[0], height / size[1]) / _MARGIN
    between = max(1, round(width / excess)), max(1, round(height / excess))
    if (small := _from_gpu(picture, between)) is not None:
        return Image.fromarray(small)
    if width * height > LARGE * scale**2 and excess > 1:
        return picture.resized(between, _BICUBIC)
    return Image.fromarray(picture.jpeg(scale)) if picture.jpeg else picture.decode()


def _from_gpu(picture: Picture, size: Size) -> np.ndarray | None:
    """A photograph, decoded and resized by the GPU.

    Its decoder interpolates colour unlike libjpeg, so it gets only those that shrink enough to
    hide that.
    """
    full, scale = math.prod(picture.size), _jpeg_scale(picture.size, size)
    fits = full in _GPU_JPEG and full <= _GPU_REDUCED * scale**2
    sides = zip(picture.size, size, strict=True)
    shrinks = math.prod(size) <= _GPU_RESULT and all(side >= _MARGIN * goal for side, goal in sides)
    if picture.on_gpu and picture.gpu_decoder and fits and shrinks:
        return picture.on_gpu(picture.gpu_decoder, scale, size)
    return None


def _jpeg_scale(full: Size, wanted: Size) -> int:
    for scale in (8, 4, 2) if full[0] * full[1] > _LARGE_JPEG else ():
        sides = zip(full, wanted, strict=True)
        # A remainder would add a part of a pixel, and so shift the picture.
        if all(side % scale == 0 and side >= scale * _MARGIN * goal for side, goal in sides):
            return scale
    return 1
