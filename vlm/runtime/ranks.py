"""The sockets between a group's leader and its followers.

The leader alone schedules and samples. It sends the others each step's plan, and they run the same
forward pass. They answer only to say which of a step's items the first stage could not encode.
"""

from contextlib import closing, suppress
from threading import Thread

import msgspec
from msgspec.structs import replace

from vlm import peers
from vlm.backends.mesh import Mesh
from vlm.inputs import Sampling
from vlm.layout import Place
from vlm.runtime.arrivals import Inbox
from vlm.runtime.features import Features
from vlm.runtime.runner import Runner
from vlm.step import Chunk, StepPlan
from vlm.wire import Channel, Encoded, Join, Seat, Step

_SAMPLES = Sampling(max_tokens=1)  # another rank needs to know only whether a chunk samples


class Followers:
    """A leader's end of the sockets to the other ranks of its group."""

    def __init__(self, mesh: Mesh, seat: Seat) -> None:
        """Waits for them all."""
        layout = mesh.layout
        self._channels: dict[Place, Channel[Encoded]] = {}
        self._first = mesh.place._replace(stage=0)
        with closing(peers.Door(seat.address, seat.secret)) as door:
            mesh.world.exchange(msgspec.msgpack.encode(Join(door.address, door.port)))
            while len(self._channels) < layout.tensor * layout.pipeline - 1:
                if arrival := door.admit():
                    self._channels[layout.place_of(arrival[0])] = Channel(arrival[1], Encoded)

    def lead(self, plan: StepPlan, features: Features) -> None:
        """Send each the step's plan, with the pixels only of the items that it helps to encode."""
        decodes, prefills = ([_bare(c) for c in part] for part in (plan.decodes, plan.prefills))
        plan, shares = replace(plan, decodes=decodes, prefills=prefills), None
        if plan.encode:
            shares = [{x.digest for _, x in share} for share in features.share_out(plan.encode)]
        for place, channel in sorted(self._channels.items()):
            own = shares[place.shard] if shares and not place.stage else ()
            items = [x if x.digest in own else replace(x, data=None) for x in plan.encode]
            channel.send(Step(replace(plan, encode=items)))

    def unencoded(self) -> dict[bytes, str]:
        """Wait for the first stage's report on the oldest step that had items to encode."""
        return self._channels[self._first].receive().failures


class Leader:
    """A follower's end of the socket to its leader."""

    def __init__(self, mesh: Mesh, seat: Seat, inbox: Inbox) -> None:
        self._inbox, self._reports = inbox, mesh.place.stage == mesh.place.shard == 0
        doors = mesh.world.exchange(b"")
        door = msgspec.msgpack.decode(doors[mesh.layout.leaders[mesh.place.group]], type=Join)
        connection = peers.knock(door.address, door.port, seat.secret, seat.rank)
        self._channel: Channel[Step] = Channel(connection, Step)
        Thread(target=self._listen, daemon=True).start()

    def follow(self, runner: Runner) -> None:
        """Run this rank's part of each step that comes."""
        while isinstance(step := self._inbox.get(), Step):
            runner.forward(step.plan)
            failures = runner.features.failures(step.plan.encode)
            if step.plan.encode and self._reports:
                self._channel.send(Encoded(failures))
            runner.finish()

    def _listen(self) -> None:
        with suppress(EOFError):  # the front knows why the leader is gone, and ends this rank
            while True:
                self._inbox.put(self._channel.receive())


def connect(mesh: Mesh, seat: Seat, inbox: Inbox) -> Followers | Leader | None:
    """Return the other end of this rank's sockets, unless it is alone in its group."""
    if mesh.layout.tensor == mesh.layout.pipeline == 1:
        return None
    return Followers(mesh, seat) if seat.rank in mesh.layout.leaders else Leader(mesh, seat, inbox)


def _bare(chunk: Chunk) -> Chunk:
    return replace(chunk, sampling=chunk.sampling and _SAMPLES, matcher=None, history=None)
