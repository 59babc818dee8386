"""The flags that commands share. Each is a keyword argument in Python, spelled with dashes."""

from argparse import ArgumentParser, Namespace
from typing import Any, cast, get_args

from vlm.config import DType, EngineOptions
from vlm.engine.options import ChatOptions
from vlm.processors.options import Detail


def add_engine_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("model").add_argument
    add("--model", help="a hub id or a folder (default: chosen by the device's memory)")
    add("--revision", help="a branch, tag or commit on the hub")
    add("--served-model-name", metavar="NAME", help="what clients call it (default: --model)")
    add("--device", help="cpu, cuda or cuda:N (default: a GPU if there is one)")
    add("--dtype", choices=get_args(DType), help="of weights and cache (default: auto)")
    add("--max-model-len", type=int, metavar="TOKENS", help="the context: prompt and reply")
    add("--max-running", type=int, metavar="N", help="requests at once (GPU 256, CPU 16)")
    add("--max-memory", metavar="SIZE", help="the most of the device's memory to use, as 24GB")
    add("--random-weights", action="store_true", help="download no weights; for timing")


def add_request_flags(parser: ArgumentParser) -> None:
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


def engine_options(flags: Namespace) -> EngineOptions:
    return cast(EngineOptions, _given(flags, EngineOptions))


def request_options(flags: Namespace) -> ChatOptions:
    return cast(ChatOptions, _given(flags, ChatOptions))


def _given(flags: Namespace, kind: type) -> dict[str, Any]:
    return {k: v for k, v in vars(flags).items() if k in kind.__annotations__ and v is not None}
