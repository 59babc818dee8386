"""Runs a checkpoint here and in transformers, and names the first stage at which they differ."""

import os
import warnings
from argparse import ArgumentParser, Namespace
from importlib import import_module
from pathlib import Path
from typing import get_args

from vlm import InvalidInput
from vlm.config import DType, Quantization, engine_config
from vlm_api.cli.flags import engine_options
from vlm_api.cli.values import check_readable


def add_flags(parser: ArgumentParser) -> None:
    """Adds this command's flags: only those that leave the model comparable."""
    add = parser.add_argument
    add("media", nargs="*", metavar="MEDIA", help="files or URLs (default: a drawn picture)")
    add("--model", required=True, help="a hub id or a folder")
    add("--revision", help="a branch, tag or commit on the hub")
    add("-p", "--prompt", metavar="QUESTION")
    add("--max-tokens", type=int, default=16, metavar="N", help="of the reply (%(default)s)")
    add("--device", help="cpu, cuda or cuda:N (default: a GPU if there is one)")
    add("--reference-device", metavar="DEVICE", help="transformers' (default: the same)")
    add("--dtype", choices=get_args(DType), help="of both; float32 is the sharpest test")
    add("--quantization", choices=get_args(Quantization), help="report what it costs")
    add("--kv-cache-dtype", choices=["auto", "fp8"], help="report what fp8 costs")
    add("--dump", type=Path, metavar="FOLDER", help="save our tensors there as vlm.safetensors")


def run(flags: Namespace) -> int:
    """Exits with 3 if a stage differs, and with 1 if there could be no comparison."""
    config = engine_config(flags.model, engine_options(flags))
    _check(flags)
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # the hub's library reads it as it is imported
    # Pixels reach torch as Pillow gave them, and not as a worker's copy. Nothing writes to them.
    warnings.filterwarnings("ignore", "The given NumPy array is not writable")
    verifier = import_module("vlm.verify.run")  # only this command has torch in its process
    trial = verifier.Trial(
        flags.media, flags.prompt, flags.max_tokens, flags.dump, flags.reference_device
    )
    first = None
    for stage in verifier.verify(flags.model, config, trial):
        print(f"{'ok' if stage.ok else 'differs':9}{stage.name:15}{stage.found}", flush=True)
        first = first or (None if stage.ok else stage.name)
    print(f"\nThe first stage that differs is: {first}" if first else "\nNo stage above differs.")
    return 3 if first else 0


def _check(flags: Namespace) -> None:
    """A slip of the hand should not have to wait for the model to load."""
    if flags.max_tokens < 1:
        raise InvalidInput("--max-tokens must be at least 1")
    for name in flags.media:
        check_readable(name)
    if flags.dump:
        try:
            flags.dump.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InvalidInput(f"cannot make the folder {flags.dump}: {error.strerror}") from None
        if (flags.dump / "vlm.safetensors").exists():
            raise InvalidInput(f"{flags.dump} already has a vlm.safetensors; name another folder")
