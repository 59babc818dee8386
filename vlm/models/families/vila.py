"""VILA 1.5 and NVILA: SigLIP, and a projector that merges patches, in front of a common decoder."""

import torch.nn.functional as F

from vlm.checkpoint import Checkpoint
from vlm.encoders.clip import SIGLIP, clip_tower
from vlm.encoders.encoder import Chain, Encoder, Encoders, Step, for_vision
from vlm.encoders.vila import Downsampler, ItemTower
from vlm.errors import LoadError
from vlm.layers.linear import Linear
from vlm.layers.norm import Norm
from vlm.layers.weights import Weights
from vlm.llm.decoder import Decoder
from vlm.models.families import backbones
from vlm.processors.families.vila import Design


def decoder(checkpoint: Checkpoint, weights: Weights) -> Decoder:
    """Build the decoder that the language model's config names."""
    config = backbones.describe(checkpoint, "llama", tied=False)
    return Decoder(config, weights / "llm.model", weights / "llm.lm_head")


def encoders(checkpoint: Checkpoint, weights: Weights, width: int) -> Encoders:
    """Build the vision encoder."""
    config, design = checkpoint.config, Design.read(checkpoint.config)
    vision, kept = config["vision_tower_cfg"], config.get("mm_vision_select_feature", "cls_patch")
    if (vision["model_type"], kept) != (SIGLIP, "cls_patch"):
        raise LoadError(
            f"a VILA that takes {kept!r} features from a {vision['model_type']} is not supported"
        )
    flat = weights.has("vision_tower.encoder")  # as newer versions of transformers save SigLIP
    stored = weights / ("vision_tower" if flat else "vision_tower.vision_model")
    layer = config.get("mm_vision_select_layer", -2)
    tower = clip_tower(vision, checkpoint.image_config, layer, stored)
    inputs = tower.width * len(design.scales)
    project = _projector(inputs, design.merge, width, weights / "mm_projector.layers")
    tiles = design.pooled_frames * min(len(design.scales), 2)  # for each tile's worth of tokens
    work = tiles * design.merge**2 * tower.work_per_token
    merger = Downsampler(project, design.merge, not design.is_nvila, design.scales, design.output)
    return for_vision(Encoder(ItemTower(tower, work), merger, width, design.largest_slice))


def _projector(inputs: int, merge: int, width: int, layers: Weights) -> Chain:
    """Load it from a numbered list of layers. After 3 x 3 patches it narrows in two steps."""
    sizes = [inputs * merge**2, *[3 * inputs] * (merge == 3), width]
    steps: list[Step] = []
    for i, size in enumerate(sizes[:-1]):
        norm = Norm.layer(layers / (3 * i + 1), size, 1e-5)
        steps += [norm, Linear.load(layers / (3 * i + 2), size, sizes[i + 1], bias=True), F.gelu]
    return Chain(*steps, Linear.load(layers / (len(steps) + 1), width, width, bias=True))
