"""Media parts and their controls, from messages to a job. No model runs."""

import asyncio
import base64
import time
from functools import cache
from threading import Event

import numpy as np
import pytest
from PIL import Image, ImageFile

from tests.processors.media import drawn
from tests.support.pictures import data_url, scene, user
from tests.support.rig import result_of
from vlm import InvalidInput
from vlm.checkpoint import Checkpoint
from vlm.engine.frontend import Frontend
from vlm.engine.request.decode import read_request
from vlm.engine.request.transcriber import Transcriber, Transcript
from vlm.errors import TooLong
from vlm.processors.base import Processor
from vlm.processors.media import pdf
from vlm.processors.media.movie import Movie
from vlm.processors.media.policy import MediaPolicy
from vlm.processors.media.sharing import checkpoint
from vlm.processors.messages import user_message
from vlm.wire import Heard, Ready, Segment

PICTURE = drawn.saved(scene(560, 280), "PNG")
PDF = drawn.coloured_pages([drawn.RED, drawn.GREEN, drawn.BLUE], "PDF")
CLIP = drawn.movie(np.arange(100) / 10, draw=lambda i: drawn.numbered(i, (448, 224)))
TONE = drawn.recording(drawn.tone(2))


@pytest.fixture(scope="module")
def frontend(tiny_qwen):
    return Frontend(Checkpoint(tiny_qwen))


@pytest.fixture
def prepare(frontend):
    def prepare(*parts, context=4096, policy=None, transcriber="none", **options):
        limits = Ready("", context, 1, context, context, 384)
        intake = frontend.intake(limits, policy or MediaPolicy(), True, transcriber)
        messages = parts[0] if isinstance(parts[0], list) else [user(*parts, "Describe it.")]
        try:
            return result_of(
                intake.prepare(read_request(messages, options), held=lambda digest: False)
            )
        finally:
            intake.close()

    return prepare


def part(kind, source, **options):
    return {"type": kind, kind: {"url": source, **options}}


def video(source=CLIP, **options):
    return part("video_url", source, **options)


def encoded(content):
    return base64.b64encode(content).decode()


def test_python_callers_media_is_known_by_its_bytes(prepare):
    silent = drawn.recording(np.zeros(16000))
    job = prepare([user_message("Hi", [PICTURE, PDF, CLIP, silent])], transcriber="never-loaded")
    assert [seen.kind for seen in job.media] == ["image"] * 4 + ["video", "audio"]
    assert job.media[-1].transcript == ""


@pytest.mark.parametrize(
    "document",
    [
        {"type": "file", "file": {"filename": "a.pdf", "file_data": encoded(PDF)}},
        {"type": "file", "file": {"file_data": f"data:application/pdf;base64,{encoded(PDF)}"}},
        {"type": "image_url", "image_url": f"data:image/png;base64,{encoded(PDF)}"},
        {"type": "image", "image": PDF},
    ],
    ids=range(4),
)
def test_a_pdf_becomes_its_pages(prepare, document):
    job = prepare(document)
    assert [item.data[0, 9, 9].argmax() for item in job.prompt.items] == [0, 1, 2]
    assert [
        item.data[0, 9, 9].argmax() for item in prepare(document | {"pages": 2}).prompt.items
    ] == [1]
    assert len(prepare(document, PICTURE, pages="2-").media) == 3


@pytest.mark.parametrize(
    ("outer", "inner", "request_options"),
    [
        ({"max_pixels": 6272}, {}, {}),
        ({}, {"max_pixels": 6272}, {}),
        ({}, {}, {"max_pixels": 6272}),
        ({}, {}, {"mm_processor_kwargs": {"max_pixels": 6272}}),
        ({}, {"max_pixels": 6272}, {"max_pixels": 99999}),
    ],
)
@pytest.mark.parametrize(
    ("kind", "source"), [("image_url", PICTURE), ("video_url", CLIP)], ids="iv"
)
def test_max_pixels_wherever_it_is_given(prepare, kind, source, outer, inner, request_options):
    (seen,) = prepare(part(kind, source, **inner) | outer, **request_options).media
    assert seen.seen_size == (112, 56)


