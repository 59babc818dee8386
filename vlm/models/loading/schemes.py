"""Reads a checkpoint's `quantization_config`, and refuses by name what cannot be loaded.

This needs no torch, so it runs before any weights are fetched. `formats.py` reads the tensors.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NoReturn

from vlm.checkpoint import Checkpoint, Json
from vlm.errors import LoadError

FormatName = Literal[
    "awq", "gptq", "pack", "int8", "fp8", "inverse fp8",
    "nvfp4", "modelopt nvfp4", "mxfp4", "mxfp4 blocks", "nf4",
]  # fmt: skip

_SUPPORTED = (
    "AWQ (gemm), GPTQ and compressed-tensors integers of 4 or 8 bits, FP8, NVFP4, MXFP4 and "
    "bitsandbytes NF4"
)
_GROUP_STEP = 16  # the kernels take groups of inputs in multiples of this
# Configs and tensors do not agree on these parts of a layer's name.
_WRAPPERS = re.compile(r"\b(language_)?model\.")
# A tool matches its patterns against the names in memory, and transformers saves under others.
_DECODER_SCOPES = ("model.", "model.language_model.", "language_model.model.")


@dataclass(frozen=True)
class Spec:
    """How some of a checkpoint's matrices are stored: a weight format, and its settings."""

    format: FormatName
    bits: int
    block: tuple[int, int]  # the outputs and the inputs that share a scale; 0 is all
    zeros: bool = False  # it has zero points
    ordered: bool = False  # activation order: a group's inputs are not adjacent
    zeros_less_one: bool = False  # as GPTQ's first format stores them
    nested: bool = False  # the scales are themselves quantized


@dataclass(frozen=True)
class Scheme:
    """A checkpoint's quantization. A layer without its format's tensors is a plain one.

    The config's lists of skipped layers are not used, since published ones are often incomplete.
    """

    title: str
    default: Spec | None
    named: tuple[tuple[str, Spec], ...] = ()  # by a layer's name, or by "re:" and a pattern

    @property
    def is_fp8(self) -> bool:
        """Whether all that it quantizes is in FP8, whichever tool wrote it."""
        specs = [self.default, *(spec for _, spec in self.named)]
        formats = {spec.format for spec in specs if spec}
        return bool(formats) and formats <= {"fp8", "inverse fp8"}

    def spec_of(self, layer: str) -> Spec | None:
        """Return how a layer is stored, if it is quantized at all."""
        own = _WRAPPERS.sub("", layer)
        names = [layer, *(scope + own for scope in _DECODER_SCOPES if own.startswith("layers."))]
        for target, spec in self.named:
            if target.startswith("re:"):
                if any(re.match(target[3:], name) for name in names):
                    return spec
            elif f"{own}.".startswith(_WRAPPERS.sub("", target) + "."):
                return spec
        return self.default


def scheme_of(checkpoint: Checkpoint) -> Scheme | None:
    """Return the checkpoint's scheme, if it is quantized. Raises LoadError for an unknown one."""
    key = "quantization_config"
    fields = checkpoint.config.get(key) or checkpoint.text_config.get(key)
    if not (fields := fields or checkpoint.json("hf_quant_config.json").get("quantization")):
        return None
    try:
        method = fields.get("quant_method") or ("modelopt" if "quant_algo" in fields else None)
        if method not in _READERS:
            _refuse(method or "an unnamed method")
        scheme = _READERS[method](fields)
        for target, spec in [*scheme.named, ("", scheme.default)]:
            if spec and (min(spec.block) < 0 or spec.block[1] % _GROUP_STEP):
                _refuse(f"{method} in blocks of {spec.block[0]} x {spec.block[1]}")
            if target.startswith("re:"):
                re.compile(target[3:])
    except (AttributeError, KeyError, TypeError, ValueError, re.error) as error:
        raise LoadError(f"the {key} in {checkpoint.folder} is malformed: {error!r}") from None
    return scheme


def _awq(fields: Json) -> Scheme:
    _require("awq", fields, bits=[4], w_bit=[4], zero_point=[True])
    _require("awq", fields, version=["gemm", "GEMM"], format=["gemm", "GEMM"])
    if fields.get("backend") == "llm-awq":
        _refuse("awq in llm-awq's packing")
    return Scheme("AWQ", Spec("awq", 4, _group(fields), zeros=True))


def _gptq(fields: Json) -> Scheme:
    def spec(own: Json) -> Spec:
        versions = ["gptq", "gptq_v2"]
        _require("gptq", own, bits=[4, 8], checkpoint_format=versions, format=versions)
        _require("gptq", own, pack_dtype=["int32"], is_marlin_format=[False])
        ordered = bool(own.get("desc_act")) and _group(own)[1] > 0
        old = "gptq_v2" not in (own.get("checkpoint_format"), own.get("format"))
        return Spec("gptq", own["bits"], _group(own), not own.get("sym", True), ordered, old)

    named = [
        (f"re:{pattern.removeprefix('+:')}", spec(fields | changes))
        for pattern, changes in (fields.get("dynamic") or {}).items()
        if not pattern.startswith("-:")
    ]
    return Scheme("GPTQ", spec(fields), tuple(named))


