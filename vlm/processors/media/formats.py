"""Tells a file's format by its bytes. Names and declared types are often wrong."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from vlm.errors import InvalidInput, VLMError

HEAD = 1024  # how many of a file's first bytes `sniff` needs

PICTURES = ("JPEG", "PNG", "WebP", "GIF", "TIFF", "BMP", "AVIF", "HEIC", "PDF")
ANIMATIONS = ("GIF", "WebP", "PNG", "AVIF")
CONTAINERS = ("MP4", "WebM or Matroska", "AVI", "WAV", "FLAC", "Ogg", "MP3")

# The first match wins. AVIF, HEIC and MP4 share a container, and differ in the brands they list.
_SIGNATURES = {
    name: re.compile(pattern, re.DOTALL)
    for name, pattern in {
        "JPEG": rb"\xff\xd8\xff",
        "PNG": rb"\x89PNG\r\n\x1a\n",
        "WebP": rb"RIFF....WEBP",
        "GIF": rb"GIF8[79]a",
        "TIFF": rb"II[*+]\0|MM\0[*+]",
        "BMP": rb"BM.{12}[\x0c\x28\x34\x38\x40\x6c\x7c]\0\0\0",
        "AVIF": rb"....ftyp(?:....){0,8}?avi[fs]",
        "HEIC": rb"....ftyp(?:hei[cxms]|hev[cxms]|mif1|msf1)",
        "MP4": rb"....(?:ftyp|moov|mdat|wide)",
        "WebM or Matroska": rb"\x1a\x45\xdf\xa3",
        "AVI": rb"RIFF....AVI ",
        "WAV": rb"(?:RIFF|RF64)....WAVE",
        "FLAC": rb"fLaC",
        "Ogg": rb"OggS",
        "MP3": rb"ID3|\xff[\xe2\xe3\xf2\xf3\xfa\xfb]",
        "ZIP": rb"PK\x03\x04",
        "PDF": rb".{0,1000}?%PDF-",
        "SVG": rb".{0,1000}?<svg[\s>]",
        "HTML": rb"(?i).{0,1000}?<(?:!doctype html|html)",
    }.items()
}


def sniff(head: bytes) -> str | None:
    return next((name for name, pattern in _SIGNATURES.items() if pattern.match(head)), None)


def wrong_format(head: bytes, wanted: str) -> InvalidInput:
    if not head:
        return InvalidInput("the file is empty")
    found = sniff(head)
    return InvalidInput(f"the file is {found + ', ' if found else ''}not {wanted}")


@contextmanager
def decoding(what: str) -> Iterator[None]:
    """Blames the file for what a decoder raises: on damaged input that is any exception at all."""
    try:
        yield
    except (VLMError, ImportError):
        raise
    except Exception as error:
        raise InvalidInput(f"the {what} is damaged or cut short") from error
