"""Finds a model on disk, or downloads just the files that it needs."""

import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from msgspec import Struct

from vlm.checkpoint import ADAPTER_CONFIG, ADAPTER_WEIGHTS, WEIGHTS_INDEX, Checkpoint, Json
from vlm.errors import LoadError

_SMALL_FILES = [
    "config.json",
    "generation_config.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    "processor_config.json",
    "chat_template.json",
    "chat_template.jinja",
    "tokenizer.json",
    "tokenizer_config.json",
    "tiktoken.model",
    WEIGHTS_INDEX,
]
# Fetched only where there is no tokenizer.json, which holds the same.
_SLOW_TOKENIZER_FILES = [
    "vocab.json",
    "merges.txt",
    "tokenizer.model",
    "qwen.tiktoken",
    "added_tokens.json",
    "special_tokens_map.json",
]


def find(model: str, revision: str | None, overrides: Json | None = None) -> Checkpoint:
    """Gets the small files of a folder or a hub id. The weights may not be there yet."""
    folder = Path(model).expanduser()
    if model and folder.is_dir():
        if revision:
            raise LoadError(f"{model} is a folder, so it has no revision {revision!r}")
        return Checkpoint(folder.resolve(), overrides)
    if _is_path(model):
        raise LoadError(f"the model {model!r} is not a folder")
    folder = _download(model, revision, _SMALL_FILES, progress=False)
    checkpoint = Checkpoint(folder, overrides)
    if files := [f"{part}/{name}" for part in checkpoint.parts for name in _SMALL_FILES]:
        _download(model, folder.name, files, progress=False)
    whole = any(checkpoint.path(name).exists() for name in ("tokenizer.json", "tiktoken.model"))
    if not whole and (settings := checkpoint.path("tokenizer_config.json")).exists():
        beside = (settings.with_name(name).relative_to(folder) for name in _SLOW_TOKENIZER_FILES)
        _download(model, folder.name, [path.as_posix() for path in beside], progress=False)
    return checkpoint


def find_head(head: str, weights: bool) -> Path:
    """The folder of an EAGLE3 head."""
    try:
        checkpoint = find(head, None)
        if weights:
            fetch_weights(head, checkpoint)
    except LoadError as error:
        raise LoadError(f"draft_model is ngram, nextn or an EAGLE3 head, and {error}") from None
    return checkpoint.folder


def find_adapter(name: str, place: str) -> Path:
    """The folder of a PEFT adapter."""
    folder = Path(place).expanduser()
    if not folder.is_dir():
        if _is_path(place):
            raise LoadError(f"the adapter {name!r}: {place} is not a folder")
        try:
            folder = _download(place, None, [ADAPTER_CONFIG, ADAPTER_WEIGHTS], progress=True)
        except LoadError as error:
            raise LoadError(f"the adapter {name!r}: {error}") from None
    if missing := [x for x in (ADAPTER_CONFIG, ADAPTER_WEIGHTS) if not (folder / x).is_file()]:
        hint = "; pickled .bin weights are never loaded" * (missing[0] == ADAPTER_WEIGHTS)
        raise LoadError(f"the adapter {name!r}: {place} has no {missing[0]}{hint}")
    return folder.resolve()


def fetch_weights(model: str, checkpoint: Checkpoint) -> None:
    """Downloads the shards that are not on disk yet."""
    missing = [name for name in checkpoint.shards if not (checkpoint.folder / name).exists()]
    if missing and not Path(model).expanduser().is_dir():
        commit = checkpoint.folder.name  # how the hub's cache names a snapshot
        _download(model, commit, missing, progress=True)
        if absent := [name for name in missing if not (checkpoint.folder / name).exists()]:
            raise LoadError(
                f"the model {model!r} has no {absent[0]} on the hub; "
                "weights in other formats (.bin, GGUF, ONNX) are never loaded"
            )


class Cached(Struct):
    """One downloaded revision of a model."""

    model: str
    revision: str
    model_type: str
    size_bytes: int
    complete: bool  # whether all its weights are there


def cached() -> list[Cached]:
    """Lists the checkpoints in the hub's cache on this machine, which other programs fill too."""
    from huggingface_hub import CacheNotFound, scan_cache_dir

    try:
        repositories = sorted(scan_cache_dir().repos, key=lambda each: each.repo_id)
    except CacheNotFound:
        return []
    found = []
    for repository in repositories:
        for revision in sorted(repository.revisions, key=lambda each: each.last_modified):
            checkpoint = Checkpoint(revision.snapshot_path)
            with suppress(LoadError):  # it is no checkpoint
                name = min(revision.refs, default=revision.commit_hash[:12])
                kind = str(checkpoint.config.get("model_type"))
                whole = all((checkpoint.folder / shard).exists() for shard in checkpoint.shards)
                found.append(Cached(repository.repo_id, name, kind, revision.size_on_disk, whole))
    return found


def _is_path(place: str) -> bool:
    """Such a place is never looked for on the hub."""
    return place.startswith(("/", ".", "~")) or Path(place).exists()


def _download(model: str, revision: str | None, files: list[str], progress: bool) -> Path:
    """Gets those of `files` that exist. Unless `revision` is a commit, the first one must."""
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    from huggingface_hub import errors, hf_hub_download, snapshot_download
    from tqdm import tqdm

    class Silent(tqdm):  # type: ignore[misc]
        def __init__(self, *arguments: Any, **options: Any) -> None:
            options.pop("name", None)
            super().__init__(*arguments, **options | {"disable": True})

    bar = None if progress else Silent
    try:
        if not re.fullmatch("[0-9a-f]{40}", revision or ""):
            # A mirror's description of a model may name a commit that it does not hold. That of a
            # file which it serves, it does.
            first = hf_hub_download(model, files[0], revision=revision, tqdm_class=Silent)
            revision = Path(first).parent.name
        return Path(
            snapshot_download(model, revision=revision, allow_patterns=files, tqdm_class=bar)
        )
    except errors.GatedRepoError:
        reason = "it is gated; accept its terms on the hub, and set HF_TOKEN"
    except errors.RevisionNotFoundError:
        reason = f"it has no revision {revision!r}"
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        reason = "it is neither a folder nor a model on the hub (a private one needs HF_TOKEN)"
    except errors.RemoteEntryNotFoundError:
        reason = f"it has no {files[0]}"
    except errors.LocalEntryNotFoundError:
        reason = "it is neither a folder nor downloaded, and the hub is out of reach or refused it"
    except Exception as error:  # the disk, the network, or the hub's own failures
        reason = " ".join(str(error).split())[:300]
    raise LoadError(f"cannot get the model {model!r}: {reason}")
