"""Moving pictures of any origin, and the choice of frames from them."""

import bisect
import hashlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageSequence

from vlm.errors import InvalidInput
from vlm.processors.media import formats, jpeg, pictures
from vlm.processors.media.blob import Blob
from vlm.processors.media.colour import Colour
from vlm.processors.media.display import displayed, displayed_size
from vlm.processors.media.errors import decoding
from vlm.processors.media.movie import Movie
from vlm.processors.media.policy import MediaPolicy
from vlm.processors.media.readers import open_file, peak_bytes, pixel_limit
from vlm.processors.media.resize import resized
from vlm.processors.media.sharing import checkpoint, core, reserve

# Takes a frame's place in the result, and the frame as displayed, in a form that `resized` takes.
# Called from several threads.
Keep = Callable[[int, Image.Image], None]

_NEAR = 0.05  # seconds: a frame this soon after a sampling time stands for it
_ANIMATION_FRAMES = 20_000  # an animation has no index, so all of its frames are decoded


@dataclass(frozen=True, eq=False)
class Video:
    """A video file, an animation or a list of frames, whose times are known."""

    size: tuple[int, int]  # width and height, as displayed
    digest: bytes
    times: np.ndarray  # float64, rising: when each frame appears, in seconds from the file's start
    end: float  # when the last frame ends
    # Takes the frames, and whether the first of them are wanted before the rest.
    extract: Callable[[Sequence[int], Keep, bool], None]
    peak: int = 0  # about the most bytes that `extract` takes
    rate: float | None = None  # of a list of frames; by default all are taken that fit

    def decode(
        self,
        frames: Sequence[int],
        size: tuple[int, int],
        resample: Image.Resampling,
        via: tuple[int, int] | None = None,
        progress: Callable[[np.ndarray], None] | None = None,
    ) -> np.ndarray:
        """uint8 [frames, height, width, 3]. `frames` index `times`; they may repeat, never fall.

        Each frame is resized as it appears, first to `via` if that is given, so memory follows the
        result and not the file. `progress` gets the first frames of the result as they are done,
        on any thread.
        """
        reserve(self.peak + len(frames) * size[0] * size[1] * 3)
        result = np.empty((len(frames), size[1], size[0], 3), np.uint8)
        distinct, done = sorted(set(frames)), np.zeros(len(frames), bool)

        def keep(place: int, image: Image.Image) -> None:
            frame = distinct[place]
            rows = slice(bisect.bisect_left(frames, frame), bisect.bisect_right(frames, frame))
            result[rows] = resized(image, [via, size] if via else [size], resample)
            done[rows] = True
            if progress and (count := int(done.argmin())) >= rows.stop:
                progress(result[:count])

        self.extract(distinct, keep, progress is not None)
        return result

    def window(self, start: float | None, end: float | None) -> tuple[float, float]:
        """The part of `start` to `end` that has frames."""
        first, last = (
            max(start or 0, self.times[0]),
            self.end if end is None else min(end, self.end),
        )
        if first >= last:
            raise InvalidInput(
                f"no frame lies between start and end: the video runs from {self.times[0]:g} "
                f"to {self.end:g} seconds"
            )
        return float(first), last

    def frames_in(self, window: tuple[float, float]) -> list[int]:
        """Every frame that is on display within the window."""
        first = np.searchsorted(self.times, window[0] + 1e-6, "right") - 1
        return list(range(first, max(first + 1, np.searchsorted(self.times, window[1] - 1e-6))))

    def sample(self, window: tuple[float, float], fps: float, least: int, most: int) -> list[int]:
        """Frames `1 / fps` apart, or spread evenly if that gives under `least` or over `most`.

        No frame is taken twice, so a slow or stalled video gives fewer.
        """
        start, end = window
        count, step = round(min((end - start) * fps, 1e9)), 1 / fps
        if not least <= count <= most:
            count = min(max(count, least), most)
            step = (end - start) / count
        targets = start + step * np.arange(count)
        following = np.searchsorted(self.times, targets - 1e-6)
        starts = np.append(self.times, np.inf)[following]
        # The next frame if it is about to appear, and otherwise the one on display.
        near = (starts - targets <= min(_NEAR, step) - 1e-6) & (starts < end) | (following == 0)
        frames: list[int] = np.unique(np.where(near, following, following - 1)).tolist()
        return frames


