"""Opens video and sound files with FFmpeg, which may read the given bytes and nothing else."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from threading import Lock
from typing import Any, TypeVar

import av
from av.container import InputContainer
from av.stream import Disposition, Stream

from vlm.errors import InvalidInput
from vlm.processors.media import formats
from vlm.processors.media.blob import Blob
from vlm.processors.media.errors import decoding
from vlm.processors.media.policy import MediaPolicy
from vlm.processors.media.sharing import checkpoint

AnyStream = TypeVar("AnyStream", bound=Stream)

# PyAV 18 fails on tags that are not UTF-8 unless told otherwise. PyAV 19 has no such argument.
_LENIENT_TAGS: dict[str, Any] = (
    {"metadata_errors": "replace"} if int(av.__version__.partition(".")[0]) < 19 else {}
)
_BATCH_PACKETS, _BATCH_BYTES = 64, 1 << 20
_PATIENCE = 0.01  # seconds
_reading = Lock()
_WANTED = {
    "file": "a picture, document, video or recording in a known format",
    "video": "a video in a known format (such as MP4, MOV, WebM, MKV, AVI or GIF)",
    "recording": "a recording in a known format (such as WAV, MP3, FLAC, OGG, M4A or WebM)",
}


@contextmanager
def open_container(blob: Blob, what: str, policy: MediaPolicy) -> Iterator[InputContainer]:
    """Opens a "file", "video" or "recording", as `what` calls it in errors."""
    options = {
        "format_whitelist": ",".join(formats.DEMUXERS),
        "protocol_whitelist": "none",
        "max_pixels": str(min(policy.max_pixels, 2**31 - 1)),
        "skip_frame": "all",  # while it looks for the streams' parameters; decoding is slow
    }
    kind = formats.sniff(blob.head)
    if kind in ("PDF", "TIFF", "ZIP"):  # FFmpeg would play the JPEGs inside
        raise formats.wrong_format(blob.head, _WANTED[what])
    demuxer = "mjpeg" if kind == "JPEG" else None  # FFmpeg takes a short stream for one picture
    with decoding(what):
        try:
            container = av.open(blob.open(), "r", demuxer, options=options, **_LENIENT_TAGS)
        except av.FFmpegError:
            if kind in formats.CONTAINERS:
                raise
            raise formats.wrong_format(blob.head, _WANTED[what]) from None
        with container:
            yield container


def main_stream(streams: Sequence[AnyStream]) -> AnyStream | None:
    """The one that a player would choose. A song's cover art is not a video."""
    tracks = [stream for stream in streams if not stream.disposition & Disposition.attached_pic]
    stream = max(tracks, key=lambda one: bool(one.disposition & Disposition.default), default=None)
    if stream is not None and stream.codec_context is None:
        raise InvalidInput(f"the {stream.type} is in a codec that cannot be decoded")
    return stream


def has_video(blob: Blob, policy: MediaPolicy) -> bool:
    """Whether a container has a video track, and not only sound."""
    with open_container(blob, "file", policy) as container:
        return main_stream(container.streams.video) is not None


def packets(container: InputContainer, stream: Stream) -> Iterator["av.Packet[Any]"]:
    """Yields packets as far as they can be read, so an interrupted recording still plays."""
    unread = container.demux(stream)
    while batch := _read_some(unread):
        for packet in batch:
            checkpoint()
            if packet.size:
                yield packet


def _read_some(unread: Iterator["av.Packet[Any]"]) -> list["av.Packet[Any]"]:
    """Reads the next few packets. Threads take turns, unless a slow file keeps them waiting.

    PyAV lets go of the interpreter's lock three times for each packet. Threads that read at once
    would hand it back and forth, at several times the cost of the reading.
    """
    batch, size = [], 0
    has_turn = _reading.acquire(timeout=_PATIENCE)
    try:
        with suppress(av.FFmpegError):
            for packet in unread:
                batch.append(packet)
                if len(batch) == _BATCH_PACKETS or (size := size + packet.size) > _BATCH_BYTES:
                    break
    finally:
        if has_turn:
            _reading.release()
    return batch


def origin(container: InputContainer) -> float:
    """The timestamp, in seconds, at which a player's clock reads zero."""
    return (container.start_time or 0) / av.time_base


def check_length(blob: Blob, container: InputContainer, what: str, policy: MediaPolicy) -> None:
    """Refuses a long file without reading it all. Headers can be wrong, so this looks there."""
    if container.duration and container.duration / av.time_base <= policy.max_seconds:
        return
    with open_container(blob, what, policy) as again, suppress(av.FFmpegError):
        again.seek(int((origin(again) + policy.max_seconds) * av.time_base))
        for packet in again.demux():
            checkpoint()
            if packet.pts is not None and packet.time_base:
                policy.check_seconds(float(packet.pts * packet.time_base) - origin(again))
