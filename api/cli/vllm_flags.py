"""The flags of `vllm serve`, as one table. `vlm serve` takes them, but its --help lists none."""

import logging
import os
from argparse import SUPPRESS, Action, ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from vlm.checkpoint import merged
from vlm.processors.options import MediaOptions
from vlm_api.cli.values import json_object, json_value, token_count

log = logging.getLogger("vlm")

# Our flags' values, by their names in the Namespace. None: the flag is accepted without effect.
Settings = dict[str, Any] | None


@dataclass(frozen=True)
class Flag:
    """Some of vLLM's flags, and the function from a flag's values to our settings."""

    names: str
    translate: Callable[..., Settings]  # raises ArgumentTypeError to refuse
    values: int | str = 1  # as argparse's nargs


def _as(setting: str, read: Callable[[str], Any] = str) -> Callable[[str], Settings]:
    return lambda value: {setting: read(value)}


def _within(setting: str, *path: str) -> Callable[[str], Settings]:
    def nest(value: str) -> Settings:
        nested: dict[str, Any] = json_object(value)
        for name in reversed((setting, *path)):
            nested = {name: nested}
        return nested

    return nest


def _needless(*_: str) -> Settings:
    return None


def _refused(why: str, unless: Sequence[str] = ()) -> Callable[..., Settings]:
    """Refuses a flag, but for the values that ask for nothing."""

    def refuse(*values: str) -> Settings:
        if values and values[0] in unless:
            return None
        raise ArgumentTypeError(why)

    return refuse


def _dtype(value: str) -> Settings:
    return {"dtype": {"half": "float16", "float": "float32"}.get(value, value)}


def _context(value: str) -> Settings:
    return {"max_model_len": None if value in ("auto", "-1") else token_count(value)}


def _memory(value: str) -> Settings:
    if not 0 < float(value) <= 1:
        raise ArgumentTypeError("it must be above 0, and at most 1")
    return {"max_memory": f"{100 * float(value):.4f}%"}


def _quantization(value: str) -> Settings:
    """Every other name that vLLM takes only repeats what the checkpoint's config says."""
    if value == "bitsandbytes":  # which in vLLM may also quantize at load
        raise ArgumentTypeError("leave it out for an NF4 checkpoint, or give int4 for a 16-bit one")
    stored = ("awq", "gptq", "compressed-tensors", "marlin", "modelopt", "mxfp4", "moe_wna16")
    return None if value.startswith(stored) else {"quantization": value}


def _cache_dtype(value: str) -> Settings:
    return {"kv_cache_dtype": {"fp8_e4m3": "fp8", "bfloat16": "auto"}.get(value, value)}


def _media_limits(*values: str) -> Settings:
    """Reads JSON, or the older `image=4,video=1`."""
    names = {"image": "max_images", "video": "max_videos", "audio": "max_recordings"}
    if values[0].lstrip().startswith("{"):
        given = json_object(" ".join(values))
    else:
        pairs = (pair.partition("=") for value in values for pair in value.split(","))
        given = {kind.strip(): int(count) for kind, _, count in pairs}
    if unknown := given.keys() - names.keys():
        raise ArgumentTypeError(f"it takes image, video and audio, not {min(unknown)}")
    # An object also holds sizes, which only guide vLLM's measuring of memory.
    counts = {kind: x.get("count") if isinstance(x, dict) else x for kind, x in given.items()}
    return {names[kind]: count for kind, count in counts.items() if count is not None}


def _text_only() -> Settings:
    return _media_limits("image=0,video=0,audio=0")


def _processor(value: str) -> Settings:
    """Our media options become defaults. The rest are settings of the checkpoint's processors."""
    given, ours = json_object(value), {*MediaOptions.__annotations__, "num_frames"}
    images, videos = given.pop("images_kwargs", {}), given.pop("videos_kwargs", {})
    chooses_library = given.pop("use_fast", None) is not None
    defaults = {name: given.pop(name) for name in ours & given.keys()}
    for fields in (images, videos):
        defaults |= {name: fields.pop(name) for name in ours & fields.keys()}
    return {
        "request_defaults": {"mm_processor_kwargs": defaults},
        "overrides": {"image_processor": given | images, "video_processor": videos},
        "needless": ["--mm-processor-kwargs.use_fast"] * chooses_library,
    }


def _pruning(value: str) -> Settings:
    return {"request_defaults": {"video_pruning_rate": float(value)}}


def _adapters(*values: str) -> Settings:
    named = (json_object(x) if x.lstrip().startswith("{") else x for x in values)
    return {"lora": [x if isinstance(x, str) else f"{x['name']}={x['path']}" for x in named]}


