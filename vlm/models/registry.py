"""The supported families. The front imports this, so it names recipes without importing them."""

from collections.abc import Callable
from dataclasses import dataclass

from vlm.checkpoint import Checkpoint
from vlm.errors import LoadError
from vlm.inputs import Coordinates
from vlm.processors.base import Processor
from vlm.processors.qwen_vl import QwenProcessor
from vlm.processors.smolvlm import SmolProcessor
from vlm.processors.tokenizer import JsonTokenizer, Tokenizer


@dataclass(frozen=True)
class Family:
    title: str
    recipe: str  # a module of this package, with `build(checkpoint, weights) -> Model`
    processor: Callable[[Checkpoint], Processor]
    end_tokens: tuple[str, ...]  # they end a turn, even where no config lists them
    tokenizer: Callable[[Checkpoint], Tokenizer] = JsonTokenizer
    coordinates: Coordinates = "pixels"  # what the numbers of its boxes and points count
    thinks: str | None = None  # the mark with which it may start to think unprompted


FAMILIES = {
    "qwen2_5_vl": Family("Qwen2.5-VL", "qwen2_5_vl", QwenProcessor, ("<|im_end|>",)),
    "idefics3": Family("SmolVLM", "smolvlm", SmolProcessor, ("<end_of_utterance>",)),
    "smolvlm": Family("SmolVLM2", "smolvlm", SmolProcessor, ("<end_of_utterance>",)),
}


def family_of(checkpoint: Checkpoint) -> Family:
    kind = checkpoint.config.get("model_type")
    if not isinstance(kind, str) or kind not in FAMILIES:
        supported = ", ".join(f"{family.title} ({name})" for name, family in FAMILIES.items())
        raise LoadError(f"the architecture {kind!r} is not supported; these are: {supported}")
    if scheme := checkpoint.config.get("quantization_config"):
        raise LoadError(
            f"checkpoints quantized with {scheme.get('quant_method')} are not supported"
        )
    return FAMILIES[kind]


def default_model(gpu_memory: int, max_memory: int | None) -> str:
    if min(gpu_memory, max_memory or gpu_memory) >= 21 * 2**30:
        return "Qwen/Qwen2.5-VL-7B-Instruct"
    return "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
