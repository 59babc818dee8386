"""The program that draws PDF pages and SVG files, in a process of its own. `drawers` runs it.

PDFium takes one thread at a time, and neither library can be interrupted. In separate processes,
pages are drawn in parallel, and a file that hangs or crashes the library harms no other. It imports
nothing of `vlm`, so that it starts in a tenth of a second.
"""

import io
import json
import math
import os
import re
import resource
import signal
import socket
import sys
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from multiprocessing.connection import Connection
from typing import Any
from xml.etree import ElementTree

MOST_BYTES = 3_000_000_000  # of the process
_IDLE_SECONDS = 60
# A PDF stays open for so many calls in a row. Opening a long one is slow, and an open one grows.
_USES = 50
_MOST_PIXELS = 16_000_000  # a poster is drawn at a lower resolution
_PDF_SCALE = 2.0  # pixels a point, so 144 dpi: small print is legible, and Letter is 1224x1584
_SVG = "{http://www.w3.org/2000/svg}"
_SVG_UNITS = {"": 1, "px": 1, "pt": 96 / 72, "pc": 16, "em": 16, "in": 96, "cm": 96 / 2.54}
_SVG_UNITS["mm"] = _SVG_UNITS["cm"] / 10


class Refused(Exception):
    """The file cannot be drawn, for the reason given."""


class _File(io.FileIO):
    """The file of a call. It keeps its own position, since other processes share the descriptor."""

    position = uses = 0
    document: Any = None  # once it has been opened as a PDF

    def __init__(self, descriptor: int) -> None:
        super().__init__(descriptor)
        self.modified = os.fstat(descriptor).st_mtime_ns

    def is_also(self, descriptor: int) -> bool:
        ours, theirs = os.fstat(self.fileno()), os.fstat(descriptor)
        return os.path.samestat(ours, theirs) and theirs.st_mtime_ns == self.modified

    def close(self) -> None:
        if self.document is not None:
            self.document.close()
        super().close()

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        self.position = offset + (0, self.position, os.fstat(self.fileno()).st_size)[whence]
        return self.position

    def tell(self) -> int:
        return self.position

    def readinto(self, buffer: Any, /) -> int:
        count = os.preadv(self.fileno(), [buffer], self.position)
        self.position += count
        return count


def measure_pdf(file: _File) -> bytes:
    """Returns each page's width and height in pixels as JSON, or null for a damaged page."""
    from pypdfium2 import PdfiumError  # type: ignore[import-untyped]

    with _document(file) as document:
        sizes: list[tuple[int, int] | None] = [None] * len(document)
        for index in range(len(sizes)):
            with suppress(PdfiumError):
                width, height = document.get_page_size(index)
                sizes[index] = _in_pixels(width, height, _PDF_SCALE)
    return json.dumps(sizes).encode()


def draw_pdf(file: _File, index: int, width: int, height: int) -> memoryview:
    """Returns a page's RGB pixels as a viewer shows it: with annotations, ink and form fields."""
    from pypdfium2 import PdfBitmap, raw

    with _document(file) as document:
        # Not pypdfium2's init_forms, which skips a file with no /AcroForm. A page that was copied
        # out of a form has none, and keeps its fields.
        settings = raw.FPDF_FORMFILLINFO(version=2)
        form = raw.FPDFDOC_InitFormFillEnvironment(document, settings)
        raw.FPDF_RemoveFormFieldHighlight(form)
        try:
            with closing(document[index]) as page:
                bitmap = PdfBitmap.new_native(width, height, raw.FPDFBitmap_BGR)
                bitmap.fill_rect((255, 255, 255, 255), 0, 0, width, height)
                flags = raw.FPDF_ANNOT | raw.FPDF_REVERSE_BYTE_ORDER
                place = (bitmap, page, 0, 0, width, height, 0, flags)
                raw.FORM_OnAfterLoadPage(page, form)
                raw.FPDF_RenderPageBitmap(*place)
                raw.FPDF_FFLDraw(form, *place)
                raw.FORM_OnBeforeClosePage(page, form)
        finally:
            raw.FPDFDOC_ExitFormFillEnvironment(form)
    return memoryview(bitmap.buffer).cast("B")


@contextmanager
def _document(file: _File) -> Iterator[Any]:
    from pypdfium2 import PdfDocument, PdfiumError, raw

    try:
        if file.document is None:
            file.document = PdfDocument(file)
        yield file.document
    except PdfiumError as error:
        if error.err_code in (raw.FPDF_ERR_PASSWORD, raw.FPDF_ERR_SECURITY):
            raise Refused("the PDF is encrypted: save a copy without a password") from None
        raise Refused("the PDF file is damaged or cut short") from None


