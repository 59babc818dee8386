"""Reads LoRA adapters as PEFT saves them.

The decoder takes an adapter's pairs, and applies them row by row. What is left is merged into a
tower of the adapter's own.
"""

import copy
import math
import re
from pathlib import Path
from typing import NoReturn

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from vlm.backends import Backend
from vlm.checkpoint import ADAPTER_CONFIG, ADAPTER_WEIGHTS, Checkpoint
from vlm.errors import LoadError
from vlm.layers.weights import Index, TensorSource

# Versions of transformers nest the same layers in different ones of these.
_WRAPPERS = re.compile(r"^(?:(?:base_model|model|language_model|text_model)\.)+")
# Each changes what an adapter computes.
_UNSUPPORTED = (
    "use_dora",
    "use_qalora",
    "use_bdlora",
    "lora_bias",
    "fan_in_fan_out",
    "layer_replication",
    "alora_invocation_tokens",
    "trainable_token_indices",
    "arrow_config",
)
_CHANGES_THE_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga")


class PeftAdapter:
    def __init__(self, name: str, folder: Path) -> None:
        self._name, self._config = name, Checkpoint(folder).json(ADAPTER_CONFIG)
        if (kind := self._config.get("peft_type")) != "LORA":
            self._refuse(f"its peft_type is {kind!r}, and only LORA is supported")
        if used := [option for option in _UNSUPPORTED if self._config.get(option)]:
            self._refuse(f"{used[0]} is not supported")
        if (start := str(self._config.get("init_lora_weights")).lower()).startswith(
            _CHANGES_THE_BASE
        ):
            self._refuse(f"{start} changes the base weights; have PEFT convert it to plain LoRA")
        try:
            tensors = load_file(folder / ADAPTER_WEIGHTS)
        except (SafetensorError, OSError) as error:
            self._refuse(f"{ADAPTER_WEIGHTS} is damaged: {error}")
        if not tensors:
            self._refuse(f"{ADAPTER_WEIGHTS} has no tensors")
        self.size = sum(tensor.numel() for tensor in tensors.values())
        self._tensors = {_plain(name): (name, tensor) for name, tensor in tensors.items()}
        self.left = set(self._tensors)

    def unused(self) -> "PeftAdapter":
        """A copy of which nothing has been taken yet."""
        fresh = copy.copy(self)
        fresh.left = set(self._tensors)
        return fresh

    def pair(self, prefix: str, inputs: int, outputs: int) -> tuple[Tensor, Tensor] | None:
        layer = _plain(prefix)
        for first, second in (("A.weight", "B.weight"), ("embedding_A", "embedding_B")):
            if found := self._tensors.get(f"{layer}lora_{first}"):
                rank = len(found[1])
                down = self._take(f"{layer}lora_{first}", rank, inputs)
                up = self._take(f"{layer}lora_{second}", outputs, rank)
                # With these layers PEFT also saves their unchanged weights.
                self.left.discard(f"{layer}weight" if layer in _TABLES else "")
                return down, up * self._scale(found[0].rpartition(".lora_")[0], rank)
        return None

    def merged(self, name: str, tensor: Tensor) -> Tensor:
        """A stored tensor, as the adapter replaces it or adds to it."""
        if _plain(name) in self._tensors:
            whole = self._take(_plain(name), *tensor.shape)
            tensor = whole.to(tensor.device, tensor.dtype)
        if not name.endswith(".weight") or tensor.ndim < 2:
            return tensor
        prefix, sizes = name.removesuffix("weight"), (math.prod(tensor.shape[1:]), len(tensor))
        table = f"{_plain(prefix)}lora_embedding_A" in self._tensors  # it has its inputs first
        pair = self.pair(prefix, *(sizes[::-1] if table else sizes))
        if pair is None or tensor.is_meta:
            return tensor
        change = pair[1].to(tensor.device) @ pair[0].to(tensor.device)
        return (tensor + (change.T if table else change.view(tensor.shape))).to(tensor.dtype)

    def check_all_taken(self) -> None:
        if not self.left:
            return
        name = self._tensors[min(self.left)][0]
        if ".lora_" not in name:
            self._refuse(f"it replaces {name} whole, which only a tensor of the tower can be")
        self._refuse(f"the model has no layer that can take {name}")

    def _take(self, name: str, *shape: int) -> Tensor:
        """In float32. A convolution's tensors are flattened to a `shape` of two sizes."""
        if name not in self._tensors:
            self._refuse(f"it lacks the tensor {name}")
        stored, tensor = self._tensors[name]
        if shape not in (tensor.shape, (*tensor.shape[:1], math.prod(tensor.shape[1:]))):
            self._refuse(
                f"{stored} is {list(tensor.shape)}, but this model makes it {list(shape)}; "
                f"it was trained on {self._config.get('base_model_name_or_path') or 'another'}"
            )
        self.left.discard(name)
        return tensor.to(torch.float32).reshape(shape)

    def _scale(self, layer: str, rank: int) -> float:
        layer, alpha = layer.removeprefix("base_model.model."), self._config.get("lora_alpha", 8)
        try:
            patterns = (self._config.get("alpha_pattern") or {}).items()
            alpha = next((a for x, a in patterns if re.fullmatch(rf"(.*\.)?({x})", layer)), alpha)
            return float(alpha) / (math.sqrt(rank) if self._config.get("use_rslora") else rank)
        except (re.error, AttributeError, TypeError, ValueError) as error:
            self._refuse(f"its lora_alpha or alpha_pattern is malformed: {error}")

    def _refuse(self, why: str) -> NoReturn:
        raise LoadError(f"the adapter {self._name!r}: {why}") from None


class Merged:
    """A source whose tensors have an adapter's changes in them."""

    def __init__(self, source: TensorSource, adapter: PeftAdapter) -> None:
        self._source, self._adapter = source, adapter

    def has(self, prefix: str) -> bool:
        return self._source.has(prefix)

    def shape(self, name: str) -> tuple[int, ...] | None:
        return self._source.shape(name)

    def skip(self, prefix: str) -> None:
        self._source.skip(prefix)

    def read(self, name: str, shape: tuple[int, ...], backend: Backend, index: Index) -> Tensor:
        return self._adapter.merged(name, self._source.read(name, shape, backend, ()))[index]

    def read_packed(
        self, name: str, shape: tuple[int, ...], backend: Backend, index: Index, transposed: bool
    ) -> None:
        return None


_TABLES = ("embed_tokens.", "lm_head.")


def _plain(name: str) -> str:
    """The same for a checkpoint's name and for an adapter's, whichever layout each has."""
    inner = re.sub(r"\.(?:base_layer|modules_to_save|default)(?=\.|$)", "", name)
    return _WRAPPERS.sub("", inner)
