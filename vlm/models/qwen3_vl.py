"""Qwen3-VL, dense or with experts."""

from vlm.checkpoint import Checkpoint
from vlm.encoders.qwen_vl import Qwen3Tower
from vlm.layers.weights import Weights
from vlm.llm.decoder import Decoder
from vlm.models import backbones
from vlm.models.model import Model


def build(checkpoint: Checkpoint, weights: Weights) -> Model:
    # The family always interleaves its axes and normalises its routing, whatever the config omits.
    defaults = {"head_dim": 128, "mrope_section": [24, 20, 20], "mrope_interleaved": True}
    config = backbones.qwen3({**defaults, **checkpoint.text_config, "norm_topk_prob": True})
    decoder = Decoder(config, weights / "model.language_model", weights / "lm_head")
    vision = checkpoint.config["vision_config"]
    return Model(decoder, Qwen3Tower(vision, checkpoint.image_config, weights / "model.visual"))