def draw_svg(file: _File) -> bytes:
    """Returns a PNG of the drawing."""
    import resvg_py
    from PIL import ImageFont

    try:
        root = ElementTree.fromstring(os.pread(file.fileno(), file.seek(0, os.SEEK_END), 0))
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        raise Refused(f"the SVG file is damaged or cut short: {error}") from None
    _check_svg(root)
    _size_svg(root)
    # resvg leaves out text whose font is missing, so every generic family names Pillow's own.
    font: Any = ImageFont.load_default(12)
    generic = ("font", "serif", "sans_serif", "monospace", "cursive", "fantasy")
    families: dict[str, Any] = {f"{name}_family": font.getname()[0] for name in generic}
    with tempfile.NamedTemporaryFile(buffering=0) as saved:
        saved.write(font.font_bytes)
        text = ElementTree.tostring(root, "unicode")
        try:
            return resvg_py.svg_to_bytes(text, dpi=96, font_files=[saved.name], **families)
        except ValueError as error:
            raise Refused(f"the SVG file is damaged: {error}") from None


def _check_svg(root: ElementTree.Element) -> None:
    """Refuses what resvg would read from the disk, or leave out without a word."""
    for parent in root.iter():
        if "{" not in parent.tag:  # as in a snippet cut from a web page
            parent.tag = _SVG + parent.tag
        name = parent.tag.partition("}")[2]
        inside = r"data:[^,#]*," if name == "image" else r"data:[^,#]*,|#[^/]*$"
        for key, target in parent.items():
            if key.endswith("href") and name != "a" and not re.match(inside, target.strip()):
                raise Refused(f"the SVG refers to {target[:80]!r}, outside itself: embed it")
        for child in parent if name != "switch" else ():  # a switch has a fallback
            if child.tag.endswith("foreignObject") and "".join(child.itertext()).strip():
                raise Refused("the SVG holds text as HTML (foreignObject): export it as a PNG")


def _size_svg(root: ElementTree.Element) -> None:
    """Writes its size in pixels. One with no size at all is measured by resvg, from its content."""
    width, height = (_length(root.get(side, "")) for side in ("width", "height"))
    box = [_length(each) for each in root.get("viewBox", "").replace(",", " ").split()[2:]]
    if width and height:
        root.set("viewBox", root.get("viewBox") or f"0 0 {width} {height}")
    elif len(box) == 2 and all(box):
        own = 1 if max(box) >= 128 else 512 / max(box)  # the units of an icon are not pixels
        scale = width / box[0] or height / box[1] or own
        width, height = box[0] * scale, box[1] * scale
    else:
        return
    for side, pixels in zip(("width", "height"), _in_pixels(width, height, 1), strict=True):
        root.set(side, str(pixels))


def _length(text: str) -> float:
    """An SVG length in pixels, or 0 if it is relative or missing."""
    match = re.fullmatch(r"\+?(\d{0,20}\.?\d{1,20}(?:e[+-]?\d\d?)?)([a-z]*)", text.strip().lower())
    return float(match[1]) * _SVG_UNITS.get(match[2], 0) if match else 0


def _in_pixels(width: float, height: float, scale: float) -> tuple[int, int]:
    scale = min(scale, math.sqrt(_MOST_PIXELS / (width * height)))
    return max(1, round(width * scale)), max(1, round(height * scale))


def serve(link: socket.socket) -> None:
    """Answers each call with the result's length and any reason for refusal, then the result."""
    with suppress(ValueError):  # the limit is lower already
        resource.setrlimit(resource.RLIMIT_DATA, (MOST_BYTES, MOST_BYTES))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    functions: dict[str, Any] = {each.__name__: each for each in (measure_pdf, draw_pdf, draw_svg)}
    answers = Connection(os.dup(link.fileno()))  # each of the two closes its own
    file: _File | None = None
    while answers.poll(_IDLE_SECONDS):
        call, descriptors, _, _ = socket.recv_fds(link, 4096, 1)
        if not call:
            return
        name, seconds, *arguments = json.loads(call)
        # The signal ends the process. It counts processor time, so a busy host fails no page.
        signal.setitimer(signal.ITIMER_PROF, seconds)
        if file and file.uses < _USES and file.is_also(descriptors[0]):
            os.close(descriptors[0])
        else:
            if file:
                file.close()
            file = _File(descriptors[0])
        file.uses += 1
        try:
            reason, result = "", functions[name](file, *arguments)
        except Refused as refusal:
            reason, result = str(refusal), b""
        signal.setitimer(signal.ITIMER_PROF, 0)
        answers.send_bytes(len(result).to_bytes(8) + reason.encode(errors="replace"))
        link.sendall(result)
        del result
        if not answers.poll(1):
            file.close()
            file = None


if __name__ == "__main__":
    with suppress(ConnectionError):
        serve(socket.socket(fileno=int(sys.argv[1])))
    os._exit(0)
