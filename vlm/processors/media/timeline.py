"""When each frame of a video file is shown, and where a decoder can enter. Packets tell both."""

import itertools
from array import array
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass

import av
import numpy as np

from vlm.errors import InvalidInput
from vlm.processors.media import container as containers
from vlm.processors.media.policy import MediaPolicy
from vlm.processors.media.track import Packet, Track

Reopen = Callable[[], AbstractContextManager[Track]]

_MOST_FRAMES = 4_000_000  # four hours at 240 frames a second
_SMALL_FILE = 8_000_000  # bytes. Its packets stay in memory, so that none is read twice
_PACKET_BYTES = 600  # that each takes beyond its content


@dataclass(frozen=True, eq=False)
class Timeline:
    """A file's frames and keyframes.

    A frame is known by its stamp. That is its timestamp, or, in a `counted` file, whose packets do
    not say when they are shown, its count from the start; such a file cannot be entered midway.
    """

    times: np.ndarray  # in seconds
    end: float
    stamps: np.ndarray
    key_stamps: np.ndarray  # empty if it cannot be entered midway
    key_entries: np.ndarray  # the keyframes' times of decoding
    key_places: np.ndarray  # and their packets' places in the file
    counted: bool
    jpegs: bool  # each frame stands alone, though there is no index to seek by
    packets: list[Packet]  # all the packets of a small file, and none of a large one

    def frames_to(self, key: int, stamp: int) -> int:
        """The number of frames from a keyframe to a stamp."""
        first = np.searchsorted(self.stamps, self.key_stamps[key]) if key > 0 else 0
        return int(np.searchsorted(self.stamps, stamp) - first) + 1

    def packets_from(self, track: Track, key: int) -> Iterator[Packet]:
        """Packets from a keyframe on. Only a newly opened track can be given a `key` under 1."""
        if key < 1:
            return iter(self.packets) if self.packets else track.packets()
        track.codec.flush_buffers()
        return (
            iter(self.packets[self.key_places[key] :]) if self.packets else self._seek(track, key)
        )

    def _seek(self, track: Track, key: int) -> Iterator[Packet]:
        stamp = self.key_stamps[key]
        # Formats differ in the clock they seek by, and some land late: so try ever earlier.
        for entry in (stamp, *self.key_entries[[key, key - 1, 0]]):
            with suppress(av.FFmpegError):
                track.container.seek(int(entry), stream=track.stream)
            packets = track.packets()
            for packet in packets:
                if packet.is_keyframe and packet.pts is not None and packet.pts >= stamp:
                    if packet.pts > stamp:
                        break
                    yield packet
                    yield from packets
                    return


def read_timeline(
    track: Track, reopen: Reopen, policy: MediaPolicy
) -> tuple[Timeline, av.VideoFrame]:
    """Reads every packet's times, and decodes the first frame."""
    container, stream = track.container, track.stream
    tick, origin = float(stream.time_base or 0), containers.origin(container)
    period = 1 / float(stream.guessed_rate or 25)
    shown, keys = array("q"), array("q")  # keys holds three numbers for each keyframe
    packets, size, count, enterable = list[Packet](), 0, 0, True
    for place, packet in enumerate(track.packets()):
        size += packet.size + _PACKET_BYTES
        if size <= _SMALL_FILE or place == 0:
            packets.append(packet)
        count += not packet.is_discard
        if count > _MOST_FRAMES:
            raise InvalidInput(f"the video has more than {_MOST_FRAMES:,} frames")
        if (stamp := packet.pts) is None:
            continue
        if packet.is_keyframe:
            keys.extend((stamp, stamp if packet.dts is None else packet.dts, place))
            enterable = enterable and (place == 0 or not track.is_false_start(packet))
        if not packet.is_discard:  # trimmed away, and kept only for later frames to refer to
            shown.append(stamp)
            policy.check_seconds(stamp * tick - origin)

    stamps, (key_stamps, entries, places) = np.unique(shown), np.array(keys).reshape(-1, 3).T
    first_shown = [x for x in packets[:1] if x.is_keyframe and x.pts in stamps[:1]]
    first, has_b_frames = _first_frame(reopen, first_shown)

    restarts = bool((np.diff(key_stamps) <= 0).any())  # files joined end to end
    # AVI stores the order of decoding, which B-frames make different from that of showing.
    reordered = container.format.name in ("avi", "asf") and has_b_frames
    if counted := len(shown) < count or first.pts is None or restarts or reordered:
        regular = len(stamps) < count or restarts
        times = np.arange(count) * period if regular else (stamps - stamps[0]) * tick
        stamps = np.arange(count)
    else:
        stamps = stamps[stamps >= first.pts]  # a cut may leave frames with no keyframe
        times = stamps * tick - min(origin, stamps[0] * tick)
    policy.check_seconds(times[-1])
    jpegs = container.format.name in ("mjpeg", "mpjpeg") and not counted
    # A palette comes with an early packet, which a seek would pass over.
    if counted or jpegs or first.format.has_palette or not enterable:
        key_stamps = np.empty(0)
    gaps = np.diff(times)  # a packet's own duration is often missing or wrong
    end = float(times[-1] + (np.median(gaps) if len(gaps) else period))
    packets = packets if size <= _SMALL_FILE else []
    return Timeline(times, end, stamps, key_stamps, entries, places, counted, jpegs, packets), first


def _first_frame(reopen: Reopen, keyframe: list[Packet]) -> tuple[av.VideoFrame, bool]:
    """Decodes it, from its `keyframe` alone if that is known. Also tells if there are B-frames.

    It takes a track of its own, since packets keep their track's decoder and its buffers alive.
    """
    for known in [keyframe, []] if keyframe else [[]]:
        with reopen() as track:
            for packet in itertools.chain(known or track.packets(), [None]):
                if frames := track.decode(packet):
                    return frames[0], track.codec.has_b_frames
    raise InvalidInput("the video is damaged or cut short: no frame can be decoded")
