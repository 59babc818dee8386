"""Photographs that the GPU decodes. On a CPU, Pillow stands in for nvJPEG."""

import io
import itertools
import logging
import random
from queue import SimpleQueue
from threading import Thread

import numpy as np
import pytest
import torch
from PIL import Image, ImageCms

from tests.processors.media.drawn import distance, saved
from tests.support.pictures import page, scene
from vlm import VLM, InvalidInput
from vlm.backends import Backend, open_backend
from vlm.backends.photos import PhotoDecoder, photo_decoder
from vlm.engine.transport.photos import Photos
from vlm.processors import base
from vlm.processors.media.baseline import bare
from vlm.processors.media.pictures import open_pictures
from vlm.processors.media.policy import MediaPolicy
from vlm.runtime.photos import answer
from vlm.wire import Photo

CPU = Backend(torch.device("cpu"), torch.float32)
SIZES = (4032, 3024), (3000, 2000), (2000, 3000)


def cut(content, share):
    """The start of a file, closed as if it were whole."""
    return content[: int(share * len(content))].rstrip(b"\xff") + b"\xff\xd9"


def photo(content, size=(80, 60)):
    return Photo(0, np.frombuffer(bytearray(bare(content)), np.uint8), 1, 1, size)


class Engine:
    """As a card's JPEG engine does, it keeps the last picture where a file's data runs out."""

    def __init__(self):
        self.buffers = {}

    def __call__(self, files):
        return [self._decode(place, bytes(file.numpy())) for place, file in enumerate(files)]

    def _decode(self, place, file):
        pixels = torch.tensor(np.asarray(Image.open(io.BytesIO(file)))).permute(2, 0, 1)
        if (pixels != 128).any() and place in self.buffers:
            old = self.buffers[place]
            pixels = torch.where((pixels == 128).all(0), old, pixels)
        self.buffers[place] = pixels
        return pixels


class Worker:
    """Both ends of the link, around a decoder."""

    def __init__(self, decoder=None):
        self.answers, sent = [], SimpleQueue()
        self.photos, decoder = Photos(sent.put), decoder or PhotoDecoder(CPU, Engine())
        Thread(target=answer, args=(decoder, sent, self._deliver), daemon=True).start()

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
    exif, worker = Image.Exif(), Worker()
    exif[274] = orientation
    content = saved(scene(320, 240), "JPEG", exif=exif, subsampling=0) + b"a motion photo's video"
    size = (60, 80) if orientation >= 5 else (80, 60)
    assert distance(*worker.both_ways(content, size)) < 1.5
    assert worker.answers == [True]


def test_its_colour_profile_is_followed(small_photos):
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"----").replace(b"bXYZ", b"rXYZ").replace(b"----", b"bXYZ")
    worker, plain = Worker(), saved(scene(320, 240), "JPEG")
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
    worker = Worker(PhotoDecoder(CPU, lambda files: Engine()([file[:50] for file in files])))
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


def test_a_decoder_that_hangs_is_given_up(monkeypatch):
    monkeypatch.setattr("vlm.engine.transport.photos._PATIENCE", 0.01)
    photos = Photos((sent := []).append)
    assert [photos.decode(b"file", 1, 1, (8, 6)) for _ in range(2)] == [None, None]
    assert len(sent) == 1


@pytest.mark.parametrize("subsampling", range(3))
def test_a_cut_file_never_shows_the_photo_before_it(subsampling):
    decoder = PhotoDecoder(CPU, Engine())
    whole, other = (saved(scene(333, 251, i), "JPEG", subsampling=subsampling) for i in range(2))
    assert all(each is not None for each in decoder([photo(whole), photo(other)]))
    first, second = decoder([photo(other), photo(cut(whole, 0.5))])
    assert first is not None and second is None


@pytest.mark.parametrize("size", [(308, 224), (56, 224), (448, 28)])
def test_a_picture_that_hardly_shrinks_on_either_side_stays_on_the_host(small_photos, size):
    worker = Worker()
    worker.both_ways(saved(scene(320, 240), "JPEG"), size)
    assert worker.answers == []


@pytest.fixture
def decoder():
    if not (decode := photo_decoder(open_backend(torch.device("cuda"), "auto", 0))):
        pytest.skip("needs a card with a JPEG engine, and torchcodec")
    return decode


@pytest.mark.gpu
def test_nvjpeg_moves_pixels_by_little(decoder):
    """Beside a full decode by libjpeg, as the models' own processors make."""
    size, smooth = (1148, 840), scene(1008, 756).resize((4032, 3024))
    for image, subsampling in itertools.product((smooth, page(4032, 3024)), range(3)):
        content = saved(image, "JPEG", quality=90, subsampling=subsampling)
        wanted = Image.open(io.BytesIO(content)).resize(size, Image.Resampling.BICUBIC)
        assert distance(decoder([photo(content, size)])[0], wanted) < 1


@pytest.mark.gpu
def test_nvjpeg_never_shows_the_photo_before(decoder):
    """The earlier ones are red, and the damaged ones have no colour."""
    print_, chance = page(3000, 2000), random.Random(0)
    red = [photo(saved(Image.new("RGB", size, "red"), "JPEG")) for size in SIZES]
    for subsampling, rows in itertools.product(range(3), (0, 1)):
        content = saved(print_, "JPEG", subsampling=subsampling, restart_marker_rows=rows)
        at = content.index(b"\xff\xd3") - 600 if rows else len(content) // 2
        holed = content[:at].rstrip(b"\xff") + content[at + 600 :]
        for count in (1, 2, 3):
            decoder(chance.choices(red, k=chance.randint(1, 3)))
            decoder.wipe(chance.choices(red))
            files = [cut(content, chance.uniform(0.1, 0.95)), holed, content][:count]
            first, *others = decoder([photo(each, (750, 500)) for each in files])
            assert first is None and (count < 3 or others[1] is not None)
            for pixels in (each.astype(int) for each in others if each is not None):
                assert ((pixels[..., 0] > 230) & (pixels[..., 1:].max(-1) < 25)).mean() < 1e-4


@pytest.mark.gpu
def test_a_cut_photo_is_refused_as_on_the_host(decoder, tiny_qwen):
    content, options = saved(scene(4032, 3024), "JPEG"), {"max_tokens": 2, "max_pixels": 200_000}
    with VLM(tiny_qwen, max_memory="6GB", max_model_len=4096, max_running=1) as model:
        assert model.ask("Look.", content, **options).token_ids
        with pytest.raises(InvalidInput, match="damaged or cut short"):
            model.ask("Look.", cut(content, 0.5), **options)
