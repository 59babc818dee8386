"""Compares a family with an oracle that a test puts together from transformers' parts."""

import torch
import transformers
from safetensors.torch import load_file

from tests.support.oracle import hf_greedy


def filled(module, path, prefix="", lacking=()):
    """Loads the tensors under `prefix`. Only names with a part in `lacking` may be absent."""
    tensors = {
        x.removeprefix(prefix): t for x, t in load_file(path).items() if x.startswith(prefix)
    }
    missing, unexpected = module.load_state_dict(tensors, strict=False)
    assert not unexpected and all(set(name.split(".")) & set(lacking) for name in missing)
    return module.eval().requires_grad_(False)


def language_model(kind, fields, path, prefix=""):
    fields = {name: value for name, value in fields.items() if name != "model_type"}
    config = transformers.AutoConfig.for_model(kind, **fields)
    return filled(transformers.AutoModelForCausalLM.from_config(config), path, prefix)


def same_pixels(ours, theirs):
    """Returns ours, for the oracle to go on with, so that rounding stays out of later stages."""
    assert [x.shape for x in ours] == [x.shape for x in theirs]
    for one, other in zip(ours, theirs, strict=True):
        assert (one - other).abs().mean() < 0.5 * (other.max() - other.min()).clamp(min=2) / 255
    return list(ours)


def check_pieces(rig, job, model, tokenizer, pieces):
    """`pieces` are the whole prompt: features, and texts that are each tokenized alone."""
    ids, rows = [], []
    for piece in pieces:
        is_text = isinstance(piece, str)
        own = tokenizer.encode(piece, add_special_tokens=False) if is_text else [-1] * len(piece)
        rows.append(model.get_input_embeddings()(torch.tensor(own).long()) if is_text else piece)
        ids += own
    assert job.prompt.keys.clip(-1).tolist() == ids
    inputs = {"inputs_embeds": torch.cat(rows)[None]}
    tokens, logits = hf_greedy(model, inputs, job.sampling.max_tokens)
    (ours,) = rig.run(job)
    assert (ours.logits - logits).abs().max() < 1e-3 and ours.tokens == tokens
