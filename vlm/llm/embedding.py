"""The decoder's input: token embeddings, with the encoders' features in media tokens' places."""

import torch
import torch.nn.functional as F
from torch import Tensor

from vlm.layers.vocabulary import Embedding
from vlm.layers.weights import Weights
from vlm.llm.batch import ForwardBatch


class InputEmbedding:
    """Looks up each row's token, then overwrites the rows of media spans with their features."""

    work_per_token = 0  # values that it keeps for the layers, beyond deepstack's few
    layer_inputs: tuple[int, int] | None = None  # layers and width, if every layer gets an input

    def __init__(self, body: Weights, vocab_size: int, width: int, scale: float = 1.0) -> None:
        """`scale` multiplies text embeddings and not features. It is rounded to their dtype."""
        self.tokens, self._width = Embedding(body / "embed_tokens", vocab_size, width), width
        self._scale = torch.tensor(scale, dtype=body.backend.dtype).item()

    def __call__(self, batch: ForwardBatch) -> tuple[Tensor, Tensor | None]:
        """Return the first layer's input, [rows, width], and any `ForwardBatch.layer_inputs`.

        Features that are wider than the decoder carry deepstack: a block for each of the first
        layers. Text rows get zeros there.
        """
        x, width = self.tokens(batch.token_ids, batch.adapters), self._width
        if self._scale != 1:
            x *= self._scale
        if extra := batch.features[0][1].shape[1] - width if batch.features else 0:
            x = F.pad(x, (0, extra))
        for row, features in batch.features:
            x[row : row + len(features)] = features
        if not extra:
            return x, None
        return x[:, :width].contiguous(), x[:, width:].unflatten(1, (-1, width))
