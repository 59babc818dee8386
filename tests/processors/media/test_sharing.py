"""Decodes share memory and cores, and stop when abandoned. Nothing here is timed."""

from concurrent.futures import ThreadPoolExecutor
from threading import Barrier, Event
from time import sleep

import numpy as np
import pytest
from PIL import Image

from tests.processors.media import drawn
from tests.support.pictures import scene
from vlm.processors.base import decoded_for
from vlm.processors.media import container, movie, sharing
from vlm.processors.media.blob import Blob
from vlm.processors.media.pictures import open_pictures
from vlm.processors.media.policy import MediaPolicy
from vlm.processors.media.sharing import Abandoned, Memory, Work, reserve
from vlm.processors.media.sound import open_sound
from vlm.processors.media.video import open_video

POLICY, MB = MediaPolicy(), 1_000_000
CLIP = drawn.movie(np.arange(100) / 25)


def until(condition):
    while not condition():
        sleep(0.002)


class Holder:
    """A decode that reserves its sizes in turn, and then waits to be told to end."""

    def __init__(self, pool, memory, *sizes):
        self.work, self.started, self.end = Work(memory), Event(), Event()
        waiting = len(memory._queue)

        def hold():
            for size in sizes:
                reserve(size * MB)
            self.started.set()
            self.end.wait(60)

        self.future = pool.submit(self.work.run, hold)
        until(lambda: self.started.is_set() or len(memory._queue) > waiting)


def test_huge_decodes_run_alone_and_in_order_while_small_ones_pass():
    memory = Memory(400 * MB)
    with ThreadPoolExecutor(6) as pool:
        first, gone, second, third = (Holder(pool, memory, size) for size in (999, 999, 999, 200))
        small, smaller = Holder(pool, memory, 60), Holder(pool, memory, 20)
        until(smaller.started.is_set)
        assert small.started.is_set() and not (gone.started.is_set() or second.started.is_set())
        gone.work.abandoned = True
        assert isinstance(gone.future.exception(), Abandoned)
        first.end.set()
        until(second.started.is_set)
        assert not third.started.is_set()
        for each in (second, third, small, smaller):
            each.end.set()
    assert third.started.is_set() and memory._free == Memory(400 * MB)._free


def test_decodes_that_each_need_more_do_not_deadlock():
    memory, both = Memory(400 * MB), Barrier(2)
    steps = lambda: (reserve(150 * MB), both.wait(), reserve(300 * MB))  # noqa: E731
    with ThreadPoolExecutor(2) as pool:
        assert len(list(pool.map(lambda _: Work(memory).run(steps), range(2), timeout=60))) == 2


def all_frames(video):
    return video.decode(range(len(video.times)), (24, 16), Image.Resampling.BOX)


def test_every_kind_of_decode_stops_when_abandoned():
    gif = drawn.coloured_pages([drawn.RED, drawn.BLUE], "GIF")
    videos = [open_video(Blob(content), POLICY) for content in (CLIP, gif)]
    for decode in [
        lambda: open_video(Blob(CLIP), POLICY),
        *(lambda video=video: all_frames(video) for video in videos),
        open_sound(Blob(drawn.recording(drawn.tone(1))), POLICY).decode,
        open_pictures(drawn.saved(scene(99, 99), "PNG"), POLICY)[0].decode,
    ]:
        with pytest.raises(Abandoned):
            Work(abandoned=True).run(decode)


def test_a_short_clip_passes_long_videos_which_stop_midway(monkeypatch):
    monkeypatch.setattr(sharing, "_cores", sharing._Cores(1))
    monkeypatch.setattr(movie, "_PIXEL_RATE", 100_000)  # so that a hundred frames are many
    video, works, kept = open_video(Blob(CLIP), POLICY), [Work() for _ in range(4)], []
    decode = movie.Track.decode

    def slowly(track, packet):
        sleep(0.05)
        return decode(track, packet)

    monkeypatch.setattr(movie.Track, "decode", slowly)
    with ThreadPoolExecutor(4) as pool:
        long = [
            pool.submit(
                work.run, lambda: video.extract(range(100), lambda *_: kept.append(1), False)
            )
            for work in works
        ]
        until(lambda: kept)
        frames = Work().run(lambda: video.decode([1], video.size, Image.Resampling.BOX))
        assert drawn.number_of(frames[0]) == 1
        for work in works:
            work.abandoned = True
    assert all(isinstance(each.exception(), Abandoned) for each in long)
    assert len(kept) < 100 and sharing._cores._free == 1


@pytest.mark.parametrize(("progress", "decoders"), [(None, 8), (lambda _: None, 4)])
def test_a_clip_whose_start_is_awaited_decodes_that_first(monkeypatch, progress, decoders):
    monkeypatch.setattr(sharing, "_cores", sharing._Cores(32))
    for name in ("_CORES", "_DECODERS"):
        monkeypatch.setattr(movie, name, 32)
    content = drawn.movie(np.arange(80) / 25, **{"x264-params": "keyint=10:scenecut=0"})
    video, pick, starts = open_video(Blob(content), POLICY), movie.Movie._pick, {}

    def noted(self, track, key, wanted):
        starts.setdefault(track.codec, key)
        return pick(self, track, key, wanted)

    monkeypatch.setattr(movie.Movie, "_pick", noted)
    chosen = list(range(3, 80, 5))
    frames = video.decode(chosen, video.size, Image.Resampling.BOX, progress=progress)
    assert [drawn.number_of(frame) for frame in frames] == chosen
    assert sorted(starts.values()) == list(range(decoders))


def test_a_file_that_is_slow_to_read_does_not_hold_up_others():
    with container._reading, ThreadPoolExecutor(1) as pool:
        assert len(pool.submit(open_video, Blob(CLIP), POLICY).result(30).times) == 100


def test_memory_is_reserved_before_the_pixels_are_read():
    class Refusing:
        def reserved(self, size):
            raise ValueError(size)

    (picture,) = open_pictures(drawn.png((16000, 16000), 8, 6, []), POLICY)
    sizes = []
    for decode in (picture.decode, lambda: decoded_for(picture, (512, 512))):
        with pytest.raises(ValueError) as caught:
            Work(Refusing()).run(decode)
        sizes += caught.value.args
    assert sizes[0] >= 2048 * MB and 1024 * MB < sizes[1] < 1100 * MB
