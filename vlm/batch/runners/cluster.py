"""Starts or joins Ray, and decides how many engines it runs."""

import importlib
import logging
import math
import os
import secrets
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from vlm.batch.runners.engine import chosen_model
from vlm.config import EngineConfig, check_cluster
from vlm.engine.transport.cluster import Nodes, join, require_ray
from vlm.errors import LoadError

log = logging.getLogger("vlm")

LOCAL = "local"


@dataclass(frozen=True)
class Placement:
    """The engines of a cluster, and what each asks of Ray."""

    config: EngineConfig  # it names each folder in a way that holds on every node
    replicas: int
    gpus: int
    cpus: float
    on_gpus: bool  # also if it asks for none, since its ranks are placed apart from it

    @property
    def resources(self) -> dict[str, Any]:
        """What one engine's actor asks for, as Ray's keywords."""
        return {"num_gpus": self.gpus, "num_cpus": self.cpus}

    @property
    def max_running(self) -> int:
        """The requests that one engine runs at once, as far as that is known before it loads."""
        each = self.config.max_running or (256 if self.on_gpus else 16)
        return each * self.config.data_parallel


def check(address: str, replicas: int | None, config: EngineConfig) -> None:
    """Refuse the mistakes that need no Ray to be found."""
    require_ray()
    if replicas is not None and replicas < 1:
        raise LoadError("--replicas must be at least 1")
    check_cluster(address, config.device, LOCAL)


@contextmanager
def connected(address: str, replicas: int | None, config: EngineConfig) -> Iterator[Placement]:
    """Start or join Ray for the block. A local Ray ends with it, and a cluster goes on."""
    check(address, replicas, config)
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    if address == LOCAL:  # Ray reads these when it is imported
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # on any system: loopback only
        os.environ.setdefault("RAY_worker_niceness", "0")  # a device waits on an engine's threads
        # Ray runs any code that it is sent, and other users of the machine can reach loopback.
        os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex(32))
    os.environ.setdefault("RAY_BACKEND_LOG_LEVEL", "fatal")  # it warns of Ray Data's own doings
    import ray

    on_term = signal.getsignal(signal.SIGTERM)
    with redirect_stdout(sys.stderr):  # Ray prints its news, and holds repeats back until it ends
        try:
            if address == LOCAL:
                _start_local()
            else:
                join(address)
            signal.signal(signal.SIGTERM, on_term)  # Ray's would print a stack, as for a crash
            yield _placement(replicas, config)
        finally:
            ray.shutdown()


def _start_local() -> None:
    import ray

    log.info("starting Ray on this machine")
    try:
        with _no_dashboard_process():
            ray.init(
                LOCAL, include_dashboard=False, logging_level=logging.ERROR, log_to_driver=False
            )
    except Exception as error:  # Ray raises Exception itself
        raise LoadError(f"cannot start Ray: {' '.join(str(error).split())}") from None


@contextmanager
def _no_dashboard_process() -> Iterator[None]:
    """Keep a new Ray from starting its dashboard process. This is our one use of Ray's insides.

    Even with the dashboard and usage reports off, that process starts and asks the clouds' metadata
    addresses where it runs. Ray has no setting against it, and Data and Serve do not need it. If a
    release of Ray moves the method, we stop rather than let it ask.
    """
    try:
        node = importlib.import_module("ray._private.node").Node
        start = node.start_api_server
    except (ImportError, AttributeError):
        raise LoadError(
            "this release of Ray cannot be kept from asking cloud metadata addresses; "
            "run `ray start --head` yourself and give --ray auto, or install ray 2.61"
        ) from None
    node.start_api_server = lambda *_, **__: None
    try:
        yield
    finally:
        node.start_api_server = start


def _placement(replicas: int | None, config: EngineConfig) -> Placement:
    import ray

    nodes = Nodes.of(config)
    on_gpus = nodes.resource == "GPU"
    if nodes.spanned:  # each engine asks Ray for its ranks itself
        room = nodes.copies(nodes.together or 1)
        if room < (replicas or 1):
            raise LoadError(
                f"Ray has the {nodes.resource}s for {room} engines of {nodes.ranks} ranks, "
                f"not {replicas or 1}"
            )
        replicas, gpus, cpus = replicas or room, 0, 0.0
    else:
        gpus = nodes.ranks * on_gpus
        replicas, cpus = _on_single_nodes(replicas, gpus)

    alone = EngineConfig(
        device=config.device, max_memory=config.max_memory, memory_share=config.memory_share
    )
    model = config.model or ray.get(ray.remote(num_gpus=int(on_gpus))(chosen_model).remote(alone))
    config = msgspec.structs.replace(
        config,
        model=_on_any_node(model),
        served_model_name=config.served_model_name or model,
        draft_model=_on_any_node(config.eagle) if config.eagle else config.draft_model,
        lora={name: _on_any_node(place) for name, place in config.lora.items()},
        ray="auto" if nodes.spanned else None,
    )
    return Placement(config, replicas, gpus, cpus, on_gpus)


def _on_single_nodes(replicas: int | None, gpus: int) -> tuple[int, float]:
    """Return the number of engines that take so many GPUs of one node, and the CPUs of each."""
    import ray

    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    room = sum(int(node.get("GPU", 0)) // gpus for node in nodes) if gpus else 0
    if gpus and not room >= (replicas or 1):
        why = f"; each takes {gpus} on one node" * (gpus > 1)
        raise LoadError(f"Ray has the GPUs for {room} engines, not {replicas or 1}{why}")
    usable = [node for node in nodes if (node.get("GPU", 0) >= gpus if gpus else node.get("CPU"))]
    cores = [node.get("CPU", 0) for node in usable]
    if not cores:
        raise LoadError("Ray has no node with a CPU to run an engine on")
    replicas = replicas or (room if gpus else len(cores))
    # Ray gives an actor as many threads as CPUs. It takes whole ones, or a part of one.
    share = min(cores) / math.ceil(replicas / len(cores))
    return replicas, math.floor(100 * share) / 100 if share < 1 else int(min(share, gpus or share))


def _on_any_node(place: str) -> str:
    """Make a folder independent of an actor's working directory and home. A hub id stays."""
    folder = Path(place).expanduser()
    return str(folder.absolute()) if folder.is_dir() else place
