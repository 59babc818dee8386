"""Pictures and pages. Opening one reads its header; the pixels are decoded when asked for."""

import hashlib
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from threading import Lock

import numpy as np
from PIL import Image, ImageFile

from vlm.processors.media import baseline, drawers, drawing, formats, jpeg, pdf, tiff
from vlm.processors.media.blob import Blob
from vlm.processors.media.colour import Colour, is_srgb, parse_colour, to_srgb
from vlm.processors.media.display import Size, displayed, displayed_size, orientation
from vlm.processors.media.errors import decoding
from vlm.processors.media.jxl import open_jxl
from vlm.processors.media.pages import Pages, select
from vlm.processors.media.policy import MediaPolicy
from vlm.processors.media.readers import Stored, describe, open_file, pixel_limit
from vlm.processors.media.sharing import reserve
from vlm.processors.media.sources import Source, locate

LARGE = (
    32_000_000  # pixels. A larger picture is resized a band at a time, and is never copied whole
)
_COPIES = 10  # bytes a pixel, for an RGB picture and the array that is made of it
# A caller's image may be in several requests, and read its file only when first used.
_LOADING = [Lock() for _ in range(31)]

# Takes the fields of a `wire.Photo`, and gives its pixels. None leaves the file to the host.
GpuDecoder = Callable[[bytes, int, int, Size], np.ndarray | None]


@dataclass(frozen=True)
class Picture:
    """A picture or page whose size is known. It can be decoded any number of times."""

    size: Size  # as displayed
    digest: bytes  # covers the content, the page and the background
    decode: Callable[[], Image.Image]  # upright, flattened, 8-bit sRGB
    peak: int = 0  # about the most bytes that decoding takes
    # Shortcuts that some formats have, each to the pixels of `decode`:
    jpeg: Callable[[int], np.ndarray] | None = None  # with each side divided by 1, 2, 4 or 8
    drawn: Callable[[], np.ndarray] | None = None  # from another process, which may be slow
    scaled: Callable[[Size, Image.Resampling], Image.Image] | None = None  # in little memory
    # With each side divided as for `jpeg`, and then resized. None if the GPU would not take it
    on_gpu: Callable[[GpuDecoder, int, Size], np.ndarray | None] | None = None
    gpu_decoder: GpuDecoder | None = None  # the engine fills this in

    def array(self) -> np.ndarray:
        """Decodes it as uint8 [height, width, 3]."""
        if self.jpeg:
            return self.jpeg(1)
        return self.drawn() if self.drawn else np.asarray(self.decode())

    def resized(self, size: Size, resample: Image.Resampling) -> Image.Image:
        """As `decode().resize(size, resample)`, which for a huge picture takes far more memory."""
        if self.scaled and math.prod(self.size) > LARGE:
            return self.scaled(size, resample)
        return self.decode().resize(size, resample)


def load_image(source: Source, background_color: str | Colour | None = None) -> Image.Image:
    """Returns the RGB picture that a person sees: upright, flattened, 8-bit sRGB.

    `source` is a path, a URL, a data URL, bytes, a PIL image or an HWC uint8 array. A document
    gives its first page, and an animation its first frame. Transparency is laid on
    `background_color`: by default white, or black where white would hide it all.
    Raises `InvalidInput`.
    """
    policy, background = MediaPolicy(), parse_colour(background_color)
    return open_pictures(locate(source, policy), policy, 1, background)[0].decode()


def open_pictures(
    content: bytes | Blob | Image.Image,
    policy: MediaPolicy,
    pages: Pages | None = None,
    background: Colour | None = None,
) -> list[Picture]:
    """Returns one picture for each of a file's `pages`, which by default are all of them."""
    if isinstance(content, Image.Image):
        return [_from_memory(content, policy, background)] * len(select(pages, 1, policy))
    blob = Blob(content) if isinstance(content, bytes) else content
    kind = formats.sniff(blob.head)
    if kind is None or kind not in formats.PICTURES:
        wanted = f"a picture or document in a known format ({', '.join(formats.PICTURES)})"
        raise formats.wrong_format(blob.head, wanted)
    if kind == "PDF":
        return _pdf_pages(blob, policy, pages)
    if kind == "SVG":  # drawn now, since only that tells the size of some
        reserve(drawers.PROCESS_BYTES)
        kind, blob = "PNG", Blob(drawers.run(drawing.draw_svg, blob, "the SVG"))
    content = blob.read()
    digest = hashlib.sha256(content).digest() + bytes(background or b"")
    with decoding(f"{kind} file"):
        if kind == "JPEG":
            return [_photo(content, digest, policy)] * len(select(pages, 1, policy))
        if kind == "TIFF":
            found = tiff.open_pages(content, policy)
        elif kind == "JPEG XL":
            found = [open_jxl(content)]
        else:
            found = [describe(open_file(content, kind, policy), content, kind, policy)]
    chosen = [found[index] for index in select(pages, len(found), policy)]
    return [_picture(stored, kind, digest, policy, background) for stored in chosen]


