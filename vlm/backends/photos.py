"""Decodes JPEG photographs on an NVIDIA card, and shrinks them there, beside the running step."""

import logging
from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from vlm.backends import Backend
from vlm.wire import Photo

log = logging.getLogger("vlm")

# Cards with a JPEG engine, as the A100, H100 and B200 have. On others nvJPEG does most of the work
# on the host, where the front has more threads for it.
_WITH_ENGINE = ((8, 0), (9, 0), (10, 0), (10, 3))

Decode = Callable[[Photo], np.ndarray | None]


def photo_decoder(backend: Backend) -> Decode | None:
    """Returns a decoder with a stream of its own, for one thread, if the device has an engine."""
    if not backend.is_gpu or torch.cuda.get_device_capability(backend.device) not in _WITH_ENGINE:
        return None
    try:
        from torchcodec.decoders import decode_jpeg
    except (ImportError, OSError, RuntimeError) as error:  # also a build for another CUDA
        cause = str(error).strip().partition("\n")[0][:200]
        log.info("photos are decoded on the CPU, for want of torchcodec (%s)", cause)
        return None
    stream = torch.cuda.Stream(backend.device, priority=-1)

    @torch.inference_mode()
    def decode(photo: Photo) -> np.ndarray | None:
        with torch.cuda.stream(stream):
            planes = decode_jpeg(torch.from_numpy(photo.file), device=backend.device)
            pixels, corner = backend.download(
                [shrink(backend, planes, photo), planes[:, -1, -1]]
            ).wait()
        # Blocks that a file has no data for come out grey.
        return None if {*corner.tolist()} <= {127, 128} else pixels

    return decode


def shrink(backend: Backend, planes: Tensor, photo: Photo) -> Tensor:
    """From the stored picture, uint8 [3, h, w], to the displayed one, uint8 [height, width, 3]."""
    if photo.scale > 1:  # as libjpeg does, when it decodes at a fraction of the size
        planes = F.avg_pool2d(planes.half(), photo.scale)
    if photo.orientation >= 5:
        planes = planes.mT
    flipped = [1] * (photo.orientation in (3, 4, 7, 8)) + [2] * (photo.orientation in (2, 3, 6, 7))
    levels = backend.resize(planes.permute(1, 2, 0)[None], *photo.size)[0].to(torch.uint8)
    return levels.flip(flipped).permute(1, 2, 0).contiguous()
