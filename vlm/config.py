"""The engine's settings: the flags of every command that loads a model, and `VLM`'s keywords."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, TypedDict

from msgspec import Meta, Struct
from msgspec.structs import replace

from vlm.errors import InvalidInput, LoadError
from vlm.layout import Layout
from vlm.validate import validate

DType = Literal["auto", "bfloat16", "float16", "float32"]
Limit = Annotated[int, Meta(ge=0, le=2**31)]
# What the decoder's weights are rounded to at load. "fp8-all" takes in the encoders' blocks too.
Quantization = Literal["fp8", "fp8-all", "int4"]


class Overrides(TypedDict, total=False):
    """Fields that are laid over those in the checkpoint's files."""

    config: dict[str, Any]
    generation_config: dict[str, Any]
    image_processor: dict[str, Any]
    video_processor: dict[str, Any]


class EngineOptions(TypedDict, total=False):
    """The settings as a user gives them."""

    revision: str | None
    served_model_name: str | None
    device: str
    dtype: DType
    quantization: Quantization | None
    kv_cache_dtype: Literal["auto", "fp8"]
    max_model_len: Annotated[int, Meta(ge=2, le=2**31)] | None
    max_running: Annotated[int, Meta(ge=1, le=4096)] | None
    max_memory: str | int | None  # a size, or a share of the device's, as "90%"
    random_weights: bool
    tensor_parallel: Annotated[int, Meta(ge=1, le=64)] | None
    pipeline_parallel: Annotated[int, Meta(ge=1, le=64)] | None
    data_parallel: Annotated[int, Meta(ge=1, le=256)] | None
    expert_parallel: bool
    overlap_experts: bool
    fuse_all_reduce: bool
    ray: str | None  # "auto" or HOST:PORT: the cluster to place the ranks on
    draft_model: Any  # "ngram", "nextn", or an EAGLE3 head's hub id or folder
    lora: Mapping[str, Any] | None  # by name, each adapter's hub id or folder
    chat_template: Any  # a Jinja file, or its text
    overrides: Overrides | None
    request_defaults: dict[str, Any] | None  # media options and chat_template_kwargs
    no_prefix_cache: bool
    jpeg_decoder: Literal["auto", "cpu"]
    transcriber: str | None
    max_image_pixels: Annotated[int, Meta(ge=1, le=2**31 - 1)] | None
    max_download_size: str | int | None
    download_timeout: Annotated[float, Meta(gt=0, le=1e6)] | None
    max_media_items: Limit | None
    max_images: Limit | None
    max_videos: Limit | None
    max_recordings: Limit | None
    max_media_seconds: Annotated[float, Meta(gt=0, le=1e8)] | None


# The options that set a field of the MediaPolicy.
_MEDIA_LIMITS = {
    "max_image_pixels": "max_pixels",
    "max_download_size": "max_download_bytes",
    "download_timeout": "download_seconds",
    "max_media_items": "max_items",
    "max_media_seconds": "max_seconds",
    **{name: name for name in ("max_images", "max_videos", "max_recordings")},
}


class Tuning(Struct, frozen=True):
    """Sizes that the worker chooses for its device where they are None. Tests make them tiny."""

    page_size: int = 16
    step_tokens: int | None = None
    smooth_tokens: int | None = None
    kv_tokens: int | None = None
    window_tokens: int | None = None
    state_slots: int | None = None
    feature_tokens: int | None = None
    least_accepted: float = 0.5  # drafts in a round, on average, below which a sequence rests
    # For one step, which a large picture on a slow CPU can come near
    hung_seconds: float = 300


class EngineConfig(Struct, frozen=True):
    """The settings once they are checked, as the front and the worker both hold them."""

    model: str | None = None
    revision: str | None = None
    served_model_name: str | None = None
    device: str = "auto"
    dtype: DType = "auto"
    quantization: Quantization | None = None
    kv_cache_dtype: Literal["auto", "fp8"] = "auto"
    max_model_len: int | None = None
    max_running: int | None = None
    max_memory: int | None = None  # bytes
    memory_share: float | None = None  # of the device's, until `on_device` makes bytes of it
    random_weights: bool = False
    tensor_parallel: int = 1
    pipeline_parallel: int = 1
    data_parallel: int = 1
    expert_parallel: bool = False
    overlap_experts: bool = False
    fuse_all_reduce: bool = False
    ray: str | None = None
    draft_model: str | None = None
    lora: dict[str, str] = {}  # in the order of the adapters' numbers, which start at 1
    overrides: dict[str, Any] = {}  # the Overrides, and the text of any "chat_template"
    request_defaults: dict[str, Any] = {}
    no_prefix_cache: bool = False
    jpeg_decoder: Literal["auto", "cpu"] = "auto"
    transcriber: str = "openai/whisper-base"
    media_limits: dict[str, Any] = {}
    tuning: Tuning = Tuning()

    @property
    def eagle(self) -> str | None:
        """The draft model, if it has a checkpoint of its own."""
        return None if self.draft_model in ("ngram", "nextn") else self.draft_model

    @property
    def layout(self) -> Layout:
        """How the model's ranks are arranged."""
        sizes = self.tensor_parallel, self.pipeline_parallel, self.data_parallel
        return Layout(*sizes, self.expert_parallel)

    def on_device(self, memory: int) -> "EngineConfig":
        """Returns these settings for a device with so many bytes in all."""
        if self.memory_share is None:
            return self
        return replace(self, max_memory=int(self.memory_share * memory), memory_share=None)


