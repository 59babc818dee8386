"""Has `peft` write random adapters, and says what it makes of them."""

import copy
import shutil
from dataclasses import dataclass
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from torch import nn

from tests.support.families import load_oracle, sound
from tests.support.oracle import hf_greedy
from tests.support.pictures import scene, user

TOKENS = 3  # the prompt's own, and two decodes


@dataclass
class Tuned:
    folder: Path | None  # None is the base
    oracle: nn.Module


def tune(folder, base, save_embedding_layers="auto", **options):
    """On a copy of `base`. All that peft would train is moved, enough to show in the logits."""
    torch.manual_seed(sum(folder.name.encode()))
    model = get_peft_model(copy.deepcopy(base), LoraConfig(**{"r": 4, "lora_alpha": 6} | options))
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            parameter.data += torch.randn(parameter.shape) * (0.04 if "lora_" in name else 0.02)
    model.create_or_update_model_card = lambda folder: None  # most of the time that saving takes
    model.save_pretrained(folder, save_embedding_layers=save_embedding_layers)
    return Tuned(folder, model.eval())


def tune_as_stored(folder, checkpoint, **options):
    """On modules with the checkpoint's own names, as transformers 4 and remote code have them.

    Those modules cannot run, so peft merges the adapter, and transformers loads the result.
    """
    tensors, root = {}, nn.Module()
    for shard in checkpoint.glob("*.safetensors"):
        tensors |= {x: t for x, t in load_file(shard).items() if not x.startswith("mtp.")}
    for name, tensor in sorted(tensors.items(), key=lambda item: -item[1].numel()):
        *path, last = name.split(".")
        linear = tensor.ndim == 2 and "emb" not in name
        module = root
        for depth, step in enumerate(path, 1):
            if not hasattr(module, step):
                leaf = linear and depth == len(path)
                made = nn.Linear(*tensor.shape[::-1], False, "meta") if leaf else nn.Module()
                module.add_module(step, made)
            module = getattr(module, step)
        setattr(module, last, nn.Parameter(tensor))
    merged = tune(folder, root, False, **options).oracle.merge_and_unload().state_dict()
    skipped = shutil.ignore_patterns("model*.safetensors*", "kimi_k25")
    copied = shutil.copytree(checkpoint, folder / "merged", ignore=skipped)
    save_file(merged, copied / "model.safetensors", {"format": "pt"})
    return Tuned(folder, load_oracle(copied))


def question(rig, tuned):
    """With a picture or a sound, if the model takes one."""
    encoders = rig.model.encoders
    media = [scene(84, 112)] if "image" in encoders else [sound(0.4)] * len(encoders)
    name = tuned.folder.name if tuned.folder else "base"
    return rig.prepare([user(*media, "What?")], model=name, max_tokens=TOKENS, detail="low")


def their_logits(rig, tuned):
    """transformers gets our ids and pixels, which other tests check."""
    prompt, config = question(rig, tuned).prompt, tuned.oracle.config
    ids = torch.tensor(prompt.token_ids)[None]
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    for item in prompt.items:
        if item.modality == "audio":
            mel = rig.model.encoders["audio"].tower.mel(item.data).T[None]
            heard = torch.arange(mel.shape[2])[None] * 160 < len(item.data)
            inputs |= {"input_features": mel, "feature_attention_mask": heard.long()}
        elif config.model_type == "smolvlm":
            inputs["pixel_values"] = rig.pixels(item)[None]
        elif config.model_type == "kimi_k25":  # its patches are in rows
            blocks = rig.patches(item).view(item.grid[1] // 2, -1, 2, 2, 3, 14, 14)
            inputs["pixel_values"] = blocks.transpose(1, 2).flatten(0, 3)
        else:
            inputs["pixel_values"] = rig.patches(item).flatten(0, 1)
            inputs["mm_token_type_ids"] = (ids == config.image_token_id).int()
        if item.modality == "image" and config.model_type != "smolvlm":
            inputs["image_grid_thw"] = torch.tensor([item.grid])
    return hf_greedy(tuned.oracle, inputs, TOKENS)[1]
