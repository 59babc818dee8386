"""Qwen2-VL."""

from vlm.checkpoint import Checkpoint
from vlm.encoders.qwen_vl import Qwen2Tower
from vlm.layers.weights import Weights
from vlm.llm.decoder import Decoder
from vlm.models import backbones
from vlm.models.model import Model


def build(checkpoint: Checkpoint, weights: Weights) -> Model:
    config = backbones.qwen2(checkpoint.text_config)
    decoder = Decoder(config, weights.either("model.language_model", "model"), weights / "lm_head")
    vision, visual = checkpoint.config["vision_config"], weights.either("model.visual", "visual")
    return Model(decoder, Qwen2Tower(vision, checkpoint.image_config, visual))
