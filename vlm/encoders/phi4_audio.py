"""Phi-4-multimodal's audio tower: a Conformer over log-mel frames, with a token for every 80 ms.

An item is at most 40 s of sound, which attend to each other. Its grid is (1, 1, positions). One
that continues a recording begins a position early, for the convolutions that make its first token.
"""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from itertools import product

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from vlm.backends import Backend
from vlm.checkpoint import Json
from vlm.encoders.conformer import History, convolve
from vlm.encoders.encoder import Chain
from vlm.encoders.masked import BiasedAttention
from vlm.encoders.mel import kaldi_filters
from vlm.errors import LoadError
from vlm.inputs import MediaItem
from vlm.layers.linear import Linear
from vlm.layers.mlp import GatedMLP
from vlm.layers.norm import Norm
from vlm.layers.weights import ALL, Weights, halves

_WINDOW, _HOP, _FFT = 400, 160, 512  # samples in a frame, between frames, and in its transform
_PREEMPHASIS, _HIGHEST_HERTZ = 0.97, 7690
_FRAMES = 8  # in a token
_AT_ONCE = 64  # tokens that are subsampled together; each takes 160 values for every channel
_LONGEST = 512  # positions in the table of biases: an item's 500, in aligned rows
_EPS = 1e-5
_REPLAYED_ROWS = (128, 512, 1024)
_FIXED = {
    "activation": "swish",
    "conv_activation": "swish",
    "conv_glu_type": "swish",
    "input_layer": "nemo_conv",
    "time_reduction": _FRAMES,
    "causal": True,
    "chunk_size": -1,
}


class LogMel:
    """Kaldi's filter banks, computed on the device, and normalised by stored statistics."""

    def __init__(self, bins: int, weights: Weights) -> None:
        self._backend = backend = weights.backend
        # Pre-emphasis, the window and the transform are all linear, so they are one matrix.
        emphasis = np.eye(_WINDOW) - _PREEMPHASIS * np.eye(_WINDOW, k=1)
        emphasis[0, 0] -= _PREEMPHASIS  # a frame's first sample stands in for the one before it
        basis = np.fft.rfft(32768 * emphasis * np.hamming(_WINDOW), _FFT)
        self._basis = backend.upload(np.hstack([basis.real, basis.imag]).astype(np.float32))
        self._filters = backend.upload(np.tile(kaldi_filters(bins, _FFT, _HIGHEST_HERTZ), (2, 1)))
        wide = weights.in_dtype(torch.float32)
        self._mean, self._gain = wide.take("global_mean", bins), wide.take("global_invstd", bins)

    def __call__(self, wave: np.ndarray) -> Tensor:
        """Compute float32 [frames, bins]. A wave too short for one frame is filled with silence."""
        x = F.pad(self._backend.upload(wave), (0, max(0, _WINDOW - len(wave))))
        power = (x.unfold(0, _WINDOW, _HOP) @ self._basis).square_()
        return (power @ self._filters).clamp_(min=1).log_().sub_(self._mean).mul_(self._gain)


