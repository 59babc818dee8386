"""Picks out the JPEG files that are plain enough for a GPU's decoder.

That decoder shares the worker's process, and reports little damage. So it gets only one common
kind of file, without any metadata, and only once libjpeg has accepted the tables.
"""

import io

import numpy as np
from PIL.JpegImagePlugin import JpegImageFile

_START, _END = b"\xff\xd8", b"\xff\xd9"
_FRAME, _HUFFMAN, _SCAN, _QUANTIZATION, _RESTARTS, _ADOBE = 0xC0, 0xC4, 0xDA, 0xDB, 0xDD, 0xEE
_METADATA = (*range(0xE0, 0xF0), 0xFE)
_SAMPLINGS = (b"\x11\x11\x11", b"\x21\x11\x11", b"\x22\x11\x11")  # 4:4:4, 4:2:2 and 4:2:0
_TRIED_BYTES = 2048  # of the scan: enough for the first 16 by 16 pixels


def bare(content: bytes) -> bytes | None:
    """Returns the frame header, tables and scan, of a baseline YCbCr file with one whole scan."""
    segments, at = list[bytes](), len(_START)
    while not segments or segments[-1][1] != _SCAN:
        length = 2 + int.from_bytes(content[at + 2 : at + 4])
        segment, at = content[at : at + length], at + length
        if len(segment) < max(length, 4) or segment[0] != 0xFF:
            return None
        if segment[1] in (_FRAME, _HUFFMAN, _SCAN, _QUANTIZATION, _RESTARTS):
            segments.append(segment)
        elif segment[1] not in _METADATA or (segment[1] == _ADOBE and segment[15:16] != b"\x01"):
            return None  # another coding, or colours that are not YCbCr
    frames = [each for each in segments if each[1] == _FRAME]
    if len(frames) != 1 or not _is_plain(frames[0], segments[-1]):
        return None
    scan = memoryview(content)[at:]
    if (end := _scan_end(scan)) is None:
        return None
    frame, tables = frames[0], b"".join(each for each in segments if each[1] != _FRAME)
    corner = frame[:5] + b"\x00\x10\x00\x10" + frame[9:]
    try:
        JpegImageFile(
            io.BytesIO(_START + corner + tables + scan[:end][:_TRIED_BYTES] + _END)
        ).load()
    except (OSError, SyntaxError):
        return None
    return b"".join([_START, frame, tables, scan[:end], _END])


def _is_plain(frame: bytes, scan: bytes) -> bool:
    """Whether the headers tell of Y, Cb and Cr in 8 bits, all of which the first scan holds."""
    ycbcr = b"\x01\x02\x03"
    components = frame[4:5] == b"\x08" and frame[10::3] == ycbcr and frame[11::3] in _SAMPLINGS
    return components and scan[5:-3:2] == ycbcr and scan[-3:] == b"\x00\x3f\x00"


def _scan_end(scan: memoryview) -> int | None:
    """Where the end mark is, if nothing comes before it but coded data and restarts in order."""
    coded = np.frombuffer(scan, np.uint8)
    places = np.flatnonzero(coded[:-1] == 0xFF)
    places = places[coded[places + 1] != 0]
    markers = coded[places + 1]
    others = np.flatnonzero(markers != 0xD0 + np.arange(len(markers)) % 8)
    return int(places[others[0]]) if len(others) and markers[others[0]] == _END[1] else None