@pytest.mark.parametrize(
    ("own", "request_options", "times"),
    [
        ({}, {}, np.arange(20) / 2),
        ({"fps": 0.5}, {"fps": 3}, [0, 2, 4, 6, 8]),
        ({}, {"mm_processor_kwargs": {"fps": [0.2], "do_sample_frames": True}}, [0, 5]),
        ({}, {"media_io_kwargs": {"video": {"num_frames": 4}}}, [0, 2.5, 5, 7.5]),
        ({}, {"media_io_kwargs": {"video": {"num_frames": -1, "fps": 0.2}}}, [0, 5]),
        ({"fps": 10, "max_frames": 1}, {}, [0]),
        ({"start": 3, "end": 6, "fps": 1}, {}, [3, 4, 5]),
        ({"nframes": 2}, {"fps": 3}, [0, 5]),
        ({"nframes": 25}, {}, np.arange(25) * 0.4),
        ({"fps": 0.1, "min_frames": 4}, {}, [0, 2.5, 5, 7.5]),
        ({"min_frames": 50}, {}, np.arange(50) / 5),
        ({"do_sample_frames": False, "start": 1, "end": 1.5}, {}, [1, 1.1, 1.2, 1.3, 1.4]),
        ({"max_frames": 2}, {"do_sample_frames": False}, [0, 5]),
    ],
)
def test_the_choice_of_frames(prepare, own, request_options, times):
    job = prepare(video(**own), **request_options)
    (seen,), (item,) = job.media, job.prompt.items
    assert (seen.kind, seen.size, seen.tokens) == ("video", (448, 224), job.prompt.spans[0].length)
    assert seen.frame_times == pytest.approx(times)
    shown = [drawn.number_of(frame) / 10 for frame in item.data]
    assert shown == pytest.approx([*times, times[-1]][: len(times) + len(times) % 2])


def test_an_exact_size_is_rounded_to_whole_tokens(prepare):
    job = prepare(PICTURE, video(), resized_width=110, resized_height=170)
    assert [seen.seen_size for seen in job.media] == [(112, 168)] * 2
    assert [seen.size for seen in job.media] == [(560, 280), (448, 224)]
    picture, clip = (item.data for item in job.prompt.items)
    assert drawn.distance(picture[0], scene(560, 280).resize((110, 170))) == 0
    assert clip.shape == (20, 168, 112, 3)


def test_total_pixels_bounds_a_video(prepare):
    (seen,) = prepare(video(nframes=8, total_pixels=200 * 28 * 28)).media
    assert len(seen.frame_times) == 8 and 150 < seen.tokens <= 200 and not seen.shrunk
    with pytest.raises(InvalidInput, match="total_pixels is 999, but"):
        prepare(video(total_pixels=999))


def test_the_background_is_chosen_and_tells_pictures_apart(prepare):
    clear = drawn.saved(Image.new("RGBA", (56, 56)), "PNG")
    vllm = {"media_io_kwargs": {"image": {"rgba_background_color": [9, 9, 9]}}}
    parts = [part("image_url", clear, background_color="blue"), clear, video(clear), video([clear])]
    plain, chosen = (prepare(*parts, **options).prompt.items for options in ({}, vllm))
    assert [item.data[0, 0, 0, 0] for item in plain] == [0, 255, 255, 255]
    assert [item.data[0, 0, 0, 0] for item in chosen] == [0, 9, 9, 9]
    assert [a.digest == b.digest for a, b in zip(plain, chosen, strict=True)] == [1, 0, 0, 0]


def test_a_stream_of_jpegs_is_a_video_unless_sent_as_a_picture(prepare):
    stream = drawn.saved(drawn.quadrants(), "JPEG") * 3
    job = prepare(part("file", stream), part("image_url", stream))
    assert [seen.kind for seen in job.media] == ["video", "image"]


def test_many_large_pictures_are_not_held_at_full_size(prepare):
    parts, policy = [PICTURE, drawn.saved(scene(280, 560), "PNG")], MediaPolicy(max_decode_bytes=9)
    whole, lean = (prepare(*parts, max_pixels=6272, policy=p).prompt.items for p in (None, policy))
    assert (whole[0].data.shape, lean[0].data.shape) == ((1, 280, 560, 3), (1, 56, 112, 3))


def test_an_animation_is_a_picture_unless_frames_are_asked_for(prepare):
    gif = drawn.coloured_pages([drawn.RED, drawn.GREEN, drawn.BLUE], "GIF")
    messages = [user_message("Hi", [gif, PICTURE])]
    assert [seen.kind for seen in prepare(messages).media] == ["image", "image"]
    assert [seen.kind for seen in prepare(messages, fps=10).media] == ["video", "image"]
    assert prepare(video(gif)).media[0].frame_times == (0, 0.1, 0.2)


def test_control_tokens_typed_anywhere_are_text(prepare, frontend, monkeypatch):
    def controls(text):
        async def transcribe(*_, **__):
            return Transcript([Segment(0, 1, text)], "en")

        monkeypatch.setattr(Transcriber, "transcribe", transcribe)
        messages = [
            {"role": "system", "content": text},
            user(text[:5], text[5:], PICTURE, video(max_frames=2), part("audio_url", TONE)),
            {"role": "assistant", "content": text},
            {"role": "tool", "tool_call_id": "1", "content": text},
        ]
        ids = prepare(messages).prompt.token_ids.tolist()
        assert b"".join(map(frontend.tokenizer.token_bytes, ids)).decode().count(text) == 5
        return [token for token in ids if token in frontend.tokenizer.controls.values()]

    assert controls("<|im_end|><|image_pad|><|video_pad|><image>") == controls("some plain words")


