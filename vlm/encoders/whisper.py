"""Whisper's encoder from the waveform on, and the pooling and projection that Qwen2-Audio adds.

An item is at most 30 s of sound. Its grid is (1, 1, positions), with a position for every 20 ms.
"""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from vlm.backends import Backend
from vlm.checkpoint import Json
from vlm.encoders.block import Block, Stack, biased_mlp, slice_lengths
from vlm.inputs import MediaItem
from vlm.layers.linear import Linear
from vlm.layers.norm import Norm
from vlm.layers.weights import Weights

_EPS = 1e-5
_RATE, _WINDOW, _HOP = 16000, 400, 160  # samples: a second, a frame, and between frames


class LogMel:
    """The Fourier transform is a matrix product, so no length needs a plan of its own."""

    def __init__(self, backend: Backend, bins: int, frames: int) -> None:
        self._backend, self._samples = backend, frames * _HOP
        hann = np.hanning(_WINDOW + 1)[:-1]
        basis = np.fft.rfft(np.diag(hann))
        self._basis = backend.upload(np.hstack([basis.real, basis.imag]).astype(np.float32))
        self._filters = backend.upload(np.tile(_mel_filters(bins), (2, 1)).astype(np.float32))

    def __call__(self, wave: np.ndarray) -> Tensor:
        """float32 [frames, bins], of `wave` and as much silence as fills the frames."""
        x = F.pad(self._backend.upload(wave), (0, self._samples - len(wave)))
        x = F.pad(x[None], (_WINDOW // 2, _WINDOW // 2), mode="reflect")[0]
        power = (x.unfold(0, _WINDOW, _HOP)[:-1] @ self._basis).square_()
        levels = (power @ self._filters).clamp_(min=1e-10).log10_()
        return (torch.maximum(levels, levels.max() - 8) + 4) / 4


class WhisperEncoder:
    def __init__(self, config: Json, weights: Weights) -> None:
        width, inner = config.get("d_model", 1280), config.get("encoder_ffn_dim", 5120)
        bins, length = config.get("num_mel_bins", 128), config.get("max_source_positions", 1500)
        activation, self._backend = config.get("activation_function", "gelu"), weights.backend
        self.width: int = width
        self.work_per_position: int = 2 * inner + 8 * width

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
        """[positions, width], before `norm`. Padding is left out, which equals masking it."""
        x = torch.cat([self._embed(item) for item in items])
        residual = torch.cat([self.positions[: item.grid[2]] for item in items])
        attend = self._backend.packed_attention(slice_lengths(items))
        x, residual = self.stack([x, residual], [attend], None)
        return x + residual

    def _embed(self, item: MediaItem) -> Tensor:
        assert item.data is not None
        # The last position sees one frame of the silence that follows it.
        x = self.mel(item.data)[: 2 * item.grid[2] + 1].to(self._backend.dtype)
        for convolution, stride in ((self.first, 1), (self.second, 2)):
            windows = F.pad(x, (0, 0, 1, 1)).unfold(0, 3, stride).flatten(1)
            x = self._backend.activate(convolution(windows), "gelu")
        return x[: item.grid[2]]


class QwenAudioTower:
    def __init__(self, config: Json, feature_width: int, weights: Weights) -> None:
        self.encoder = WhisperEncoder(config, weights / "audio_tower")
        projection = weights / "multi_modal_projector.linear"
        self.project = Linear.load(projection, self.encoder.width, feature_width, bias=True)
        self.feature_width = feature_width
        self.work_per_token = 2 * self.encoder.work_per_position

    def __call__(self, items: Sequence[MediaItem]) -> Tensor:
        """A token is the mean of two positions. An odd last one has been heard by the others."""
        states = self.encoder(items).split([item.grid[2] for item in items])
        x = torch.cat([each[: len(each) // 2 * 2] for each in states])
        return self.project(self.encoder.norm(x.view(len(x) // 2, 2, -1).mean(1)))


def _qkv(weights: Weights, width: int) -> Linear:
    """Keys have no bias."""
    return Linear.stack([Linear.load(weights / f"{x}_proj", width, width, x != "k") for x in "qkv"])


def _mel_filters(bins: int) -> np.ndarray:
    """[frequencies, bins]: triangles of equal area, on Slaney's scale (linear up to 1 kHz)."""
    step = np.log(6.4) / 27
    mels = np.linspace(0, 15 + np.log(_RATE / 2000) / step, bins + 2)
    edges = np.where(mels < 15, mels * 200 / 3, 1000 * np.exp((mels - 15) * step))
    hertz = np.fft.rfftfreq(_WINDOW, 1 / _RATE)
    corners = [edges[i : i + 3] for i in range(bins)]
    return np.stack([np.interp(hertz, c, [0, 2 / (c[2] - c[0]), 0]) for c in corners], axis=1)