def _fp8(fields: Json) -> Scheme:
    _require("fp8", fields, fmt=["e4m3"])
    outputs, inputs = fields.get("weight_block_size") or (0, 0)
    title = "block-wise FP8" if inputs else "FP8"
    return Scheme(title, Spec("inverse fp8", 8, (outputs, inputs)))


def _mxfp4(fields: Json) -> Scheme:
    """OpenAI's format has only fused experts."""
    return Scheme(
        "MXFP4", None, ((r"re:.*\b(gate_up|down)_proj$", Spec("mxfp4 blocks", 4, (1, 32))),)
    )


def _bitsandbytes(fields: Json) -> Scheme:
    method, nested = "bitsandbytes", bool(fields.get("bnb_4bit_use_double_quant"))
    _require(method, fields, load_in_8bit=[False], bnb_4bit_quant_storage=["uint8"])
    _require(method, {"bnb_4bit_quant_type": "fp4", **fields}, bnb_4bit_quant_type=["nf4"])
    return Scheme("bitsandbytes NF4", Spec("nf4", 4, (1, 64), nested=nested))


def _modelopt(fields: Json) -> Scheme:
    def spec(own: Json) -> Spec:
        if (algorithm := own["quant_algo"]) == "FP8":
            return Spec("fp8", 8, (0, 0))
        if algorithm not in ("NVFP4", "W4A16_NVFP4"):
            _refuse(f"ModelOpt's {algorithm}")
        return Spec("modelopt nvfp4", 4, (1, own.get("group_size") or 16))

    if fields["quant_algo"] != "MIXED_PRECISION":
        return Scheme(f"ModelOpt {fields['quant_algo']}", spec(fields))
    named = tuple((layer, spec(own)) for layer, own in fields["quantized_layers"].items())
    return Scheme("ModelOpt mixed precision", None, named)


def _compressed_tensors(fields: Json) -> Scheme:
    method = "compressed-tensors"
    _require(f"{method} sparsity", fields.get("sparsity_config") or {}, format=["dense"])
    if fields.get("transform_config"):
        _refuse(f"{method} with a transform_config")
    cache = fields.get("kv_cache_scheme") or {}
    _require(f"{method} keys and values", cache, type=["float"], num_bits=[8], symmetric=[True])
    targets = [
        (target, _compressed_spec(group.get("format") or fields["format"], group["weights"]))
        for group in fields["config_groups"].values()
        if group.get("weights")
        for target in group["targets"]
    ]
    if len(specs := {spec for _, spec in targets}) <= 1:
        return Scheme(method, next(iter(specs), None))
    # Names come before patterns, and those before the class of all layers.
    named = sorted(targets, key=lambda pair: pair[0].startswith("re:"))
    return Scheme(method, dict(targets).get("Linear"), tuple(named))


def _compressed_spec(stored: str, weights: Json) -> Spec:
    method, bits, kind = "compressed-tensors", weights["num_bits"], weights.get("type", "int")
    formats: dict[tuple[str, str, int], FormatName] = {
        ("pack-quantized", "int", 4): "pack",
        ("pack-quantized", "int", 8): "pack",
        ("int-quantized", "int", 8): "int8",
        ("naive-quantized", "int", 8): "int8",
        ("float-quantized", "float", 8): "fp8",
        ("naive-quantized", "float", 8): "fp8",
        ("nvfp4-pack-quantized", "float", 4): "nvfp4",
        ("mxfp4-pack-quantized", "float", 4): "mxfp4",
    }
    if (name := formats.get((stored, kind, bits))) is None:
        _refuse(f"{method} {stored} {kind}{bits}")
    zeros, strategy = not weights.get("symmetric", True), weights["strategy"]
    strategies = ["channel", "group", "tensor_group", "block", "tensor"]
    _require(method, weights, strategy=strategies[:2] if zeros else strategies)
    if zeros and kind == "float":
        _refuse(f"{method} {stored} with zero points")
    outputs, inputs = weights.get("block_structure") or _group({"group_size": 0, **weights})
    ordered = weights.get("actorder") in (True, "group", "dynamic")
    return Spec(name, bits, (0, 0) if strategy == "tensor" else (outputs, inputs), zeros, ordered)


def _group(fields: Json) -> tuple[int, int]:
    """The block of a format with a `group_size`, in which -1 is a whole row."""
    return 1, max(fields.get("group_size", 128) or 0, 0)


def _require(method: str, fields: Json, **allowed: Sequence[object]) -> None:
    for name, values in allowed.items():
        if fields.get(name) not in (None, *values):
            _refuse(f"{method} whose {name} is {fields[name]!r}")


def _refuse(what: str) -> NoReturn:
    raise LoadError(f"checkpoints quantized with {what} are not supported; these are: {_SUPPORTED}")


_READERS = {
    "awq": _awq,
    "awq_marlin": _awq,
    "gptq": _gptq,
    "gptq_marlin": _gptq,
    "fp8": _fp8,
    "mxfp4": _mxfp4,
    "bitsandbytes": _bitsandbytes,
    "modelopt": _modelopt,
    "compressed-tensors": _compressed_tensors,
}
