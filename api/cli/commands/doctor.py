"""Checks this machine, and says from a model's config whether it is supported and fits."""

import json
from argparse import ArgumentParser, Namespace

import msgspec

from vlm.config import EngineConfig, engine_config, format_bytes, parse_bytes
from vlm.engine.doctor import Diagnosis, diagnose
from vlm.errors import LoadError
from vlm.findings import Cards, Check, Fit
from vlm_api.cli.flags import add_engine_flags, add_model_argument, engine_options, named_model


def add_flags(parser: ArgumentParser) -> None:
    """Adds this command's flags."""
    add_model_argument(parser)
    parser.add_argument("--card", metavar="SIZE", help="plan for a GPU that is not here, as 24GiB")
    parser.add_argument("--cards", type=int, metavar="N", help="propose a layout for N such GPUs")
    parser.add_argument("--cards-per-machine", type=int, metavar="N", help="with --cards (8)")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    add_engine_flags(parser)


def run(flags: Namespace) -> int:
    """Exits with 1 if any check found a problem, which a model that cannot start is too."""
    config = engine_config(named_model(flags), engine_options(flags))
    card = None if flags.card is None else parse_bytes(flags.card)
    found = diagnose(config, card, _cards(flags, config))
    if flags.json:
        report = msgspec.to_builtins(found)
        fit = _plain(found.fit)
        print(json.dumps(fit | {k: v for k, v in report.items() if k != "fit"}, indent=2))
    else:
        _print(found)
    return int(any(check.status == "problem" for check in found.checks))


def _cards(flags: Namespace, config: EngineConfig) -> Cards | None:
    if flags.cards is None:
        if flags.cards_per_machine is not None:
            raise LoadError("--cards-per-machine needs --cards")
        return None
    cards = Cards(flags.cards, 8 if flags.cards_per_machine is None else flags.cards_per_machine)
    if not (1 <= cards.count <= 256 and cards.per_machine >= 1):
        raise LoadError("--cards must be from 1 to 256, and --cards-per-machine at least 1")
    if flags.card is None:
        raise LoadError("--cards needs their size, as --card 80GB")
    if config.layout.flags:
        raise LoadError(
            f"--cards proposes a layout, so leave out either it or {config.layout.flags}"
        )
    return cards


def _plain(fit: Fit) -> dict[str, object]:
    lists = {
        "stages": msgspec.to_builtins(fit.stages),
        "alternatives": [*map(_plain, fit.alternatives)],
    }
    return msgspec.structs.asdict(fit) | lists


def _print(found: Diagnosis) -> None:
    for check in found.checks:
        _print_check(check)
    if (fit := found.fit).context:
        each = f" in each of {fit.groups} groups" * (fit.groups > 1)
        ranks = {
            f"layers {x.first_layer}-{x.last_layer}": f"{format_bytes(x.weights_bytes)} of weights "
            f"and {format_bytes(x.cache_bytes)} of cache on each rank"
            for x in fit.stages
            if fit.layout
        }
        sizes = {
            "layout": fit.layout,
            "weights": format_bytes(fit.weights_bytes) + " on the fullest rank" * bool(fit.layout),
            "computes in": fit.dtype,
            **ranks,
            "context": f"{fit.context} tokens",
            "one picture": fit.picture_tokens and f"up to {fit.picture_tokens} tokens",
            "requests at once": f"{fit.max_running}{each}",
            "KV pool": f"{fit.kv_tokens} tokens{each}",
            "window pages": fit.window_tokens
            and f"{fit.window_tokens} tokens, for sliding windows of {fit.window}",
            "recurrent state": fit.state_slots
            and f"{fit.state_slots} slots of {format_bytes(fit.state_bytes)}, with snapshots",
        }
        print(f"\n{found.model} on the {found.device}:")
        print("\n".join(f"  {name:18}{size}" for name, size in sizes.items() if size))
        if fit.alternatives:
            print("\nOther layouts:")
        for other in fit.alternatives:
            pools = f"{other.groups * other.kv_tokens} in all KV pools"
            print(f"  {other.layout}\n    a context of {other.context} tokens, and {pools}")
    if found.suggestion:
        print(f"\n{found.suggestion[0].upper()}{found.suggestion[1:]}")


def _print_check(check: Check) -> None:
    print(f"{check.status:9}{check.name:15}{check.found}")
    if check.remedy:
        print(f"{'':24}-> {check.remedy}")
