import io
import struct
import subprocess
import sys

import av
import numpy as np
import pytest
from av.packet import PacketSideData, packet_sidedata_type_from_literal
from PIL import Image

from tests.processors.media import drawn
from tests.processors.media.drawn import distance, movie, number_of, quadrants
from vlm.errors import InvalidInput
from vlm.processors.media.blob import Blob
from vlm.processors.media.movie import Movie
from vlm.processors.media.policy import MediaPolicy
from vlm.processors.media.video import open_video

STEADY = np.arange(75) / 25
UNEVEN = np.cumsum([0] + [0.04] * 20 + [3.0] + [0.2] * 10)


@pytest.fixture(autouse=True, params=["packets kept", "read again"])
def size_of_file(request, monkeypatch):
    if request.param == "read again":
        monkeypatch.setattr("vlm.processors.media.timeline._SMALL_FILE", 0)


def opened(content, **limits):
    return open_video(Blob(content), MediaPolicy(**limits))


def frames(video, chosen):
    return video.decode(chosen, video.size, Image.Resampling.BICUBIC)


def numbers(video, chosen):
    return [number_of(frame) for frame in frames(video, chosen)]


@pytest.mark.parametrize(
    ("kind", "codec", "options"),
    [
        ("mp4", "libx264", {}),
        ("mp4", "libx264", {"x264-params": "open-gop=1:bframes=3:b-adapt=0:scenecut=0"}),
        ("mp4", "libx264", {"muxing": {"movflags": "frag_keyframe+empty_moov"}}),
        ("mp4", "libx264", {"x264-params": "intra-refresh=1"}),
        ("mpegts", "libx264", {"x264-params": "intra-refresh=1"}),
        ("mp4", "libx265", {"x265-params": "log-level=none"}),
        ("mov", "mpeg4", {"bf": "2"}),
        ("matroska", "libx264", {}),
        ("webm", "libvpx", {"muxing": {"live": "1"}}),  # no duration and no index
        ("webm", "libvpx-vp9", {}),
        ("mpegts", "libx264", {}),
        ("flv", "libx264", {}),
        ("avi", "mpeg4", {}),
        ("avi", "libx264", {"x264-params": "bframes=3:b-adapt=0"}),
        ("mpeg", "mpeg2video", {"bf": "2"}),
        ("h264", "libx264", {}),
    ],
)
def test_the_frames_taken_are_those_planned(kind, codec, options):
    video = opened(movie(STEADY, kind, codec, **options))
    assert video.size == (96, 64)
    np.testing.assert_allclose(video.times, STEADY, atol=1e-3)
    assert video.end == pytest.approx(3, abs=0.04)
    for chosen in (list(range(75)), [9, 19, 28, 29, 30, 51, 74, 74], [67]):
        assert numbers(video, chosen) == chosen


@pytest.mark.parametrize(("kind", "codec"), [("mp4", "libx264"), ("webm", "libvpx")])
def test_uneven_frames_are_sampled_by_time(kind, codec):
    video = opened(movie(UNEVEN, kind, codec))
    chosen = video.sample(video.window(None, None), fps=1, least=1, most=99)
    # The frame at 0.8 s stays on display until 3.8 s, and is taken once.
    np.testing.assert_allclose(video.times[chosen], [0, 0.8, 4, 5], atol=1e-3)
    assert numbers(video, chosen) == chosen


@pytest.mark.parametrize(
    ("window", "fps", "least", "most", "expected"),
    [
        ((None, None), 2, 1, 99, [0, 0.52, 1, 1.52, 2, 2.52]),
        ((None, None), 2, 1, 3, [0, 1, 2]),
        ((None, None), 0.01, 2, 99, [0, 1.52]),
        ((1, 2), 5, 1, 99, [1, 1.2, 1.4, 1.6, 1.8]),
        ((2.9, 99), 1000, 1, 999, [2.88, 2.92, 2.96]),
    ],
)
def test_sampling(window, fps, least, most, expected):
    video = opened(movie(STEADY))
    chosen = video.sample(video.window(*window), fps, least, most)
    np.testing.assert_allclose(video.times[chosen], expected)


def test_a_window_past_the_end_is_refused():
    with pytest.raises(InvalidInput, match="runs from 0 to 3"):
        opened(movie(STEADY)).window(5, None)


@pytest.mark.parametrize("seconds", [0.2, 1e6])
def test_a_wrong_duration_is_not_believed(seconds):
    content = bytearray(movie(STEADY, "webm", "libvpx"))
    at = content.index(b"\x44\x89\x88") + 3
    content[at : at + 8] = struct.pack(">d", seconds * 1000)
    assert av.open(io.BytesIO(content)).duration == seconds * 1e6
    assert opened(bytes(content)).end == pytest.approx(3, abs=0.04)


