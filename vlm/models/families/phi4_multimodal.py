"""Phi-4-multimodal: Phi-3's decoder, SigLIP, a Conformer, and a built-in adapter for each tower."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from vlm.checkpoint import Checkpoint, Json
from vlm.encoders.block import biased_mlp
from vlm.encoders.encoder import Chain, Encoder, Encoders, average_patches, for_vision
from vlm.encoders.navit import SO400M, NavitTower
from vlm.encoders.phi4_audio import SpeechTower
from vlm.encoders.phi4_vision import PaddedTileTower
from vlm.errors import LoadError
from vlm.inputs import MediaItem
from vlm.layers.mlp import MLP
from vlm.layers.weights import Adapter, Weights
from vlm.llm.decoder import Decoder
from vlm.models.families.phi import phi3
from vlm.models.loading.builtin import BaseLayers, StoredAdapter
from vlm.processors.families.phi4_multimodal import ADAPTERS, VISION, vision_sizes

_ADAPTED = ("qkv_proj", "o_proj", "gate_up_proj", "down_proj")
_COLOURS = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
_FIXED: dict[str, Json] = {
    "image_embd_layer": {
        "hd_transform_order": "sub_glb",
        "image_token_compression_cls": "avg_pool_2d",
    },
    "audio_embd_layer": {"downsample_rate": 1, "use_conv_downsample": False, "use_qformer": False},
}


def adapters(checkpoint: Checkpoint, weights: Weights) -> list[Adapter]:
    """List the adapters that the checkpoint stores beside its decoder's weights."""
    found = ((name, checkpoint.config[f"{name}_lora"]) for name in ADAPTERS)
    return [StoredAdapter(weights, x, lora["r"], lora["lora_alpha"], _ADAPTED) for x, lora in found]


def decoder(checkpoint: Checkpoint, weights: Weights) -> Decoder:
    """Build the decoder."""
    weights = replace(weights, source=BaseLayers(weights.source, _ADAPTED))
    return Decoder(phi3(checkpoint.text_config), weights / "model", weights / "lm_head")


def encoders(checkpoint: Checkpoint, weights: Weights, width: int) -> Encoders:
    """Build the vision and audio encoders."""
    config, stored = checkpoint.config, weights / "model.embed_tokens_extend"
    for part, fields in _FIXED.items():
        for name, value in fields.items():
            if (given := config["embd_layer"][part].get(name, value)) != value:
                raise LoadError(f"a Phi-4-multimodal whose {name} is {given!r} is not supported")
    tower = SpeechTower(config["audio_processor"]["config"], stored / "audio_embed.encoder")
    mlps = {
        name: _mlp(stored / "audio_embed.audio_projection" / name, tower.width, width)
        for name in ADAPTERS
    }
    audio = Encoder(_Heard(tower), _AudioProjector(mlps), width)
    return for_vision(_vision(config, stored / "image_embed", width)) | {"audio": audio}


def _vision(config: Json, weights: Weights, width: int) -> Encoder[Tensor]:
    stored = weights / "img_processor"
    siglip = NavitTower({**SO400M, **vision_sizes(config)}, _COLOURS, -2, stored)
    for unused in ("post_layernorm", "head"):
        (stored / unused).skip()
    row_end = weights.take("sub_GN", 1, 1, 1, siglip.width)[0, 0]
    separators = torch.cat([row_end, weights.take("glb_GN", 1, 1, siglip.width)[0]])
    project = Chain(average_patches, _mlp(weights / "img_projection", siglip.width, width))
    return Encoder(PaddedTileTower(siglip, separators), project, width)


def _mlp(weights: Weights, inputs: int, width: int) -> MLP:
    return biased_mlp(weights / 0, weights / 2, (inputs, width, width), "gelu")


class _Heard:
    """Passes the items on beside their states."""

    def __init__(self, tower: SpeechTower) -> None:
        self.tower, self.work_per_token = tower, tower.work_per_token

    def __call__(self, items: Sequence[MediaItem]) -> tuple[Sequence[MediaItem], Tensor]:
        return items, self.tower(items)


@dataclass(frozen=True)
class _AudioProjector:
    """Each adapter was trained with a projector of its own for sound."""

    mlps: Mapping[str, MLP]

    def __call__(self, heard: tuple[Sequence[MediaItem], Tensor]) -> Tensor:
        items, states = heard
        mlps = (self.mlps["vision" if item.adapter == VISION else "speech"] for item in items)
        parts = states.split([item.tokens for item in items])
        return torch.cat([mlp(part) for mlp, part in zip(mlps, parts, strict=True)])