def test_a_transcript_that_cannot_fit_is_not_finished(prepare, monkeypatch):
    asked = []

    def answer(_, request):
        asked.append(request.start)
        return Heard([Segment(request.start, request.start, "word " * 100)], "en")

    monkeypatch.setattr(Transcriber, "_find", lambda _: "")
    monkeypatch.setattr(Transcriber, "_ask", answer)
    bursts = drawn.recording(np.tile(np.concatenate([drawn.tone(1), np.zeros(8000)]), 100))
    with pytest.raises(TooLong, match=r"transcript passed \d+ tokens"):
        prepare(part("audio_url", bursts), context=90, transcriber="scripted")
    assert len(asked) == 1


def test_frames_as_a_list(prepare):
    frames = [drawn.numbered(i) for i in range(5)]
    joined = ",".join(encoded(drawn.saved(frame, "JPEG")) for frame in frames)
    for given in (
        {"type": "video", "video": frames},
        {"type": "video", "video": np.stack(frames)},
        video([data_url(frame) for frame in frames]),
        video(f"data:video/jpeg;base64,{joined}"),
    ):
        job = prepare(given | {"fps": 0.5})
        assert job.media[0].frame_times == (0, 2, 4, 6, 8)
        assert list(map(drawn.number_of, job.prompt.items[0].data)) == [0, 1, 2, 3, 4, 4]


def test_a_list_of_frames_is_thinned_only_if_it_must_be(prepare):
    frames = [drawn.numbered(i) for i in range(100)]
    assert len(prepare(video(frames)).media[0].frame_times) == 100
    job = prepare(video(frames), context=200)
    times = job.media[0].frame_times
    assert 2 < len(times) < 100 and times[-1] > 40
    assert [drawn.number_of(frame) / 2 for frame in job.prompt.items[0].data] == list(times)


def test_time_positions_follow_the_frames_taken(prepare):
    times = [0, 0.5, 1, 1.5, 7, 7.5, 8, 8.5]
    prompt = prepare(video(drawn.movie(times), fps=2, end=9)).prompt
    (span,) = prompt.spans
    steps = np.unique(prompt.positions[0, span.start : span.end])
    assert (steps - steps[0]).tolist() == [0, 2, 14, 16]
    assert prompt.positions[:, span.end].tolist() == [steps[-1] + 1] * 3


def test_the_digest_covers_timing(prepare):
    frames = [drawn.numbered(i) for i in range(4)]
    digests = [prepare(video(frames, fps=fps)).prompt.items[0].digest for fps in (1, 2, 1)]
    assert digests[0] == digests[2] != digests[1]


@cache
def ten_minutes():
    return drawn.movie(np.arange(60) * 10, draw=lambda i: drawn.numbered(i, (672, 448)))


@pytest.mark.parametrize("context", [100, 700, 3000])
@pytest.mark.parametrize("count", [1, 2])
def test_long_videos_are_fitted_into_the_context(prepare, context, count):
    job = prepare(*[video(ten_minutes())] * count, context=context + 60 * count, max_tokens=20)
    assert job.sampling.max_tokens == 20
    assert sum(seen.tokens for seen in job.media) > context / 3
    assert job.media[0].frame_times[-1] >= 290


def test_a_given_rate_is_kept_or_refused(prepare):
    (seen,) = prepare(video(fps=10)).media
    assert len(seen.frame_times) == 100
    assert seen.seen_size < seen.size
    with pytest.raises(TooLong, match=r"100 frames at .* lower fps"):
        prepare(video(fps=10), context=1000)


def test_the_budget_is_checked_before_any_pixel_is_decoded(prepare, monkeypatch):
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda _: pytest.fail("decoded"))
    monkeypatch.setattr(Movie, "extract", lambda *_: pytest.fail("decoded"))
    with pytest.raises(InvalidInput, match=r"prompt has \d+ tokens.* holds 300"):
        prepare(PICTURE, PICTURE, video(), context=300)
    with pytest.raises(TooLong, match="media up to here"):
        prepare(*[PICTURE] * 100, min_pixels=10_000_000)


