"""A video file's stream, opened with a decoder of its own."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeAlias, cast

import av
from av.container import InputContainer

from vlm.errors import InvalidInput
from vlm.processors.media import container as containers
from vlm.processors.media.blob import Blob
from vlm.processors.media.policy import MediaPolicy

Packet: TypeAlias = "av.Packet[Any]"

# FFmpeg's own decoders for these leave out the alpha channel.
_ALPHA_DECODERS = {"vp8": "libvpx", "vp9": "libvpx-vp9"}
_SLICE, _SEI, _DELIMITER = 1, 6, 9  # H.264's NAL unit types


@dataclass(frozen=True)
class Track:
    """An open file's video stream, and its decoder."""

    container: InputContainer
    stream: av.VideoStream
    codec: av.VideoCodecContext
    prefix: int  # bytes of the length before each H.264 unit; 0 if the packets have no such form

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
        """Whether its headers show that no other frame needs it. Only H.264's are read.

        FFmpeg skips such frames in any codec, but each still takes a turn of a decoder's threads.
        """
        content, at, sliced = memoryview(cast(bytes, packet)), 0, False
        while self.prefix and at + self.prefix < len(content):
            header = content[at + self.prefix]  # with a nal_ref_idc of 0, just the unit's type
            if header not in (_SLICE, _SEI, _DELIMITER):
                return False
            sliced |= header == _SLICE
            at += self.prefix + int.from_bytes(content[at : at + self.prefix])
        return sliced and at == len(content)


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
        header = codec.extradata or b""  # as MP4 and Matroska have it, it starts with version 1
        prefixed = codec.name == "h264" and len(header) > 4 and header[0] == 1
        yield Track(container, stream, codec, 1 + header[4] % 4 if prefixed else 0)
