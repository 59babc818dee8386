"""What we read from a config, against what transformers reads from it.

Each published config of a supported family is tried as it is, as transformers saves it, and with
one key taken out of either. transformers' reading is the config that it writes back, in which every
default is spelled out, and the rotary embedding that it builds.
"""

import copy
import json
import re
from dataclasses import replace
from functools import partial
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

from vlm import LoadError
from vlm.backends import Backend
from vlm.checkpoint import Checkpoint
from vlm.layers.weights import Weights
from vlm.llm.decoder import Decoder
from vlm.models.families import backbones
from vlm.models.loading.sources import Audit
from vlm.models.registry import FAMILIES, kind_of

META = Backend(torch.device("meta"), torch.float32)
CONFIGS = {
    str(path.relative_to(path.parents[1])): config
    for path in sorted((Path(__file__).parents[3] / "shared/checkpoints").glob("*/config*.json"))
    if (config := json.loads(path.read_text())).get("model_type") in FAMILIES
    and config["model_type"] in transformers.CONFIG_MAPPING  # Kimi-VL is not
    and not path.parent.name.startswith("EAGLE")
}
# Keys that describe no layer
BOOKKEEPING = re.compile(
    "|".join([*transformers.PreTrainedConfig().to_dict(), "quantization_config", "auto_map"])
    + "|.*(token_ids?|token_index|dropout|dtype)|use_cache|per_layer_config|initializer_range"
)
tried = set()  # a family's checkpoints share most of their keys and values


@pytest.fixture(autouse=True)
def describe_only(monkeypatch):
    monkeypatch.setattr(
        Decoder, "__init__", lambda self, config, *_: setattr(self, "config", config)
    )
    monkeypatch.setattr(backbones, "is_stored", lambda _: True)  # as when there are weights
    # transformers formats each config that it reads for a line of its log, at any level.
    monkeypatch.setattr(transformers.PreTrainedConfig, "__repr__", object.__repr__)
    transformers.logging.set_verbosity_error()
    yield
    transformers.logging.set_verbosity_warning()


def ours(config, towers):
    """The decoder's description, and every number in the first block of each encoder."""
    checkpoint = Checkpoint(Path())
    checkpoint.config = config = copy.deepcopy(config)
    checkpoint.image_config = {"image_mean": [0] * 3, "image_std": [1] * 3}
    recipe = import_module(f"vlm.models.families.{FAMILIES[kind_of(config)].recipe}")
    weights = Weights(Audit(None), META)
    try:
        decoder = recipe.decoder(checkpoint, weights).config
        if not (towers and hasattr(recipe, "encoders")):
            return decoder, None
        for name in ("vision_config", "audio_config"):
            depths = {"depth": 1, "num_hidden_layers": 2, "encoder_layers": 1}
            if name in config and config[name] is not None:
                config[name] |= depths
        return decoder, contents(recipe.encoders(checkpoint, weights, decoder.width))
    except KeyError as error:
        raise LoadError(f"it lacks {error}") from None


def contents(x, depth=0):
    if isinstance(x, torch.Tensor):
        return list(x.shape)
    if isinstance(x, np.ndarray):
        return x.tolist()
    if isinstance(x, Backend | Weights) or depth > 10:
        return None
    if isinstance(x, partial):
        x = [x.func, x.args, x.keywords]
    if isinstance(x, list | tuple):
        numbers = {*map(type, x)} <= {int, float}  # every layer has its RoPE's rates
        return list(x) if numbers else [contents(each, depth + 1) for each in x]
    if isinstance(x, dict) or (hasattr(x, "__dict__") and not hasattr(x, "__name__")):
        fields = x if isinstance(x, dict) else vars(x)
        return {name: contents(each, depth + 1) for name, each in fields.items()}
    return getattr(x, "__name__", x)


def same(one, other):
    """Equal partial functions compare as different, so their contents decide."""
    return one == other or contents(one) == contents(other)


def first_difference(found, expected, path=""):
    if type(found) is type(expected) and isinstance(found, dict | list):
        keys = found.keys() if isinstance(found, dict) else range(len(found))
        if len(found) == len(expected):
            key = next(key for key in keys if found[key] != expected[key])
            return first_difference(found[key], expected[key], f"{path}.{key}")
    return f"{path} is {found!s:.40}, not {expected!s:.40}"


