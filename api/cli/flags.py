"""The flags that commands share. Each is a keyword argument in Python, spelled with dashes."""

import os
import re
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any, cast, get_args

from vlm.config import DType, EngineOptions, parse_bytes
from vlm.engine.adapters import sole_adapter
from vlm.engine.request.options import ChatOptions
from vlm.errors import LoadError
from vlm.processors.media.policy import MediaPolicy
from vlm.processors.options import Detail
from vlm_api.cli.values import Merge, json_object, media_time, token_count


def add_model_argument(parser: ArgumentParser) -> None:
    """Lets the model be named without --model. `named_model` reads both."""
    parser.add_argument("named", nargs="?", metavar="MODEL", help="the same as --model")


def add_engine_flags(parser: ArgumentParser, several_names: bool = False) -> None:
    """Adds --model and a flag for each of the EngineOptions."""
    add = parser.add_argument_group("model").add_argument
    add("--model", help="a hub id or a folder (default: chosen by the device's memory)")
    add("--revision", help="a branch, tag or commit on the hub")
    add(
        "--served-model-name",
        nargs="+" if several_names else None,
        metavar="NAME",
        help="what clients call it (default: --model)",
    )
    add("--device", help="cpu, cuda or cuda:N (default: a GPU if there is one)")
    add("--dtype", choices=get_args(DType), help="of weights and cache (default: auto)")
    add(
        "--quantization",
        choices=["fp8", "fp8-all", "int4"],
        help="of the decoder, at load; fp8-all adds the encoder; on a GPU, FP8 needs Ada or later",
    )
    add(
        "--kv-cache-dtype", choices=["auto", "fp8"], help="fp8 holds twice the tokens, less exactly"
    )
    add("--max-model-len", type=token_count, metavar="TOKENS", help="the context: prompt and reply")
    add("--max-running", type=int, metavar="N", help="requests at once (GPU: up to 256; CPU: 16)")
    add("--max-memory", metavar="SIZE", help="the most device memory to use, as 24GB or 90%%")
    add("--jpeg-decoder", choices=["auto", "cpu"], help="auto uses a GPU's own for large photos")
    add("--random-weights", action="store_true", help="download no weights; for timing")
    add(
        "--draft-model",
        metavar="DRAFTER",
        help="speculate with ngram, nextn, or an EAGLE3 head's hub id or folder",
    )
    add("--lora", action="append", metavar="NAME=PATH", help="a PEFT adapter; repeatable")
    add("--chat-template", metavar="FILE", help="a Jinja template, in place of the checkpoint's")
    objects: dict[str, Any] = {"type": json_object, "action": Merge, "metavar": "JSON"}
    add("--overrides", help="fields to lay over the checkpoint's config files", **objects)
    add("--request-defaults", help="default media options and chat_template_kwargs", **objects)
    add("--no-prefix-cache", action="store_true", default=None, help="requests share nothing")
    add = parser.add_argument_group("one model on several GPUs (docs/parallel.md)").add_argument
    add("--tensor-parallel", type=int, metavar="N", help="split each layer over N GPUs")
    add("--pipeline-parallel", type=int, metavar="N", help="split the layers into N stages")
    add("--data-parallel", type=int, metavar="N", help="run N groups, each with its own requests")
    switch: dict[str, Any] = {"action": "store_true", "default": None}
    add("--expert-parallel", help="give each GPU whole experts, which all groups share", **switch)
    add("--overlap-experts", help="send half a batch to its experts while half computes", **switch)
    add("--fuse-all-reduce", help="run each all-reduce and the next norm as one kernel", **switch)
    add = parser.add_argument_group("media").add_argument
    add(
        "--transcriber",
        metavar="MODEL",
        help="the Whisper that hears for a model that cannot, or none (openai/whisper-base)",
    )
    add("--max-image-pixels", type=int, metavar="N", help="of a picture or frame (256000000)")
    add("--max-download-size", metavar="SIZE", help="of one URL (1GB)")
    add("--download-timeout", type=float, metavar="SECONDS", help="for all of one URL (120)")
    add("--max-media-items", type=int, metavar="N", help="files and pages in a request (512)")
    add("--max-images", type=int, metavar="N", help="pictures and pages in a request")
    add("--max-videos", type=int, metavar="N", help="in a request")
    add("--max-recordings", type=int, metavar="N", help="in a request")
    add("--max-media-seconds", type=float, metavar="N", help="of a video or recording (14400)")


def add_client_flags(parser: ArgumentParser) -> None:
    """Adds a server's limits on what its clients may send."""
    add = parser.add_argument_group("what clients may send").add_argument
    add(
        "--allow-media-host",
        action="append",
        default=[],
        metavar="HOST[:PORT]",
        help="fetch from it although its address is not public; repeatable",
    )
    add(
        "--allow-media-dir",
        action="append",
        default=[],
        metavar="FOLDER",
        help="read paths and file: URLs inside it; repeatable",
    )
    policy = MediaPolicy()
    add("--max-body-size", default=policy.max_body_bytes, metavar="SIZE", help="a request (256MB)")
    add("--max-json-depth", default=policy.max_json_depth, type=int, metavar="N", help="(64)")


