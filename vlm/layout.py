"""How the ranks of one model are arranged. Plain arithmetic, for the front and the ranks alike."""

from dataclasses import dataclass
from typing import NamedTuple


class Place(NamedTuple):
    """A rank's coordinates."""

    stage: int  # of the pipeline: which layers it has
    group: int  # of data parallelism: whose requests it runs
    shard: int  # of tensor parallelism: which part of each layer it has


@dataclass(frozen=True)
class Layout:
    """The number of ranks along each axis.

    The ranks of a stage are consecutive, so they share a machine if they can: they talk in every
    layer, and stages only once in a step. The last stage comes first. Each group has its *leader*
    there, the rank that schedules and samples.
    """

    tensor: int = 1
    pipeline: int = 1
    data: int = 1
    experts: bool = False  # whether the ranks of a stage each hold whole experts

    @property
    def ranks(self) -> int:
        """How many there are in all."""
        return self.tensor * self.pipeline * self.data

    @property
    def lockstep(self) -> bool:
        """Whether the groups share their experts, and so must take every step together."""
        return self.experts and self.data > 1

    @property
    def solitary(self) -> bool:
        """Whether each rank runs its steps with no other waiting for it."""
        return self.tensor == self.pipeline == 1 and not self.lockstep

    @property
    def leaders(self) -> list[int]:
        """The rank that leads each group."""
        return [self.rank_at(Place(self.pipeline - 1, group, 0)) for group in range(self.data)]

    def place_of(self, rank: int) -> Place:
        """Return a rank's coordinates."""
        from_last, rest = divmod(rank, self.data * self.tensor)
        return Place(self.pipeline - 1 - from_last, *divmod(rest, self.tensor))

    def rank_at(self, place: Place) -> int:
        """Return the rank that has these coordinates."""
        stage, group, shard = place
        return ((self.pipeline - 1 - stage) * self.data + group) * self.tensor + shard

    @property
    def flags(self) -> str:
        """The command line that asks for it."""
        sizes = {"tensor": self.tensor, "pipeline": self.pipeline, "data": self.data}
        flags = [f"--{axis}-parallel {size}" for axis, size in sizes.items() if size > 1]
        return " ".join(flags + ["--expert-parallel"] * self.experts)