def is_animated(blob: Blob, kind: str | None, policy: MediaPolicy) -> bool:
    """Whether a file in a picture's format has several frames."""
    if kind not in formats.ANIMATIONS:
        return False
    with decoding(f"{kind} file"):
        return bool(getattr(open_file(blob.read(), kind, policy), "is_animated", False))


def _picture(
    stored: Stored, kind: str, digest: bytes, policy: MediaPolicy, background: Colour | None = None
) -> Picture:
    policy.check_size(stored.size)
    whole = stored.peak + _COPIES * math.prod(stored.size)

    def scaled(size: Size, resample: Image.Resampling = Image.Resampling.BICUBIC) -> Image.Image:
        between = 4 * max(size[0] * stored.size[1], size[1] * stored.size[0])
        reserve(stored.peak + between + _COPIES * math.prod(size) if size != stored.size else whole)
        with decoding(f"{kind} file"):
            image = stored.load()
            return _plain(displayed(image, background, size, resample), image)

    own = _page_digest(digest, stored.number)
    return Picture(stored.size, own, partial(scaled, stored.size), whole, scaled=scaled)


def _photo(content: bytes, digest: bytes, policy: MediaPolicy) -> Picture:
    header = open_file(content, "JPEG", policy)
    stored = replace(
        describe(header, content, "JPEG", policy), load=lambda: jpeg.load(content, policy)
    )
    pixels = math.prod(stored.size)
    workspace = stored.peak - pixels * (1 if header.mode == "L" else 4)  # a progressive file's

    def reduced(shrink: int) -> np.ndarray:
        reserve(workspace + 7 * pixels // shrink**2)
        if (quick := jpeg.quick_pixels(content, header, shrink)) is not None:
            return quick
        reserve(workspace + (4 + _COPIES) * pixels // shrink**2)
        with decoding("JPEG file"):
            return np.asarray(displayed(jpeg.load(content, policy, shrink)))

    def on_gpu(decode: GpuDecoder, shrink: int, size: Size) -> np.ndarray | None:
        file = baseline.bare(content)
        small = decode(file, orientation(header), shrink, size) if file else None
        if small is None or is_srgb(header):
            return small
        image = Image.fromarray(small)
        image.info["icc_profile"] = header.info["icc_profile"]
        return np.asarray(to_srgb(image))

    picture = _picture(stored, "JPEG", digest, policy)
    return replace(picture, jpeg=reduced, on_gpu=on_gpu, peak=workspace + 7 * pixels)


def _pdf_pages(blob: Blob, policy: MediaPolicy, pages: Pages | None) -> list[Picture]:
    def page(index: int, size: Size) -> Picture:
        policy.check_size(size)
        draw = partial(pdf.render, blob, index, size)
        own, peak = _page_digest(digest, index), _COPIES * math.prod(size)
        return Picture(size, own, lambda: Image.fromarray(draw()), peak, drawn=draw)

    digest = blob.digest()
    return [page(index, size) for index, size in pdf.page_sizes(blob, pages, policy)]


def _from_memory(image: Image.Image, policy: MediaPolicy, background: Colour | None) -> Picture:
    """Takes a copy now: the caller may draw on the image, or close it, before it is used."""
    with _LOADING[id(image) % len(_LOADING)], decoding("PIL image, which may have been closed,"):
        policy.check_size(displayed_size(image))
        with pixel_limit(image.width * image.height):
            shown = _plain(displayed(image, background), image, copy=True)
    digest = hashlib.sha256(b"pixels %d %d " % shown.size)
    digest.update(shown.tobytes())
    return Picture(shown.size, digest.digest(), lambda: shown)


def _plain(shown: Image.Image, stored: Image.Image, copy: bool = False) -> Image.Image:
    """The same pixels without the file's tags, which would turn and convert them a second time."""
    if shown is stored and (copy or isinstance(shown, ImageFile.ImageFile)):
        shown = shown.copy()
    shown.info = {}
    return shown


def _page_digest(digest: bytes, page: int) -> bytes:
    return hashlib.sha256(digest + page.to_bytes(4)).digest()