def open_video(
    content: Blob | Image.Image, policy: MediaPolicy, background: Colour | None = None
) -> Video:
    """Opens a video file or an animation. A still picture is a video of one frame."""
    if isinstance(content, Blob):
        kind = formats.sniff(content.head)
        if kind in formats.ANIMATIONS:
            return _open_animation(content.read(), kind, policy, background)
        if kind not in formats.PICTURES or kind in ("PDF", "TIFF") or is_mjpeg(content, kind):
            movie = Movie(content, policy, background)
            digest = _digest(content.digest(), background)
            times, end = movie.timeline.times, movie.timeline.end
            return Video(movie.size, digest, times, end, movie.extract, movie.peak)
    return from_frames(pictures.open_pictures(content, policy, None, background), fps=1)


def is_mjpeg(blob: Blob, kind: str | None) -> bool:
    """Whether a file that begins as a JPEG is a raw stream of them."""
    return kind == "JPEG" and jpeg.is_stream(blob)


def from_frames(frames: Sequence[pictures.Picture], fps: float) -> Video:
    """Pictures shown `1 / fps` apart, at the size of the first."""

    def extract(chosen: Sequence[int], keep: Keep, early: bool) -> None:
        for place, index in enumerate(chosen):
            checkpoint()
            keep(place, frames[index].decode())

    digest = hashlib.sha256(b"frames " + b"".join(frame.digest for frame in frames)).digest()
    times = np.arange(len(frames)) / fps
    peak = max(frame.peak for frame in frames)
    return Video(frames[0].size, digest, times, len(frames) / fps, extract, peak, fps)


def _open_animation(
    content: bytes, kind: str, policy: MediaPolicy, background: Colour | None
) -> Video:
    with decoding(f"{kind} file"):
        header = open_file(content, kind, policy)
    policy.check_size(header.size)
    pixels = header.width * header.height
    peak = peak_bytes(header, kind) + 20 * pixels  # with the frame before, and the conversion

    def frames() -> Iterator[Image.Image]:
        file = open_file(content, kind, policy)
        # An APNG may begin with a still, for viewers that do not animate.
        skip = int(bool(file.info.get("default_image")))
        for frame in itertools.islice(ImageSequence.Iterator(file), skip, None):
            checkpoint()
            yield frame

    def extract(chosen: Sequence[int], keep: Keep, early: bool) -> None:
        places = {index: place for place, index in enumerate(chosen)}
        with core(), decoding(f"{kind} file"), pixel_limit(pixels):
            for index, frame in zip(range(chosen[-1] + 1), frames(), strict=False):
                if index in places:
                    keep(places[index], displayed(frame, background))

    starts = [0.0]
    reserve(peak)
    with core(), decoding(f"{kind} file"), pixel_limit(pixels):
        for frame in frames():
            policy.check_size(size := displayed_size(frame))
            count = len(starts)
            if count > _ANIMATION_FRAMES or count * size[0] * size[1] > 8 * policy.max_pixels:
                raise InvalidInput("the animation has too many frames; send it as a video file")
            frame.load()  # only now does a WebP frame know its duration
            milliseconds = frame.info.get("duration") or 0
            starts.append(starts[-1] + (milliseconds if milliseconds > 10 else 100))  # as browsers
            policy.check_seconds(starts[-1] / 1000)
        times = np.array(starts) / 1000
        digest = _digest(content, background)
        return Video(size, digest, times[:-1], times[-1].item(), extract, peak)


def _digest(content: bytes, background: Colour | None) -> bytes:
    return hashlib.sha256(hashlib.sha256(content).digest() + bytes(background or b"")).digest()
