"""A checkpoint's folder, and the small files in it, in the published and the re-saved layout."""

import json
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from vlm.errors import LoadError

Json = Mapping[str, Any]

WEIGHTS_FILE = "model.safetensors"
WEIGHTS_INDEX = "model.safetensors.index.json"
ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"

_TEXT_CONFIGS = ("text_config", "llm_config", "llm_cfg")
# Some makers keep each of these as a checkpoint of its own, in a subfolder.
_PARTS = ("llm", "vision_tower", "mm_projector")


def merged(fields: Json, changes: Json) -> dict[str, Any]:
    """Lays `changes` over `fields`, object by object."""
    result = dict(fields)
    for name, new in changes.items():
        old = result.get(name)
        both = isinstance(old, Mapping) and isinstance(new, Mapping)
        result[name] = merged(result[name], new) if both else new
    return result


def _read(path: Path) -> Json:
    try:
        content = json.loads(path.read_bytes())
    except FileNotFoundError:
        return {}
    except (OSError, ValueError) as error:
        raise LoadError(f"cannot read {path}: {error}") from None
    if not isinstance(content, dict):
        raise LoadError(f"{path} does not hold a JSON object")
    return content


class Checkpoint:
    """Reads a model's small files, with the user's `overrides` (see `EngineConfig`) over them."""

    def __init__(self, folder: Path, overrides: Json | None = None) -> None:
        self.folder, self._overrides = folder, overrides or {}

    @cached_property
    def parts(self) -> tuple[str, ...]:
        """The subfolders that hold its weights, if any. Their names go before their tensors'."""
        return _PARTS if "llm_cfg" in _read(self.folder / "config.json") else ()

    def path(self, name: str) -> Path:
        """Finds a small file, at the top or else in one of the `parts`. It may not exist."""
        if (top := self.folder / name).exists():
            return top
        return next(filter(Path.exists, (self.folder / x / name for x in self.parts)), top)

    def json(self, name: str) -> Json:
        """Reads one file. The result is empty where the file is absent."""
        return _read(self.path(name))

    @cached_property
    def config(self) -> Json:
        """The fields of config.json."""
        config = self.json("config.json")
        if not config:
            raise LoadError(f"{self.folder} has no config.json, so it is not a checkpoint")
        for part in self.parts:  # the makers' code goes by each part's own config
            config = {**config, f"{part}_cfg": self._part_config(config, part)}
        changes = dict(self._overrides.get("config", {}))
        # Published configs are flat or nested, and advice is written for either.
        if key := next(filter(config.get, _TEXT_CONFIGS), None):
            of_text = {x: new for x, new in changes.items() if x in config[key] or "rope" in x}
            changes[key] = of_text | changes.pop("text_config", {}) | changes.get(key, {})
        else:
            changes |= changes.pop("text_config", {})
        return merged(config, changes)

    def _part_config(self, config: Json, part: str) -> Json:
        fields = _read(self.folder / part / "config.json") or config.get(f"{part}_cfg")
        if not isinstance(fields, Mapping):
            raise LoadError(f"{self.folder} has no {part}/config.json")
        return fields

    @cached_property
    def text_config(self) -> Json:
        """The decoder's fields, whether the config is flat or nested."""
        fields = dict(next(filter(None, map(self.config.get, _TEXT_CONFIGS)), self.config))
        # Either level may be the stale one. Tying too readily does no harm: a stored head wins.
        if "tie_word_embeddings" in self.config and not fields.get("tie_word_embeddings"):
            fields["tie_word_embeddings"] = self.config["tie_word_embeddings"]
        return fields

    @cached_property
    def generation_config(self) -> Json:
        """The publisher's defaults for sampling."""
        changes = self._overrides.get("generation_config", {})
        if "temperature" in changes:  # or a checkpoint that does not sample would pass it over
            changes = {"do_sample": True, **changes}
        return merged(self.json("generation_config.json"), changes)

    @cached_property
    def tokenizer_config(self) -> Json:
        """The fields of tokenizer_config.json."""
        return self.json("tokenizer_config.json")

    @cached_property
    def image_config(self) -> Json:
        """The image processor's settings, without those that are null."""
        if not (fields := self._processor_config("image_processor", "preprocessor_config.json")):
            raise LoadError(f"{self.folder} has no preprocessor_config.json")
        return fields

    @cached_property
    def video_config(self) -> Json:
        """The video processor's settings. Empty where the checkpoint has none of its own."""
        return self._processor_config("video_processor", "video_preprocessor_config.json")

    def _processor_config(self, part: str, own_file: str) -> Json:
        fields = self.json("processor_config.json").get(part) or self.json(own_file)
        changes = self._overrides.get(part, {})
        if "size" in changes:  # Qwen's older names for the same bounds would win over it
            edges = {"min_pixels": "shortest_edge", "max_pixels": "longest_edge"}
            sizes = {edges[name]: fields[name] for name in edges if fields.get(name)}
            fields = merged({k: v for k, v in fields.items() if k not in edges}, {"size": sizes})
        if unknown := [name for name in changes if name not in fields]:
            raise LoadError(
                f"this checkpoint's {part} has no setting {unknown[0]}; "
                f"it has {', '.join(fields) or 'none'}"
            )
        return {name: x for name, x in merged(fields, changes).items() if x is not None}

    @property
    def chat_template(self) -> str:
        """The text of the Jinja template."""
        return self.chat_template_or(None)

    def chat_template_or(self, default: str | None) -> str:
        """The same, for a family whose checkpoints may come with none."""
        if "chat_template" in self._overrides:
            return str(self._overrides["chat_template"])
        # The tokenizer's template comes last, because it can be for text alone.
        if (path := self.path("chat_template.jinja")).is_file():
            return path.read_text(encoding="utf-8")
        for name in ("chat_template.json", "processor_config.json", "tokenizer_config.json"):
            template = self.json(name).get("chat_template")
            if isinstance(template, list):
                template = {each["name"]: each["template"] for each in template}.get("default")
            if template:
                return str(template)
        if default:
            return default
        raise LoadError(
            f"{self.folder} has no chat template; use an instruction-tuned checkpoint, "
            "or give one with chat_template"
        )

    @property
    def eos_ids(self) -> frozenset[int]:
        """The end tokens that any of the configs names."""
        ids: set[int] = set()
        for fields in (self.generation_config, self.config, self.text_config):
            value = fields.get("eos_token_id")
            ids.update(value if isinstance(value, list) else [] if value is None else [value])
        return frozenset(ids)

    @property
    def shards(self) -> list[str]:
        """The names of the files that should hold the weights."""
        if self.parts:
            return [
                f"{x}/{name}" for x in self.parts for name in Checkpoint(self.folder / x).shards
            ]
        if (self.folder / WEIGHTS_FILE).exists():
            return [WEIGHTS_FILE]
        listed = set(self.json(WEIGHTS_INDEX).get("weight_map", {}).values())
        # No index lists files that are split by tensor-parallel rank.
        by_rank = (path.name for path in self.folder.glob("*-TP-*.safetensors"))
        return sorted(listed or by_rank) or [WEIGHTS_FILE]
