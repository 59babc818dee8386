"""Video files. Only the frames asked for become pictures, and several decoders share the work."""

import itertools
import math
import struct
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextvars import copy_context
from functools import partial
from typing import Any

import av
import numpy as np
from av.video.reformatter import VideoReformatter
from PIL import Image

from vlm import host
from vlm.errors import InvalidInput
from vlm.processors.media import container as containers
from vlm.processors.media import gamut
from vlm.processors.media.blob import Blob
from vlm.processors.media.colour import Colour, to_srgb
from vlm.processors.media.display import on_background
from vlm.processors.media.policy import MediaPolicy
from vlm.processors.media.resize import padded
from vlm.processors.media.sharing import checkpoint, core, idle_cores, reserve
from vlm.processors.media.timeline import read_timeline
from vlm.processors.media.track import Track, open_track

_CORES = host.cores()
_DECODERS = min(_CORES, 16)
_DECODER_BYTES = 128_000_000 * _DECODERS  # for one video's decoders; large frames get fewer
_PIXEL_RATE = 1e9  # about what one core decodes in a second
_KEPT_COST = 8  # converting and resizing a frame, in decoded frames
_LEAST_SHARE = 0.25  # seconds of work for each decoder, while no core is idle
# Threads enough for every video, so that only `core` decides whose turn it is.
_pool = ThreadPoolExecutor(1024, "vlm-video")
_finishers = ThreadPoolExecutor(_DECODERS, "vlm-frame")
_converters = threading.local()  # setting one up costs more than using it

# By the signs of the display matrix's a, b, c and d.
_TURNS: dict[tuple[int, ...], Image.Transpose] = {
    (-1, 0, 0, 1): Image.Transpose.FLIP_LEFT_RIGHT,
    (-1, 0, 0, -1): Image.Transpose.ROTATE_180,
    (1, 0, 0, -1): Image.Transpose.FLIP_TOP_BOTTOM,
    (0, 1, 1, 0): Image.Transpose.TRANSPOSE,
    (0, 1, -1, 0): Image.Transpose.ROTATE_270,
    (0, -1, -1, 0): Image.Transpose.TRANSVERSE,
    (0, -1, 1, 0): Image.Transpose.ROTATE_90,
}


