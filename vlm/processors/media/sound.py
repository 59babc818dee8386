"""Recordings and soundtracks, as the 16 kHz mono waveform that speech models take."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import av
import numpy as np
from av.container import InputContainer
from av.stream import Disposition

from vlm.errors import InvalidInput
from vlm.processors.media import container as containers
from vlm.processors.media.blob import Blob
from vlm.processors.media.policy import MediaPolicy

RATE = 16_000


@dataclass(frozen=True)
class Sound:
    digest: bytes
    start: float  # of the first sample, in seconds from the file's start
    seconds: float  # by the packets; decoding may give a few hundredths less
    blob: Blob
    policy: MediaPolicy

    def decode(self) -> np.ndarray:
        return np.concatenate(list(self.pieces()))

    def pieces(self) -> Iterator[np.ndarray]:
        """The float32 waveform in short pieces, so that a long one need never be held."""
        samples = 0
        with _open(self.blob, self.policy) as (container, stream):
            if stream is not None:
                for piece in _resample(_frames(container, stream)):
                    samples += len(piece)
                    self.policy.check_seconds(samples / RATE - 1)
                    yield piece
        if not samples:
            raise InvalidInput("the recording is empty or damaged: no sound can be decoded")


def open_sound(blob: Blob, policy: MediaPolicy) -> Sound | None:
    """Reads the packets and decodes none. None if the file has no sound track."""
    with _open(blob, policy) as (container, stream):
        if stream is None:
            return None
        containers.check_length(blob, container, "recording", policy)
        tick, ticks = float(stream.time_base or 0), 0
        first = last = None
        for packet in containers.packets(container, stream):
            ticks += packet.duration or 0
            if packet.pts is not None:
                first, last = packet.pts if first is None else first, packet.pts
            policy.check_seconds(ticks * tick - 1)
        start = max(0.0, (first or 0) * tick - containers.origin(container))
    seconds = (ticks or (last or 0) - (first or 0)) * tick
    return Sound(blob.digest(), start, seconds, blob, policy)


@contextmanager
def _open(
    blob: Blob, policy: MediaPolicy
) -> Iterator[tuple[InputContainer, av.AudioStream | None]]:
    with containers.open_container(blob, "recording", policy) as container:
        streams = container.streams.audio
        stream = max(
            streams, key=lambda one: bool(one.disposition & Disposition.default), default=None
        )
        if stream is not None:
            containers.check_decoder(stream)
        yield container, stream


def _frames(container: InputContainer, stream: av.AudioStream) -> Iterator[av.AudioFrame]:
    for packet in itertools.chain(containers.packets(container, stream), [None]):
        with suppress(av.FFmpegError):  # a player skips a damaged packet
            yield from stream.codec_context.decode(packet)


def _resample(frames: Iterator[av.AudioFrame]) -> Iterator[np.ndarray]:
    # Files that were joined end to end may change their rate or channels midway.
    runs = itertools.groupby(
        frames, lambda one: (one.sample_rate, one.layout.name, one.format.name)
    )
    for (rate, _, _), run in runs:
        if not 1000 <= rate <= 768_000:  # only damage gives these, and they take minutes to convert
            raise InvalidInput(f"the recording is damaged: it claims {rate} samples a second")
        # The channels are averaged here: FFmpeg's own mix is louder, and refuses odd layouts.
        resampler = av.AudioResampler("flt", rate=RATE, frame_size=RATE)
        for frame in itertools.chain(run, [None]):
            for resampled in resampler.resample(frame):
                channels = resampled.to_ndarray().reshape(resampled.samples, -1)
                yield np.nan_to_num(channels).clip(-4, 4).mean(axis=1)
