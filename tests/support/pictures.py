"""Pictures drawn for tests, and messages that carry them."""

import base64
import io
from functools import cache

import numpy as np
from PIL import Image, ImageDraw


def scene(width, height, seed=0):
    """Smooth colours, different in every part."""
    coarse = np.random.default_rng(seed).integers(0, 256, (height // 9 + 2, width // 9 + 2, 3))
    return Image.fromarray(coarse.astype(np.uint8)).resize(
        (width, height), Image.Resampling.BICUBIC
    )


def page(width, height):
    """Small black print on white: the hard case for resizing."""
    return _printed(width, height).copy()


@cache
def _printed(width, height):
    image = Image.new("RGB", (width, height), "white")
    draw = ImageDraw.Draw(image)
    draw.fontmode = "1"
    for y in range(4, height, 13):
        draw.text((4, y), f"Line {y}: total due 610.00, net 30 days. " * 9, fill="black")
    return image


def data_url(image, kind="PNG"):
    file = io.BytesIO()
    image.save(file, kind)
    return f"data:image/{kind.lower()};base64,{base64.b64encode(file.getvalue()).decode()}"


def user(*parts):
    """Strings become text parts, dicts stay as they are, and all else is a picture."""

    def part(each):
        if isinstance(each, str):
            return {"type": "text", "text": each}
        return each if isinstance(each, dict) else {"type": "image_url", "image_url": {"url": each}}

    return {"role": "user", "content": [part(each) for each in parts]}
