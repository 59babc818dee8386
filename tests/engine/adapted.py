"""Real adapters for the tiny Qwen2.5-VL, as `peft` saves them."""

import torch


def write_adapter(folder, base, seed=0):
    """Random, on decoder and tower, and strong enough to change the answers."""
    from peft import LoraConfig, get_peft_model
    from transformers import Qwen2_5_VLForConditionalGeneration

    model = Qwen2_5_VLForConditionalGeneration.from_pretrained(base)
    torch.manual_seed(seed)
    targets = ["q_proj", "v_proj", "down_proj", "qkv"]
    config = LoraConfig(r=4, lora_alpha=16, target_modules=targets, init_lora_weights=False)
    get_peft_model(model, config).save_pretrained(folder, save_embedding_layers=False)
    return folder
