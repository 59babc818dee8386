"""What the headers in an H.264 packet tell of its frame, before any decoding.

A packet is a run of NAL units. MP4 and Matroska put a length of `prefix` bytes before each.
Other containers, whose `prefix` is 0, put a start code there.
"""

import av

_SLICE, _SEI, _DELIMITER = 1, 6, 9  # unit types. An IDR frame's slices have another
_START_CODE = b"\0\0\1"


def prefix_of(codec: av.VideoCodecContext) -> int:
    """The `prefix` of a decoder's packets."""
    header = codec.extradata or b""
    return 1 + header[4] % 4 if len(header) > 4 and header[0] == 1 else 0


def is_unreferenced(packet: memoryview, prefix: int) -> bool:
    """Whether no later packet needs it: its units' nal_ref_idc is 0, and none has parameters."""
    headers = {start[0] for start in _starts(packet, prefix)}
    return _SLICE in headers and headers <= {_SLICE, _SEI, _DELIMITER}


def is_predicted(packet: memoryview, prefix: int) -> bool:
    """Whether it is a P or B frame. With intra refresh, even those marked as keyframes are."""
    # A frame's first slice begins with two Exp-Golomb numbers: 0, and for an I slice, 2 or 7.
    firsts = (x[1] for x in _starts(packet, prefix) if x[0] & 31 == _SLICE and x[1] >> 7)
    return any(bits >> 4 != 0b1_011 and bits != 0b1_0001000 for bits in firsts)


def _starts(packet: memoryview, prefix: int) -> list[bytes]:
    """The first two bytes of each unit."""
    if not prefix:
        return [unit[:2] for unit in bytes(packet).split(_START_CODE)[1:] if len(unit) > 1]
    starts, at = [], prefix
    while at + 1 < len(packet) and (length := int.from_bytes(packet[at - prefix : at])):
        starts.append(bytes(packet[at : at + 2]))
        at += length + prefix
    return starts
