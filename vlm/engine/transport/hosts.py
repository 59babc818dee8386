"""Ranks on other machines. Ray only places them: all that follows goes over our own sockets.

A *host* is a Ray task that holds some of one node's GPUs. It starts a rank on each, with a socket
to the front, and keeps one more socket for itself. When that closes, at either end and for whatever
reason, the host kills its ranks and the front counts them as lost.
"""

import logging
import socket
import subprocess
import time
from collections import defaultdict
from contextlib import closing, suppress
from pathlib import Path
from queue import SimpleQueue
from threading import Event, Lock, Thread
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from vlm import peers
from vlm.config import EngineConfig
from vlm.engine import hub
from vlm.engine.transport import cluster
from vlm.engine.transport.processes import Process
from vlm.errors import LoadError
from vlm.wire import Channel, Failed, Load, Seat, cause_of_death, spawn_on

log = logging.getLogger("vlm")

_PLACING = 120  # seconds for Ray to start the hosts, which other work may keep from their GPUs
_REPLACING = 600  # seconds to replace a lost node, which Ray may not have missed yet


class Fetch(Struct, tag=True):
    """Asks a host for the same files as the front has. Answered with a Load."""

    load: Load  # its places are hub ids, or folders that every node has
    revision: str | None
    weights: bool


class Exited(Struct, tag=True):
    """From a host: one of its ranks is gone."""

    rank: int
    cause: str


def start_on_ray(config: EngineConfig, secret: bytes, again: bool) -> list[tuple[Process, Seat]]:
    """Start a model's ranks on a cluster. Returns each with its seat."""
    cluster.join(config.ray or "auto")
    import ray

    nodes = _nodes_with_room(config, _REPLACING * again)
    count, level = nodes.together, log.getEffectiveLevel()
    runs = [range(first, first + count) for first in range(0, nodes.ranks, count)]
    gpus = count * (nodes.resource == "GPU")
    task = ray.remote(num_gpus=gpus, num_cpus=count - gpus, max_retries=0, max_calls=1)(host_ranks)
    with closing(peers.Door(ray.util.get_node_ip_address(), secret)) as door:
        tasks = [task.remote(door.address, door.port, secret, run, level) for run in runs]
        arrived = _arrivals(door, nodes.ranks + len(runs), tasks, _REPLACING if again else _PLACING)
    started: list[tuple[Process, Seat]] = []
    for run in runs:
        host = Host(config, arrived[~run.start], [arrived[rank] for rank in run])
        for index, rank in enumerate(run):
            process = RemoteProcess(host, rank, arrived[rank])
            started.append((process, Seat(rank, host.address, secret, index, count)))
    return started


def _nodes_with_room(config: EngineConfig, seconds: float) -> cluster.Nodes:
    deadline, told = time.monotonic() + seconds, False
    while not (nodes := cluster.Nodes.of(config)).together:
        lack = f"the model has {nodes.ranks} ranks, and Ray {sum(nodes.sizes)} {nodes.resource}s"
        if time.monotonic() >= deadline:
            raise LoadError(lack)
        if not told:
            log.warning("%s; waiting for another node", lack)
        told = True
        time.sleep(1)
    return nodes


def _arrivals(
    door: peers.Door, count: int, tasks: list[Any], seconds: float
) -> dict[int, socket.socket]:
    """The connections of all ranks, by rank, and of all hosts, by ~ their first rank."""
    import ray

    arrived, deadline = dict[int, socket.socket](), time.monotonic() + seconds
    try:
        while len(arrived) < count:
            if arrival := door.admit(0.2):
                arrived.update([arrival])
            elif time.monotonic() > deadline:
                raise LoadError(f"Ray found no room for the ranks in {seconds} s; see `ray status`")
            else:
                ray.get(ray.wait(tasks, timeout=0)[0])  # raises the error of one that failed
    except BaseException as error:
        for connection in arrived.values():
            connection.close()
        for task in tasks:
            ray.cancel(task, force=True)
        if isinstance(error, ray.exceptions.RayError):
            cause = " ".join(str(error).split())[-400:]
            raise LoadError(f"Ray could not start the ranks: {cause}") from None
        raise
    return arrived