class Subsampler:
    """Three 3x3 convolutions of stride 2 over time and frequency, the last two separable.

    They are matmuls and sums, so that no length of recording needs a convolution plan of its own.
    """

    def __init__(self, bins: int, channels: int, width: int, weights: Weights) -> None:
        conv, kernel = weights / "conv", (channels, 1, 3, 3)
        self._first = Linear.from_convolution(conv / 0, kernel, bias=True)
        self._separable = [
            (
                Linear.from_convolution(conv / i, kernel, bias=True),
                Linear.from_convolution(conv / (i + 1), (channels, channels, 1, 1), bias=True),
            )
            for i in (2, 5)
        ]
        self._out = Linear.load(weights / "out", channels * -(-bins // _FRAMES), width, bias=True)

    def __call__(self, mel: Tensor) -> Tensor:
        """Compute [positions, width]. A position sees its own frames, and the one before's."""
        step = _AT_ONCE * _FRAMES
        runs = [(max(at - _FRAMES, 0), at) for at in range(0, len(mel), step)]
        return torch.cat([self._run(mel[lead : at + step])[at > 0 :] for lead, at in runs])

    def _run(self, mel: Tensor) -> Tensor:
        windows = _windows(mel[..., None])
        x = self._first(windows.reshape(-1, 9)).relu_().view(*windows.shape[:2], -1)
        for depthwise, pointwise in self._separable:
            x = _depthwise(x, depthwise)
            x = pointwise(x.flatten(0, 1)).relu_().view_as(x)
        return self._out(x.transpose(1, 2).flatten(1))


def _windows(x: Tensor) -> Tensor:
    """View [time, frequency, channels] as [half, half, channels, 3, 3]."""
    return F.pad(x, (0, 0, 1, 1, 1, 1)).unfold(0, 3, 2).unfold(1, 3, 2)


def _depthwise(x: Tensor, taps: Linear) -> Tensor:
    assert isinstance(taps.weight, Tensor) and taps.bias is not None
    windows, total = _windows(x), taps.bias.float()
    for i, j in product(range(3), repeat=2):
        total = total.addcmul(windows[..., i, j], taps.weight[:, 3 * i + j])
    return total.to(x.dtype)


class ConformerBlock:
    """Half an MLP, attention, a gated causal convolution, another half of an MLP, and a norm."""

    def __init__(self, config: Json, weights: Weights) -> None:
        width, inner, conv = config["attention_dim"], config["linear_units"], weights / "conv"
        self._backend, self._heads = weights.backend, config["attention_heads"]

        def mlp(stored: Weights) -> Chain:
            first = [stored.shard(outputs=x) / "net.0.linear" for x in halves(ALL, inner)]
            up, gate = (Linear.load(each, width, 2 * inner, bias=True) for each in first)
            down = Linear.load(stored / "net.2", inner, width, bias=True)
            norm = Norm.layer(stored / "layer_norm", width, _EPS)
            return Chain(norm, GatedMLP(Linear.stack([gate, up]), down))

        def pointwise(name: str, outputs: int) -> Linear:
            return Linear.from_convolution(conv / name, (outputs, width, 1), bias=True)

        self.first_mlp, self.last_mlp = (mlp(weights / f"feed_forward_{x}") for x in ("in", "out"))
        self.attention_norm = Norm.layer(weights / "layer_norm_att", width, _EPS)
        qkv = {f"linear_{name}": width for name in "qkv"}
        self.qkv = Linear.fused(weights / "self_attn", width, qkv, bias=True)
        self.out = Linear.load(weights / "self_attn.linear_out", width, width, bias=True)

        self.convolution_norm = Norm.layer(conv / "layer_norm", width, _EPS)
        self.glu = pointwise("glu.ext_pw_conv_1d", 2 * width)
        self.glu_bias = torch.cat([conv.take(f"glu.b{i}", 1, width, 1).view(-1) for i in (1, 2)])
        self.taps = conv.take("dw_sep_conv_1d.dw_conv.weight", width, 1, config["kernel_size"])
        self.taps_bias = conv.take("dw_sep_conv_1d.dw_conv.bias", width)
        self.mix = pointwise("dw_sep_conv_1d.pw_conv", width)
        self.convolution_out = pointwise("ext_pw_conv_1d", width)
        self.norm = Norm.layer(weights / "layer_norm", width, _EPS)

    def __call__(
        self, x: Tensor, attend: Callable[..., Tensor], look_back: Callable[..., Tensor]
    ) -> Tensor:
        x = x.add(self.first_mlp(x), alpha=0.5)
        qkv = self.qkv(self.attention_norm(x)).view(len(x), 3, self._heads, -1)
        x = x + self.out(attend(qkv).flatten(1))
        values, gates = (self.glu(self.convolution_norm(x)) + self.glu_bias).chunk(2, dim=1)
        convolved = look_back(values * F.silu(gates), self.taps) + self.taps_bias
        x = x + self.convolution_out(F.silu(self.mix(convolved)))
        return self.norm(x.add(self.last_mlp(x), alpha=0.5))


class SpeechTower:
    """The whole tower, from the waveform on. `config` has the makers' names for its fields."""

    def __init__(self, config: Json, weights: Weights) -> None:
        for name, value in _FIXED.items():
            if config.get(name, value) != value:
                raise LoadError(f"an audio tower whose {name} is {config[name]!r} is not supported")
        width, bins = config["attention_dim"], config["input_size"]
        self.width: int = width
        self.work_per_token: int = 2 * config["linear_units"] + 16 * width
        self._backend: Backend = weights.backend
        self._taps: int = config["kernel_size"]

        self.mel = LogMel(bins, weights / "encoder_embedding")
        channels = config["nemo_conv_settings"]["conv_channels"]
        self.subsample = Subsampler(bins, channels, width, weights / "embed")
        farthest = config["relative_attention_bias_args"]["t5_bias_max_distance"]
        stored = weights / "relative_attention_bias_layer.bias_values"
        self._by_distance = stored.take("weight", 2 * farthest, config["attention_heads"])
        layers = range(config["num_blocks"])
        self.blocks = [ConformerBlock(config, weights / "encoders" / i) for i in layers]
        self._run = weights.backend.replayed(self._body, _REPLAYED_ROWS)

    def __call__(self, items: Sequence[MediaItem]) -> Tensor:
        """Compute [tokens, width], which is valid only until the next graph runs."""
        x, lengths = torch.cat([*map(self._embed, items)]), [item.tokens for item in items]
        look_back = partial(_look_back, History.of(self._backend, lengths, self._taps))
        return self._run([x], [BiasedAttention(lengths, self._bias), look_back])[0]

    @cached_property
    def _bias(self) -> Tensor:
        places, count = np.arange(_LONGEST), len(self._by_distance)
        distances = (places - places[:, None] + count // 2).clip(0, count - 1)
        return self._by_distance.T[:, self._backend.upload(distances)].contiguous()

    def _embed(self, item: MediaItem) -> Tensor:
        assert item.data is not None
        return self.subsample(self.mel(item.data).to(self._backend.dtype))[-item.tokens :]

    def _body(
        self, inputs: Sequence[Tensor], pauses: Sequence[Callable[..., Tensor]]
    ) -> Sequence[Tensor]:
        (x,) = inputs
        for block in self.blocks:
            x = block(x, *pauses)
        return [x]


def _look_back(history: History, x: Tensor, taps: Tensor, out: Tensor | None = None) -> Tensor:
    convolved = convolve(taps, x, history)
    return convolved if out is None else out.copy_(convolved)
