"""MiniCPM-o, and MiniCPM-V from 2.5 to 4.5: SigLIP and a resampler, and Whisper's encoder."""

import torch.nn.functional as F

from vlm.checkpoint import Checkpoint, Json
from vlm.encoders.encoder import Chain, Encoder, Encoders, average_patches, for_vision
from vlm.encoders.navit import SO400M, NavitTower
from vlm.encoders.resampler import FrameTower, Resampler, Views
from vlm.encoders.whisper import StreamingWhisperTower
from vlm.layers.linear import Linear
from vlm.layers.norm import Norm
from vlm.layers.weights import Weights
from vlm.llm.decoder import Decoder
from vlm.models.families import backbones
from vlm.processors.families.minicpm_o import hears, most_packed, version_of

_DECODERS = {
    "2.5": backbones.llama,
    "2.6": backbones.qwen2,
    "4.0": backbones.llama,
    "4.5": backbones.qwen3,
}
_POSITIONS_A_SECOND = 50


def decoder(checkpoint: Checkpoint, weights: Weights) -> Decoder:
    """Build the decoder, whose kind only the version tells."""
    config = _DECODERS[version_of(checkpoint.config)](checkpoint.text_config)
    return Decoder(config, weights / "llm.model", weights / "llm.lm_head")


def encoders(checkpoint: Checkpoint, weights: Weights, width: int) -> Encoders:
    """Build the vision encoder, and MiniCPM-o's audio encoder. Its voice is not loaded."""
    found = for_vision(_vision(checkpoint, weights, width))
    config = checkpoint.config
    for unused in ("tts",) if hears(config) else ("tts", "apm", "audio_projection_layer"):
        (weights / unused).skip()
    if hears(config):
        step = config.get("audio_pool_step", 5)
        chunk = int(config.get("audio_chunk_length", 1.0) * _POSITIONS_A_SECOND)
        tower = StreamingWhisperTower(config["audio_config"], step, chunk, weights / "apm")
        up = Linear.load(weights / "audio_projection_layer.linear1", tower.width, width, True)
        down = Linear.load(weights / "audio_projection_layer.linear2", width, width, True)
        # The mean of the last layer's inputs gives the mean of its outputs, for less work.
        each = Chain(lambda x: x.flatten(0, 1), tower.norm, up, F.relu)
        project = Chain(each, lambda x: x.view(-1, step, width), average_patches, down)
        found["audio"] = Encoder(tower, project, width)
    return found


def _vision(checkpoint: Checkpoint, weights: Weights, width: int) -> Encoder[Views]:
    config, images = checkpoint.config, checkpoint.image_config
    vision = {**SO400M, "image_size": 980, **(config.get("vision_config") or {})}
    vision["num_hidden_layers"] -= config.get("drop_vision_last_layer", True)
    colours: Json = {f"image_{x}": images.get(f"norm_{x}", [0.5] * 3) for x in ("mean", "std")}
    siglip = NavitTower(vision, colours, -1, weights / "vpm")
    norm = Norm.layer(weights / "vpm.post_layernorm", siglip.width, vision["layer_norm_eps"])
    queries, frames = config.get("query_num", 64), most_packed(config)
    patches = frames * (images.get("scale_resolution", 448) // vision["patch_size"]) ** 2
    work = patches * max(siglip.work_per_patch, 5 * width) // queries
    resampler = Resampler(queries, siglip.width, width, frames > 1, weights / "resampler")
    return Encoder(FrameTower(siglip, norm, work), resampler, width, document_tokens=4 * queries)
