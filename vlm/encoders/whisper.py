"""Whisper's encoder, from the waveform on, as an audio tower.

An item is at most 30 s of sound. Its grid is (1, 1, positions), with a position for every 20 ms.
"""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from vlm.backends import Backend
from vlm.backends.types import AttendPacked
from vlm.checkpoint import Json
from vlm.encoders.block import Block, Stack, biased_mlp, slice_lengths
from vlm.encoders.masked import BiasedAttention
from vlm.encoders.mel import fourier_basis, slaney_filters
from vlm.inputs import MediaItem
from vlm.layers.linear import Linear
from vlm.layers.norm import Norm
from vlm.layers.weights import Weights

_EPS = 1e-5
_WINDOW, _HOP = 400, 160  # samples in a frame, and between frames


class LogMel:
    """Whisper's log-mel spectrogram, computed on the device."""

    def __init__(self, backend: Backend, bins: int, frames: int) -> None:
        self._backend, self._samples = backend, frames * _HOP
        self._basis = backend.upload(fourier_basis(_WINDOW, _WINDOW))
        self._filters = backend.upload(np.tile(slaney_filters(bins, _WINDOW), (2, 1)))

    def __call__(self, wave: np.ndarray) -> Tensor:
        """Compute float32 [frames, bins], of `wave` and as much silence as fills the frames."""
        x = F.pad(self._backend.upload(wave), (0, self._samples - len(wave)))
        x = F.pad(x[None], (_WINDOW // 2, _WINDOW // 2), mode="reflect")[0]
        power = (x.unfold(0, _WINDOW, _HOP)[:-1] @ self._basis).square_()
        levels = (power @ self._filters).clamp_(min=1e-10).log10_()
        return (torch.maximum(levels, levels.max() - 8) + 4) / 4


class WhisperTower:
    """Two convolutions and a transformer. A token is `merge` consecutive positions.

    Its states come before the final `norm`, which some families apply only after pooling.
    """

    def __init__(self, config: Json, merge: int, weights: Weights) -> None:
        width, inner = config.get("d_model", 1280), config.get("encoder_ffn_dim", 5120)
        bins, length = config.get("num_mel_bins", 128), config.get("max_source_positions", 1500)
        activation, self._backend = config.get("activation_function", "gelu"), weights.backend
        self.width: int = width
        self._merge = merge
        self.work_per_token: int = merge * (2 * inner + 8 * width)

        self.mel = LogMel(weights.backend, bins, 2 * length)
        self.first = Linear.from_convolution(weights / "conv1", (width, bins, 3), bias=True)
        self.second = Linear.from_convolution(weights / "conv2", (width, width, 3), bias=True)
        self.positions = weights.take("embed_positions.weight", length, width)
        blocks = [
            Block(
                config.get("encoder_attention_heads", 20),
                Norm.layer(block / "self_attn_layer_norm", width, _EPS),
                _qkv(block / "self_attn", width),
                Linear.load(block / "self_attn.out_proj", width, width, bias=True),
                Norm.layer(block / "final_layer_norm", width, _EPS),
                biased_mlp(block / "fc1", block / "fc2", (width, inner, width), activation),
            )
            for block in (weights / "layers" / i for i in range(config.get("encoder_layers", 32)))
        ]
        self.stack = Stack(weights.backend, blocks)
        self.norm = Norm.layer(weights / "layer_norm", width, _EPS)

    def __call__(self, items: Sequence[MediaItem]) -> Tensor:
        """Compute the states. Padding is left out, which equals masking it."""
        x = torch.cat([self._embed(item) for item in items])
        residual = torch.cat([self.positions[: item.grid[2]] for item in items])
        x, residual = self.stack([x, residual], [self._attention(slice_lengths(items))], None)
        # Positions that do not fill an item's last token have been heard by the others.
        states = zip(items, (x + residual).split([item.grid[2] for item in items]), strict=True)
        whole = torch.cat([each[: item.tokens * self._merge] for item, each in states])
        return whole.view(-1, self._merge, self.width)

    def _attention(self, lengths: np.ndarray) -> AttendPacked:
        return self._backend.packed_attention(lengths)

    def _frames(self, positions: int, samples: int) -> int:
        return 2 * positions + 1  # the last position sees one frame of the silence that follows it

    def _embed(self, item: MediaItem) -> Tensor:
        assert item.data is not None
        frames = self._frames(item.grid[2], len(item.data))
        x = self.mel(item.data)[:frames].to(self._backend.dtype)
        for convolution, stride in ((self.first, 1), (self.second, 2)):
            windows = F.pad(x, (0, 0, 1, 1)).unfold(0, 3, stride).flatten(1)
            x = self._backend.activate(convolution(windows), "gelu")
        return x[: item.grid[2]]


class StreamingWhisperTower(WhisperTower):
    """MiniCPM-o's variant. A position hears its own `chunk` and all before it, or at 0, all."""

    def __init__(self, config: Json, merge: int, chunk: int, weights: Weights) -> None:
        super().__init__(config, merge, weights)
        self._chunk = chunk

    @cached_property
    def _bias(self) -> Tensor:
        side = len(self.positions) + -len(self.positions) % 16  # kernels want aligned rows
        chunks = np.arange(side) // self._chunk
        bias = np.where(chunks > chunks[:, None], -np.inf, 0).astype(np.float32)
        return self._backend.upload(bias[None]).to(self._backend.dtype)

    def _attention(self, lengths: np.ndarray) -> AttendPacked:
        if self._chunk <= 0:
            return super()._attention(lengths)
        return BiasedAttention(lengths.tolist(), self._bias)

    def _frames(self, positions: int, samples: int) -> int:
        return max(-(-samples // _HOP), 2 * positions - 1)  # silence only fills a first token


def _qkv(weights: Weights, width: int) -> Linear:
    """Load the fused projection. Keys have no bias."""
    return Linear.stack([Linear.load(weights / f"{x}_proj", width, width, x != "k") for x in "qkv"])
