"""Chooses a video's frames and their size, so that it fits in the context."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from PIL import Image

from vlm.errors import TooLong
from vlm.inputs import MediaItem, SeenMedia
from vlm.processors.base import LazyItem, Room, Size, digest_of
from vlm.processors.media.video import Video
from vlm.processors.options import MediaOptions

# Takes the tokens that a slice should stay within. Gives the frames' size and the slice's tokens.
Sizer = Callable[[int], tuple[Size, int]]

_LEGIBLE = 128  # tokens a slice: rather than go under this, take fewer frames
_MOST_SAMPLES = 1 << 20  # bounds the arithmetic; no context holds as many
_SMALLEST = 32  # how far frames shrink where the caller has fixed their rate


@dataclass(frozen=True)
class VideoRules:
    """How a family samples video by default."""

    fps: float
    min_frames: int
    max_frames: int
    group: int = 1  # frames in a slice
    text_tokens: int = 0  # the most that the layout adds to each slice


@dataclass(frozen=True)
class Clip:
    """The frames chosen from a video, and their size."""

    video: Video
    frames: list[int]  # the last is repeated to fill the last slice
    times: tuple[float, ...]  # of each of `frames`
    size: Size
    slices: int
    slice_tokens: int
    shrunk: bool  # for lack of room

    @property
    def seen(self) -> SeenMedia:
        """Its entry in the reply's `media`."""
        times = tuple(dict.fromkeys(self.times))
        tokens = self.slices * self.slice_tokens
        return SeenMedia("video", tokens, self.video.size, self.size, times, shrunk=self.shrunk)

    def source(
        self,
        patch: int,
        resample: Image.Resampling = Image.Resampling.BICUBIC,
        via: Size | None = None,
    ) -> LazyItem:
        """The item, whose frames are resized on the host: first to `via`, if that is given."""
        digest = digest_of(self.video.digest, self.frames, self.times, self.slices, self.size, via)
        grid = (self.slices, self.size[1] // patch, self.size[0] // patch)
        item = MediaItem("video", digest, self.size, grid, self.seen.tokens, self.times)
        decode = partial(self.video.decode, self.frames, self.size, resample, via)
        return LazyItem(item, decode, stream=decode)


def minutes_and_seconds(seconds: float) -> str:
    """Write a frame's time as mm:ss."""
    return f"{int(seconds) // 60:02}:{int(seconds) % 60:02}"


def plan(video: Video, options: MediaOptions, room: Room, rules: VideoRules, sizer: Sizer) -> Clip:
    """Chooses frames and a size that fit the room: the size gives way first, and then the rate."""
    frames = choose_frames(video, options, room.aim, rules, sizer)
    return fit_frames(video, frames, room, rules, sizer)


def choose_frames(
    video: Video, options: MediaOptions, aim: int, rules: VideoRules, sizer: Sizer
) -> list[int]:
    """Samples the video. A rate or a count that the caller gave yields only to max_frames."""
    window = video.window(options.get("start"), options.get("end"))
    fps, cap = options.get("fps"), min(options.get("max_frames") or _MOST_SAMPLES, _MOST_SAMPLES)
    least = min(options.get("min_frames") or 1, cap)
    if options.get("do_sample_frames") is False:
        if len(frames := video.frames_in(window)) <= cap:
            return frames
        least = most = cap
    elif count := options.get("nframes"):
        least = most = min(count, cap)
    elif fps:
        most = cap
    else:
        tokens = sizer(_MOST_SAMPLES if options.get("resized_width") else _LEGIBLE)[1]
        affordable = max(1, aim // (tokens + rules.text_tokens)) * rules.group
        most = max(least, min(options.get("max_frames") or rules.max_frames, affordable))
        least = options.get("min_frames") or rules.min_frames
    return video.sample(window, fps or video.rate or rules.fps, min(least, most), most)


def fit_frames(
    video: Video, frames: list[int], room: Room, rules: VideoRules, sizer: Sizer
) -> Clip:
    """Gives the frames the largest size that fits the room, or raises TooLong."""
    slices = math.ceil(len(frames) / rules.group)
    size, tokens = sizer(min(room.slice, max(_SMALLEST, room.aim // slices - rules.text_tokens)))
    if slices * tokens > room.most:
        raise TooLong(
            f"{len(frames)} frames at {size[0]}x{size[1]} take {slices * tokens} tokens, but the "
            f"context has room for {room.most}; lower fps, nframes or max_frames, "
            "or set start and end"
        )
    frames = frames + frames[-1:] * (-len(frames) % rules.group)
    times = tuple(video.times[frames].round(6).tolist())
    return Clip(video, frames, times, size, slices, tokens, size != sizer(_MOST_SAMPLES)[0])
