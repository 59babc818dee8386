"""Opens documents as pages, each of which is one row of the job."""

import io
import math
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from threading import Lock

from msgspec.structs import replace
from PIL import Image, ImageStat

from vlm.batch.outage import patiently
from vlm.batch.rows import Entry
from vlm.convert.markup.blocks import Block, Box, box_of
from vlm.errors import InvalidInput
from vlm.processors.media.pages import select
from vlm.processors.media.pictures import Picture, open_pictures
from vlm.processors.media.policy import MediaPolicy
from vlm.processors.media.sources import locate
from vlm.processors.options import MediaOptions, background

IDENTITY = frozenset({"page", "digest"})  # the columns that tell a page from a source's others

_POLICY = MediaPolicy(max_items=1_000_000)
_OPEN = 4  # documents; pages come in order, so a long one is read and hashed only once
_GRAIN, _CONTRAST = 4, 20  # a page is blank if its means over squares this wide differ so little
_MARGIN = 0.006  # of the page, around a block that the model is to read, since boxes are tight

_opened: OrderedDict[tuple[str, str], list[Picture]] = OrderedDict()
_opening = Lock()
# Pages of one document are asked for together, and only the first should fetch and hash its file.
_REOPENING = [Lock() for _ in range(127)]


def split(document: Entry, options: MediaOptions) -> list[Entry]:
    """Returns an entry for each chosen page. Raises InvalidInput if the document is unreadable."""
    behind = {"background": colour} if (colour := background(options)) else {}
    pictures = _open(replace(document, columns=behind))
    return [
        replace(document, columns={"page": i + 1, "digest": _digest(pictures), **behind})
        for i in sorted(set(select(options.get("pages"), len(pictures), _POLICY)))
    ]


def count(document: Entry, options: MediaOptions) -> int:
    """Returns how many entries `split` would give. It leaves the open documents as they are."""
    pictures = _pictures(document)
    return len(set(select(options.get("pages"), len(pictures), _POLICY)))


def picture_of(page: Entry) -> Picture:
    """Returns a page, not yet drawn. It blocks."""
    digest = page.columns["digest"]
    with _REOPENING[hash(page.source) % len(_REOPENING)]:
        pictures = _opened.get((page.source, digest)) or _open(page)
    if _digest(pictures) != digest:
        raise InvalidInput("the file was changed while the job ran")
    picture: Picture = pictures[page.columns["page"] - 1]
    return picture


def draw(page: Entry) -> Image.Image:
    """Returns a page's pixels. It blocks."""
    return picture_of(page).decode()


def is_blank(image: Image.Image) -> bool:
    """Whether a page has one colour all over, but for a scanner's noise and single specks."""
    coarse = image.reduce(_GRAIN)
    return all(high - low <= _CONTRAST for low, high in map(_range, coarse.split()))


def in_pixels(block: Block, size: Sequence[int]) -> tuple[int, int, int, int] | None:
    """Returns the whole pixels that a block covers, on a page of this size."""
    if block.box is None:
        return None
    left, top, right, bottom = (round(n * size[i % 2], 3) for i, n in enumerate(block.box))
    return math.floor(left), math.floor(top), math.ceil(right), math.ceil(bottom)


def crop_figures(image: Image.Image, blocks: Sequence[Block]) -> list[bytes]:
    """Returns a PNG file for each of the blocks that is a figure."""
    files = []
    for block in blocks:
        if block.is_figure:
            image.crop(in_pixels(block, image.size)).save(file := io.BytesIO(), "PNG")
            files.append(file.getvalue())
    return files


def cut_out(image: Image.Image, block: Block) -> Image.Image:
    """Returns a block's part of the page, with a narrow margin."""
    return image.crop(_with_margin(block, image.size))


def grown(image: Image.Image, block: Block) -> Box:
    """Returns a block's box, whose top and bottom have moved out to the nearest blank strips.

    An edge that has no such strip beyond it, as in a photo, stays where it is.
    """
    assert block.box is not None
    left, _, right, _ = _with_margin(block, image.size)
    x0, y0, x1, y1 = block.box
    top, bottom, height = round(y0 * image.height), round(y1 * image.height), image.height

    def blank(starts: range) -> Iterator[int]:
        return (y for y in starts if is_blank(image.crop((left, y, right, y + _GRAIN))))

    top = next(blank(range(top - _GRAIN, -1, -1)), top - _GRAIN) + _GRAIN
    bottom = next(blank(range(bottom, height - _GRAIN + 1)), bottom)
    return x0, top / height, x1, bottom / height


def without(image: Image.Image, blocks: Sequence[Block]) -> Image.Image:
    """Returns a copy of a page on which these blocks are painted over in their paper's colour."""
    rest = image.copy()
    for block in blocks:
        box = _with_margin(block, image.size)
        rest.paste(tuple(ImageStat.Stat(image.crop(box)).median), box)
    return rest


def _with_margin(block: Block, size: Sequence[int]) -> tuple[int, int, int, int]:
    assert block.box is not None
    corners = [n + (_MARGIN if i > 1 else -_MARGIN) for i, n in enumerate(block.box)]
    pixels = in_pixels(replace(block, box=box_of(corners, 1)), size)
    assert pixels is not None
    return pixels


def _open(document: Entry) -> list[Picture]:
    pictures = _pictures(document, document.columns.get("background"))
    with _opening:
        _opened[document.source, _digest(pictures)] = pictures
        if len(_opened) > _OPEN:
            _opened.popitem(last=False)
    return pictures


def _pictures(document: Entry, behind: tuple[int, int, int] | None = None) -> list[Picture]:
    file, *others = patiently(document.contents)
    if others:
        raise InvalidInput("a document is one file, but this row has several")
    return open_pictures(locate(file, _POLICY), _POLICY, background=behind)


def _digest(pictures: Sequence[Picture]) -> str:
    return pictures[0].digest.hex()[:32]  # it covers the whole file


def _range(band: Image.Image) -> tuple[int, int]:
    used = [level for level, count in enumerate(band.histogram()) if count]
    return used[0], used[-1]
