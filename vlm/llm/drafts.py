"""Draft heads: one layer that guesses the next token from a token and the state before it.

That state is the decoder's, or for a further guess the head's own. Since there is only one
layer, a row's key and value follow from those two inputs alone, with no attention.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from vlm.backends.types import Rows
from vlm.errors import LoadError
from vlm.layers.linear import Linear
from vlm.layers.norm import Norm
from vlm.layers.vocabulary import Embedding, Head
from vlm.layers.weights import Weights
from vlm.llm.batch import ForwardBatch
from vlm.llm.config import DecoderConfig
from vlm.llm.decoder import Decoder, Layer


class DraftHead(ABC):
    taps: Sequence[int]  # what it reads of the decoder

    def __init__(self, config: DecoderConfig, layer: Layer, embedding: Embedding) -> None:
        self.config, self._layer, self._embedding = config, layer, embedding
        self._rotary = config.rope.rotary(layer.mlp_norm.backend)

    def store(self, batch: ForwardBatch, states: Tensor) -> tuple[Tensor, Tensor]:
        """Writes the rows' keys and values. Returns their queries and their residual."""
        x = self._embedding(batch.token_ids, batch.adapters)
        for row, features in batch.features:
            x[row : row + len(features)] = features[:, : x.shape[1]]
        (rows, residual), angles = self._enter(x, states), self._rotary(batch.positions)
        queries = self._layer.attention.store(rows, angles, batch.slots, batch.caches[0], None)
        return queries, residual

    def __call__(self, batch: ForwardBatch, states: Tensor) -> tuple[Tensor, Tensor]:
        """Its guess for each row, and the state for the guess after that."""
        queries, residual = self.store(batch, states)
        x = self._layer.attention.output(batch.attend(queries, batch.caches[0]), None)
        return self._guess(*self._layer.finish(x, residual, [], None), batch.adapters)

    @abstractmethod
    def condense(self, tapped: list[Tensor]) -> Tensor:
        """The states that the decoder's rows stand for."""

    @abstractmethod
    def _enter(self, embedded: Tensor, states: Tensor) -> tuple[Rows, Tensor]:
        """What attention reads, and the residual."""

    @abstractmethod
    def _guess(self, x: Tensor, residual: Tensor, adapters: Tensor | None) -> tuple[Tensor, Tensor]:
        """From the layer's output."""


class Eagle3(DraftHead):
    def __init__(
        self,
        config: DecoderConfig,
        weights: Weights,
        decoder: Decoder,
        taps: Sequence[int],
        norm_before_residual: bool,
    ) -> None:
        """The config's vocabulary is the head's own, a part of the decoder's."""
        width, eps, words = config.width, config.norm_eps, decoder.config.vocab_size
        scope, embedding = weights.either("layers.0", "midlayer"), decoder.embedding
        if weights.has("embed_tokens"):
            embedding = Embedding(weights / "embed_tokens", words, width)
        super().__init__(config, Layer(config, scope, False, 2 * width), embedding)
        self.taps, self._norm_before_residual = taps, norm_before_residual
        self._condense = Linear.load(weights / "fc", len(taps) * width, width, bias=False)
        self._state_norm = Norm.rms(scope / "hidden_norm", width, eps)
        self._norm = Norm.rms(weights / "norm", width, eps)
        self._head = Head.load(weights / "lm_head", config.vocab_size, width)  # never tied
        ids = torch.arange(config.vocab_size)
        if weights.has("d2t") or config.vocab_size != words:
            offsets = weights.in_dtype(torch.int64).take("d2t", config.vocab_size)
            ids = ids if offsets.is_meta else ids + offsets.cpu()
        if not 0 <= ids.min() <= ids.max() < words:
            raise LoadError(f"its d2t points outside the model's vocabulary of {words}")
        self._ids = ids.to(weights.backend.device)
        weights.source.skip("t2d")  # the same, as a mask

    def condense(self, tapped: list[Tensor]) -> Tensor:
        return self._condense(torch.cat(tapped, 1))

    def _enter(self, embedded: Tensor, states: Tensor) -> tuple[Rows, Tensor]:
        normed = self._state_norm(states)
        rows = torch.cat([self._layer.attention_norm(embedded), normed], 1)
        return rows, normed if self._norm_before_residual else states

    def _guess(self, x: Tensor, residual: Tensor, adapters: Tensor | None) -> tuple[Tensor, Tensor]:
        normed, states = self._norm.add(x, residual)
        return self._ids[self._head(normed).argmax(-1)], states


class NextN(DraftHead):
    """The layer that GLM-4.5 and DeepSeek-V3 store after their last."""

    def __init__(self, decoder: Decoder) -> None:
        config, width = decoder.config, decoder.config.width
        weights = replace(decoder.stored_layers, adapters=()) / config.layers
        super().__init__(config, Layer(config, weights, experts=True), decoder.embedding)
        self.taps, self._head = [config.layers], decoder.head
        self._token_norm, self._state_norm, self._norm = (
            Norm.rms(weights / name, width, config.norm_eps)
            for name in ("enorm", "hnorm", "shared_head.norm")
        )
        self._mix = Linear.load(weights / "eh_proj", 2 * width, width, bias=False)
        for copy in ("embed_tokens", "shared_head.head"):  # of the decoder's own
            (weights / copy).skip()

    def condense(self, tapped: list[Tensor]) -> Tensor:
        return tapped[0]

    def _enter(self, embedded: Tensor, states: Tensor) -> tuple[Rows, Tensor]:
        x = self._mix(torch.cat([self._token_norm(embedded), self._state_norm(states)], 1))
        return self._layer.attention_norm.feed(self._layer.attention.qkv, x, None)

    def _guess(self, x: Tensor, residual: Tensor, adapters: Tensor | None) -> tuple[Tensor, Tensor]:
        states = self._norm.add(x, residual)[0]
        return self._head(states, adapters).argmax(-1), states
