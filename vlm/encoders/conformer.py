"""Gemma 4's audio tower: a causal Conformer over log-mel frames, with a token for every 40 ms.

An item is at most 30 s of sound. Items are packed into one run of rows. Only attention and the
depthwise convolution look at other rows, and both look back a few rows within the same item.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from vlm.backends import Backend
from vlm.checkpoint import Json
from vlm.encoders.clipped import load_joined
from vlm.encoders.encoder import Chain
from vlm.encoders.mel import fourier_basis, htk_filters
from vlm.errors import LoadError
from vlm.inputs import MediaItem
from vlm.layers.linear import Linear
from vlm.layers.norm import Norm
from vlm.layers.weights import Weights

_WINDOW, _HOP, _FFT = 320, 160, 512  # samples in a frame, between frames, and in its transform
_MEL_FLOOR = 1e-3
_EPS = 1e-6
_REPLAYED_ROWS = (256, 768, 1536)


@dataclass(frozen=True)
class History:
    """For each row, the last few rows up to itself, oldest first."""

    rows: Tensor  # [rows, reach]
    missing: Tensor  # [rows, reach, 1]: true for those that would lie before the item's start

    @staticmethod
    def of(backend: Backend, lengths: Sequence[int], reach: int) -> "History":
        """Lay it out for items of these lengths."""
        starts = np.repeat(np.cumsum(lengths) - lengths, lengths)[:, None]
        rows = np.arange(len(starts))[:, None] + np.arange(1 - reach, 1)
        return History(
            backend.upload(rows.clip(starts)), backend.upload((rows < starts)[..., None])
        )


Mixer = Callable[[Tensor, History], Tensor]
Mix = Callable[[Tensor, Mixer], Tensor]  # runs a mixer with the history that it needs


class LogMel:
    """Gemma's log-mel spectrogram, computed on the device."""

    def __init__(self, backend: Backend, bins: int) -> None:
        self._backend = backend
        self._basis = backend.upload(fourier_basis(_WINDOW, _FFT))
        self._filters = backend.upload(htk_filters(bins, _FFT))

    def __call__(self, wave: np.ndarray) -> Tensor:
        """Compute float32 [frames, bins]. A wave too short for one frame is filled with silence."""
        x = F.pad(self._backend.upload(wave), (_WINDOW // 2, max(0, _HOP + 1 - len(wave))))
        spectrum = x[:-1].unfold(0, _WINDOW, _HOP) @ self._basis
        return (torch.hypot(*spectrum.chunk(2, dim=1)) @ self._filters + _MEL_FLOOR).log_()


class Subsampler:
    """Two 3x3 convolutions of stride 2 over time and frequency, then a linear layer."""

    def __init__(self, config: Json, weights: Weights) -> None:
        first, second = config.get("subsampling_conv_channels", (128, 32))
        self.bins: int = first  # the reference takes the two to be equal
        self.layers = []
        for i, (inputs, outputs) in enumerate([(1, first), (first, second)]):
            layer = weights / f"layer{i}"
            gain, eps = layer.take("norm.weight", outputs), config.get("rms_norm_eps", _EPS)
            # As a matmul, so that no length of recording needs a convolution plan of its own
            convolution = Linear.from_convolution(layer / "conv", (outputs, inputs, 3, 3), False)
            norm = Norm(weights.backend, gain, gain.new_zeros(outputs), eps)  # LayerNorm
            self.layers.append(Chain(convolution, norm, F.relu))
        flat, width = self.bins // 4 * second, config["hidden_size"]
        self.project = Linear.load(weights / "input_proj_linear", flat, width, bias=False)

    def __call__(self, mel: Tensor) -> Tensor:
        x = mel[..., None]  # [time, frequency, channels]
        for layer in self.layers:
            windows = F.pad(x, (0, 0, 1, 1, 1, 1)).unfold(0, 3, 2).unfold(1, 3, 2)
            x = layer(windows.flatten(2).flatten(0, 1)).unflatten(0, windows.shape[:2])
        return self.project(x.flatten(1))


class LocalAttention:
    """Attention over the last `reach` rows, with a key for each distance and capped scores."""

    def __init__(self, config: Json, reach: int, weights: Weights) -> None:
        self._width, self._heads = config["hidden_size"], config["num_attention_heads"]
        self._cap, self._reach = config.get("attention_logit_cap", 50.0), reach
        self._backend = weights.backend
        self._gains = weights.take("per_dim_scale", self._width // self._heads)
        self._distances = Linear.load(weights / "relative_k_proj", self._width, self._width, False)

    @cached_property
    def _constants(self) -> tuple[Tensor, Tensor]:
        """The scale of a query's values, and [reach, heads, head_dim]: each distance's key."""
        rates = np.geomspace(1, 1e-4, self._width // 2)
        turns = np.arange(self._reach)[::-1, None] * rates
        waves = self._backend.upload(np.hstack([np.sin(turns), np.cos(turns)]).astype(np.float32))
        keys = self._distances(waves.to(self._backend.dtype)).view(self._reach, self._heads, -1)
        scale = F.softplus(self._gains.float()) * len(self._gains) ** -0.5 / math.log(2)
        return scale, keys.float()

    def __call__(self, qkv: Tensor, history: History) -> Tensor:
        scale, distance_keys = self._constants
        q, k, v = qkv.view(len(qkv), 3, self._heads, -1).float().unbind(1)
        keys = (k * math.log2(1 + math.e))[history.rows].add_(distance_keys)
        scores = keys.mul_((q * scale)[:, None]).sum(-1)  # [rows, reach, heads]
        scores = (scores / self._cap).tanh_() * self._cap
        shares = scores.masked_fill_(history.missing, -math.inf).softmax(1)
        return v[history.rows].mul_(shares[..., None]).sum(1).flatten(1).to(qkv.dtype)


def convolve(taps: Tensor, x: Tensor, history: History) -> Tensor:
    """Apply a causal depthwise convolution, whose `taps` are [width, 1, reach]."""
    behind = x[history.rows].masked_fill_(history.missing, 0).float()
    return behind.mul_(taps[:, 0].T).sum(1).to(x.dtype)


class ConformerBlock:
    """Half an MLP, attention, a gated convolution, another half of an MLP, and a norm."""

    def __init__(self, config: Json, reach: int, taps: int, weights: Weights) -> None:
        width, clipped = config["hidden_size"], config.get("use_clipped_linears", True)
        activate = partial(weights.backend.activate, name=config.get("hidden_act", "silu"))
        eps = config.get("rms_norm_eps", _EPS)  # only the convolution's norms follow the config
        attention, convolution = weights / "self_attn", weights / "lconv1d"

        def mlp(stored: Weights) -> Chain:
            return Chain(
                Norm.rms(stored / "pre_layer_norm", width, _EPS),
                load_joined(stored, ["ffw_layer_1"], (width, 4 * width), clipped),
                activate,
                load_joined(stored, ["ffw_layer_2"], (4 * width, width), clipped),
                Norm.rms(stored / "post_layer_norm", width, _EPS),
            )

        self.mlp_share: float = config.get("residual_weight", 0.5)
        self.first_mlp, self.last_mlp = (mlp(weights / f"feed_forward{i}") for i in (1, 2))
        self.before_attention = Chain(
            Norm.rms(weights / "norm_pre_attn", width, _EPS),
            load_joined(attention, ["q_proj", "k_proj", "v_proj"], (width, width), clipped),
        )
        self.attention = LocalAttention(config, reach, attention)
        self.after_attention = Chain(
            load_joined(attention, ["post"], (width, width), clipped),
            Norm.rms(weights / "norm_post_attn", width, _EPS),
        )
        self.before_convolution = Chain(
            Norm.rms(convolution / "pre_layer_norm", width, eps),
            load_joined(convolution, ["linear_start"], (width, 2 * width), clipped),
            F.glu,
        )
        kernel = convolution.take("depthwise_conv1d.weight", width, 1, taps)
        self.convolution = partial(convolve, kernel)
        self.after_convolution = Chain(
            Norm.rms(convolution / "conv_norm", width, eps),
            activate,
            load_joined(convolution, ["linear_end"], (width, width), clipped),
        )
        self.norm = Norm.rms(weights / "norm_out", width, _EPS)

    def __call__(self, x: Tensor, attend: Mix, look_back: Mix) -> Tensor:
        x = x.add(self.first_mlp(x), alpha=self.mlp_share)
        x = x + self.after_attention(attend(self.before_attention(x), self.attention))
        x = x + self.after_convolution(look_back(self.before_convolution(x), self.convolution))
        return self.norm(x.add(self.last_mlp(x), alpha=self.mlp_share))


class ConformerTower:
    """The whole tower, from the waveform on."""

    def __init__(self, config: Json, weights: Weights) -> None:
        reach, taps = (
            config.get("attention_context_left", 13) - 1,
            config.get("conv_kernel_size", 5),
        )
        if config.get("attention_context_right") or config.get("attention_chunk_size", 12) != reach:
            raise LoadError(
                "the audio tower's attention must look back exactly one chunk, and not ahead"
            )
        inner, self._backend, self._reaches = config["hidden_size"], weights.backend, (reach, taps)
        self.width: int = config.get("output_proj_dims", 1536)
        self.work_per_token: int = (4 * reach + 24) * inner  # keys and values in reach, in float32

        self.subsample = Subsampler(config, weights / "subsample_conv_projection")
        self.mel = LogMel(weights.backend, self.subsample.bins)
        layers = range(config["num_hidden_layers"])
        self.blocks = [ConformerBlock(config, reach, taps, weights / "layers" / i) for i in layers]
        self.project = Linear.load(weights / "output_proj", inner, self.width, bias=True)
        self._run = weights.backend.replayed(self._body, _REPLAYED_ROWS)

    def __call__(self, items: Sequence[MediaItem]) -> Tensor:
        x, lengths = (
            torch.cat([self._embed(item) for item in items]),
            [each.tokens for each in items],
        )
        mixes = [partial(_mix, History.of(self._backend, lengths, n)) for n in self._reaches]
        (x,) = self._run([x], mixes)
        return self.project(x)[:, None]

    def _embed(self, item: MediaItem) -> Tensor:
        assert item.data is not None
        return self.subsample(self.mel(item.data).to(self._backend.dtype))

    def _body(self, inputs: Sequence[Tensor], mixes: Sequence[Mix]) -> Sequence[Tensor]:
        (x,) = inputs
        for block in self.blocks:
            x = block(x, *mixes)
        return [x]


def _mix(history: History, x: Tensor, mixer: Mixer, out: Tensor | None = None) -> Tensor:
    mixed = mixer(x, history)
    return mixed if out is None else out.copy_(mixed)