def engine_config(model: str | os.PathLike[str] | None, options: EngineOptions) -> EngineConfig:
    """Checks what a user gave."""
    try:
        fields: dict[str, Any] = dict(validate(options, EngineOptions))
    except InvalidInput as error:
        raise LoadError(str(error)) from None
    if str(fields.get("max_memory")).endswith("%"):
        fields["memory_share"] = _share(fields.pop("max_memory"))
    if "chat_template" in fields:
        template = _template(fields.pop("chat_template"))
        fields["overrides"] = {**fields.get("overrides", {}), "chat_template": template}
    for name in fields.keys() & {"max_memory", "max_download_size"}:
        fields[name] = parse_bytes(fields[name])
    if "draft_model" in fields:
        fields["draft_model"] = _place(fields["draft_model"], "draft_model")
    adapters = fields.get("lora", {}).items()
    fields["lora"] = {name: _place(place, f"the adapter {name!r}") for name, place in adapters}
    if not all(name.strip() and name.isprintable() for name in fields["lora"]):
        raise LoadError("each adapter in lora needs a name of printable characters")
    fields["media_limits"] = {
        limit: fields.pop(name) for name, limit in _MEDIA_LIMITS.items() if name in fields
    }
    config = EngineConfig(None if model is None else os.fspath(model), **fields)
    check_ranks(config)
    return config


def check_ranks(config: EngineConfig) -> None:
    """Refuses the parallel options that do not go together, whatever the model."""
    layout = config.layout
    if layout.experts and layout.tensor == layout.data == 1:
        raise LoadError(
            "expert_parallel spreads the experts over the ranks of tensor_parallel and "
            "data_parallel, so one of those must be above 1"
        )
    if config.overlap_experts and not layout.lockstep:
        raise LoadError("overlap_experts needs expert_parallel, and data_parallel above 1")
    if config.fuse_all_reduce and layout.tensor == 1:
        raise LoadError("fuse_all_reduce needs tensor_parallel above 1")
    if layout.pipeline > 1 and config.draft_model not in (None, "ngram"):
        raise LoadError(
            "pipeline_parallel does not combine with a draft head, whose drafts would be made on "
            "the last stage and needed on the first; draft_model can be ngram"
        )
    if config.ray is not None:
        check_cluster(config.ray, config.device)


def check_cluster(address: str, device: str, local: str | None = None) -> None:
    """Refuses a Ray cluster's address that cannot be one. `local` is a further word to allow."""
    if ":" in device:
        raise LoadError(
            "Ray assigns the GPUs, so --device takes no number; set CUDA_VISIBLE_DEVICES"
        )
    host, _, port = address.rpartition(":")
    if address not in (local, "auto") and ("/" in host or not (host and port.isdecimal())):
        raise LoadError(f"--ray takes auto or the head's HOST:PORT, not {address!r}")


def _share(percent: str) -> float:
    if not re.fullmatch(r"\d+(\.\d+)?%", percent) or not 0 < float(percent[:-1]) <= 100:
        raise LoadError(f"max_memory is {percent}, but a share must be above 0% and at most 100%")
    return float(percent[:-1]) / 100


def _template(given: object) -> str:
    if isinstance(given, str) and ("{{" in given or "{%" in given):
        return given
    if not isinstance(given, str | os.PathLike):
        raise LoadError(f"chat_template must be a Jinja file or its text, not {given!r}")
    try:
        text = Path(given).expanduser().read_text(encoding="utf-8")
    except (OSError, ValueError) as error:
        raise LoadError(f"cannot read the chat template {os.fspath(given)!r}: {error}") from None
    if not text.strip():
        raise LoadError(f"the chat template {os.fspath(given)!r} is empty")
    return text


def _place(given: object, what: str) -> str:
    if not isinstance(given, str | os.PathLike) or not os.fspath(given):
        raise LoadError(f"{what} must be a hub id or a folder, not {given!r}")
    return os.fsdecode(given)


def parse_bytes(size: str | int) -> int:
    """GB is 10**9 bytes and GiB is 2**30; a bare number is bytes."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?(?:([kmgt])(i?))?b?", str(size).strip().lower())
    if not match or not float(match[1]):
        raise LoadError(f"{size!r} is not a size; write it as 24GB, 22.5GiB or 512MB")
    power = " kmgt".index(match[2] or " ")
    return int(float(match[1]) * (1024 if match[3] else 1000) ** power)


def format_bytes(size: float) -> str:
    """Writes a size for people, in decimal units."""
    return f"{size / 1e9:.1f} GB" if abs(size) >= 1e9 else f"{size / 1e6:.0f} MB"
