"""Tiny random checkpoints of the OCR families in their published layouts, and their oracles."""

import shutil

from safetensors.torch import load_file, save_file

from tests.support.checkpoints import write_json, write_tokenizer
from tests.support.families import load_oracle
from tests.support.tiny import COLOURS, EXPERTS, TEXT, finish, template
from vlm.checkpoint import Checkpoint

BOS, EOS = "<bos>", "<eos>"
MARKUP = ["<|ref|>", "<|/ref|>", "<|det|>", "<|/det|>", "<|grounding|>", "<td>", "</td>"]
DEEPSEEK_TEXT = TEXT | EXPERTS | {"num_key_value_heads": 2, "norm_topk_prob": False}
REPLY_WINDOW = 3
SAM = {"width": 32, "heads": 2, "layers": 2, "global_attn_indexes": [1]}


def write_glm_ocr(folder):
    names = ["endoftext", "system", "user", "assistant", "image", "video"]
    names += [f"{edge}_of_{what}" for what in ("image", "video") for edge in ("begin", "end")]
    ids = write_tokenizer(folder, [f"<|{name}|>" for name in names])
    rope = {"rope_type": "default", "mrope_section": [16, 24, 24], "rope_theta": 100.0}
    text = {"hidden_size": 160, "head_dim": 128, "rope_parameters": rope, "pad_token_id": None}
    vision = {"depth": 2, "hidden_size": 128, "num_heads": 2, "intermediate_size": 80}
    config = {
        "model_type": "glm_ocr",
        "tie_word_embeddings": False,
        "text_config": TEXT | text,
        "vision_config": vision | {"out_hidden_size": 160},
    }
    for what in ("image", "video"):
        for key, name in (("_start", f"begin_of_{what}"), ("", what), ("_end", f"end_of_{what}")):
            config[f"{what}{key}_token_id"] = ids[f"<|{name}|>"]
    images = {"size": {"shortest_edge": 112 * 112, "longest_edge": 160 * 28 * 28}, **COLOURS}
    images |= {"image_processor_type": "Glm46VImageProcessor", "processor_class": "Glm46VProcessor"}
    chat = template("<|ROLE|>\n", "", image="<|begin_of_image|><|image|><|end_of_image|>")
    fused = {f"layers.{i}.mlp.gate_up_proj": None for i in range(2)}
    return finish(folder, config, chat, fused, preprocessor_config=images)


def write_paddleocr_vl(folder):
    names = {"vision_start": "IMAGE_START", "image": "IMAGE_PLACEHOLDER", "vision_end": "IMAGE_END"}
    tokens = {f"{key}_token_id": f"<|{name}|>" for key, name in names.items()}
    special = [EOS, *tokens.values(), "<|LOC_BEGIN|>"]
    ids = write_tokenizer(folder, special, ["<fcel>"], image_token=tokens["image_token_id"])
    vision = {"num_hidden_layers": 2, "hidden_size": 144, "num_attention_heads": 2}
    config = {
        "model_type": "paddleocr_vl",
        **{key: ids[name] for key, name in tokens.items()},
        **TEXT,
        "hidden_size": 160,
        "head_dim": 128,
        "rope_scaling": {"rope_type": "default", "mrope_section": [16, 24, 24]},
        "tie_word_embeddings": False,
        "vision_config": vision | {"intermediate_size": 80, "image_size": 170, "patch_size": 14},
    }
    images = {"min_pixels": 56 * 56, "max_pixels": 80 * 28 * 28, "temporal_patch_size": 1}
    images |= {"image_processor_type": "PaddleOCRVLImageProcessor", **COLOURS}
    chat = template("ROLE: ", "\n", image="".join(tokens.values()))
    return finish(folder, config, chat, preprocessor_config=images)


def write_deepseek_ocr(folder, second=False, **changes):
    ids = write_tokenizer(folder, [BOS, EOS, "<image>", *MARKUP], bos_token=BOS, eos_token=EOS)
    clip = {"width": 64, "heads": 1, "layers": 2, "image_size": 224, "patch_size": 14}
    qwen = {"dim": 256, "layers": 2, "intermediate_size": 80}
    parts = {"qwen2-0-5b": qwen} if second else {"clip-l-14-224": clip}
    parts["sam_vit_b"] = SAM | {"downsample_channels": [48, 64]}
    config = {
        "model_type": "deepseek_vl_v2",
        "architectures": [f"DeepseekOCR{'2' * second}ForCausalLM"],
        "language_config": DEEPSEEK_TEXT,
        "vision_config": {"width": parts},
        "image_token_id": ids["<image>"],
    }
    finish(folder, config | changes, "")
    (folder / "chat_template.jinja").unlink()
    tensors = load_file(folder / "model.safetensors")
    for name in [name for name in tensors if "rel_pos" in name]:
        tensors[name] *= 0.25  # as drawn, they would drown the keys
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def write_unlimited_ocr(folder):
    fields = {"model_type": "unlimited-ocr", "architectures": ["UnlimitedOCRForCausalLM"]}
    return write_deepseek_ocr(folder, sliding_window=REPLY_WINDOW, **fields)


WRITERS = {
    "glm_ocr": write_glm_ocr,
    "paddleocr_vl": write_paddleocr_vl,
    "deepseek_ocr": write_deepseek_ocr,
    "deepseek_ocr2": lambda folder: write_deepseek_ocr(folder, second=True),
    "unlimited_ocr": write_unlimited_ocr,
}


def oracle_and_processor(name, folder):
    """transformers reads DeepSeek's tensors, but only beside a config of its own."""
    import transformers

    if not name.startswith(("deepseek", "unlimited")):
        return load_oracle(folder), transformers.AutoProcessor.from_pretrained(folder)
    sam = {"hidden_size": 32, "num_attention_heads": 2, "num_hidden_layers": 2, "mlp_dim": 128}
    reader = {"num_hidden_layers": 2}
    text = DEEPSEEK_TEXT | {"mlp_layer_types": ["dense", "sparse"]}
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    if name != "deepseek_ocr2":
        kind, unlimited = "unlimited_ocr", name == "unlimited_ocr"
        text["sliding_window"] = REPLY_WINDOW if unlimited else 4096  # longer than any reply
        reader |= {"hidden_size": 64, "num_attention_heads": 1, "intermediate_size": 256}
        images = transformers.UnlimitedOcrImageProcessor(**{} if unlimited else {"max_patches": 9})
        processor = transformers.UnlimitedOcrProcessor(images, tokenizer)
    else:
        kind = "deepseek_ocr2"
        reader |= {"hidden_size": 256, "num_attention_heads": 4, "num_key_value_heads": 2}
        reader |= {"intermediate_size": 80, "rope_theta": 1e6}
        images = transformers.DeepseekOcr2ImageProcessor()
        processor = transformers.DeepseekOcr2Processor(images, tokenizer)
    sam |= {"global_attn_indexes": [1], "downsample_channels": [48, reader["hidden_size"]]}
    config = {
        "model_type": kind,
        "image_token_id": Checkpoint(folder).config["image_token_id"],
        "text_config": text,
        "vision_config": {"sam_config": sam, "encoder_config": reader},
    }
    (target := folder / kind).mkdir(exist_ok=True)
    write_json(target / "config.json", config)
    shutil.copy(folder / "model.safetensors", target)
    return load_oracle(target), processor
