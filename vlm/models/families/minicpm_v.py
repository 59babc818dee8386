"""MiniCPM-V-4.6 and 4.7: a SigLIP that merges its patches, in front of Qwen3.5."""

from vlm.checkpoint import Checkpoint
from vlm.encoders.block import biased_mlp
from vlm.encoders.encoder import Chain, Encoder, Encoders, concatenate_patches, for_vision
from vlm.encoders.minicpm import MergingSiglipTower
from vlm.errors import LoadError
from vlm.layers.norm import Norm
from vlm.layers.weights import Weights
from vlm.llm.decoder import Decoder
from vlm.models.families.qwen3_5_text import describe

_FIXED = {"downsample_mode": "16x", "merger_times": 1, "drop_vision_last_layer": False}


def decoder(checkpoint: Checkpoint, weights: Weights) -> Decoder:
    """Build the decoder, dense or with experts."""
    fields = checkpoint.text_config
    config = describe(fields, "moe" in fields.get("model_type", ""))
    return Decoder(config, weights.either("model.language_model", "model"), weights / "lm_head")


def encoders(checkpoint: Checkpoint, weights: Weights, width: int) -> Encoders:
    """Build the vision encoder."""
    config, merger = checkpoint.config, weights / "model.merger.mlp.0"
    for name, value in _FIXED.items():
        if config.get(name, value) != value:
            raise LoadError(f"a MiniCPM-V whose {name} is {config[name]!r} is not supported")
    last_fine, stored = config.get("insert_layer_id", 6), weights / "model.vision_tower"
    tower = MergingSiglipTower(config["vision_config"], checkpoint.image_config, last_fine, stored)
    merged = 4 * tower.width
    mlp = biased_mlp(merger / "linear_1", merger / "linear_2", (merged, merged, width), "gelu")
    project = Chain(concatenate_patches, Norm.layer(merger / "pre_norm", merged, 1e-6), mlp)
    return for_vision(Encoder(tower, project, width, document_tokens=1024))
