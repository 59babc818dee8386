"""Tiny random checkpoints of LLaVA, Pixtral, InternVL, Llama 4, MiniCPM-V and their relatives."""

from tokenizers import Tokenizer

from tests.support.checkpoints import QWEN_SPECIAL, write_tokenizer
from tests.support.tiny import COLOURS, TEXT, finish, template

_TEXT = {**TEXT, "hidden_size": 128, "head_dim": 128}
_TOWER = {"hidden_size": 128, "intermediate_size": 80, "num_attention_heads": 2}
_TOWER |= {"num_hidden_layers": 3, "image_size": 56, "patch_size": 14}
_NESTED = {"^vision_tower.vision_model": None, "^language_model": None}
_MARKERS = ("image_start", "image_end", "slice_start", "slice_end")
_SQUARE = {"height": 56, "width": 56}


def _chatml(**placeholders):
    return template("<|im_start|>ROLE\n", "<|im_end|>\n", **placeholders)


def write_llava(folder, kind="llava", title="Llava", processor=(), images=(), **more):
    ids = write_tokenizer(
        folder, [*QWEN_SPECIAL[:3], "<image>", "<video>"], pad_token=QWEN_SPECIAL[0]
    )
    config = {
        "model_type": kind,
        "image_token_index": ids["<image>"],
        "video_token_index": ids["<video>"],
        "text_config": {"model_type": "llama", **_TEXT},
        "vision_config": {"model_type": "clip_vision_model", **_TOWER},
        **more,
    }
    sizes = {"size": {"shortest_edge": 56}, "crop_size": _SQUARE, **dict(images)}
    clip = {"patch_size": 14, "num_additional_image_tokens": 1}
    clip |= {"vision_feature_select_strategy": "default"}
    return finish(
        folder,
        config,
        _chatml(image="<image>\n", video="<video>\n"),
        _NESTED,
        # transformers builds the last norm, though nothing uses it.
        unused={f"vision_tower.vision_model.post_layernorm.{x}": 128 for x in ("weight", "bias")},
        preprocessor_config={"image_processor_type": f"{title}ImageProcessor", **sizes, **COLOURS},
        video_preprocessor_config={"size": sizes["size"], **COLOURS},
        processor_config={"processor_class": f"{title}Processor", **(dict(processor) or clip)},
    )


def write_llava_next(folder):
    grids = {"image_grid_pinpoints": [[56, 112], [112, 56], [112, 112], [168, 56], [56, 168]]}
    text = {"model_type": "mistral", "sliding_window": None, **_TEXT}
    return write_llava(folder, "llava_next", "LlavaNext", (), grids, **grids, text_config=text)


def write_llava_onevision(folder):
    """As published, a tile is no whole number of patches, and has an odd number of them."""
    grids = {"image_grid_pinpoints": [[76 * a, 76 * b] for a in (1, 2, 3) for b in (1, 2, 3)]}
    limit, size = {"vision_aspect_ratio": "anyres_max_4"}, {"height": 76, "width": 76}
    tower = {
        **_TOWER,
        "model_type": "siglip_vision_model",
        "image_size": 76,
        "vision_use_head": False,
    }
    return write_llava(
        folder,
        "llava_onevision",
        "LlavaOnevision",
        {"num_image_tokens": 25, "vision_feature_select_strategy": "full", **limit},
        {**grids, "size": size, "crop_size": None},
        **grids,
        **limit,
        text_config={"model_type": "qwen2", **_TEXT},
        vision_config=tower,
    )


def _write_pixtral(folder, config, merge, image="[IMG]", title="Pixtral", layout=_NESTED):
    named = {
        "image_token": image,
        "image_break_token": "[IMG_BREAK]",
        "image_end_token": "[IMG_END]",
    }
    ids = write_tokenizer(folder, [*QWEN_SPECIAL[:3], *named.values()], **named)
    tower = {**_TOWER, "model_type": "pixtral", "hidden_act": "silu", "image_size": 168}
    config = {
        "image_token_index": ids[image],
        "image_token_id": ids[image],
        "tie_word_embeddings": False,
        "vision_feature_layer": -1,
        "vision_config": {**tower, "rope_theta": 50.0},
        **config,
    }
    images = {"image_processor_type": "PixtralImageProcessor", "size": {"longest_edge": 168}}
    processor = {"processor_class": f"{title}Processor", "spatial_merge_size": merge}
    return finish(
        folder,
        config,
        _chatml(image=image),
        layout,
        # transformers' LightOnOCR rounds to this, where Pixtral's processor rounds to tokens.
        preprocessor_config={**images, "patch_size": 14 if title == "Pixtral" else 28, **COLOURS},
        processor_config={**processor, "patch_size": 14},
    )


def write_pixtral(folder):
    text = {"model_type": "mistral", "sliding_window": None, **_TEXT}
    config = {"model_type": "llava", "text_config": text, "vision_feature_select_strategy": "full"}
    return _write_pixtral(folder, config, 1)


def write_ministral3(folder):
    """Its queries grow every 16 positions, so that a short prompt shows it."""
    rope = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 256.0, "llama_4_scaling_beta": 0.3}
    rope |= {"original_max_position_embeddings": 16, "mscale": 1.0, "mscale_all_dim": 1.0}
    text = {"model_type": "ministral3", "rope_parameters": rope, **_TEXT}
    return _write_pixtral(folder, {"model_type": "mistral3", "text_config": text}, 2)


def write_lighton_ocr(folder):
    config = {"model_type": "lighton_ocr", "text_config": {"model_type": "qwen3", **_TEXT}}
    names = ["^model.language_model", "^lm_head", "vision_encoder", "vision_projection"]
    return _write_pixtral(folder, config, 2, "<|image_pad|>", "LightOnOcr", dict.fromkeys(names))