class Host:
    """The front's end of a host."""

    def __init__(
        self, config: EngineConfig, connection: socket.socket, ranks: list[socket.socket]
    ) -> None:
        self.address: str = connection.getpeername()[0]
        self._config, self._ranks, self._fetching = config, ranks, Lock()
        self._channel: Channel[Load | Failed | Exited] = Channel(connection, Load | Failed | Exited)
        self._answers: SimpleQueue[Load | Failed] = SimpleQueue()
        self._local: Load | Failed | None = None
        self._causes: dict[int, str] = {}
        self._gone: defaultdict[int, Event] = defaultdict(Event)
        self._lost = False
        Thread(target=self._read, name="vlm-host", daemon=True).start()

    def localize(self, load: Load) -> Load:
        """Have the host find the model's files, or download them. It is asked only once."""
        with self._fetching:
            if self._local is None:
                with suppress(OSError):
                    self._channel.send(_fetch_of(self._config, load))
                self._local = self._answers.get()
        if isinstance(self._local, Failed):
            raise LoadError(f"on the node {self.address}: {self._local.reason}")
        return self._local

    def cause_of_death(self, rank: int) -> str:
        """Say why a rank is gone, once its socket has closed."""
        if not self._lost:
            self._gone[rank].wait(1)
        return self._causes.get(rank, f"rank {rank} was lost with its node, {self.address}")

    def close(self) -> None:
        """Have it kill its ranks, and end."""
        self._channel.close()

    def _read(self) -> None:
        with suppress(EOFError):
            while True:
                if isinstance(message := self._channel.receive(), Exited):
                    self._causes[message.rank] = message.cause
                    self._gone[message.rank].set()
                else:
                    self._answers.put(message)
        self._lost = True
        self._answers.put(Failed("the node was lost while the model was loading"))
        for connection in self._ranks:  # they may have outlived their host
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)


class RemoteProcess:
    """A rank that a host runs."""

    def __init__(self, host: Host, rank: int, connection: socket.socket) -> None:
        self.connection, self._host, self._rank = connection, host, rank

    def localize(self, load: Load) -> Load:
        """Return the message with the folders that hold the same files on its machine."""
        return self._host.localize(load)

    def kill(self) -> None:
        """End it, with the other ranks of its host."""
        self._host.close()

    def cause_of_death(self) -> str:
        """Say why it is gone, once its socket has closed."""
        return self._host.cause_of_death(self._rank)


def _fetch_of(config: EngineConfig, load: Load) -> Fetch:
    def place(given: str | None, found: str) -> str:
        return found if given is None or Path(given).expanduser().is_dir() else given

    model = place(config.model, load.folder)
    adapters = {name: place(config.lora[name], found) for name, found in load.adapters.items()}
    eagle = load.eagle and place(config.eagle, load.eagle)
    commit = None if model == load.folder else Path(load.folder).name  # a snapshot's folder
    return Fetch(
        replace(load, folder=model, eagle=eagle, adapters=adapters),
        commit,
        not config.random_weights,
    )


def host_ranks(address: str, port: int, secret: bytes, ranks: range, level: int) -> None:
    """Be a host until the front lets go. This runs in a Ray worker."""
    log.setLevel(level)
    channel: Channel[Fetch] = Channel(peers.knock(address, port, secret, ~ranks.start), Fetch)
    children: list[subprocess.Popen[bytes]] = []

    def watch(rank: int, child: subprocess.Popen[bytes]) -> None:
        child.wait()
        with suppress(OSError):
            channel.send(Exited(rank, cause_of_death(child, f"rank {rank}")))

    try:
        for rank in ranks:
            children.append(spawn_on("vlm.runtime", peers.knock(address, port, secret, rank)))
            Thread(target=watch, args=(rank, children[-1]), daemon=True).start()
        with suppress(EOFError):
            while True:
                Thread(target=_fetch, args=(channel.receive(), channel), daemon=True).start()
    finally:
        for child in children:
            child.kill()
        for child in children:  # Ray must not give their GPUs to others before they are free
            child.wait()


def _fetch(order: Fetch, channel: Channel[Fetch]) -> None:
    load = order.load
    answer: Load | Failed
    try:
        checkpoint = hub.find(load.folder, order.revision)
        if order.weights:
            hub.fetch_weights(load.folder, checkpoint)
        eagle = load.eagle and str(hub.find_head(load.eagle, order.weights))
        adapters = {name: str(hub.find_adapter(name, x)) for name, x in load.adapters.items()}
        answer = replace(load, folder=str(checkpoint.folder), eagle=eagle, adapters=adapters)
    except Exception as error:  # the front waits for an answer
        answer = Failed(str(error))
    with suppress(OSError):
        channel.send(answer)
