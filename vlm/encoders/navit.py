"""SigLIP at any shape, as NaViT does it: each patch takes the nearest row of a position table."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from vlm.checkpoint import Json
from vlm.encoders.block import Stack, blocks_up_to
from vlm.encoders.clip import encoder_blocks
from vlm.encoders.patches import Patches
from vlm.inputs import MediaItem
from vlm.layers.linear import Linear
from vlm.layers.weights import Weights

SO400M = {
    "hidden_size": 1152,
    "intermediate_size": 4304,
    "num_hidden_layers": 27,
    "num_attention_heads": 16,
    "patch_size": 14,
    "hidden_act": "gelu_pytorch_tanh",
    "layer_norm_eps": 1e-6,
}


class NavitTower:
    """Its states are those of `layer`, an index into transformers' `hidden_states`, unnormed."""

    def __init__(self, config: Json, image_config: Json, layer: int, weights: Weights) -> None:
        """`config` leaves nothing out."""
        width, patch = config["hidden_size"], config["patch_size"]
        self.width: int = width
        self.side: int = config["image_size"] // patch  # of the table
        self.work_per_patch: int = 2 * config["intermediate_size"] + 8 * width

        self.patches = Patches(weights.backend, image_config, patch, merge=1)
        kernel = (width, 3, patch, patch)
        self.embed = Linear.from_convolution(weights / "embeddings.patch_embedding", kernel, True)
        self.table = weights.take("embeddings.position_embedding.weight", self.side**2, width)
        self.stack = Stack(weights.backend, blocks_up_to(encoder_blocks(config, weights), layer))

    def __call__(self, items: Sequence[MediaItem]) -> Sequence[Tensor]:
        """Compute [patches, width] as two terms of a sum, which last until the next graph runs."""
        x, attend = self.patches.pack(items)
        rows = [np.tile(table_rows(*x.grid[1:], self.side).ravel(), x.grid[0]) for x in items]
        positions = self.table[self.embed.backend.upload(np.concatenate(rows))]
        return self.stack([self.embed(x), positions], [attend], None)


@lru_cache(maxsize=256)
def table_rows(rows: int, columns: int, side: int) -> np.ndarray:
    """Give [rows, columns]: each patch's row of a table of `side` by `side` positions.

    It takes the reference's steps in float32, since rounding decides a patch that lies on an edge.
    """
    edges = torch.arange(1 / side, 1.0, 1 / side)
    down, across = (
        torch.bucketize(torch.arange(n) * (1 / torch.tensor(n)), edges, right=True)
        for n in (rows, columns)
    )
    return (down[:, None] * side + across).numpy()
