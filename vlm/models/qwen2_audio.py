"""Qwen2-Audio: Whisper's encoder in front of Qwen2."""

from vlm.checkpoint import Checkpoint
from vlm.encoders.whisper import QwenAudioTower
from vlm.layers.weights import Weights
from vlm.llm.decoder import Decoder
from vlm.models import backbones
from vlm.models.model import Model


def build(checkpoint: Checkpoint, weights: Weights) -> Model:
    config, text = backbones.qwen2(checkpoint.text_config), weights / "language_model"
    tower = QwenAudioTower(checkpoint.config["audio_config"], config.width, weights)
    return Model(Decoder(config, text / "model", text / "lm_head"), tower)
