"""Decodes JPEG photographs on an NVIDIA card, and shrinks them there, beside the running step."""

import io
import logging
import math
from collections.abc import Callable, Sequence
from functools import lru_cache, partial

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from vlm.backends import Backend
from vlm.errors import first_line
from vlm.wire import Photo

log = logging.getLogger("vlm")

# Cards with a JPEG engine, as the A100, H100 and B200 have. On others nvJPEG does most of the work
# on the host, where the front has more threads for it.
_WITH_ENGINE = ((8, 0), (9, 0), (10, 0), (10, 3))
_FRAME, _SCAN = b"\xff\xc0", b"\xff\xda"
_GREY = {127, 128}

# From files to uint8 [3, height, width] for each
DecodeFiles = Callable[[list[Tensor]], list[Tensor]]


class PhotoDecoder:
    """Decodes batches of photos. A process may have only one, used by one thread.

    Where a file's data is cut or damaged, the engine reports nothing, and leaves the rest of its
    buffer as it was: with someone else's photo. So grey files of the same shapes go through it
    before each batch. What a file lacks then comes out grey, as it does from libjpeg.
    """

    def __init__(self, backend: Backend, decode: DecodeFiles) -> None:
        self._backend, self._decode = backend, decode
        self._stream = torch.cuda.Stream(backend.device, priority=-1) if backend.is_gpu else None
        self._wiped: Sequence[bytes] = ()  # the frame headers for which the buffers are grey

    @torch.inference_mode()
    def __call__(self, photos: Sequence[Photo]) -> list[np.ndarray | None]:
        """Return each one's pixels, or None for one that may be damaged."""
        self.wipe(photos)
        self._wiped, made = (), list[Tensor]()
        with torch.cuda.stream(self._stream):
            decoded = self._decode([torch.from_numpy(photo.file) for photo in photos])
            for photo, planes in zip(photos, decoded, strict=True):
                made += [_shrunk(self._backend, planes, photo), planes[:, -1, -1]]
            arrived = self._backend.download(made).wait()
        pairs = zip(arrived[::2], arrived[1::2], strict=True)
        return [None if {*corner.tolist()} <= _GREY else pixels for pixels, corner in pairs]

    def wipe(self, photos: Sequence[Photo]) -> None:
        """Make the buffers grey for a batch of these shapes, unless they are."""
        if (frames := [_frame(photo) for photo in photos]) != self._wiped:
            self._wiped = ()
            with torch.cuda.stream(self._stream):
                self._decode([_grey_file(frame) for frame in frames])
            self._wiped = frames


def photo_decoder(backend: Backend) -> PhotoDecoder | None:
    """Returns None unless the device has a JPEG engine, and torchcodec can drive it."""
    if not backend.is_gpu or torch.cuda.get_device_capability(backend.device) not in _WITH_ENGINE:
        return None
    try:
        from torchcodec.decoders import decode_jpeg
    except (ImportError, OSError, RuntimeError) as error:  # also a build for another CUDA
        log.info("photos are decoded on the CPU, for want of torchcodec (%s)", first_line(error))
        return None
    return PhotoDecoder(backend, partial(decode_jpeg, device=backend.device))


def pixel_count(photo: Photo) -> int:
    """The number of pixels in its file."""
    return math.prod(_sides(_frame(photo)))


def _frame(photo: Photo) -> bytes:
    """The frame header, which the front puts first. It has the size and the chroma subsampling."""
    return photo.file[2:21].tobytes()


def _sides(frame: bytes) -> tuple[int, int]:
    return int.from_bytes(frame[5:7]), int.from_bytes(frame[7:9])


def _shrunk(backend: Backend, planes: Tensor, photo: Photo) -> Tensor:
    """From the stored picture, uint8 [3, h, w], to the displayed one, uint8 [height, width, 3]."""
    if photo.scale > 1:  # as libjpeg does, when it decodes at a fraction of the size
        planes = F.avg_pool2d(planes.half(), photo.scale)
    if photo.orientation >= 5:
        planes = planes.mT
    flipped = [1] * (photo.orientation in (3, 4, 7, 8)) + [2] * (photo.orientation in (2, 3, 6, 7))
    levels = backend.resize(planes.permute(1, 2, 0)[None], *photo.size)[0].to(torch.uint8)
    return levels.flip(flipped).permute(1, 2, 0).contiguous()


@lru_cache(16)
def _grey_file(frame: bytes) -> Tensor:
    """A grey JPEG with the size and the chroma subsampling of this frame header."""
    height, width = _sides(frame)
    across, down = 8 * (frame[11] >> 4), 8 * (frame[11] & 15)  # the pixels of a unit of blocks
    # Eight units take whole bytes, so their data can be repeated.
    strip, file = Image.new("RGB", (8 * across, down), (128, 128, 128)), io.BytesIO()
    strip.save(file, "JPEG", subsampling=(across + down) // 8 - 2)
    content, units = file.getvalue(), -(-width // across) * -(-height // down)
    size, scan = content.index(_FRAME) + 5, content.index(_SCAN) + 14
    header = content[:size] + frame[5:9] + content[size + 4 : scan]
    whole = header + content[scan:-2] * -(-units // 8) + content[-2:]
    return torch.frombuffer(bytearray(whole), dtype=torch.uint8)
