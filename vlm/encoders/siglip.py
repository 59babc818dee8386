"""SigLIP over square tiles, with the pixel shuffle and projection that Idefics3 puts after it."""

from collections.abc import Sequence

import torch
from einops import rearrange
from torch import Tensor

from vlm.checkpoint import Json
from vlm.encoders.block import Block, Pixels, Stack, biased_mlp, slice_lengths
from vlm.inputs import MediaItem
from vlm.layers.linear import Linear
from vlm.layers.norm import Norm
from vlm.layers.weights import Weights


class SiglipTower:
    def __init__(
        self, config: Json, image_config: Json, shuffle: int, feature_width: int, weights: Weights
    ) -> None:
        width, inner = config.get("hidden_size", 1152), config.get("intermediate_size", 3072)
        eps = config.get("layer_norm_eps", 1e-6)
        activation = config.get("hidden_act") or "gelu_pytorch_tanh"
        self._patch, self._shuffle = config.get("patch_size", 32), shuffle
        self._side = config.get("image_size", 224) // self._patch
        self._backend = weights.backend
        self.feature_width = feature_width
        self.work_per_token: int = shuffle**2 * (2 * inner + 8 * width)

        tower = weights / "vision_model"
        self.pixels = Pixels(weights.backend, image_config)
        kernel = (width, 3, self._patch, self._patch)
        self.embed = Linear.from_convolution(tower / "embeddings.patch_embedding", kernel, True)
        self.positions = tower.take("embeddings.position_embedding.weight", self._side**2, width)
        qkv = {"q_proj": width, "k_proj": width, "v_proj": width}
        blocks = [
            Block(
                config.get("num_attention_heads", 16),
                Norm.layer(block / "layer_norm1", width, eps),
                Linear.fused(block / "self_attn", width, qkv, bias=True),
                Linear.load(block / "self_attn.out_proj", width, width, bias=True),
                Norm.layer(block / "layer_norm2", width, eps),
                biased_mlp(block / "mlp.fc1", block / "mlp.fc2", (width, inner, width), activation),
            )
            for i in range(config.get("num_hidden_layers", 12))
            for block in [tower / "encoder.layers" / i]
        ]
        self.stack = Stack(weights.backend, blocks)
        self.norm = Norm.layer(tower / "post_layernorm", width, eps)
        projection = weights / "connector.modality_projection.proj"
        self.project = Linear.load(projection, width * shuffle**2, feature_width, bias=False)

    def __call__(self, items: Sequence[MediaItem]) -> Tensor:
        tiles = torch.cat([self.pixels(item) for item in items])
        p, s = self._patch, self._shuffle
        tiles = tiles[..., : self._side * p, : self._side * p]  # 384 pixels hold 27 patches of 14
        x = self.embed(rearrange(tiles, "t c (h ph) (w pw) -> (t h w) (c ph pw)", ph=p, pw=p))
        residual = self.positions.repeat(len(tiles), 1)
        attend = self._backend.packed_attention(slice_lengths(items))
        x, residual = self.stack([x, residual], [attend], None)
        x = self.norm.add(x, residual)[0]
        shuffled = rearrange(x, "(h sh w sw) c -> (h w) (sh sw c)", sh=s, sw=s, w=self._side // s)
        return self.project(shuffled)
