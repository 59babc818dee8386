"""Kimi-VL's tower, MoonViT, with the projector after it."""

from collections.abc import Sequence

from torch import Tensor

from vlm.checkpoint import Json
from vlm.encoders.block import Block, Stack, biased_mlp
from vlm.encoders.patches import Patches, PositionTable, axial_rotary
from vlm.inputs import MediaItem
from vlm.layers.linear import Linear
from vlm.layers.norm import Norm
from vlm.layers.weights import Weights

_EPS = 1e-5


class MoonTower:
    """Moonshot orders patches by rows until the projector. Attention cannot tell the difference."""

    def __init__(
        self, config: Json, image_config: Json, feature_width: int, weights: Weights
    ) -> None:
        width, heads = config["hidden_size"], config["num_attention_heads"]
        inner, side = config["intermediate_size"], config.get("patch_size", 14)
        merge, backend = config.get("merge_kernel_size", (2, 2))[0], weights.backend
        self._merged = merged = width * merge**2
        self.feature_width = feature_width
        self.work_per_token: int = merge**2 * (2 * inner + 8 * width)

        tower, projector = weights / "vision_tower", weights / "multi_modal_projector"
        self.patches = Patches(backend, image_config, side, merge, frames=1)
        kernel = (width, 3, side, side)
        self.embed = Linear.from_convolution(tower / "patch_embed.proj", kernel, bias=True)
        shape = (config.get(f"init_pos_emb_{axis}", 64) for axis in ("height", "width"))
        table = tower.take("patch_embed.pos_emb.weight", *shape, width)
        self.positions = PositionTable(backend, table, merge, "bicubic", False)
        self.rotary = axial_rotary(backend, width // heads, alternate=True)
        widths = width, inner, width
        blocks = [
            Block(
                heads,
                Norm.layer(block / "norm0", width, _EPS),
                Linear.load(block / "wqkv", width, 3 * width, bias=True),
                Linear.load(block / "wo", width, width, bias=True),
                Norm.layer(block / "norm1", width, _EPS),
                biased_mlp(block / "mlp.fc0", block / "mlp.fc1", widths, "gelu_pytorch_tanh"),
            )
            for block in (tower / "encoder.blocks" / i for i in range(config["num_hidden_layers"]))
        ]
        self.stack = Stack(weights.backend, blocks)
        self.norm = Norm.layer(tower / "encoder.final_layernorm", width, _EPS)
        self.project_norm = Norm.layer(projector / "pre_norm", width, _EPS)
        widths = merged, merged, feature_width
        self.project = biased_mlp(projector / "linear_1", projector / "linear_2", widths, "gelu")

    def __call__(self, items: Sequence[MediaItem]) -> Tensor:
        x, attend, angles = self.patches.pack(items, self.rotary)
        x, residual = self.stack([self.embed(x), self.positions(items)], [attend], angles)
        x = self.project_norm(self.norm.add(x, residual)[0])
        return self.project(x.view(-1, self._merged))
