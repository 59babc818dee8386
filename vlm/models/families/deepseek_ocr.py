"""DeepSeek-OCR and DeepSeek-OCR-2, which differ in the network that follows SAM.

Unlimited-OCR is DeepSeek-OCR whose tokens see the prompt and only the latest part of the reply.
"""

from vlm.checkpoint import Checkpoint
from vlm.encoders.deepseek_ocr import Clip, Queries, TileProjector, TileTower
from vlm.encoders.encoder import Encoder, Encoders
from vlm.encoders.sam import Sam
from vlm.errors import LoadError
from vlm.layers.weights import Weights
from vlm.llm.decoder import Decoder
from vlm.models.families import backbones
from vlm.processors.families.deepseek_ocr import PAGE, TOKEN, is_second, is_unlimited


def decoder(checkpoint: Checkpoint, weights: Weights) -> Decoder:
    """Build the decoder: DeepSeek's experts, with plain attention."""
    fields = {**checkpoint.config["language_config"], **checkpoint.text_config}
    window = 0
    if is_unlimited(checkpoint):
        window = fields.get("sliding_window", fields.get("sliding_window_size", 128))
        if not isinstance(window, int) or window < 1:
            raise LoadError(f"sliding_window is {window}, but it must be a number of tokens")
    return Decoder(backbones.deepseek_moe(fields, window), weights / "model", weights / "lm_head")


def encoders(checkpoint: Checkpoint, weights: Weights, width: int) -> Encoders:
    """Build the vision encoder."""
    parts, stored = checkpoint.config["vision_config"]["width"], weights / "model"
    reader: Clip | Queries
    if second := is_second(checkpoint):
        reader = Queries(parts["qwen2-0-5b"], stored / "qwen2_model")
        between = reader.width  # the config still has the first model's
    else:
        reader = Clip(parts["clip-l-14-224"], stored / "vision_model")
        between = reader.width // 2
    tower = TileTower(Sam(parts["sam_vit_b"], PAGE, between, stored / "sam_model"), reader, weights)
    projector = TileProjector(reader.width, width, PAGE // TOKEN, not second, stored)
    return {"image": Encoder(tower, projector, width)}
