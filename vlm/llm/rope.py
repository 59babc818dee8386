"""The decoder's rotary frequencies, with the scalings that lengthen a context."""

import math
from dataclasses import dataclass

import numpy as np

from vlm.backends import Backend
from vlm.checkpoint import Json
from vlm.errors import LoadError
from vlm.layers.rotary import Rotary, frequencies


@dataclass(frozen=True)
class Rope:
    rates: tuple[float, ...]  # radians a position; fewer than half a head leave the rest unturned
    axes: tuple[int, ...]  # for each rate: 0 time, 1 height, 2 width
    reach: int  # the positions that it is good for
    gain: float = 1.0  # on the values that turn
    pairwise: bool = False

    @staticmethod
    def read(fields: Json, head_dim: int) -> "Rope":
        rope, reach, gain = settings(fields), fields["max_position_embeddings"], 1.0
        count = int(head_dim * rope.get("partial_rotary_factor", 1.0)) // 2
        rates = frequencies(count, rope["rope_theta"])
        trained = rope.get("original_max_position_embeddings", reach)
        if rope["rope_type"] == "llama3":
            low, high = rope["low_freq_factor"], rope["high_freq_factor"]
            slowed = (high - trained * rates / math.tau) / (high - low)
            rates = _slow(rates, slowed, rope["factor"])
        elif rope["rope_type"] == "yarn":
            factor = rope.get("factor") or reach / trained
            rates = _slow(rates, _yarn_ramp(rope, count, trained), factor)
            reach, gain = max(reach, int(trained * factor)), _yarn_gain(rope, factor)
        elif rope["rope_type"] not in ("default", "mrope"):
            raise LoadError(f"rope scaling of type {rope['rope_type']!r} is not supported")
        return Rope(tuple(rates.tolist()), _axes(rope, count), reach, gain)

    def rotary(self, backend: Backend) -> Rotary:
        rates = np.array(self.rates, np.float32)
        return Rotary(backend, rates, self.axes, self.pairwise, self.gain)


def settings(fields: Json) -> Json:
    """Published configs spread them over several fields, and re-saved ones have one."""
    names = ("rope_theta", "partial_rotary_factor", "mrope_section", "mrope_interleaved")
    outer = {name: fields.get(name) for name in names}
    inner = fields.get("rope_scaling") or fields.get("rope_parameters") or {}
    given = {k: v for part in (outer, inner) for k, v in part.items() if v is not None}
    return {"rope_theta": 10000.0, "rope_type": given.get("type", "default"), **given}


def yarn_sharpening(factor: float, strength: float) -> float:
    """On queries and keys alike, to make up for attention over a longer context being flatter."""
    return 1 + 0.1 * strength * math.log(max(factor, 1))


def _slow(rates: np.ndarray, share: np.ndarray, factor: float) -> np.ndarray:
    """Moves each rate by its share of the way, from 0 to 1, towards rate / factor."""
    slower: np.ndarray = rates * (1 - share.clip(0, 1) * (1 - 1 / factor))
    return slower


def _yarn_ramp(rope: Json, count: int, trained: int) -> np.ndarray:
    # The indices of the rates that make so many turns over the trained context
    first, last = (
        count * math.log(trained / (turns * math.tau), rope["rope_theta"])
        for turns in (rope.get("beta_fast", 32), rope.get("beta_slow", 1))
    )
    if rope.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * count - 1)
    return (np.arange(count) - first) / (last - first or 0.001)


def _yarn_gain(rope: Json, factor: float) -> float:
    if "attention_factor" in rope:
        return float(rope["attention_factor"])
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        whole = yarn_sharpening(factor, rope["mscale_all_dim"])  # it is in the attention's scale
        return yarn_sharpening(factor, rope["mscale"]) / whole
    return yarn_sharpening(factor, 1)


def _axes(rope: Json, count: int) -> tuple[int, ...]:
    sections = rope.get("mrope_section") or [count]
    if rope.get("mrope_interleaved") and len(sections) == 3:
        return tuple(j % 3 if j < 3 * sections[j % 3] else 0 for j in range(count))
    if sum(sections) != count:
        raise LoadError(f"mrope_section is {sections}, but a head has {count} frequencies")
    return tuple(axis for axis, size in enumerate(sections) for _ in range(size))
