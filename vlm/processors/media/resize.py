"""Pillow's resizing, several times as fast where cykooz.resizer has a build."""

from importlib.util import find_spec

import numpy as np
import PIL
from PIL import Image

_FILTERS = {Image.Resampling.BICUBIC: "catmull_rom", Image.Resampling.LANCZOS: "lanczos3"}
# It reads Pillow's C structures, so it is used only with the releases that it was tested with.
# Handing it bytes would work with any, but those copies hold the GIL, and so stall the decoders.
_NEWEST_PILLOW = 13
_FAST = bool(find_spec("cykooz_resizer")) and int(PIL.__version__.split(".")[0]) <= _NEWEST_PILLOW


def resized(
    image: Image.Image, sizes: list[tuple[int, int]], resample: Image.Resampling
) -> np.ndarray:
    """uint8 [height, width, 3], from an RGB or RGBX image taken to each of `sizes` in turn."""
    if not _FAST or resample not in _FILTERS:
        for size in sizes:
            image = image.resize(size, resample)
        return np.asarray(image)[..., :3]
    import cykooz_resizer as fast  # type: ignore[import-untyped]

    options = fast.ResizeOptions(fast.ResizeAlg.convolution(fast.FilterType[_FILTERS[resample]]))
    image = image if image.mode == "RGB" else image.convert("RGB")
    for width, height in sizes:
        # Across and then down, as Pillow goes: the other order clips sharp edges differently.
        for size in ((width, image.height), (width, height)):
            if size != image.size:
                source, image = image, Image.new("RGB", size, None)
                fast.Resizer().resize_pil(source, image, options)
    return np.asarray(image)
