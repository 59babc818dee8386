"""A video file's stream, opened with a decoder of its own."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeAlias, cast

import av
from av.container import InputContainer

from vlm.errors import InvalidInput
from vlm.processors.media import container as containers
from vlm.processors.media import h264
from vlm.processors.media.blob import Blob
from vlm.processors.media.policy import MediaPolicy

Packet: TypeAlias = "av.Packet[Any]"

# FFmpeg's own decoders for these leave out the alpha channel.
_ALPHA_DECODERS = {"vp8": "libvpx", "vp9": "libvpx-vp9"}


@dataclass(frozen=True)
class Track:
    """An open file's video stream, and its decoder."""

    container: InputContainer
    stream: av.VideoStream
    codec: av.VideoCodecContext
    prefix: int | None  # see `h264`; None for any other codec

    def packets(self) -> Iterator[Packet]:
        """Yields the packets from where the container stands."""
        return containers.packets(self.container, self.stream)

    def decode(self, packet: "Packet | None") -> list[av.VideoFrame]:
        """Skips a damaged packet, as a player does. None drains the decoder."""
        try:
            return self.codec.decode(packet)
        except av.FFmpegError:
            return []

    def is_unreferenced(self, packet: Packet) -> bool:
        """Whether it is known, without the decoder, that no other frame needs this one.

        FFmpeg skips such frames in any codec, but each still takes a turn of a decoder's threads.
        """
        # Looking for start codes would cost more than that turn.
        return bool(self.prefix and h264.is_unreferenced(_content(packet), self.prefix))

    def is_false_start(self, keyframe: Packet) -> bool:
        """Whether decoding from this keyframe or a later one can give wrong frames."""
        if keyframe.has_sidedata("new_extradata"):  # later keyframes lack these new parameters
            return True
        return self.prefix is not None and h264.is_predicted(_content(keyframe), self.prefix)


@contextmanager
def open_track(blob: Blob, policy: MediaPolicy, threads: int = 1) -> Iterator[Track]:
    """Opens the stream that a player would show."""
    with containers.open_container(blob, "video", policy) as container:
        if (stream := containers.main_stream(container.streams.video)) is None:
            sound = " It has sound: send it as audio." if container.streams.audio else ""
            raise InvalidInput(f"the file has no video track.{sound}".rstrip("."))
        codec = stream.codec_context
        tags = {name.lower(): value for name, value in stream.metadata.items()}
        name = _ALPHA_DECODERS.get(codec.name)
        if tags.get("alpha_mode") == "1" and name in av.codecs_available:
            codec = cast(av.VideoCodecContext, av.CodecContext.create(name, "r"))
        codec.options = {"max_pixels": str(policy.max_pixels)}
        codec.thread_type, codec.thread_count = "AUTO", threads
        prefix = h264.prefix_of(codec) if codec.name == "h264" else None
        yield Track(container, stream, codec, prefix)


def _content(packet: Packet) -> memoryview:
    return memoryview(cast(bytes, packet))
