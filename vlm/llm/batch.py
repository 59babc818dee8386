"""What the decoder is told about a step, and the cache groups that its layers keep things in."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from torch import Tensor

from vlm.backends.types import Angles, AttentionShape, DeltaShape
from vlm.llm.rope import Rope


@dataclass(frozen=True)
class KVGroup:
    """Attention layers of one shape and mask. They keep full pages, or with a window its pages."""

    shape: AttentionShape  # on this rank
    two_way: bool = False  # whether the tokens of a two-way span see each other in these layers
    chunked: bool = False  # whether their window begins at a multiple of its length


@dataclass(frozen=True)
class StateGroup:
    """Recurrent layers of one shape. They keep one slot of state for each sequence."""

    shape: DeltaShape  # on this rank


CacheGroup = KVGroup | StateGroup
Caches = Mapping[int, tuple[Tensor, ...]]  # by layer: its KV pages, or its pools of state


@dataclass(frozen=True)
class ForwardBatch:
    """One step's inputs. Its rows are the tokens of all the step's chunks, end to end."""

    token_ids: Tensor  # [rows]
    positions: Tensor  # [3, rows]: time, height and width
    slots: Tensor  # [rows]: where each row's key and value go, in full pages
    window_slots: Tensor  # [rows]: the same, in window pages
    caches: Caches
    kernels: Mapping[CacheGroup, Callable[..., Tensor]]  # each group's, planned for this step
    features: Sequence[tuple[int, Tensor]] = ()  # a first row, and what replaces embeddings there
    wanted: Tensor | None = None  # the rows to return; None is all
    adapters: Tensor | None = None  # [rows]: each row's LoRA adapter, if any is loaded
    relayed: Tensor | None = None  # [rows, values]: from a pipeline's stage before

    # The decoder adds these for its layers.
    angles: Mapping[Rope, Angles] = field(default_factory=dict)
    layer_inputs: Tensor | None = None  # [rows, layers, width]: such as deepstack features