def write_internvl(folder, text=(), **tower):
    named = {
        "start_image_token": "<img>",
        "end_image_token": "</img>",
        "context_image_token": "<IMG_CONTEXT>",
        "video_token": "<video>",
    }
    ids = write_tokenizer(folder, [*QWEN_SPECIAL[:3], *named.values()], **named)
    scaling = {"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}
    config = {
        "model_type": "internvl",
        "image_token_id": ids["<IMG_CONTEXT>"],
        "tie_word_embeddings": False,
        "text_config": {"model_type": "qwen2", **_TEXT, **scaling, **dict(text)},
        "vision_config": _TOWER | (tower or {"attention_bias": True}),
    }
    colours = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}
    shared = {"size": _SQUARE, **colours}
    return finish(
        folder,
        config,
        _chatml(image="<IMG_CONTEXT>\n", video="<video>\n"),
        _NESTED,
        {"lambda": lambda x: x + 0.7},
        preprocessor_config={"image_processor_type": "GotOcr2ImageProcessor", **shared},
        video_preprocessor_config={"video_processor_type": "InternVLVideoProcessor", **shared},
        processor_config={"processor_class": "InternVLProcessor", "image_seq_length": 4},
    )


def write_internvl_6b(folder):
    return write_internvl(folder, norm_type="rms_norm", use_qk_norm=True)


def write_llama4(folder):
    """Chunks of 24 positions, a layer without RoPE whose queries grow, and a dense layer."""
    names = ["image_start", "image_end", "patch", "image", "tile_x_separator", "tile_y_separator"]
    ids = write_tokenizer(folder, [*QWEN_SPECIAL[:3], *(f"<|{name}|>" for name in names)])
    text = {"num_hidden_layers": 3, "no_rope_layers": [1, 0, 1], "moe_layers": [0, 2]}
    text |= {"attention_chunk_size": 24, "floor_scale": 16, "attn_scale": 0.3}
    text |= {"num_local_experts": 4, "intermediate_size": 96, "intermediate_size_mlp": 160}
    widths = dict.fromkeys(["projector_input_dim", "projector_output_dim", "vision_output_dim"], 64)
    tower = {"hidden_size": 176, "intermediate_size": 704, "num_hidden_layers": 2, "rope_theta": 50}
    config = {
        "model_type": "llama4",
        "image_token_index": ids["<|patch|>"],
        "text_config": _TEXT | text,
        "vision_config": _TOWER | tower | widths,
    }
    experts = {"experts.gate_up_proj": (4, 128, 192), "experts.down_proj": (4, 96, 128)}
    images = {"image_processor_type": "Llama4ImageProcessor", "size": _SQUARE, "max_patches": 6}
    return finish(
        folder,
        config,
        _chatml(image="<|image|>"),
        {**_NESTED, **experts, "shared_expert": None},
        preprocessor_config={**images, **COLOURS},
        processor_config={"processor_class": "Llama4Processor"},
    )


def write_minicpm_v(folder, kind="minicpmv4_6", **more):
    named = {f"{what}_token": f"<|{what}_pad|>" for what in ("image", "video")}
    for what in ("image", "slice", "image_id"):
        named |= {f"{what}_start_token": f"<{what}>", f"{what}_end_token": f"</{what}>"}
    ids = write_tokenizer(
        folder, [*QWEN_SPECIAL[:3], *named.values()], pad_token=QWEN_SPECIAL[0], **named
    )
    text = {"model_type": "qwen3_5_text", "head_dim": 256, "full_attention_interval": 2}
    text |= {"linear_num_key_heads": 2, "linear_num_value_heads": 2}
    config = {
        "model_type": kind,
        **{f"{what}_token_id": ids[f"<|{what}_pad|>"] for what in ("image", "video")},
        **{f"{x}_id": ids[named[f"{x}_token"]] for x in _MARKERS},
        "newline_id": Tokenizer.from_file(str(folder / "tokenizer.json")).encode("\n").ids[0],
        "insert_layer_id": 1,
        "text_config": _TEXT | text | more,
        "vision_config": _TOWER | {"hidden_size": 144, "image_size": 98},
    }
    sizes = {"scale_resolution": 140, "max_slice_nums": 6, **COLOURS}
    return finish(
        folder,
        config,
        _chatml(image="<|image_pad|>", video="<|video_pad|>"),
        {"^model.language_model": None, "^lm_head": None, "shared_expert": None},
        preprocessor_config={"image_processor_type": "MiniCPMV4_6ImageProcessor", **sizes},
        video_preprocessor_config={"video_processor_type": "MiniCPMV4_6VideoProcessor", **sizes},
        changes={r"^(?!.*(vision|merger|linear_attn)).*norm\.weight$": lambda x: x - 1},
    )


def write_minicpm_v4_7(folder):
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
    experts |= {"model_type": "qwen3_5_moe_text", "shared_expert_intermediate_size": 64}
    return write_minicpm_v(folder, "minicpmv4_7", **experts)


WRITERS = {
    "llava": write_llava,
    "llava_next": write_llava_next,
    "llava_onevision": write_llava_onevision,
    "pixtral": write_pixtral,
    "ministral3": write_ministral3,
    "lighton_ocr": write_lighton_ocr,
    "internvl": write_internvl,
    "internvl_6b": write_internvl_6b,
    "llama4": write_llama4,
    "minicpm_v": write_minicpm_v,
    "minicpm_v4_7_moe": write_minicpm_v4_7,
}