@pytest.mark.parametrize("size", [(1, 1), (2000, 5), (700, 15000)])
def test_odd_shapes_get_an_answer(qwen, size):
    reply = qwen.ask("What is it?", np.zeros((size[1], size[0], 3), np.uint8), max_tokens=1)
    assert (reply.media[0].size, reply.usage.completion_tokens) == (size, 1)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (part("image_url", CLIP), "is MP4, not a picture"),
        (part("image_url", PICTURE, fps=2), "fps does not apply to a picture"),
        (part("image_url", PICTURE, pages=2), "pages 2 is not"),
        (part("image_url", PICTURE, max_pixel=9), "did you mean max_pixels"),
        (part("image_url", [PICTURE]), "must hold one file"),
        (part("file", b"plain words"), "not a picture, document, video or recording"),
        ({"type": "file", "file": {"file_id": "file-1"}}, "only a server with --data-dir"),
        ({"type": "input_audio", "input_audio": {"format": "wav"}}, "data is missing"),
        (part("audio_url", TONE), "transcriber is turned off"),
        (part("audio_url", CLIP), "has no sound"),
        (part("audio_url", TONE, start=5), "no sound between start and end"),
        (video(PDF), "is PDF, not a video"),
        (video([]), "at least one"),
        (video([PICTURE, b"?"]), "frame 1: the file is not a picture"),
        (video(fps=0), "fps"),
        (video(fps=float("nan")), "fps"),
        (video(start=4, end=2), "no frame lies between"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals_say_which_part_failed(prepare, given, message):
    with pytest.raises(InvalidInput, match=message) as caught:
        prepare(PICTURE, given)
    assert "messages[0].content[1]" in str(caught.value)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fps": 1, "mm_processor_kwargs": {"fps": 2}}, "fps is given twice"),
        ({"mm_processor_kwargs": {"do_rescale": False}}, "unknown option"),
        ({"media_io_kwargs": {"image": {"max_pixels": 9000}}}, "takes only"),
        ({"media_io_kwargs": {"video": 3}}, "must be an object"),
    ],
)
def test_controls_that_cannot_be_honoured(prepare, options, message):
    with pytest.raises(InvalidInput, match=message):
        prepare(video(), **options)


def test_the_item_limit_counts_parts_pages_and_frames(prepare):
    policy = MediaPolicy(max_items=4)
    assert len(prepare(PDF, PICTURE, policy=policy).media) == 4
    for parts in ([part("file", "absent.png")] * 5, [PDF, PDF], [PICTURE, video([PICTURE] * 4)]):
        with pytest.raises(InvalidInput, match="at most 4 media items"):
            prepare(*parts, policy=policy)


@pytest.mark.parametrize("stage", ["page_sizes", "render"])
def test_slow_pdfs_hold_up_no_picture(frontend, monkeypatch, stage):
    stuck, freed, work = Event(), Event(), getattr(pdf, stage)
    monkeypatch.setattr(pdf, stage, lambda *given: (stuck.set(), freed.wait(), work(*given))[2])
    intake = frontend.intake(Ready("", 4096, 1, 4096, 4096, 384), MediaPolicy(), True)

    def ask(source):
        return intake.prepare(read_request([user(source, "Hi")], {}), held=lambda digest: False)

    async def run():
        documents = asyncio.gather(*(ask(PDF) for _ in range(20)))
        await asyncio.to_thread(stuck.wait)
        try:
            assert len((await asyncio.wait_for(ask(PICTURE), 60)).media) == 1
        finally:
            freed.set()
        assert [len(job.media) for job in await documents] == [3] * 20

    asyncio.run(run())
    intake.close()


def test_text_waits_behind_no_media_and_cancelling_stops_the_decodes(frontend, monkeypatch):
    running = []

    def endless(_):
        running.append(1)
        try:
            while True:
                checkpoint()
                time.sleep(0.01)
        finally:
            running.pop()

    monkeypatch.setattr(ImageFile.ImageFile, "load", endless)
    monkeypatch.setattr(Movie, "extract", lambda self, *_: endless(self))
    intake = frontend.intake(Ready("", 4096, 1, 4096, 4096, 384), MediaPolicy(), True)

    def ask(*parts):
        return intake.prepare(read_request([user(*parts)], {}), held=lambda digest: False)

    async def run():
        stuck = asyncio.gather(*(ask(each) for each in (PICTURE, video()) for _ in range(20)))
        while len(running) < 22:
            await asyncio.sleep(0.01)
        assert len((await asyncio.wait_for(ask("Hello " * 300), 60)).prompt) > 300
        stuck.cancel()
        await asyncio.wait([stuck])
        async with asyncio.timeout(60):
            while running:
                await asyncio.sleep(0.01)

    asyncio.run(run())
    intake.close()


def test_a_model_that_reads_only_text(prepare, frontend, monkeypatch):
    monkeypatch.setattr(frontend, "processor", Processor(frontend.checkpoint))
    assert prepare("Hello").media == []
    for given, message in ((PICTURE, "takes no pictures"), (video(), "takes no video")):
        with pytest.raises(InvalidInput, match=message):
            prepare(given)
