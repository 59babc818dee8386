"""Photographs that the GPU decodes. On a CPU, Pillow stands in for nvJPEG."""

import io
import logging
from queue import SimpleQueue
from threading import Thread

import numpy as np
import pytest
import torch
from msgspec.structs import replace as changed
from PIL import Image, ImageCms

from tests.processors.media.drawn import distance, saved
from tests.support.pictures import page, scene
from vlm import VLM, InvalidInput
from vlm.backends import Backend, open_backend
from vlm.backends.photos import photo_decoder, shrink
from vlm.engine.transport.photos import Photos
from vlm.processors import base
from vlm.processors.media.baseline import bare
from vlm.processors.media.pictures import open_pictures
from vlm.processors.media.policy import MediaPolicy
from vlm.runtime.photos import answer


def with_pillow(photo):
    planes = torch.tensor(np.asarray(Image.open(io.BytesIO(photo.file)))).permute(2, 0, 1)
    return shrink(Backend(torch.device("cpu"), torch.float32), planes, photo).numpy()


class Worker:
    """Both ends of the link, around a decoder."""

    def __init__(self, decode):
        self.answers, sent = [], SimpleQueue()
        self.photos = Photos(sent.put)
        Thread(target=answer, args=(decode, sent.get, self._deliver), daemon=True).start()

    def _deliver(self, pixels):
        self.answers.append(pixels.pixels is not None)
        self.photos.deliver(pixels)

    def both_ways(self, content, size):
        """The picture at `size`, decoded by the worker and by the host."""
        host = open_pictures(content, MediaPolicy())[0]
        ours = base.Picture(**vars(host) | {"gpu_decoder": self.photos.decode})
        frames = (Image.fromarray(base.still_frames(each, size)[0]) for each in (ours, host))
        return [each.resize(size, Image.Resampling.BICUBIC) for each in frames]


@pytest.fixture
def small_photos(monkeypatch):
    monkeypatch.setattr(base, "_GPU_JPEG", range(10**4, 10**6))
    monkeypatch.setattr(base, "_LARGE_JPEG", 10**4)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_photo_comes_back_as_it_is_displayed(small_photos, orientation):
    exif, worker = Image.Exif(), Worker(with_pillow)
    exif[274] = orientation
    content = saved(scene(320, 240), "JPEG", exif=exif, subsampling=0) + b"a motion photo's video"
    size = (60, 80) if orientation >= 5 else (80, 60)
    assert distance(*worker.both_ways(content, size)) < 1.5
    assert worker.answers == [True]


def test_its_colour_profile_is_followed(small_photos):
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"----").replace(b"bXYZ", b"rXYZ").replace(b"----", b"bXYZ")
    worker, plain = Worker(with_pillow), saved(scene(320, 240), "JPEG")
    ours, host = worker.both_ways(
        saved(scene(320, 240), "JPEG", icc_profile=swapped, subsampling=0), (80, 60)
    )
    assert distance(ours, host) < 1.5
    assert distance(ours, worker.both_ways(plain, (80, 60))[0]) > 5
    assert worker.answers == [True, True]


def test_only_plain_and_whole_files_are_sent():
    image = scene(160, 120)
    plain = saved(image, "JPEG", comment=b"a note", restart_marker_rows=1)
    assert b"a note" not in bare(plain)
    assert distance(Image.open(io.BytesIO(bare(plain))), Image.open(io.BytesIO(plain))) == 0
    table = plain.index(b"\xff\xc4") + 5
    odd = {
        "progressive": saved(image, "JPEG", progressive=True),
        "grey": saved(image.convert("L"), "JPEG"),
        "CMYK": saved(image.convert("CMYK"), "JPEG"),
        "RGB": saved(image, "JPEG", keep_rgb=True),
        "cut in its scan": plain[:-40],
        "cut in its header": plain[:100],
        "a lost restart": plain.replace(b"\xff\xd1", b""),
        "a stray marker": plain[:-40] + b"\xff\xc4" + plain[-40:],
        "an impossible table": plain[:table] + b"\x03\x00\x03" + plain[table + 3 :],
    }
    assert [name for name, content in odd.items() if bare(content)] == []


def test_the_host_takes_over_from_a_decoder_that_fails_or_has_gone(small_photos, caplog):
    worker = Worker(lambda photo: with_pillow(changed(photo, file=photo.file[:50])))
    content = saved(scene(320, 240), "JPEG")
    with caplog.at_level(logging.WARNING, "vlm"):
        assert distance(*worker.both_ways(content, (80, 60))) == 0
    assert worker.answers == [False] and "so the CPU does" in caplog.text

    sent, results = SimpleQueue(), SimpleQueue()
    photos = Photos(sent.put)
    Thread(target=lambda: results.put(photos.decode(content, 1, 1, (8, 6))), daemon=True).start()
    sent.get(timeout=30)
    photos.close()
    assert results.get(timeout=30) is None and photos.decode(content, 1, 1, (8, 6)) is None


def test_a_picture_that_hardly_shrinks_stays_on_the_host(small_photos):
    worker = Worker(with_pillow)
    worker.both_ways(saved(scene(320, 240), "JPEG"), (308, 224))
    assert worker.answers == []


@pytest.fixture
def decoder():
    if not (decode := photo_decoder(open_backend(torch.device("cuda"), "auto", 0))):
        pytest.skip("needs a card with a JPEG engine, and torchcodec")
    return decode


@pytest.mark.gpu
@pytest.mark.parametrize("draw", [scene, page])
def test_nvjpeg_moves_pixels_by_little(decoder, draw):
    worker = Worker(decoder)
    for subsampling in range(3):
        content = saved(draw(4032, 3024), "JPEG", quality=90, subsampling=subsampling)
        assert distance(*worker.both_ways(content, (1148, 840))) < 1
    assert worker.answers == [True] * 3


@pytest.mark.gpu
def test_a_cut_photo_is_refused_as_on_the_host(decoder, tiny_qwen):
    content, options = saved(scene(4032, 3024), "JPEG"), {"max_tokens": 2, "max_pixels": 200_000}
    with VLM(tiny_qwen, max_memory="12GB", max_model_len=4096) as model:
        for share in (0.1, 0.5, 0.95):
            cut = content[: int(share * len(content))].rstrip(b"\xff") + b"\xff\xd9"
            assert model.ask("Look.", content + b"%f" % share, **options).token_ids
            with pytest.raises(InvalidInput, match="damaged or cut short"):
                model.ask("Look.", cut, **options)