def theirs(config):
    """transformers' config object, and the JSON that says the same with nothing left out."""
    config = copy.deepcopy(config)
    if config["model_type"] == "glm4v" and "text_config" not in config:
        # transformers loses fields of GLM's flat layout, which its publisher has since nested.
        config["text_config"] = {k: v for k, v in config.items() if k != "model_type"}
    read = transformers.CONFIG_MAPPING[config["model_type"]].from_dict(config)
    written = json.loads(read.to_json_string(use_diff=False))
    if "text_config" in written:  # transformers ties by the top level, once it has read both
        written["text_config"].pop("tie_word_embeddings", None)
    return read, written


def check_rotary(decoder, read, published):
    text = read.get_text_config()
    module = import_module(type(text).__module__.replace("configuration", "modeling"))
    names = [x for x in vars(module) if x.endswith("RotaryEmbedding") and "Vision" not in x]
    try:
        rotary = getattr(module, names[-1])(text)
    except (KeyError, TypeError, ValueError):  # what is left describes no model
        assert not published
        return
    types = getattr(text, "layer_types", None) or [None] * len(decoder.layers)
    for kind, rope in {
        (kind, x.mixer.rope) for kind, x in zip(types, decoder.layers, strict=False)
    }:
        if rope and any(rope.rates):
            rates = getattr(rotary, f"{kind}_inv_freq", getattr(rotary, "inv_freq", None))
            sections = getattr(rotary, "mrope_section", None) or [len(rates)]
            if sum(sections) != len(rates):  # transformers' own model would fail to run
                continue
            np.testing.assert_allclose(rope.rates, rates, rtol=1e-5)
            assert np.bincount(rope.axes).tolist() == list(sections)


def without_one_key(config, path=()):
    for name, value in config.items():
        if BOOKKEEPING.fullmatch(name):
            continue
        if isinstance(value, dict):
            for key, inner, changed in without_one_key(value, (*path, name)):
                yield key, inner, config | {name: changed}
        if not name.endswith("_config"):
            yield (*path, name), value, {k: v for k, v in config.items() if k != name}


def faults(config, whole=None, towers=True):
    """A config may be refused only if transformers reads another model than `whole` from it."""
    try:
        read, written = theirs(config)
    except Exception:
        assert whole, "transformers cannot read the published config"
        return []
    try:
        expected = ours(written, towers)
    except (LoadError, TypeError):  # what is left describes no model that we run
        assert whole
        return []
    try:
        found = ours(config, towers)
    except LoadError as error:
        return [f"refused: {error}"] if whole is None or same(expected, whole) else []
    if config.get("text_config", {}).get("tie_word_embeddings"):
        # Where no head is stored we then tie, and transformers may make one up.
        expected = replace(expected[0], tied_head=True), expected[1]
    if config["model_type"] == "paddleocr_vl":  # transformers ties whatever its config says
        expected = replace(expected[0], tied_head=found[0].tied_head), expected[1]
    if not same(found, expected):
        return [first_difference(contents(found), contents(expected))]
    try:
        check_rotary(found[0], read, published=whole is None)
    except AssertionError as error:
        return [f"the rotary embeddings differ: {' '.join(str(error).split())[:100]}"]
    return []


@pytest.mark.parametrize("name", CONFIGS)
def test_a_config_is_read_as_transformers_reads_it(name):
    published, wrong = CONFIGS[name], {}
    for form, config in {"published": published, "re-saved": theirs(published)[1]}.items():
        wrong[form] = faults(config)
        whole = {towers: ours(config, towers) for towers in (False, True)}
        for key, value, changed in without_one_key(config):
            if (case := (config["model_type"], key, repr(value)[:60])) not in tried:
                tried.add(case)
                towers = key[0] != "text_config" and ("text_config" in config or len(key) > 1)
                wrong[f"{form} without {'.'.join(key)}"] = faults(changed, whole[towers], towers)
    assert not any(wrong.values()), "\n".join(f"{k}: {x[0]}" for k, x in wrong.items() if x)


@pytest.mark.parametrize(("top", "nested"), [(False, True), (True, False)])
def test_two_levels_that_disagree_about_tying(shared, top, nested):
    config = theirs(CONFIGS["Qwen2.5-VL-3B-Instruct/config.json"])[1] | {"tie_word_embeddings": top}
    config["text_config"]["tie_word_embeddings"] = nested
    assert ours(config, towers=False)[0].tied_head and theirs(config)[0].tie_word_embeddings


def test_there_are_configs(shared):
    assert len({config["model_type"] for config in CONFIGS.values()}) >= 7
