"""Pillow's resizing, several times as fast where cykooz.resizer has a build."""

from functools import cache
from typing import Any

import numpy as np
import PIL
from PIL import Image

_FILTERS = {
    Image.Resampling.BILINEAR: "bilinear",
    Image.Resampling.BICUBIC: "catmull_rom",
    Image.Resampling.LANCZOS: "lanczos3",
}
# It reads Pillow's C structures, so it is used only with the releases that it was tested with.
# Handing it bytes would work with any, but those copies hold the GIL, and so stall the decoders.
_NEWEST_PILLOW = 13
# RGBX by another name: the one mode that Pillow maps without a copy, and that the resizer takes
# as four plain channels. Such an image must never be converted.
_PADDED = "CMYK"


@cache
def _fast() -> Any:
    """The cykooz.resizer module, or None where it is missing or cannot be loaded."""
    try:
        import cykooz_resizer  # type: ignore[import-untyped]
    except ImportError:
        return None
    return cykooz_resizer if int(PIL.__version__.split(".")[0]) <= _NEWEST_PILLOW else None


def padded(pixels: Any, size: tuple[int, int], stride: int = 0) -> Image.Image:
    """For `resized`: a view of a buffer with red, green, blue and a spare byte for each pixel."""
    return Image.frombuffer(_PADDED, size, pixels, "raw", _PADDED, stride, 1)


def resized(
    image: Image.Image, sizes: list[tuple[int, int]], resample: Image.Resampling
) -> np.ndarray:
    """uint8 [height, width, 3], from an RGB or `padded` image taken to each of `sizes` in turn."""
    if not (fast := _fast()) or resample not in _FILTERS or {*sizes} == {image.size}:
        for size in sizes:
            image = image.resize(size, resample)
        return _rgb(np.asarray(image))
    options = fast.ResizeOptions(fast.ResizeAlg.convolution(fast.FilterType[_FILTERS[resample]]))
    if image.mode != _PADDED:
        image = padded(image.tobytes("raw", "RGBX"), image.size)
    for width, height in sizes:
        # Across and then down, as Pillow goes: the other order clips sharp edges differently.
        for size in ((width, image.height), (width, height)):
            if size != image.size:
                pixels = np.empty((size[1], size[0], 4), np.uint8)
                source, image = image, padded(pixels, size)
                fast.Resizer().resize_pil(source, image, options)
    return _rgb(pixels)


def _rgb(pixels: np.ndarray) -> np.ndarray:
    """Drops any spare byte. NumPy copies whole channels six times as fast as it does pixels."""
    if pixels.shape[2] == 3:
        return pixels
    return np.stack([pixels[..., channel] for channel in range(3)], axis=-1)
