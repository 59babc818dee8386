"""Any decoded picture to what a viewer shows: 8-bit sRGB, laid on white."""

import io
from functools import lru_cache

import numpy as np
from PIL import Image, ImageCms

from vlm.processors.media import gamut

_TAGS = "nclx_profile"  # where pillow-heif puts them
_PROFILE_MODES = {"RGB ": "RGB", "GRAY": "L", "CMYK": "CMYK"}


def to_srgb(image: Image.Image, white: int = 65535) -> Image.Image:
    """Returns `image` itself if it is plain RGB. `white` is the top of a 16-bit grey's range."""
    profile, tags = image.info.get("icc_profile"), image.info.get(_TAGS)
    if image.mode.startswith(("I", "F")):
        image = _narrow(image, white)
    alpha = None
    if image.has_transparency_data:
        grey = image.mode in ("1", "L", "LA", "La")
        image = image.convert("LA" if grey else "RGBA")
        image, alpha = image.convert("L" if grey else "RGB"), image.getchannel("A")
    elif image.mode not in ("RGB", "L", "CMYK"):
        image = image.convert("RGB")
    if transform := _transform(profile, image.mode) if isinstance(profile, bytes) else None:
        image = transform.apply(image)
    elif image.mode != "RGB":
        image = image.convert("RGB")
    if tags and not profile:
        table = gamut.conversion(tags["color_primaries"], tags["transfer_characteristics"])
        image = image.filter(table) if table else image
    if alpha is None:
        return image
    page = Image.new("RGB", image.size, "white")
    page.paste(image, mask=alpha)
    return page


def tag_colours(image: Image.Image, primaries: int, curve: int) -> None:
    """Notes H.273's numbers for `to_srgb`, which follows them unless there is a profile."""
    image.info[_TAGS] = {"color_primaries": primaries, "transfer_characteristics": curve}


def is_srgb(image: Image.Image) -> bool:
    """Whether `to_srgb` would leave the levels of an opaque picture as they are."""
    profile = image.info.get("icc_profile")
    return image.mode in ("RGB", "L") and not (profile and _transform(profile, image.mode))


def _narrow(image: Image.Image, white: int) -> Image.Image:
    """Scales a grey of more than 8 bits. Pillow's own conversion clips it, to a white page."""
    values = np.asarray(image)
    levels = np.nan_to_num(values.astype(np.float32), copy=False, posinf=0, neginf=0)
    low, high = 0.0, float(white)
    if not image.mode.startswith("I;16"):
        # These carry no range. Take the least usual one that holds them, or else their own.
        low, high = min(0.0, float(levels.min())), float(levels.max())
        usual = (1, 255, 65535) if image.mode == "F" else (255, 65535)
        high = next((top for top in usual if low == 0 and high <= top), high)
    levels -= low
    levels *= 255 / ((high - low) or 1)
    grey = Image.fromarray(levels.round(out=levels).clip(0, 255, out=levels).astype(np.uint8))
    if (hidden := image.info.get("transparency")) is not None:
        grey.putalpha(Image.fromarray(values != hidden).convert("L"))
    return grey


@lru_cache(maxsize=16)
def _transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """None if there is nothing to do. As in a viewer, a broken or unfitting profile is not used."""
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        if _PROFILE_MODES.get(source.profile.xcolor_space) != mode:
            return None
        # Without its one-pixel cache, a transform may be shared between threads.
        transform = ImageCms.buildTransform(
            source, ImageCms.createProfile("sRGB"), mode, "RGB", flags=ImageCms.Flags.NOCACHE
        )
    except (OSError, ValueError, ImageCms.PyCMSError):
        return None
    if mode == "RGB":  # most profiles are sRGB by another name, and converting costs a decode
        steps = np.linspace(0, 255, 9).astype(np.uint8)
        probe = np.stack(np.meshgrid(steps, steps, steps), -1).reshape(1, -1, 3)
        moved = np.asarray(transform.apply(Image.fromarray(probe))).astype(int) - probe
        if np.abs(moved).max() <= 1:
            return None
    return transform
