"""GLM-4.1V, and GLM-4.5V, which has experts."""

from vlm.checkpoint import Checkpoint
from vlm.encoders.glm4v import GlmTower
from vlm.layers.weights import Weights
from vlm.llm.decoder import Decoder
from vlm.models import backbones
from vlm.models.model import Model


def build(checkpoint: Checkpoint, weights: Weights) -> Model:
    backbone = backbones.glm4 if checkpoint.config["model_type"] == "glm4v" else backbones.glm4_moe
    defaults = {"attention_bias": True, "mrope_section": [8, 12, 12]}
    config = backbone({**defaults, **checkpoint.text_config})
    decoder = Decoder(config, weights / "model.language_model", weights / "lm_head")
    vision = checkpoint.config["vision_config"]
    return Model(decoder, GlmTower(vision, checkpoint.image_config, weights / "model.visual"))
