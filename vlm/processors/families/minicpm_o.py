"""MiniCPM-o and MiniCPM-V up to 4.5 slice a picture as 4.6 does, with 64 tokens for each view."""

import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from vlm.checkpoint import Checkpoint, Json
from vlm.errors import LoadError
from vlm.inputs import Modality, SeenMedia
from vlm.processors.base import Room, Run, Size, View
from vlm.processors.clips import Clip, Sizer, VideoRules, choose_frames, fit_frames, plan
from vlm.processors.families.llava import template_with_bos
from vlm.processors.families.minicpm_v import MiniCPMProcessor
from vlm.processors.media.video import Video
from vlm.processors.options import MediaOptions
from vlm.processors.recordings import sound_runs

_VERSIONS = ("2.5", "2.6", "4.0", "4.5")
_FILL, _SOUND = "<unk>", "<|audio|>"
_HOP = 160  # samples between mel frames; two frames make one of the tower's positions
_RULES = VideoRules(fps=1.0, min_frames=4, max_frames=64, text_tokens=3)
_MOST_SLICES = 180
_PACKED = VideoRules(fps=3.0, min_frames=4, max_frames=3 * _MOST_SLICES, group=3, text_tokens=3)
# It was trained to answer sound as if aloud, so the makers' code begins such a reply with these.
_SPOKEN = {"2.6": "<|spk_bos|><|spk|><|spk_eos|><|tts_bos|>", "4.5": "<|tts_bos|>"}


def version_of(config: Json) -> str:
    """Return the version, which configs give as a number or as text."""
    if (version := str(config.get("version", "2.0"))) not in _VERSIONS:
        raise LoadError(
            f"MiniCPM's version {version} is not supported; {', '.join(_VERSIONS)} and later are"
        )
    return version


def hears(config: Json) -> bool:
    """Whether the checkpoint has an audio tower."""
    return bool(config["model_type"] == "minicpmo" and config.get("init_audio", True))


def most_packed(config: Json) -> int:
    """Count the frames that may share a slice's tokens. Only MiniCPM-V-4.5 knows their times."""
    return _PACKED.group if (config["model_type"], version_of(config)) == ("minicpmv", "4.5") else 1


def template_as_chat_uses_it(checkpoint: Checkpoint) -> str:
    """Add to the checkpoint's template what the makers' code decides for it."""
    source = template_with_bos(checkpoint).removesuffix("\n")  # as Jinja does
    if "enable_thinking" in source:
        source = "{% set enable_thinking = enable_thinking | default(false) %}" + source
    if hears(checkpoint.config) and (opening := _SPOKEN.get(version_of(checkpoint.config))):
        heard = f"'{_SOUND}' in messages | map(attribute='content') | join"
        source += f"{{% if add_generation_prompt and {heard} %}}{opening}{{% endif %}}"
    return source


class ResampledProcessor(MiniCPMProcessor):
    """Their templates know only text, and their code puts each piece of media on its own line."""

    placeholders: Mapping[Modality, str] = {"image": _FILL, "video": _FILL}
    untemplated = ("image", "video", "audio")
    separator = "\n"
    labelled = ("image",)

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        config = checkpoint.config
        self._unit, self._queries = self._patch, int(config.get("query_num", 64))
        self._packs, self._nests = most_packed(config) > 1, version_of(config) == "2.5"
        if self._nests:
            self.label = ""
        if hears(config):
            self._step: int = config.get("audio_pool_step", 5)
            positions: int = config["audio_config"].get("max_source_positions", 1500)
            self._samples = 2 * _HOP * positions
            self.placeholders = {**self.placeholders, "audio": _SOUND}
            self.sound_rate = 50 / self._step

    def sound(self, wave: np.ndarray, digest: bytes) -> View:
        """Give a recording as pieces of the tower's length, in one span of the prompt."""

        def count(samples: int) -> tuple[int, int]:
            positions = max(self._step, math.ceil(samples / (2 * _HOP)))
            return positions, positions // self._step

        runs = sound_runs(wave, digest, self._samples, _FILL, count)
        seen = SeenMedia("audio", sum(run.length for run in runs))
        return View(["<|audio_start|>", *runs, "<|audio_end|>"], seen)

    def _tokens(self, size: Size) -> int:
        return self._queries

    def _grid(self, runs: list[Run], columns: int) -> list[str | Run]:
        """2.5 marks each slice as a picture, and all of them together as a slice."""
        if not (self._nests and runs):
            return super()._grid(runs, columns)
        return ["<slice>", *self._rows(runs, columns, "image"), "</slice>"]

    def _clip(self, video: Video, options: MediaOptions, room: Room, sizer: Sizer) -> Clip:
        """4.5 packs as few frames into a slice as the room allows."""
        if not self._packs:
            return plan(video, options, room, _RULES, sizer)
        frames = choose_frames(video, options, room.aim, _PACKED, sizer)
        slices = min(_MOST_SLICES, max(1, room.aim // (self._queries + _PACKED.text_tokens)))
        group = min(_PACKED.group, math.ceil(len(frames) / slices))
        return fit_frames(video, frames, room, replace(_PACKED, group=group), sizer)

    def _frames(self, runs: list[Run]) -> list[str | Run]:
        return self._rows(runs, 1, "image")
