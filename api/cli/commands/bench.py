"""Times a model, or any OpenAI-compatible server, on the standard workloads."""

import asyncio
import json
import logging
import math
import os
import secrets
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import aiohttp

from vlm import EngineError, InvalidInput, host
from vlm_api.cli.bench import local
from vlm_api.cli.bench.client import Client
from vlm_api.cli.bench.workloads import (
    CPU_WORKLOADS,
    GPU_WORKLOADS,
    TRAFFIC_WORKLOADS,
    WORKLOADS,
    Workload,
    draw_media,
    requests,
)
from vlm_api.cli.flags import add_engine_flags, chosen_adapter, engine_options

log = logging.getLogger("vlm")

Figures = dict[str, dict[str, float]]


def add_flags(parser: ArgumentParser) -> None:
    """Adds this command's flags."""
    add = parser.add_argument
    add("--url", help="time this server, with the key in VLM_API_KEY if any, and start none")
    add("--only", default=",".join(GPU_WORKLOADS), help=f"some of {','.join(WORKLOADS)}")
    add("--scale", type=float, default=1.0, help="multiplies the number of requests")
    add("--baseline", action="store_true", help="then time transformers on the same pictures")
    add("--profile", type=Path, metavar="FILE", help="save a Chrome trace of the last workload")
    add("--json", type=Path, metavar="FILE", help="also save the figures")
    add_engine_flags(parser)


def run(flags: Namespace) -> int:
    """Prints a line of figures for each workload."""
    names, options = flags.only.split(","), engine_options(flags)
    _check(flags, names)
    if flags.url:
        return _save(asyncio.run(_measure(flags.url, names, flags.scale))[1], flags.json)
    adapter = chosen_adapter(flags)
    with local.serve(flags.model, options, flags.profile and flags.profile.resolve()) as server:
        toggle = server.toggle_profile if flags.profile else None
        served, figures = asyncio.run(_measure(server.url, names, flags.scale, toggle, adapter))
    if flags.baseline:
        runs = {
            f"{name}, transformers": (min(w.at_once, 128), requests(w, _draw(w, flags.scale, 1)))
            for name in names
            for w in [WORKLOADS[name]]
        }
        for name, row in local.baseline(flags.model or served, options, runs).items():
            figures[name] = _show(name, row)
            _warn_if_unlike(name, figures[name.partition(",")[0]], row)
    return _save(figures, flags.json)


def _check(flags: Namespace, names: list[str]) -> None:
    if unknown := [name for name in names if name not in WORKLOADS]:
        raise InvalidInput(f"there is no workload {unknown[0]!r}; there are {', '.join(WORKLOADS)}")
    if not 0 < flags.scale <= 100:
        raise InvalidInput("--scale must be above 0, and at most 100")
    own = flags.baseline or flags.profile or flags.model or any(engine_options(flags).values())
    if flags.url and own:
        raise InvalidInput("--baseline, --profile and the model's flags do not go with --url")
    unfit = {"video", *TRAFFIC_WORKLOADS}.intersection(names)
    if flags.baseline and (unfit or flags.random_weights):
        raise InvalidInput(
            "--baseline needs stored weights, and plain workloads of pictures (see --only)"
        )
    if flags.baseline and flags.lora:
        raise InvalidInput("--baseline runs no adapter, so it does not go with --lora")
    for path in filter(None, (flags.json, flags.profile)):
        if path.is_dir() or not os.access(path.resolve().parent, os.W_OK):
            raise InvalidInput(f"cannot write {path}")


def _draw(workload: Workload, scale: float, extra: int) -> list[dict[str, Any]]:
    first, count = secrets.randbits(48), max(2, round(workload.requests * scale)) + extra
    with ThreadPoolExecutor(host.cores()) as pool:
        return list(pool.map(partial(draw_media, workload), range(first, first + count)))


async def _measure(
    url: str,
    names: list[str],
    scale: float,
    toggle_profile: Callable[[], None] | None = None,
    adapter: str | None = None,
) -> tuple[str, Figures]:
    """Returns the server's name for its model too."""
    key, figures = os.environ.get("VLM_API_KEY"), {}
    session = aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        timeout=aiohttp.ClientTimeout(sock_connect=30, sock_read=1800),
        headers={"Authorization": f"Bearer {key}"} if key else None,
    )
    try:
        client = Client(session, url)
        model = adapter or await client.model()
        for name in names:
            workload = WORKLOADS[name]
            warm = 1 if name in CPU_WORKLOADS else min(workload.at_once, 64)
            media, again = _draw(workload, scale, warm), workload.repeats_media
            await client.run(model, requests(workload, media if again else media[:warm]), warm)
            before = await client.stages()
            timed = requests(workload, media[warm:], again)
            if workload.beside_stream:  # the server's stages would count that stream too
                figures[name] = _show(name, await client.run_beside_stream(model, timed))
                continue
            if workload.rate:
                row = await client.run_at_random(model, timed, workload.rate)
            else:
                row = await client.run(model, timed, workload.at_once)
            for stage, seconds in (await client.stages()).items():
                row[f"{stage}_ms"] = 1000 * (seconds - before.get(stage, 0)) / len(timed)
            figures[name] = _show(name, row)
        if toggle_profile:  # apart from the figures, since profiling slows the host
            traced = requests(workload, _draw(workload, scale, 0)[: workload.at_once])
            for _ in range(2):  # the worker answers again only once it has saved the trace
                toggle_profile()
                await client.run(model, traced, workload.at_once)
                traced = traced[:1]
    except (aiohttp.ClientError, TimeoutError, ValueError, LookupError) as error:
        raise EngineError(f"cannot time {url}: {error or type(error).__name__}") from None
    finally:
        await session.close()
    return model, figures


def _show(name: str, row: dict[str, float]) -> dict[str, float]:
    row = {key: float(f"{value:.4g}") for key, value in row.items()}
    print(f"{name:24}", *(f"{key} {value:g}" for key, value in row.items()), sep="  ", flush=True)
    return row


def _warn_if_unlike(name: str, ours: dict[str, float], theirs: dict[str, float]) -> None:
    """transformers has no `detail`, and only some of its processors have something like it."""
    tokens = ours["prompt_tokens"], theirs["prompt_tokens"]
    if not math.isclose(*tokens, rel_tol=0.05):
        log.warning(
            "%s: the times do not compare: our prompts had %.0f tokens, its %.0f", name, *tokens
        )


def _save(figures: Figures, path: Path | None) -> int:
    if path:
        path.write_text(json.dumps(figures, indent=2) + "\n")
    return 0
