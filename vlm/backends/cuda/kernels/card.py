"""What kernels need to know about a GPU to choose their grids and tiles."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Card:
    """The resources of a GPU."""

    cores: int  # streaming multiprocessors
    shared_memory: int  # the most bytes for one program
    capability: int = 80  # as in sm_80

    @property
    def is_hopper(self) -> bool:
        """Whether it is an H100 or one of its kind."""
        return self.capability == 90

    @property
    def has_fp8(self) -> bool:
        """Whether it can convert FP8, as cards from Ada on do."""
        return self.capability >= 89

    @property
    def takes_large_tiles(self) -> bool:
        """Whether it has Hopper's 227 KiB. Other tiles fit the 99 KiB of consumer cards."""
        return self.shared_memory >= 227 << 10
