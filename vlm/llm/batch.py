"""All that the decoder is told about a step."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from vlm.backends.types import AttendPaged


@dataclass(frozen=True)
class ForwardBatch:
    """Its rows are the tokens of all the step's chunks, end to end."""

    token_ids: Tensor  # [rows]
    positions: Tensor  # [3, rows]
    slots: Tensor  # [rows]: where each row's key and value go
    caches: Sequence[Tensor]  # one for each layer
    attend: AttendPaged
    features: Sequence[tuple[int, Tensor]] = ()  # a first row, and what replaces embeddings there
    wanted: Tensor | None = None  # the rows to return; None is all
    adapters: Tensor | None = None  # [rows], wherever any is loaded