class Movie:
    """A video file whose frames have been indexed."""

    def __init__(self, blob: Blob, policy: MediaPolicy, background: Colour | None = None) -> None:
        self._open, self._background = partial(open_track, blob, policy), background
        with self._open() as track:
            stream = track.stream
            if all(coded := (stream.codec_context.width, stream.codec_context.height)):
                policy.check_size(coded)
                reserve(12 * coded[0] * coded[1])
            containers.check_length(blob, track.container, "video", policy)
            with core():
                self.timeline, first = read_timeline(track, self._open, policy)
            # Rotation is known only to a decoded frame.
            signs = _matrix_signs(first)
            aspect = stream.sample_aspect_ratio or 1
        width, height = max(1, round(first.width * aspect)), first.height
        self.size = (height, width) if signs[1] else (width, height)
        self._turn = _TURNS.get(signs)
        policy.check_size(self.size)
        self._pixels = first.width * first.height
        # A decoder holds about a dozen frames, and each thread one more and some in RGB.
        frame = sum(plane.buffer_size for plane in first.planes)
        each, thread = 12 * frame + 8 * self._pixels, frame + 4 * self._pixels
        keyframes = len(self.timeline.key_stamps)
        self._decoders = max(1, min(_DECODERS, keyframes, _DECODER_BYTES // each))
        self.peak = each * self._decoders + thread * min(_CORES, 8 * self._decoders)

    def extract(
        self, frames: Sequence[int], keep: Callable[[int, Image.Image], None], early: bool
    ) -> None:
        """Decodes from the keyframe before each of `frames`, with several decoders at once.

        With `early` they take two rounds or more, so that the first frames can be used sooner.
        """
        stamps = self.timeline.stamps[list(frames)].tolist()
        keys = np.searchsorted(self.timeline.key_stamps, stamps, "right") - 1
        groups = [
            (key, {stamps[place]: place for place in places})
            for key, places in itertools.groupby(range(len(frames)), keys.tolist().__getitem__)
        ]
        passed = sum(self.timeline.frames_to(key, max(wanted)) for key, wanted in groups)
        seconds = (passed + _KEPT_COST * len(frames)) * self._pixels / _PIXEL_RATE
        # Each decoder and thread has to be set up, which pays only if it finds a core.
        cores = max(idle_cores(), math.ceil(seconds / _LEAST_SHARE))
        decoders = min(math.ceil(len(groups) / (1 + early)), self._decoders, cores)
        threads = min(min(cores, _CORES) // decoders, 8)

        def finish(place: int, frame: av.VideoFrame) -> None:
            image = _to_image(frame, self._background)
            keep(place, image if self._turn is None else image.transpose(self._turn))

        def work(share: int) -> None:
            behind: deque[Future[None]] = deque()
            with core(seconds), self._open(threads) as track:
                for key, wanted in groups[share::decoders]:
                    for place, frame in self._pick(track, key, wanted):
                        if threads > decoders:  # it has cores to spare for finishing behind it
                            behind.append(_finishers.submit(finish, place, frame))
                        else:
                            finish(place, frame)
                        if len(behind) > threads + 1:
                            behind.popleft().result()
                for future in behind:
                    future.result()

        shares = [_pool.submit(copy_context().run, work, share) for share in range(decoders)]
        for future in wait(shares).done:
            future.result()

    def _pick(
        self, track: Track, key: int, wanted: dict[int, int]
    ) -> Iterator[tuple[int, av.VideoFrame]]:
        """The place and frame for each wanted stamp. A lost frame is replaced by a neighbour."""
        pending, frame = list(reversed(wanted)), None
        for count, frame in enumerate(self._frames(track, key, set(wanted))):
            stamp = count if self.timeline.counted else frame.pts
            while pending and stamp is not None and pending[-1] <= stamp:
                yield wanted[pending.pop()], frame
            if not pending:
                return
        if frame is None:
            seconds = self.timeline.times[np.searchsorted(self.timeline.stamps, pending[-1])]
            raise InvalidInput(f"the video is damaged at {seconds:.1f} seconds")
        yield from ((wanted[stamp], frame) for stamp in pending)

    def _frames(self, track: Track, key: int, unread: set[int]) -> Iterator[av.VideoFrame]:
        timeline = self.timeline
        for packet in timeline.packets_from(track, key):
            checkpoint()
            if not timeline.counted:
                # A frame that is not wanted, and that no other refers to, need not be decoded.
                wanted = packet.pts in unread
                if not wanted and (timeline.jpegs or track.is_unreferenced(packet)):
                    continue
                track.codec.skip_frame = "DEFAULT" if wanted else "NONREF"
                unread.discard(packet.pts)
            yield from track.decode(packet)
            if not unread:
                break
        yield from track.decode(None)


def _matrix_signs(frame: av.VideoFrame) -> tuple[int, ...]:
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
        return (1, 0, 0, 1)
    a, b, _, c, d = np.array(struct.unpack_from("5i", bytes(matrix)), float)
    return tuple(np.sign((0, b, c, 0) if abs(b) > abs(a) else (a, 0, 0, d)).astype(int).tolist())


def _to_image(frame: av.VideoFrame, background: Colour | None) -> Image.Image:
    """Converts a frame to an image that is fit only for `resized`."""
    converter = vars(_converters).setdefault("own", VideoReformatter())
    alpha = frame.format.has_palette or any(each.is_alpha for each in frame.format.components)
    plane = converter.reformat(
        frame, format="rgba" if alpha else "rgb0", src_color_range=frame.color_range, threads=1
    ).planes[0]
    pixels: Any = plane
    size = (frame.width, frame.height)
    if alpha:
        image = Image.frombuffer("RGBA", size, pixels, "raw", "RGBA", plane.line_size, 1)
    else:
        image = padded(pixels, size, plane.line_size)
    if table := gamut.conversion(frame.color_primaries, frame.color_trc):
        image = image.filter(table)
    return on_background(partial(to_srgb, image), background) if alpha else image
