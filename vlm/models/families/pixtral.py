"""Pixtral, Mistral 3, Ministral 3 and LightOnOCR. All but the first merge patches two by two."""

from torch import Tensor

from vlm.checkpoint import Checkpoint
from vlm.encoders.encoder import Chain, Encoder, Encoders, concatenate_patches, for_vision
from vlm.encoders.pixtral import PixtralTower
from vlm.layers.linear import Linear
from vlm.layers.norm import Norm
from vlm.layers.weights import Weights
from vlm.llm.decoder import Decoder
from vlm.models.families import backbones
from vlm.models.families.llava import projector
from vlm.processors.families.pixtral import merge_size


def decoder(checkpoint: Checkpoint, weights: Weights) -> Decoder:
    """Build the decoder that the text config names."""
    tied = backbones.is_stored(weights) and checkpoint.config["model_type"] != "llava"
    return backbones.nested(backbones.describe(checkpoint, "mistral", tied), weights)


def encoders(checkpoint: Checkpoint, weights: Weights, width: int) -> Encoders:
    """Build the vision encoder."""
    config, model = checkpoint.config, backbones.beside_decoder(weights)
    as_llava, merge = config["model_type"] == "llava", merge_size(config)
    layer = config.get("vision_feature_layer", -2 if as_llava else -1)
    stored = model.either("vision_encoder", "vision_tower")
    tower = PixtralTower(config["vision_config"], checkpoint.image_config, merge, layer, stored)
    stored = model.either("vision_projection", "multi_modal_projector")
    mlp = projector(config, tower.width, width, as_llava, stored)
    if as_llava:
        return for_vision(Encoder(tower, Chain(concatenate_patches, mlp), width))

    norm = Norm.rms(stored / "norm", tower.width, checkpoint.text_config.get("rms_norm_eps", 1e-6))
    sizes = tower.width * merge**2, tower.width
    merger = Linear.load(stored / "patch_merger.merging_layer", *sizes, bias=False)

    def by_channel(states: Tensor) -> Tensor:
        """Norm each patch. The merger wants one channel's values side by side."""
        return norm(states.flatten(0, 1)).view_as(states).mT.flatten(1)

    return for_vision(Encoder(tower, Chain(by_channel, merger, mlp), width))
