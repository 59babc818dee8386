"""SmolVLM and SmolVLM2, which are both Idefics3: SigLIP in front of Llama."""

from vlm.checkpoint import Checkpoint
from vlm.encoders.siglip import SiglipTower
from vlm.layers.weights import Weights
from vlm.llm.decoder import Decoder
from vlm.models import backbones
from vlm.models.model import Model


def build(checkpoint: Checkpoint, weights: Weights) -> Model:
    config = backbones.llama(checkpoint.text_config)
    tower = SiglipTower(
        checkpoint.config["vision_config"],
        checkpoint.image_config,
        checkpoint.config.get("scale_factor", 2),
        config.width,
        weights / "model",
    )
    return Model(Decoder(config, weights / "model.text_model", weights / "lm_head"), tower)
