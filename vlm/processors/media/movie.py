"""Video files. Packets give every frame's time; only the frames asked for become pictures."""

import itertools
import math
import struct
import threading
from array import array
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from contextvars import copy_context
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import av
import numpy as np
from av.container import InputContainer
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
from vlm.processors.media.sharing import core, idle_cores, reserve

_CORES = host.cores()
_DECODERS = min(_CORES, 16)
_DECODER_BYTES = 128_000_000 * _DECODERS  # for one video's decoders; large frames get fewer
_PIXEL_RATE = 1e9  # about what one core decodes in a second
_KEPT_COST = 8  # converting and resizing a frame, in decoded frames
_LEAST_SHARE = 0.125  # seconds of work for each decoder, while no core is idle
# Threads enough for every video, so that only `core` decides whose turn it is.
_pool = ThreadPoolExecutor(1024, "vlm-video")
_finishers = ThreadPoolExecutor(_DECODERS, "vlm-frame")
_converters = threading.local()  # setting one up costs more than using it

# FFmpeg's own decoders for these leave out the alpha channel.
_ALPHA_DECODERS = {"vp8": "libvpx", "vp9": "libvpx-vp9"}
_MOST_FRAMES = 4_000_000  # four hours at 240 frames a second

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


@dataclass(frozen=True)
class _Track:
    """An open file's video stream, with a decoder of its own."""

    container: InputContainer
    stream: av.VideoStream
    codec: av.VideoCodecContext

    def decode(self, packet: "av.Packet[Any] | None") -> list[av.VideoFrame]:
        """Skips a damaged packet, as a player does. None drains the decoder."""
        try:
            return self.codec.decode(packet)
        except av.FFmpegError:
            return []


