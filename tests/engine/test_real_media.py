"""Real files, through the public interface, to real weights."""

import base64

import pytest
from PIL import Image

from tests.processors.media import drawn
from tests.support.pictures import user
from tests.support.rig import Rig
from vlm.processors.media.blob import Blob
from vlm.processors.media.policy import MediaPolicy
from vlm.processors.media.sound import open_sound

pytestmark = pytest.mark.weights


def test_turned_and_mirrored_photos_are_read_upright(smol, shared):
    """Each costs seconds, and test_real_files.py shows that all eight give the same pixels."""
    for tag in (5, 6):
        photo = shared / f"media/exif/Landscape_{tag}.jpg"
        reply = smol.ask("What word is written at the top edge?", photo, max_tokens=6)
        assert reply.media[0].size == (1800, 1200)
        assert "top" in reply.text.lower()


def test_a_pdf(smol, shared):
    reply = smol.ask(
        "What kind of document is this?", shared / "media/documents/invoice.pdf", max_tokens=16
    )
    assert "invoice" in reply.text.lower()


def test_a_video(smol, shared):
    clip = shared / "media/video/bunny.webm"
    reply = smol.ask("Describe this video.", clip, max_frames=2, max_tokens=16)
    assert "rabbit" in reply.text or "bunny" in reply.text
    assert reply.media[0].frame_times == (0, 0.5)


def test_a_recording_and_a_soundtrack(smol, shared):
    content = (shared / "media/audio/austen_0880.wav").read_bytes()
    audio = {"data": base64.b64encode(content).decode(), "format": "wav"}
    asked = [user({"type": "input_audio", "input_audio": audio}, "Who is described?")]
    reply = smol.chat(asked, max_tokens=16)
    assert "young man" in reply.media[0].transcript
    assert "young man" in reply.text.lower()

    clip = drawn.movie([0, 1, 2], sound=open_sound(Blob(content), MediaPolicy()).decode())
    options = {"max_tokens": 1, "max_frames": 1}
    heard = smol.ask("What is said?", clip, use_audio_in_video=True, **options)
    plain = smol.ask("What is said?", clip, **options)
    assert "young man" in heard.media[0].transcript
    assert plain.media[0].transcript is None
    assert heard.usage.prompt_tokens > plain.usage.prompt_tokens + 10


def test_odd_shapes_and_typed_placeholders(tiny_smol):
    rig, sizes = Rig(tiny_smol), [(1, 1), (2000, 5), (700, 15000)]
    pictures = [Image.new("RGB", size, "red") for size in sizes]
    job = rig.prepare([user(*pictures, "<image><video><end_of_utterance>")], max_tokens=1)
    assert [seen.size for seen in job.media] == sizes
    assert [seen.tokens // 81 for seen in job.media] == [5, 3, 3]
    assert len(rig.run(job)[0].tokens) == 1
