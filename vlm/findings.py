"""What `vlm doctor` finds, as messages that can cross from the process that imports torch."""

from typing import Literal

from msgspec import Struct

from vlm.config import EngineConfig
from vlm.wire import Device


class Check(Struct, frozen=True):
    """One fact about the machine. With a `warning` vlm runs, but worse; a `problem` stops a use."""

    name: str
    found: str
    status: Literal["ok", "warning", "problem"] = "ok"
    remedy: str | None = None

    def __str__(self) -> str:
        return f"{self.found}; {self.remedy}" if self.remedy else self.found


class Cards(Struct, frozen=True):
    """How many devices a layout is to be proposed for."""

    count: int
    per_machine: int = 8


class Examine(Struct, tag=True):
    """Asks for the device's checks. It is answered with Examined, and then a Load with a Fit."""

    config: EngineConfig
    card: int | None  # the bytes of a GPU to plan for, in place of this machine's device
    cards: Cards | None = None


class Examined(Struct, tag=True):
    """The checks that need torch, and the device that is planned for, if one could be opened."""

    checks: list[Check]
    device: Device | None


class StageFit(Struct):
    """The layers of a pipeline's stage, and the memory of each of its ranks."""

    first_layer: int
    last_layer: int
    weights_bytes: int
    cache_bytes: int


class Fit(Struct, tag=True):
    """What the engine would choose for a model on a device. Where it cannot start, `why_not`."""

    weights_bytes: int = 0  # on the fullest rank
    dtype: str | None = None
    layout: str = ""  # its flags
    groups: int = 1  # data-parallel ones, each with the requests and the pools below
    context: int = 0
    picture_tokens: int = 0  # the most that one picture has room for
    max_running: int = 0
    kv_tokens: int = 0  # in full pages, which all requests share
    window: int = 0  # the longest sliding window
    window_tokens: int = 0  # in window pages
    state_slots: int = 0  # of recurrent state, for requests and their snapshots
    state_bytes: int = 0  # of one slot
    stages: list[StageFit] = []
    alternatives: "list[Fit]" = []  # to a layout that was proposed
    why_not: str | None = None