class Movie:
    """A video file whose frames have been indexed.

    A frame is known by its stamp. That is its timestamp, or, in a file whose packets do not say
    when they are shown, its count from the start; such a file cannot be entered midway.
    """

    def __init__(self, blob: Blob, policy: MediaPolicy, background: Colour | None = None) -> None:
        self._blob, self._policy, self._background = blob, policy, background
        with self._open(threads=1) as track:
            container, stream = track.container, track.stream
            if all(coded := (stream.codec_context.width, stream.codec_context.height)):
                policy.check_size(coded)
                reserve(12 * coded[0] * coded[1])
            containers.check_length(blob, container, "video", policy)
            with core():
                first = self._index(track)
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
        self._decoders = max(1, min(_DECODERS, len(self._key_stamps), _DECODER_BYTES // each))
        self.peak = each * self._decoders + thread * min(_CORES, 8 * self._decoders)

    def extract(
        self, frames: Sequence[int], keep: Callable[[int, Image.Image], None], early: bool
    ) -> None:
        """Decodes from the keyframe before each of `frames`, with several decoders at once.

        With `early`, the first half gets all the cores, since it can be used before the rest.
        """
        stamps = self._stamps[list(frames)].tolist()
        keys = np.searchsorted(self._key_stamps, stamps, "right") - 1
        groups = [
            (key, {stamps[place]: place for place in places})
            for key, places in itertools.groupby(range(len(frames)), keys.tolist().__getitem__)
        ]
        passed = sum(self._frames_between(key, max(wanted)) for key, wanted in groups)
        seconds = (passed + _KEPT_COST * len(frames)) * self._pixels / _PIXEL_RATE
        # Each decoder and thread has to be set up, which pays only if it finds a core.
        cores = max(idle_cores(), math.ceil(seconds / _LEAST_SHARE))
        decoders = min(math.ceil(len(groups) / (1 + early)), self._decoders, cores)
        threads = min(min(cores, _CORES) // decoders, 8)
        # Converting and resizing run behind a decoder only where it has cores to spare for that.
        hands_off = threads > decoders

        def finish(place: int, frame: av.VideoFrame) -> None:
            image = _to_image(frame, self._background)
            keep(place, image if self._turn is None else image.transpose(self._turn))

        def work(share: int) -> None:
            behind: deque[Future[None]] = deque()
            with core(seconds), self._open(threads) as track:
                for key, wanted in groups[share::decoders]:
                    for place, frame in self._pick(track, key, wanted):
                        if hands_off:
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

    def _frames_between(self, key: int, stamp: int) -> int:
        first = np.searchsorted(self._stamps, self._key_stamps[key]) if key > 0 else 0
        return int(np.searchsorted(self._stamps, stamp) - first) + 1

    @contextmanager
    def _open(self, threads: int) -> Iterator[_Track]:
        with containers.open_container(self._blob, "video", self._policy) as container:
            if (stream := containers.main_stream(container.streams.video)) is None:
                sound = " It has sound: send it as audio." if container.streams.audio else ""
                raise InvalidInput(f"the file has no video track.{sound}".rstrip("."))
            codec = stream.codec_context
            tags = {name.lower(): value for name, value in stream.metadata.items()}
            name = _ALPHA_DECODERS.get(codec.name)
            if tags.get("alpha_mode") == "1" and name in av.codecs_available:
                codec = cast(av.VideoCodecContext, av.CodecContext.create(name, "r"))
            codec.options = {"max_pixels": str(self._policy.max_pixels)}
            codec.thread_type, codec.thread_count = "AUTO", threads
            yield _Track(container, stream, codec)

    def _index(self, track: _Track) -> av.VideoFrame:
        """Reads every packet's times, and returns the first frame."""
        container, stream = track.container, track.stream
        tick, origin = float(stream.time_base or 0), containers.origin(container)
        period = 1 / float(stream.guessed_rate or 25)
        shown, keys = array("q"), array("q")  # keys holds pairs: when shown, and when decoded
        opening, count = None, 0
        for packet in containers.packets(container, stream):
            opening = packet if opening is None else opening
            count += not packet.is_discard
            if count > _MOST_FRAMES:
                raise InvalidInput(f"the video has more than {_MOST_FRAMES:,} frames")
            if (stamp := packet.pts) is None:
                continue
            if packet.is_keyframe:
                keys.extend((stamp, stamp if packet.dts is None else packet.dts))
            if not packet.is_discard:  # trimmed away, and kept only for later frames to refer to
                shown.append(stamp)
                self._policy.check_seconds(stamp * tick - origin)
        self._key_stamps, self._key_entries = np.array(keys).reshape(-1, 2).T
        stamps = np.unique(shown)
        leads = opening is not None and opening.is_keyframe and [opening.pts] == list(stamps[:1])
        first = self._first_frame(track, opening if leads else None)
        restarts = bool((np.diff(self._key_stamps) <= 0).any())  # files joined end to end
        # AVI stores the order of decoding, which B-frames make different from that of showing.
        reordered = container.format.name in ("avi", "asf") and stream.codec_context.has_b_frames
        self._counted = len(shown) < count or first.pts is None or restarts or reordered
        if self._counted:
            regular = len(stamps) < count or restarts
            self.times = np.arange(count) * period if regular else (stamps - stamps[0]) * tick
            self._stamps, self._key_stamps = np.arange(count), np.empty(0)
        else:
            self._stamps = stamps[stamps >= first.pts]  # a cut may leave frames with no keyframe
            self.times = self._stamps * tick - min(origin, self._stamps[0] * tick)
        # A palette comes with an early packet, which a seek would pass over. JPEGs have no index.
        self._jpegs = container.format.name in ("mjpeg", "mpjpeg") and not self._counted
        if first.format.has_palette or self._jpegs:
            self._key_stamps = np.empty(0)
        gaps = np.diff(self.times)  # a packet's own duration is often missing or wrong
        self.end = float(self.times[-1] + (np.median(gaps) if len(gaps) else period))
        self._policy.check_seconds(self.times[-1])
        return first

    def _first_frame(self, track: _Track, keyframe: "av.Packet[Any] | None") -> av.VideoFrame:
        """Given its packet, this spares the frames that a decoder takes in before it gives any."""
        if keyframe is not None and (frames := track.decode(keyframe) or track.decode(None)):
            return frames[0]
        with self._open(threads=1) as again:
            for packet in itertools.chain(self._packets_from(again, 0), [None]):
                if frames := again.decode(packet):
                    return frames[0]
        raise InvalidInput("the video is damaged or cut short: no frame can be decoded")

    def _pick(
        self, track: _Track, key: int, wanted: dict[int, int]
    ) -> Iterator[tuple[int, av.VideoFrame]]:
        """The place and frame for each wanted stamp. A lost frame is replaced by a neighbour."""
        pending, frame = list(reversed(wanted)), None
        for count, frame in enumerate(self._frames(track, key, set(wanted))):
            stamp = count if self._counted else frame.pts
            while pending and stamp is not None and pending[-1] <= stamp:
                yield wanted[pending.pop()], frame
            if not pending:
                return
        if frame is None:
            seconds = self.times[np.searchsorted(self._stamps, pending[-1])]
            raise InvalidInput(f"the video is damaged at {seconds:.1f} seconds")
        yield from ((wanted[stamp], frame) for stamp in pending)

    def _frames(self, track: _Track, key: int, unread: set[int]) -> Iterator[av.VideoFrame]:
        for packet in self._packets_from(track, key):
            if self._jpegs and packet.pts not in unread:
                continue
            if not self._counted:
                # A frame that is not wanted, and that no other refers to, need not be decoded.
                track.codec.skip_frame = "DEFAULT" if packet.pts in unread else "NONREF"
                unread.discard(packet.pts)
            yield from track.decode(packet)
            if not unread:
                break
        yield from track.decode(None)

    def _packets_from(self, track: _Track, key: int) -> Iterator["av.Packet[Any]"]:
        """Packets from a keyframe on. Groups rise, so only a new container is given `key` < 1."""
        container, stream = track.container, track.stream
        if key < 1:
            yield from containers.packets(container, stream)
            return
        stamp = self._key_stamps[key]
        # Formats differ in the clock they seek by, and some land late: so try ever earlier.
        for entry in (stamp, *self._key_entries[[key, key - 1, 0]]):
            with suppress(av.FFmpegError):
                container.seek(int(entry), stream=stream)
            packets = containers.packets(container, stream)
            for packet in packets:
                if packet.is_keyframe and packet.pts is not None and packet.pts >= stamp:
                    if packet.pts > stamp:
                        break
                    yield packet
                    yield from packets
                    return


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