def test_an_interrupted_recording_plays_as_far_as_it_goes():
    content = movie(STEADY, "webm", "libvpx", muxing={"live": "1"})
    video = opened(content[: len(content) * 2 // 3])
    assert 20 < len(video.times) < 70
    assert numbers(video, [0, len(video.times) - 1]) == [0, len(video.times) - 1]


def test_coding_parameters_that_change_midway():
    def part(first, settings):
        content = movie(STEADY[:30], draw=lambda i: drawn.numbered(first + i), **settings)
        return av.open(io.BytesIO(content))

    file, parts = io.BytesIO(), [part(0, {"bf": "0"}), part(30, {"bf": "0", "coder": "0"})]
    with av.open(file, "w", "flv") as joined:
        stream = joined.add_stream_from_template(parts[0].streams.video[0])
        for index, each in enumerate(parts):
            header = each.streams.video[0].codec_context.extradata
            for place, packet in enumerate(x for x in each.demux() if x.size):
                if index and not place:
                    kind = packet_sidedata_type_from_literal("new_extradata")
                    (data := PacketSideData(kind, len(header))).update(header)
                    packet.set_sidedata(data)
                packet.pts = packet.dts = packet.pts + round(1.2 * index / packet.time_base)
                packet.stream = stream
                joined.mux(packet)
    for chosen in ([5, 25, 45, 55], [55]):
        assert numbers(opened(file.getvalue()), chosen) == chosen


@pytest.mark.parametrize("kind", ["mp4", "mpegts"])
def test_an_open_gop_is_entered_at_each_keyframe(kind):
    content = movie(STEADY, kind, **{"x264-params": "open-gop=1:bframes=3:b-adapt=0:scenecut=0"})
    assert len(Movie(Blob(content), MediaPolicy()).timeline.key_stamps) == 8


def test_files_joined_end_to_end():
    video = opened(movie(STEADY, "mpegts") * 2)
    assert video.end == pytest.approx(6, abs=0.05)
    assert numbers(video, [10, 85, 149]) == [10, 10, 74]


@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
@pytest.mark.parametrize("mirrored", [False, True])
def test_rotation(degrees, mirrored):
    def setup(stream):
        stream.set_display_rotation(degrees, hflip=mirrored)

    expected = np.rot90(np.asarray(quadrants()), degrees // 90)
    video = opened(movie([0], draw=lambda _: quadrants(), setup=setup))
    assert distance(frames(video, [0])[0], np.fliplr(expected) if mirrored else expected) < 6


def test_pixel_aspect():
    def setup(stream):
        stream.codec_context.sample_aspect_ratio = 2

    video = opened(movie([0], draw=lambda _: quadrants(), setup=setup))
    assert distance(frames(video, [0])[0], quadrants(192, 64)) < 6


def in_format(frames, kind, codec, pixels, **options):
    file = io.BytesIO()
    with av.open(file, "w", kind) as container:
        stream = container.add_stream(codec, 25, options, width=96, height=64, pix_fmt=pixels)
        for frame in [*frames, None]:
            container.mux(stream.encode(frame))
    return file.getvalue()


@pytest.mark.parametrize(
    ("kind", "codec", "pixels"),
    [("webm", "libvpx-vp9", "yuva420p"), ("webm", "libvpx", "yuva420p"), ("mov", "qtrle", "argb")],
)
@pytest.mark.parametrize(
    ("ink", "chosen", "behind"), [(0, None, 255), (255, None, 0), (0, (99, 99, 99), 99)]
)
def test_transparent_video(kind, codec, pixels, ink, chosen, behind):
    levels = np.full((64, 96, 4), ink, np.uint8)
    levels[..., 3], levels[:, 48:, 3] = 0, 255
    given = [av.VideoFrame.from_ndarray(levels, "rgba") for _ in range(12)]
    content = in_format(given, kind, codec, pixels, **{"g": "5", "auto-alt-ref": "0"})
    for frame in frames(open_video(Blob(content), MediaPolicy(), chosen), [0, 11]):
        assert distance(frame[:, :40], behind) < 3 and distance(frame[:, 56:], ink) < 3


@pytest.mark.parametrize(("kind", "codec"), [("avi", "rawvideo"), ("mov", "smc")])
def test_a_palette_is_not_lost_by_seeking(kind, codec):
    palette = np.full((256, 4), 255, np.uint8)
    palette[:, 1:] = drawn.GREEN
    indices = np.ones((64, 96), np.uint8)
    given = [av.VideoFrame.from_ndarray((indices, palette), "pal8") for _ in range(30)]
    assert distance(frames(opened(in_format(given, kind, codec, "pal8")), [29]), drawn.GREEN) < 1


@pytest.mark.parametrize("count", [2, 30])
@pytest.mark.parametrize(
    "before", [b"", b"--frame\r\nContent-Type: image/jpeg\r\n\r\n"], ids=["raw", "mime"]
)
def test_a_stream_of_jpegs(count, before):
    parts = [before + drawn.saved(drawn.numbered(i), "JPEG") for i in range(count)]
    video = opened((b"\r\n" if before else b"").join(parts))
    assert len(video.times) == count and numbers(video, [0, count - 1]) == [0, count - 1]


def test_a_photo_with_a_second_picture_is_one_frame():
    pair = drawn.saved(quadrants(), "MPO", save_all=True, append_images=[quadrants()])
    previewed = drawn.saved(quadrants(), "JPEG") + drawn.saved(quadrants(24, 16), "JPEG")
    assert len(opened(pair).times) == len(opened(previewed).times) == 1


def flat(y, u, v, **tags):
    """A VP9 clip of one colour, with its colour tags as H.273 numbers them."""
    planes = np.broadcast_to(np.array([y, u, v], np.uint8)[:, None, None], (3, 64, 64)).copy()
    file = io.BytesIO()
    with av.open(file, "w", "webm") as container:
        stream = container.add_stream("libvpx-vp9", 25, {"lossless": "1"}, width=64, height=64)
        stream.codec_context.pix_fmt = "yuv444p"
        for name, value in tags.items():
            setattr(stream.codec_context, name, value)
        container.mux(stream.encode(av.VideoFrame.from_ndarray(planes, "yuv444p")))
        container.mux(stream.encode())
    return frames(opened(file.getvalue()), [0])[0, 32, 32]


def test_colour_tags_are_followed():
    assert distance(flat(16, 128, 128, color_range=1), 0) < 1
    assert distance(flat(16, 128, 128, color_range=2), 16) < 1
    assert distance(flat(63, 102, 240, colorspace=1), (255, 0, 0)) < 2
    assert distance(flat(81, 90, 240, colorspace=6), (255, 0, 0)) < 2


def test_wide_colours_are_converted():
    tags = {"colorspace": 1, "color_trc": 1}
    plain, wide = (flat(120, 110, 160, color_primaries=each, **tags) for each in (1, 12))
    assert wide[0] > plain[0] + 8


def test_hdr_is_mapped_to_an_ordinary_screen():
    # PQ's reference white is 58% of the signal, which read as it stands is a mid grey.
    assert flat(143, 128, 128, colorspace=9, color_primaries=9, color_trc=16).min() > 180


@pytest.mark.parametrize("kind", ["GIF", "WEBP", "PNG", "AVIF"])
def test_animations(kind):
    first, *rest = map(drawn.numbered, range(4))
    lengths = [100, 500, 200, 200]
    video = opened(drawn.saved(first, kind, save_all=True, append_images=rest, duration=lengths))
    assert (video.times.tolist(), video.end) == ([0, 0.1, 0.6, 0.8], 1)
    assert numbers(video, [0, 2, 3]) == [0, 2, 3]


MEASURE = """
import pathlib, re, sys
from vlm.processors.media.sources import locate
from vlm.processors.media.video import MediaPolicy, open_video
video = open_video(locate(sys.argv[1], MediaPolicy()), MediaPolicy())
assert len(video.decode(video.sample(video.window(None, None), 2, 1, 32), (224, 126), 3)) == 32
print(re.search(r"VmHWM:\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads its peak memory from /proc")
def test_memory_does_not_follow_length(tmp_path):
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 256, (180, 320, 3), np.uint8))
    second = movie(np.arange(5) / 5, draw=lambda i: noise.rotate(i * 9), bf="0", crf="18")
    peaks = []
    for seconds in (60, 600):
        drawn.repeat(second, seconds, path := tmp_path / "clip.mp4")
        peaks.append(int(subprocess.check_output([sys.executable, "-c", MEASURE, path])))
    assert path.stat().st_size > 0.3 * peaks[0] * 1024  # so holding the file would show
    assert peaks[1] < 1.2 * peaks[0]


def test_limits():
    with pytest.raises(InvalidInput, match="limit of 14400 seconds"):
        opened(movie(np.arange(20) * 900, "matroska"))
    with pytest.raises(InvalidInput, match="limit of 2 seconds"):
        opened(movie(STEADY, "webm", "libvpx", muxing={"live": "1"}), max_seconds=2)
    with pytest.raises(InvalidInput, match="megapixels"):
        opened(movie(STEADY), max_pixels=1000)


@pytest.mark.parametrize(
    "script",
    [
        "ffconcat version 1.0\nfile clip.ts\n",
        "#EXTM3U\n#EXT-X-TARGETDURATION:3\n#EXTINF:3,\nclip.ts\n#EXT-X-ENDLIST\n",
    ],
)
def test_a_playlist_opens_no_other_file(script, tmp_path, monkeypatch):
    (tmp_path / "clip.ts").write_bytes(movie(STEADY, "mpegts"))
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InvalidInput, match="not a video in a known format"):
        opened(script.encode())


def test_sound_alone_is_not_a_video():
    with pytest.raises(InvalidInput, match="no video track"):
        opened(drawn.recording(drawn.tone(1)))