def add_request_flags(parser: ArgumentParser) -> None:
    """Adds the request options that make sense on a command line."""
    add = parser.add_argument_group("request (defaults come from the checkpoint)").add_argument
    add("--max-tokens", type=int, metavar="N", help="the longest reply")
    add("--temperature", type=float, metavar="T", help="0 always takes the likeliest token")
    add("--top-p", type=float, metavar="P")
    add("--top-k", type=int, metavar="K")
    add("--min-p", type=float, metavar="P")
    add("--seed", type=int, metavar="N")
    add("--repetition-penalty", type=float, metavar="X")
    add("--presence-penalty", type=float, metavar="X")
    add("--frequency-penalty", type=float, metavar="X")
    add("--stop", action="append", metavar="TEXT", help="end the reply before this; repeatable")
    add("--ignore-eos", action="store_true", default=None, help="go on until --max-tokens")
    add("--detail", choices=get_args(Detail), help="how finely pictures are shown to the model")
    add("--min-pixels", type=int, metavar="N", help="enlarge smaller pictures to this area")
    add("--max-pixels", type=int, metavar="N", help="shrink larger pictures to this area")
    add("--pages", metavar="RANGE", help="of each PDF or TIFF, as 1-3,7")
    add("--fps", type=float, metavar="X", help="frames to take from each second of video")
    add("--max-frames", type=int, metavar="N", help="the most to take from a video")
    add("--nframes", type=int, metavar="N", help="take just so many frames from a video")
    add("--video-pruning-rate", type=float, metavar="X", help="drop this share of video tokens")
    add("--background-color", metavar="COLOR", help="what lies behind transparency, as black")
    add("--start", type=media_time, metavar="TIME", help="skip video and sound before, as 16:30")
    add("--end", type=media_time, metavar="TIME", help="skip video and sound after this")
    add("--use-audio-in-video", action="store_true", default=None, help="add its transcript")


def named_model(flags: Namespace) -> str | None:
    """Returns the model that the argument or --model names."""
    if None not in (flags.named, flags.model) and flags.named != flags.model:
        raise LoadError(f"two models are named: {flags.named!r}, and --model {flags.model!r}")
    model: str | None = flags.model if flags.named is None else flags.named
    return model


def api_key(flags: Namespace) -> str | None:
    """Returns the key of a command that takes one."""
    return next(iter(api_keys(None if flags.api_key is None else [flags.api_key])), None)


def api_keys(given: list[str] | None) -> list[str]:
    """Returns the keys given, or VLM_API_KEY. An empty one, as of an unset variable, is a slip."""
    if given is None:
        given = [os.environ["VLM_API_KEY"]] if "VLM_API_KEY" in os.environ else []
    keys = [key.strip() for key in given]
    if not all(re.fullmatch("[!-~]+", key) for key in keys):
        raise LoadError("the API key must be printable ASCII with no spaces, and not be empty")
    return keys


def client_policy(flags: Namespace) -> MediaPolicy:
    """Reads `add_client_flags`. The engine adds the limits that are among its own options."""
    for folder in flags.allow_media_dir:
        if not folder or not Path(folder).expanduser().is_dir():
            raise LoadError(f"--allow-media-dir {folder!r} is not a folder")
    for host in flags.allow_media_host:
        if not re.fullmatch(r"[\w.:\[\]-]+", host):
            raise LoadError(f"--allow-media-host takes HOST or HOST:PORT, not {host!r}")
    if flags.max_json_depth < 1:
        raise LoadError("--max-json-depth must be at least 1")
    return MediaPolicy(
        trusted=False,
        allowed_hosts=tuple(flags.allow_media_host),
        allowed_dirs=tuple(flags.allow_media_dir),
        max_body_bytes=parse_bytes(flags.max_body_size),
        max_json_depth=flags.max_json_depth,
    )


def engine_options(flags: Namespace) -> EngineOptions:
    """Returns the engine options that were given."""
    options = _given(flags, EngineOptions)
    options.pop("ray", None)  # the flag also places replicas, so its commands read it themselves
    if "lora" in options:
        options["lora"] = _adapters(options["lora"])
    return cast(EngineOptions, options)


def request_options(flags: Namespace) -> ChatOptions:
    """Returns the request options. Their `model` comes from --lora, and not from --model."""
    return cast(ChatOptions, _given(flags, ChatOptions) | {"model": chosen_adapter(flags)})


def chosen_adapter(flags: Namespace) -> str | None:
    """Returns the name of the one adapter of a command that cannot choose among several."""
    return sole_adapter(_adapters(flags.lora or []))


def _adapters(pairs: list[str]) -> dict[str, str]:
    adapters = {}
    for pair in pairs:
        name, _, place = pair.partition("=")
        if not name or not place:
            raise LoadError(f"--lora takes NAME=PATH, not {pair!r}")
        if name in adapters:
            raise LoadError(f"--lora has the name {name!r} twice")
        adapters[name] = place
    return adapters


def _given(flags: Namespace, kind: type) -> dict[str, Any]:
    return {k: v for k, v in vars(flags).items() if k in kind.__annotations__ and v is not None}
