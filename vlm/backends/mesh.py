"""One rank's place among those that share a model, and its group along each axis."""

import os
import socket
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from datetime import timedelta

import psutil
import torch
import torch.distributed as dist

from vlm.backends.group import ALONE, Group
from vlm.config import EngineConfig
from vlm.errors import LoadError
from vlm.layout import Layout, Place
from vlm.wire import Join, Seat

# One rank may wait while another reads its weights. At all other times a hang is noticed sooner, by
# the worker's deadlines at start-up and then by the front.
_PATIENCE = timedelta(hours=1)
_SHARING = "VLM_SHARE_CARD"


@dataclass(frozen=True)
class Mesh:
    """The groups that a rank belongs to. Until it is `joined`, they only give it its shards."""

    layout: Layout = field(default_factory=Layout)
    rank: int = 0
    tensor: Group = ALONE  # the ranks with the other shards of its layers
    data: Group = ALONE  # its counterparts in the other groups, if they share experts
    before: Group = ALONE  # itself, and its counterpart in the stage before
    after: Group = ALONE  # and in the stage after
    world: Group = ALONE  # all ranks, on the host
    leaders: Group = ALONE  # the leaders of groups that share experts, on the host
    layers: range | None = None  # those of its stage; None is all
    neighbours: int = 1  # the ranks that draw on its device's memory, itself included
    overlaps: bool = False  # whether it sends experts their rows in two halves
    fuses: bool = False  # whether its layers leave their all-reduce to the next norm

    @staticmethod
    def of(config: EngineConfig, rank: int = 0) -> "Mesh":
        """Return a rank's mesh, as far as that needs no other rank."""
        layout = config.layout
        place = layout.place_of(rank)
        data = Group(place.group, layout.data) if layout.lockstep else ALONE
        tensor, overlaps = Group(place.shard, layout.tensor), config.overlap_experts
        return Mesh(layout, rank, tensor, data, overlaps=overlaps, fuses=config.fuse_all_reduce)

    @property
    def place(self) -> Place:
        """The rank's coordinates."""
        return self.layout.place_of(self.rank)

    @property
    def capturable(self) -> bool:
        """Whether CUDA graphs can hold the collectives within its layers. They cannot gloo's."""
        return all(x.size == 1 or x.wire.type != "cpu" for x in (self.tensor, self.data))

    def joined(
        self, device: torch.device, seat: Seat, where: Join, listener: socket.socket | None
    ) -> "Mesh":
        """Wait until all ranks have met at rank 0's `listener`, and return the connected mesh."""
        layout, host = self.layout, torch.device("cpu")
        _meet(seat, layout.ranks, where, listener)
        wire = host if card_sharing() == "gloo" else device
        places = [layout.place_of(rank) for rank in range(layout.ranks)]

        def connect(key: Callable[[Place], object], wire: torch.device = wire) -> Group:
            """Group the ranks by a key, unless it is None. Every rank must make every group."""
            own, backend = ALONE, "gloo" if wire == host else "nccl"
            for shared in dict.fromkeys(x for x in map(key, places) if x is not None):
                ranks = [rank for rank, place in enumerate(places) if key(place) == shared]
                handle = dist.new_group(ranks, _PATIENCE, backend) if len(ranks) > 1 else None
                if handle and self.rank in ranks:
                    own = Group(ranks.index(self.rank), len(ranks), handle, wire)
            own.barrier()  # NCCL takes its memory at the first call, which must precede sizing
            return own

        # Each pair of stages has its own group, so that sending never waits behind receiving.
        pairs = [
            connect(lambda x, odd=odd: ((x.stage + odd) // 2, x.group, x.shard))  # type: ignore[misc]
            for odd in (0, 1)
        ]
        stage, lockstep = self.place.stage, layout.lockstep
        neighbours = seat.neighbours if device == host or card_sharing() else 1
        if device == host:
            torch.set_num_threads(max(1, torch.get_num_threads() // neighbours))
        leaders = {places[rank] for rank in layout.leaders}
        return replace(
            self,
            tensor=connect(lambda x: (x.stage, x.group)),
            data=connect(lambda x: (x.stage, x.shard) if lockstep else None),
            before=pairs[1 - stage % 2],
            after=pairs[stage % 2],
            world=Group(self.rank, layout.ranks, dist.group.WORLD),
            leaders=connect(lambda x: 0 if lockstep and x in leaders else None, host),
            neighbours=neighbours,
        )


def card_sharing() -> str | None:
    """Return how all ranks of a machine talk if they are to share one card, as in tests."""
    if (how := os.environ.get(_SHARING) or None) not in (None, "gloo", "nccl"):
        raise LoadError(f"{_SHARING} must be gloo or nccl, not {how!r}")
    return how


def _meet(seat: Seat, ranks: int, where: Join, listener: socket.socket | None) -> None:
    """Start torch.distributed, on no interface but the one that has the rank's address."""
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        if name not in os.environ:  # NCCL matches by prefix unless it is told not to
            os.environ[name] = "=" * name.startswith("NCCL") + _interface(seat.address)
    # NCCL can hang when it registers a graph's buffers that are in expandable segments.
    os.environ.setdefault("NCCL_GRAPH_REGISTER", "0")
    os.environ.setdefault("NCCL_RAS_ENABLE", "0")  # a port that answers anybody
    if card_sharing() == "nccl":  # it refuses two ranks on a card, unless their hosts differ
        os.environ.update(NCCL_HOSTID=f"rank{seat.rank}", NCCL_IB_DISABLE="1")
    descriptor = listener.detach() if listener else None
    store = dist.TCPStore(  # type: ignore[attr-defined, unused-ignore]
        where.address, where.port, ranks, not seat.rank, _PATIENCE, master_listen_fd=descriptor
    )
    dist.init_process_group(
        "gloo", timeout=_PATIENCE, world_size=ranks, rank=seat.rank, store=store
    )


def _interface(address: str) -> str:
    for name, addresses in psutil.net_if_addrs().items():
        if any(each.address.partition("%")[0] == address for each in addresses):
            return name
    raise LoadError(
        f"no interface of this machine has its address {address}; "
        "set GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME"
    )


SOLE = Mesh()
