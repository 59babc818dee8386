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


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def json(self, name: str) -> Json:
        """Empty where the file is absent."""
        path = self.folder / name
        try:
            content = json.loads(path.read_bytes())
        except FileNotFoundError:
            return {}
        except (OSError, ValueError) as error:
            raise LoadError(f"cannot read {path}: {error}") from None
        if not isinstance(content, dict):
            raise LoadError(f"{path} does not hold a JSON object")
        return content

    @cached_property
    def config(self) -> Json:
        config = self.json("config.json")
        if not config:
            raise LoadError(f"{self.folder} has no config.json, so it is not a checkpoint")
        return config

    @cached_property
    def text_config(self) -> Json:
        """The decoder's fields, whether the config is flat or nested."""
        fields = dict(self.config.get("text_config") or self.config)
        if "tie_word_embeddings" in self.config:  # the nested one can be wrong
            fields["tie_word_embeddings"] = self.config["tie_word_embeddings"]
        return fields

    @cached_property
    def generation_config(self) -> Json:
        return self.json("generation_config.json")

    @cached_property
    def tokenizer_config(self) -> Json:
        return self.json("tokenizer_config.json")

    @cached_property
    def image_config(self) -> Json:
        """The image processor's settings, without those that are null."""
        nested = self.json("processor_config.json").get("image_processor")
        fields = nested or self.json("preprocessor_config.json")
        if not fields:
            raise LoadError(f"{self.folder} has no preprocessor_config.json")
        return {name: value for name, value in fields.items() if value is not None}

    @cached_property
    def video_config(self) -> Json:
        """The video processor's settings. Empty where the checkpoint has none of its own."""
        nested = self.json("processor_config.json").get("video_processor")
        fields = nested or self.json("video_preprocessor_config.json")
        return {name: value for name, value in fields.items() if value is not None}

    @property
    def chat_template(self) -> str:
        # The tokenizer's template comes last, because it can be for text alone.
        if (path := self.folder / "chat_template.jinja").is_file():
            return path.read_text(encoding="utf-8")
        for name in ("chat_template.json", "processor_config.json", "tokenizer_config.json"):
            template = self.json(name).get("chat_template")
            if isinstance(template, list):
                template = {each["name"]: each["template"] for each in template}.get("default")
            if template:
                return str(template)
        raise LoadError(f"{self.folder} has no chat template; use an instruction-tuned checkpoint")

    @property
    def eos_ids(self) -> frozenset[int]:
        ids: set[int] = set()
        for fields in (self.generation_config, self.config, self.text_config):
            value = fields.get("eos_token_id")
            ids.update(value if isinstance(value, list) else [] if value is None else [value])
        return frozenset(ids)

    @property
    def shards(self) -> list[str]:
        """The names of the files that should hold the weights."""
        if (self.folder / WEIGHTS_FILE).exists():
            return [WEIGHTS_FILE]
        return sorted(set(self.json(WEIGHTS_INDEX).get("weight_map", {}).values())) or [
            WEIGHTS_FILE
        ]
