"""Wide-gamut and HDR colours to sRGB, by the numbered tags of H.273.

Video, AVIF, HEIC and newer PNG files carry these in place of a profile. FFmpeg can convert them
too, but takes seconds to set up each converter.
"""

from functools import cache

import numpy as np
from PIL import ImageFilter

_SRGB, _BT2020, _P3 = 1, 9, 12
_CORNERS = {  # x and y of red, green and blue
    _SRGB: ((0.640, 0.330), (0.300, 0.600), (0.150, 0.060)),
    _BT2020: ((0.708, 0.292), (0.170, 0.797), (0.131, 0.046)),
    _P3: ((0.680, 0.320), (0.265, 0.690), (0.150, 0.060)),
}
_D65 = (0.3127, 0.3290)
_GAMMA, _LINEAR, _PQ, _HLG = 13, 8, 16, 18
_PAPER_WHITE = 203  # nits, in HDR
_KNEE = 0.5  # HDR light below this share of paper white is kept as it is
_STEPS = 52  # one for every five levels


def conversion(primaries: int, curve: int) -> ImageFilter.Color3DLUT | None:
    """None where the colours are sRGB, or so near it that viewers show them as they are."""
    primaries = primaries if primaries in _CORNERS else _SRGB
    curve = curve if curve in (_LINEAR, _PQ, _HLG) else _GAMMA
    return None if (primaries, curve) == (_SRGB, _GAMMA) else _table(primaries, curve)


@cache
def _table(primaries: int, curve: int) -> ImageFilter.Color3DLUT:
    signal = np.indices((_STEPS,) * 3).reshape(3, -1)[::-1] / (_STEPS - 1)  # red varies fastest
    to_xyz = _to_xyz(primaries)
    light = _light(signal, curve)
    if curve == _HLG:  # its scene light, as a screen of 1000 nits shows it
        light *= (to_xyz[1] @ light) ** 0.2 * 1000 / _PAPER_WHITE
    light = np.linalg.solve(_to_xyz(_SRGB), to_xyz @ light).clip(0)
    if curve in (_PQ, _HLG):  # highlights are squeezed into what lies above the knee
        over = (light - _KNEE).clip(0)
        light -= over**2 / (over + 1 - _KNEE)
    light = light.clip(0, 1)
    levels = np.where(light > 0.0031308, 1.055 * light ** (1 / 2.4) - 0.055, 12.92 * light)
    return ImageFilter.Color3DLUT(_STEPS, np.ascontiguousarray(levels.T, np.float32))


def _light(signal: np.ndarray, curve: int) -> np.ndarray:
    """Undoes a transfer curve. The constants are those of BT.2100 and of sRGB."""
    light = signal
    if curve == _PQ:
        root = signal ** (32 / 2523)
        share = ((root - 107 / 128).clip(0) / (2413 / 128 - 2392 / 128 * root)) ** (8192 / 1305)
        light = share * 10_000 / _PAPER_WHITE
    elif curve == _HLG:
        bright = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
        light = np.where(signal > 0.5, bright, signal**2 / 3)
    elif curve == _GAMMA:
        light = np.where(signal > 0.04045, ((signal + 0.055) / 1.055) ** 2.4, signal / 12.92)
    return light


def _to_xyz(primaries: int) -> np.ndarray:
    corners = np.array([(x / y, 1, (1 - x - y) / y) for x, y in (*_CORNERS[primaries], _D65)]).T
    return np.asarray(corners[:, :3] * np.linalg.solve(corners[:, :3], corners[:, 3]))