def _speculation(value: str) -> Settings:
    """Reads the method. The scheduler chooses the number of draft tokens at each step."""
    given = json_object(value)
    method, head = str(given.get("method", "")), given.get("model")
    tuning = {
        "needless": [f"--speculative-config.{x}" for x in given if x not in ("method", "model")]
    }
    if "ngram" in (method, head) or method == "ngram_gpu":
        return {"draft_model": "ngram", **tuning}
    if method.endswith("mtp") and not head:
        return {"draft_model": "nextn", **tuning}
    if head and (method == "eagle3" or (not method and "eagle3" in str(head).lower())):
        return {"draft_model": head, **tuning}
    raise ArgumentTypeError(
        "its method must be ngram, mtp (with the checkpoint's own layer), or eagle3 with a model"
    )


def _generation_config(value: str) -> Settings:
    if value != "vllm":
        return _refused("use --override-generation-config", ["auto"])(value)
    plain = {"temperature": 1.0, "top_p": 1.0, "top_k": 0, "min_p": 0.0, "repetition_penalty": 1.0}
    return {"overrides": {"generation_config": plain}}


def _load_format(value: str) -> Settings:
    if value == "dummy":
        return {"random_weights": True}
    readable = ("auto", "hf", "safetensors", "fastsafetensors", "mistral")
    return _refused("only safetensors files are loaded", readable)(value)


def _logits_processors(*names: str) -> Settings:
    """DeepSeek-OCR's acts only on requests that ask for it, so the flag alone changes nothing."""
    if all(name.endswith("NGramPerReqLogitsProcessor") for name in names):
        return None
    raise ArgumentTypeError("vLLM's plug-ins cannot run here; repetition_detection stops loops")


def _executor(value: str) -> Settings:
    """Without a cluster vLLM starts a Ray of its own, which one machine does not need here."""
    return {"ray_if_running": True} if value == "ray" else None


def _origins(*values: str) -> Settings:
    listed = json_value(values[0]) if values[0].lstrip().startswith("[") else values
    return {"allow_origin": [str(each) for each in listed]}


