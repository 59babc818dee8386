"""Draft heads: one layer that guesses the next token from a token and the hidden state before it.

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
from vlm.layers.vocabulary import Embedding, Head
from vlm.layers.weights import Weights
from vlm.llm.batch import CacheGroup, ForwardBatch
from vlm.llm.config import DecoderConfig, NextNConfig
from vlm.llm.decoder import Decoder
from vlm.llm.layer import LayerConfig
from vlm.llm.mixers.attention import Attention
from vlm.llm.mixers.latent import LatentAttention


class DraftHead(ABC):
    """What EAGLE3 and NextN share. They differ in how they enter and leave the layer."""

    auxiliary_layers: Sequence[int]  # the decoder's layers whose inputs it reads

    def __init__(
        self, config: LayerConfig, weights: Weights, width: int, embedding: Embedding
    ) -> None:
        self.layer, self._embedding = (
            config.build(replace(weights, in_step=False), width, 0),
            embedding,
        )
        assert isinstance(self.layer.mixer, Attention | LatentAttention) and config.mixer.rope
        self._attention, self._rope = self.layer.mixer, config.mixer.rope
        self.width, self._rotary = width, self._rope.rotary(weights.backend)

    @property
    def cached_layers(self) -> dict[int, CacheGroup]:
        """The cache group of its one layer."""
        return {self.layer.index: self._attention.group}

    def __call__(self, batch: ForwardBatch, states: Tensor) -> tuple[Tensor, Tensor]:
        """Return its guess for each row, and the state for the guess after that."""
        batch = replace(batch, angles={self._rope: self._rotary(batch.positions)})
        rows, residual = self._enter(self._embed(batch), states)
        x = self.layer.backend.group.sum(self._attention(rows, batch))
        return self._guess(*self.layer.feed_forward(x, residual, batch), batch.adapters)

    def store(self, batch: ForwardBatch, states: Tensor) -> None:
        """Only write the rows' keys and values."""
        batch = replace(batch, angles={self._rope: self._rotary(batch.positions)})
        self._attention.store(self._enter(self._embed(batch), states)[0], batch)

    def _embed(self, batch: ForwardBatch) -> Tensor:
        x = self._embedding(batch.token_ids, batch.adapters)
        for row, features in batch.features:
            x[row : row + len(features)] = features[:, : x.shape[1]]
        return x

    @abstractmethod
    def condense(self, auxiliary: list[Tensor]) -> Tensor:
        """Turn the decoder's auxiliary hidden states into one state for each row."""

    @abstractmethod
    def _enter(self, embedded: Tensor, states: Tensor) -> tuple[Rows, Tensor]:
        """Return what attention reads, and the residual."""

    @abstractmethod
    def _guess(
        self, x: Tensor, residual: Tensor | None, adapters: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Return the token and the next state, from the layer's output."""


class Eagle3(DraftHead):
    """A separately trained head, which reads three of the decoder's layers."""

    def __init__(
        self,
        config: DecoderConfig,
        weights: Weights,
        decoder: Decoder,
        auxiliary_layers: Sequence[int],
        norm_before_residual: bool,
    ) -> None:
        """The config's vocabulary is the head's own, a part of the decoder's."""
        width, words = config.width, decoder.config.vocab_size
        scope, embedding = weights.either("layers.0", "midlayer"), decoder.embedding.tokens
        if weights.has("embed_tokens"):
            embedding = Embedding(weights / "embed_tokens", words, width)
        super().__init__(config.layers[0], scope, width, embedding)
        self.auxiliary_layers, self._norm_before_residual = auxiliary_layers, norm_before_residual
        inputs = len(auxiliary_layers) * width
        self._condense = Linear.load(weights / "fc", inputs, width, bias=False)
        self._state_norm = config.norm.build(scope / "hidden_norm", width)
        self._norm = config.norm.build(weights / "norm", width)
        self._head = Head.load(weights / "lm_head", config.vocab_size, width)  # never tied
        ids = torch.arange(config.vocab_size)
        if weights.has("d2t") or config.vocab_size != words:
            offsets = weights.in_dtype(torch.int64).take("d2t", config.vocab_size)
            ids = ids if offsets.is_meta else ids + offsets.cpu()
        if not 0 <= ids.min() <= ids.max() < words:
            raise LoadError(f"its d2t points outside the model's vocabulary of {words}")
        self._ids = ids.to(weights.backend.device)
        weights.source.skip("t2d")  # the same, as a mask

    def condense(self, auxiliary: list[Tensor]) -> Tensor:
        """Project the three states, side by side, into one."""
        return self._condense(torch.cat(auxiliary, 1))

    def _enter(self, embedded: Tensor, states: Tensor) -> tuple[Rows, Tensor]:
        normed = self._state_norm(states)
        rows = torch.cat([self.layer.input_norm(embedded), normed], 1)
        return rows, normed if self._norm_before_residual else states

    def _guess(
        self, x: Tensor, residual: Tensor | None, adapters: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        normed, states = self._norm.add(x, residual)
        return self._ids[self._head(normed).argmax(-1)], states


class NextN(DraftHead):
    """The checkpoint's own multi-token prediction layer, which reads the final hidden states."""

    def __init__(self, config: NextNConfig, weights: Weights, decoder: Decoder) -> None:
        width, depth = decoder.config.width, len(decoder.layers)
        block = weights / config.block if config.block else weights
        super().__init__(config.layer, block, width, decoder.embedding.tokens)
        self.auxiliary_layers, self._head = [depth], decoder.head
        self._token_norm, self._state_norm, self._norm = (
            config.layer.norm.build(weights / name, width)
            for name in (config.token_norm, config.state_norm, config.norm)
        )
        self._mix = Linear.load(weights / config.mix, 2 * width, width, bias=False)
        for copy in ("embed_tokens", "shared_head.head"):  # of the decoder's own
            (weights / copy).skip()

    def condense(self, auxiliary: list[Tensor]) -> Tensor:
        """Take the final hidden states as they are."""
        return auxiliary[0]

    def _enter(self, embedded: Tensor, states: Tensor) -> tuple[Rows, Tensor]:
        x = self._mix(torch.cat([self._token_norm(embedded), self._state_norm(states)], 1))
        return self.layer.input_norm.feed(self._attention.projection, x, None)

    def _guess(
        self, x: Tensor, residual: Tensor | None, adapters: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        states = self._norm.add(x, residual)[0]
        return self._head(states, adapters).argmax(-1), states
