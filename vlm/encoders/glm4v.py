"""The tower of GLM-4.1V and GLM-4.5V."""

from collections.abc import Sequence

from einops import rearrange
from torch import Tensor

from vlm.checkpoint import Json
from vlm.encoders.block import Block, Stack
from vlm.encoders.patches import Patches, PositionTable, axial_rotary
from vlm.inputs import MediaItem
from vlm.layers.linear import Linear
from vlm.layers.mlp import GatedMLP
from vlm.layers.norm import Norm
from vlm.layers.weights import Weights


class GlmTower:
    def __init__(self, config: Json, image_config: Json, weights: Weights) -> None:
        width, heads, out = config["hidden_size"], config["num_heads"], config["out_hidden_size"]
        eps, bias = config.get("rms_norm_eps", 1e-5), config.get("attention_bias", False)
        self._backend = backend = weights.backend
        self.patches = Patches.read(backend, image_config, config)
        merge = self.patches.merge
        self.feature_width: int = out
        self.work_per_token: int = merge**2 * (3 * out + 8 * width)

        self.embed = self.patches.embedding(weights / "patch_embed.proj", width, bias=True)
        self.embed_norm = Norm.rms(weights / "post_conv_layernorm", width, eps)
        side = config.get("image_size", 336) // self.patches.side
        table = weights.take("embeddings.position_embedding.weight", side**2, width)
        self.positions = PositionTable(backend, table.view(side, side, -1), merge, "bicubic", False)
        self.rotary = axial_rotary(backend, width // heads)
        # The blocks' MLPs are as wide as the output; `intermediate_size` is the merger's.
        blocks = [
            Block(
                heads,
                Norm.rms(block / "norm1", width, eps),
                Linear.load(block / "attn.qkv", width, 3 * width, bias),
                Linear.load(block / "attn.proj", width, width, bias=False),
                Norm.rms(block / "norm2", width, eps),
                GatedMLP.load(block / "mlp", width, out, bias=False),
            )
            for block in (weights / "blocks" / i for i in range(config["depth"]))
        ]
        self.stack = Stack(weights.backend, blocks)
        self.norm = Norm.rms(weights / "post_layernorm", width, eps)
        kernel = weights.take("downsample.weight", out, width, merge, merge)
        matrix = rearrange(kernel, "out c mh mw -> out (mh mw c)").contiguous()
        self.downsample = Linear(backend, matrix, weights.take("downsample.bias", out))
        self.project = Linear.load(weights / "merger.proj", out, out, bias=False)
        self.project_norm = Norm.layer(weights / "merger.post_projection_norm", out, 1e-5)
        self.merger = GatedMLP.load(weights / "merger", out, config["intermediate_size"], False)

    def __call__(self, items: Sequence[MediaItem]) -> Tensor:
        x, attend, angles = self.patches.pack(items, self.rotary)
        x = self.embed_norm(self.embed(x))
        x, residual = self.stack([x, self.positions(items)], [attend], angles)
        x = self.norm.add(x, residual)[0].view(len(x) // self.patches.merge**2, -1)
        x = self.project_norm(self.project(self.downsample(x)))
        return self.merger(self._backend.activate(x, "gelu"))
