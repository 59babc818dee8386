"""InternVL 2 to 3.5 and Intern-S1: InternViT, a pixel shuffle and an MLP, and a decoder."""

from dataclasses import replace

from vlm.checkpoint import Checkpoint, Json
from vlm.encoders.block import biased_mlp
from vlm.encoders.encoder import Chain, Encoder, Encoders, concatenate_patches, for_vision
from vlm.encoders.internvit import CONVERTED, ORIGINAL, intern_tower
from vlm.errors import LoadError
from vlm.layers.norm import Norm
from vlm.layers.weights import Weights
from vlm.llm.decoder import Decoder
from vlm.models.families import backbones
from vlm.models.loading.renamed import Renamed
from vlm.processors.families.internvl import is_original, merge_size

# The makers' code fixes these, whatever a preprocessor's config says.
_IMAGENET = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}
_INTERNLM2 = {
    "embed_tokens": "tok_embeddings",
    "lm_head": "output",
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn": "attention",
    "qkv": "wqkv",
    "o_proj": "wo",
    "mlp": "feed_forward",
    "gate_proj": "w1",
    "up_proj": "w3",
    "down_proj": "w2",
}


def decoder(checkpoint: Checkpoint, weights: Weights) -> Decoder:
    """Build the decoder that the text config names."""
    fields = checkpoint.text_config
    if fields.get("model_type") == "internlm2":
        return _internlm2(fields, weights)
    tied = backbones.is_stored(weights) and not is_original(checkpoint.config)
    return backbones.nested(backbones.describe(checkpoint, "qwen2", tied), weights)


def _internlm2(fields: Json, weights: Weights) -> Decoder:
    """InternLM2 is Llama. Its `wqkv` holds each KV head's queries, key and value together."""
    if fields.get("bias", True):
        raise LoadError("an InternLM2 with biases is not supported")
    width, groups = fields["hidden_size"], fields["num_key_value_heads"]
    dim = width // fields["num_attention_heads"]
    source = Renamed(weights.source, _INTERNLM2, groups, (width // groups, dim, dim))
    return backbones.nested(backbones.llama(fields), replace(weights, source=source))


def encoders(checkpoint: Checkpoint, weights: Weights, width: int) -> Encoders:
    """Build the vision encoder."""
    config, model = checkpoint.config, backbones.beside_decoder(weights)
    vision, merge = config["vision_config"], merge_size(config)
    if is_original(config):
        if config.get("ps_version", "v1") != "v2":
            raise LoadError("an InternVL whose ps_version is not v2 is not supported")
        layer = config.get("select_layer", -1)
        tower = intern_tower(vision, _IMAGENET, merge, layer, ORIGINAL, model / "vision_model")
        norm, up, down = (model / "mlp1" / i for i in (0, 1, 3))
    else:
        layer, stored = config.get("vision_feature_layer", -1), model / "vision_tower"
        tower = intern_tower(vision, checkpoint.image_config, merge, layer, CONVERTED, stored)
        stored = model / "multi_modal_projector"
        norm, up, down = (stored / name for name in ("layer_norm", "linear_1", "linear_2"))
    merged, activation = tower.width * merge**2, config.get("projector_hidden_act", "gelu")
    mlp = biased_mlp(up, down, (merged, width, width), activation)
    project = Chain(concatenate_patches, Norm.layer(norm, merged, 1e-5), mlp)
    return for_vision(Encoder(tower, project, width))