_ONE = ["1"]
_BY_HAND = "run one command with --ray ADDRESS, and it starts the ranks on all machines"
TABLE = [
    # Ours too, with more spellings of the value
    Flag("--dtype", _dtype),
    Flag("--max-model-len", _context),
    Flag("--quantization -q", _quantization),
    Flag("--kv-cache-dtype", _cache_dtype),
    # Ours under another name
    Flag("--tensor-parallel-size -tp", _as("tensor_parallel", int)),
    Flag("--pipeline-parallel-size -pp", _as("pipeline_parallel", int)),
    Flag("--data-parallel-size -dp", _as("data_parallel", int)),
    Flag("--enable-expert-parallel -ep", lambda: {"expert_parallel": True}, 0),
    Flag("--enable-dbo", lambda: {"overlap_experts": True}, 0),
    Flag("--distributed-executor-backend --data-parallel-backend -dpb", _executor),
    Flag("--max-num-seqs", _as("max_running", int)),
    Flag("--gpu-memory-utilization", _memory),
    Flag("--limit-mm-per-prompt", _media_limits, "+"),
    Flag("--language-model-only", _text_only, 0),
    Flag("--mm-processor-kwargs", _processor),
    Flag("--media-io-kwargs", _within("request_defaults", "media_io_kwargs")),
    Flag("--video-pruning-rate", _pruning),
    Flag("--default-chat-template-kwargs", _within("request_defaults", "chat_template_kwargs")),
    Flag("--hf-overrides", _within("overrides", "config")),
    Flag("--rope-scaling", _within("overrides", "config", "rope_scaling")),
    Flag("--override-generation-config", _within("overrides", "generation_config")),
    Flag("--generation-config", _generation_config),
    Flag("--lora-modules", _adapters, "+"),
    Flag("--speculative-config -sc", _speculation),
    Flag("--load-format", _load_format),
    Flag("--no-enable-prefix-caching", lambda: {"no_prefix_cache": True}, 0),
    Flag("--allowed-local-media-path", _as("allow_media_dir", lambda folder: [folder])),
    Flag("--allowed-origins", _origins, "+"),
    # What vlm does by itself, and tuning of parts that it does not have. None changes an answer.
    Flag(
        "--enable-prefix-caching --enable-chunked-prefill --no-enable-chunked-prefill "
        "--enable-auto-tool-choice --enable-reasoning --enable-lora --enable-tower-connector-lora "
        "--trust-remote-code --no-trust-remote-code --async-scheduling --no-async-scheduling "
        "--enforce-eager --no-enforce-eager --skip-mm-profiling --disable-chunked-mm-input "
        "--disable-mm-preprocessor-cache --disable-custom-all-reduce --disable-log-requests "
        "--no-enable-log-requests --disable-log-stats --disable-uvicorn-access-log "
        "--enable-prompt-tokens-details --enable-request-id-headers --no-enable-expert-parallel",
        _needless,
        0,
    ),
    Flag(
        "--tool-call-parser --reasoning-parser --chat-template-content-format --tokenizer-mode "
        "--config-format --max-num-batched-tokens --block-size --swap-space --seed "
        "--max-loras --max-cpu-loras --max-lora-rank --max-logprobs --mm-encoder-tp-mode "
        "--mm-encoder-attn-backend --mm-processor-cache-type --mm-processor-cache-gb "
        "--attention-backend --gdn-prefill-backend --mamba-cache-mode --compilation-config -cc -O "
        "--max-cudagraph-capture-size --max-seq-len-to-capture --api-server-count "
        "--all2all-backend --guided-decoding-backend --structured-outputs-config "
        "--scheduling-policy --uvicorn-log-level --attention-config --moe-backend "
        "--safetensors-load-strategy --stream-interval --dbo-decode-token-threshold "
        "--dbo-prefill-token-threshold",
        _needless,
    ),
    # What vlm cannot do
    Flag(
        "--decode-context-parallel-size -dcp --prefill-context-parallel-size -pcp",
        _refused("context parallelism is not built yet", _ONE),
    ),
    Flag("--enable-eplb", _refused("experts are not moved between ranks to even their load"), 0),
    Flag("--nnodes", _refused(_BY_HAND, _ONE)),
    Flag(
        "--node-rank --master-addr --master-port --data-parallel-size-local -dpl "
        "--data-parallel-address -dpa --data-parallel-rpc-port -dpp "
        "--data-parallel-start-rank -dpr",
        _refused(_BY_HAND),
    ),
    Flag("--headless", _refused(_BY_HAND), 0),
    Flag("--cpu-offload-gb", _refused("all weights must fit on the device", ["0"])),
    Flag(
        "--runner --task --convert",
        _refused("a model can only generate or embed", ["auto", "generate", "pooling", "embed"]),
    ),
    Flag("--logits-processors", _logits_processors, "+"),
    Flag("--tokenizer", _refused("the tokenizer is always the checkpoint's own")),
    Flag("--download-dir", _refused("set the variable HF_HUB_CACHE")),
    Flag("--hf-token", _refused("set the variable HF_TOKEN"), "*"),
    Flag(
        "--allowed-media-domains",
        _refused("all public hosts are allowed, and others only with --allow-media-host"),
        "+",
    ),
    Flag(
        "--ssl-ca-certs --ssl-cert-reqs",
        _refused("client certificates are not checked; use --api-key, or a proxy that checks them"),
    ),
]


class _Translate(Action):
    """Lays a flag's settings over those so far. Its `const` is the function that gives them."""

    def __call__(
        self, parser: ArgumentParser, flags: Namespace, values: Any, name: str | None = None
    ) -> None:
        try:
            settings = self.const(*values)
        except ArgumentTypeError as error:
            parser.error(f"{name}: {error}")
        except (ValueError, TypeError, KeyError, AttributeError):  # a value of the wrong shape
            parser.error(f"{name}: cannot read {' '.join(values)!r}")
        if settings is None:
            flags.needless = [*flags.needless, name]
        for setting, new in (settings or {}).items():
            old = getattr(flags, setting, None)
            if isinstance(old, list):
                new = [*old, *new]
            setattr(flags, setting, merged(old, new) if isinstance(old, dict) else new)


def add_vllm_flags(parser: ArgumentParser) -> None:
    """Adds the table's flags, hidden. Those that are ours too take the place of ours."""
    parser.set_defaults(needless=[], ray_if_running=False)
    group = parser.add_argument_group(conflict_handler="resolve")
    for flag in TABLE:
        group.add_argument(
            *flag.names.split(),
            action=_Translate,
            const=flag.translate,
            nargs=flag.values,
            default=SUPPRESS,
            help=SUPPRESS,
        )


def report(flags: Namespace) -> None:
    """Says in one line which of vLLM's flags were accepted without effect."""
    if names := list(dict.fromkeys(flags.needless)):
        remote = "; a checkpoint's own code is never run" * ("--trust-remote-code" in names)
        log.info("not needed here, and so without effect: %s%s", ", ".join(names), remote)
    if "VLLM_API_KEY" in os.environ and not (flags.api_key or "VLM_API_KEY" in os.environ):
        log.warning("VLLM_API_KEY is not read, so the server has no key; set VLM_API_KEY")
