"""What kernels need to know about a GPU to choose their grids and tiles."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Card:
    """The resources of a GPU."""

    cores: int  # streaming multiprocessors
    shared_memory: int  # the most bytes for one program
    is_hopper: bool = False

    @property
    def takes_large_tiles(self) -> bool:
        """Whether it has Hopper's 227 KiB. Other tiles fit the 99 KiB of consumer cards."""
        return self.shared_memory >= 227 << 10
