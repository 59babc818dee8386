"""Kimi-VL: MoonViT in front of DeepSeek-V3."""

from vlm.checkpoint import Checkpoint
from vlm.encoders.moonvit import MoonTower
from vlm.layers.weights import Weights
from vlm.llm.decoder import Decoder
from vlm.models import backbones
from vlm.models.model import Model


def build(checkpoint: Checkpoint, weights: Weights) -> Model:
    config, text = backbones.deepseek_v3(checkpoint.text_config), weights / "language_model"
    vision = checkpoint.config["vision_config"]
    tower = MoonTower(vision, checkpoint.image_config, config.width, weights)
    return Model(Decoder(config, text / "model", text / "lm_head"), tower)
