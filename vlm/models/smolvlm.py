"""SmolVLM and SmolVLM2, which are both Idefics3: SigLIP in front of Llama."""

from vlm.checkpoint import Checkpoint
from vlm.encoders.siglip import SiglipTower
from vlm.layers.weights import Weights
from vlm.llm.config import DecoderConfig
from vlm.llm.decoder import Decoder
from vlm.models.model import Model

# The published configs leave out what equals Llama's defaults.
_LLAMA = {
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_attention_heads": 32,
    "num_hidden_layers": 32,
    "max_position_embeddings": 2048,
}


def build(checkpoint: Checkpoint, weights: Weights) -> Model:
    config = DecoderConfig.read({**_LLAMA, **checkpoint.text_config})
    tower = SiglipTower(
        checkpoint.config["vision_config"],
        checkpoint.image_config,
        checkpoint.config.get("scale_factor", 2),
        config.width,
        weights / "model",
    )
    return Model(Decoder(config, weights / "model.text_model", weights / "lm_head"), tower)
