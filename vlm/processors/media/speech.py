"""Cuts a recording into pieces that Whisper takes, and leaves out those that cannot be speech."""

from collections.abc import Iterator

import numpy as np

from vlm.processors.media.sound import RATE, Sound

_WINDOW = 30 * RATE  # the most that Whisper hears at once
_STEP = RATE // 10  # loudness is measured over this many samples
_SILENT = 1e-4  # -80 dB
_STEADY = 1.4  # 3 dB: a hum, a hiss or a tone varies by less, and speech by far more


def utterances(sound: Sound) -> Iterator[tuple[float, np.ndarray]]:
    """Each piece's start, in seconds from the file's, and its waveform."""
    done = 0
    for wave in _windows(sound):
        levels = _loudness(wave)
        if len(levels) and levels.max() > max(_SILENT, _STEADY * np.percentile(levels, 5)):
            # Whisper invents words to fill silence, so the silence at both ends goes too.
            loud = np.flatnonzero(levels > levels.max() / 100)
            first, last = max(0, loud[0] - 3) * _STEP, (loud[-1] + 4) * _STEP
            yield sound.start + int(done + first) / RATE, wave[first:last]
        done += len(wave)


def _windows(sound: Sound) -> Iterator[np.ndarray]:
    """Each ends at the quietest moment of its last ten seconds, so that no word is split."""
    held = np.empty(0, np.float32)
    for piece in sound.pieces():
        held = np.concatenate([held, piece])
        while len(held) > _WINDOW:
            earliest = _WINDOW - 10 * RATE
            # Over three steps, since a gap of one may lie inside a word.
            levels = np.convolve(_loudness(held[earliest:_WINDOW]), np.ones(3), "valid")
            cut = earliest + int((levels.argmin() + 1.5) * _STEP)
            yield held[:cut]
            held = held[cut:]
    yield held


def _loudness(wave: np.ndarray) -> np.ndarray:
    levels: np.ndarray = wave[: len(wave) // _STEP * _STEP].reshape(-1, _STEP).std(axis=1)
    return levels
