"""Tiny random checkpoints of the families whose published layouts need their makers' code."""

import math

from safetensors.torch import load_file, save_file

from tests.support.checkpoints import QWEN_SPECIAL, write_json, write_tokenizer
from tests.support.tiny import COLOURS, TEXT, finish

_SIGLIP = {"hidden_size": 144, "num_attention_heads": 2, "intermediate_size": 80}
_SIGLIP |= {"num_hidden_layers": 3, "patch_size": 14}
_CHATML = (
    "{% for turn in messages %}"
    "{{ '<|im_start|>' + turn.role + '\\n' + turn.content + '<|im_end|>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)


def write_phi4mm(folder):
    names = ["endoftext", "endoftext10", "endoftext11", "system", "user", "assistant", "end"]
    calls = ["<|tool|>", "<|/tool|>", "<|tool_call|>", "<|/tool_call|>", "<|tool_response|>"]
    write_tokenizer(folder, [f"<|{x}|>" for x in names], calls, eos_token="<|endoftext|>")
    audio = {
        "attention_dim": 64,
        "attention_heads": 2,
        "linear_units": 48,
        "num_blocks": 2,
        "input_size": 80,
        "kernel_size": 3,
        "nemo_conv_settings": {"conv_channels": 8},
        "relative_attention_bias_args": {"t5_bias_max_distance": 9},
    }
    factors = {"short_factor": [1.0] * 48, "long_factor": [3.0] * 48}
    config = {
        "model_type": "phi4mm",
        **TEXT,
        "max_position_embeddings": 8192,
        "original_max_position_embeddings": 4096,
        "partial_rotary_factor": 0.75,
        "rope_scaling": {"type": "longrope", **factors},
        "tie_word_embeddings": True,
        "vision_lora": {"r": 16, "lora_alpha": 8},
        "speech_lora": {"r": 24, "lora_alpha": 6},
        "embd_layer": {"image_embd_layer": {"crop_size": 84}, "audio_embd_layer": {}},
        "audio_processor": {"config": audio},
        "vision_config": _SIGLIP,
    }
    changes = {
        r"extend(?!.*(position_|_GN|bias_values)).*weight": lambda x: (
            x * 1.2 * math.prod(x.shape[1:]) ** -0.5 if x.ndim > 1 else x
        ),
        r"embed_tokens\.": lambda x: x / 8,  # it is the head as well
        "global_mean": lambda x: x + 16,
        "global_invstd": lambda x: x / 4 + 0.4,
    }
    chat = (
        "{% for message in messages %}{{ '<|' + message['role'] + '|>' + message['content'] }}"
        "{{ message['tools'] }}<|end|>{% endfor %}<|assistant|>"
    )
    return finish(folder, config, chat, (), changes, preprocessor_config={"dynamic_hd": 6})


def write_minicpm_o(folder, kind="minicpmo", version="4.5", **more):
    tags = ["image", "slice", "image_id", "ref", "box", "point"]
    special = ["<unk>", *(f"<{end}{tag}>" for tag in tags for end in ("", "/"))]
    special += [f"<|{x}|>" for x in ("audio_start", "audio_end", "tts_bos", "tts_eos")]
    write_tokenizer(folder, [*QWEN_SPECIAL[:3], *special])
    whisper = {"d_model": 64, "encoder_attention_heads": 1, "encoder_ffn_dim": 256}
    config = {
        "model_type": kind,
        "version": version,
        **TEXT,
        "head_dim": 128,
        "query_num": 6,
        "drop_vision_last_layer": False,
        "vision_config": _SIGLIP | {"image_size": 140},
        "audio_config": whisper | {"encoder_layers": 2, "num_mel_bins": 80},
        **more,
    }
    images = {f"norm_{x}": COLOURS[f"image_{x}"] for x in ("mean", "std")}
    images |= {"scale_resolution": 112, "max_slice_nums": 6}
    return finish(
        folder,
        config,
        _CHATML,
        unused={"tts.emb_text.weight": 3} if kind == "minicpmo" else {},
        preprocessor_config=images,
    )


def write_vila(folder, projector="mlp_downsample", text="llama", template=_CHATML, **more):
    """As published, a tile is no whole number of patches, and has an odd number of them."""
    special = [*QWEN_SPECIAL[:3], "<s>", "</s>"]
    parts = {
        "llm": {"model_type": text, **TEXT},
        "vision_tower": {"model_type": "siglip_vision_model", **_SIGLIP, "image_size": 76},
        "mm_projector": {"mm_projector_type": projector},
    }
    for part, fields in parts.items():
        (folder / part).mkdir()
        write_json(folder / part / "config.json", fields)
    write_tokenizer(folder / "llm", special, bos_token="<s>", eos_token="</s>")
    write_json(folder / "vision_tower/preprocessor_config.json", COLOURS)
    config = {"model_type": "llava_llama", "num_video_frames": 4, **more}
    finish(folder, config | {f"{x}_cfg": fields for x, fields in parts.items()}, template)
    (folder / "chat_template.jinja").rename(folder / "llm/chat_template.jinja")
    tensors = load_file(whole := folder / "model.safetensors")
    for part in parts:
        own = {x.partition(".")[2]: t for x, t in tensors.items() if x.startswith(part)}
        save_file(own, folder / part / "model.safetensors", {"format": "pt"})
    whole.unlink()
    return folder


def write_nvila(folder, **more):
    scales = {"dynamic_s2": True, "s2_scales": "76,152,228", "s2_resize_output_to_scale_idx": -1}
    return write_vila(folder, text="qwen2", image_aspect_ratio="dynamic_s2", **scales | more)


def write_nvila_lite(folder):
    video = {"num_video_frames": 6, "video_encoder": {"pool_sizes": [[2, 1, 1]]}}
    tiles = {"image_aspect_ratio": "dynamic", "dynamic_s2": False, "max_tiles": 6}
    return write_vila(folder, "mlp_downsample_3x3_fix", "qwen2", **tiles, **video)


WRITERS = {
    "phi4mm": write_phi4mm,
    "minicpm_o": write_minicpm_o,
    "minicpm_v4_5": lambda folder: write_minicpm_o(folder, "minicpmv", 4.5),
    "vila": write_vila,
    "nvila": write_nvila,
    "nvila_lite": write_nvila_lite,
}
HEARING = ("phi4mm", "minicpm_o")
