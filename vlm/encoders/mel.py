"""The matrices that make a mel spectrogram of 16 kHz sound.

The Fourier transform is done as a matmul, so that no length of recording needs an FFT plan.
"""

import numpy as np

RATE = 16000  # samples a second


def fourier_basis(window: int, size: int) -> np.ndarray:
    """Build [window, 2 * frequencies]: a Hann window and an FFT of `size`, real parts first."""
    basis = np.fft.rfft(np.diag(np.hanning(window + 1)[:-1]), size)
    return np.hstack([basis.real, basis.imag]).astype(np.float32)


def slaney_filters(bins: int, size: int) -> np.ndarray:
    """Build [frequencies, bins]: triangles of equal area, on a scale that is linear to 1 kHz."""
    step = np.log(6.4) / 27
    mels = np.linspace(0, 15 + np.log(RATE / 2000) / step, bins + 2)
    edges = np.where(mels < 15, mels * 200 / 3, 1000 * np.exp((mels - 15) * step))
    return np.asarray(_triangles(edges, size) * 2 / (edges[2:] - edges[:-2]), np.float32)


def htk_filters(bins: int, size: int) -> np.ndarray:
    """Build [frequencies, bins]: triangles of height 1, on HTK's logarithmic scale."""
    edges = 700 * np.expm1(np.linspace(0, np.log1p(RATE / 2 / 700), bins + 2))
    return _triangles(edges, size).astype(np.float32)


def kaldi_filters(bins: int, size: int, highest: float) -> np.ndarray:
    """Build [frequencies, bins]: triangles of height 1, whose sides are straight in mels."""
    mels = np.log1p(np.fft.rfftfreq(size, 1 / RATE) / 700)
    edges = np.linspace(0, np.log1p(highest / 700), bins + 2)
    return np.asarray((1 - abs(mels[:, None] - edges[1:-1]) / edges[1]).clip(0), np.float32)


def _triangles(edges: np.ndarray, size: int) -> np.ndarray:
    hertz = np.fft.rfftfreq(size, 1 / RATE)
    corners = np.lib.stride_tricks.sliding_window_view(edges, 3)
    return np.stack([np.interp(hertz, each, [0, 1, 0]) for each in corners], axis=1)
