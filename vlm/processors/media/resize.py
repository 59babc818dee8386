"""Pillow's resizing, several times as fast where cykooz.resizer has a build."""

from importlib.util import find_spec

import numpy as np
from PIL import Image

_FILTERS = {Image.Resampling.BICUBIC: "catmull_rom", Image.Resampling.LANCZOS: "lanczos3"}
_FAST = find_spec("cykooz_resizer") is not None


def resized(
    image: Image.Image, sizes: list[tuple[int, int]], resample: Image.Resampling
) -> np.ndarray:
    """uint8 [height, width, 3], from an RGB or RGBX image taken to each of `sizes` in turn."""
    if not _FAST or resample not in _FILTERS:
        for size in sizes:
            image = image.resize(size, resample)
        return np.asarray(image)[..., :3]
    import cykooz_resizer as fast  # type: ignore[import-untyped]

    filter_type = fast.FilterType[_FILTERS[resample]]
    options = fast.ResizeOptions(fast.ResizeAlg.convolution(filter_type), use_alpha=False)
    raw = image.tobytes("raw", "RGBX")
    pixels = fast.ImageData(*image.size, fast.PixelType.U8x4, raw)
    for width, height in sizes:
        # Across and then down, as Pillow goes: the other order clips sharp edges differently.
        for size in ((width, pixels.height), (width, height)):
            if size != (pixels.width, pixels.height):
                source, pixels = pixels, fast.ImageData(*size, fast.PixelType.U8x4)
                fast.Resizer().resize(source, pixels, options)
    return np.frombuffer(pixels.get_buffer(), np.uint8).reshape(-1, pixels.width, 4)[..., :3]
