"""Builds a model from a checkpoint's tensors, strictly, or from random ones."""

import math
from collections.abc import Callable, Sequence
from importlib import import_module
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from torch.overrides import TorchFunctionMode

from vlm.backends import Backend
from vlm.backends.types import FP8
from vlm.checkpoint import Checkpoint
from vlm.errors import LoadError
from vlm.layers.weights import TensorSource, Weights
from vlm.models.model import Model
from vlm.models.quantized import QuantizedTensors
from vlm.models.registry import family_of
from vlm.models.schemes import scheme_of

# Buffers that some checkpoints store, though they follow from the config.
_DERIVED = (".inv_freq", ".position_ids")
_PLAIN = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


class _Listing:
    """The names and shapes that are stored."""

    def __init__(self, shapes: dict[str, tuple[int, ...]]) -> None:
        self.shapes, self.skipped = shapes, list[str]()
        self._prefixes = {
            name.rsplit(".", cut)[0] for name in shapes for cut in range(name.count(".") + 1)
        }

    def has(self, prefix: str) -> bool:
        return prefix in self._prefixes

    def shape(self, name: str) -> tuple[int, ...] | None:
        return self.shapes.get(name)

    def skip(self, prefix: str) -> None:
        self.skipped.append(prefix)

    def read_packed(
        self, name: str, shape: tuple[int, ...], backend: Backend, transposed: bool
    ) -> None:
        return None


class StoredTensors(_Listing):
    """The safetensors shards of a checkpoint. Opening them reads only their headers."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._files: dict[str, Any] = {}
        shapes: dict[str, tuple[int, ...]] = {}
        for shard in checkpoint.shards:
            path = checkpoint.folder / shard
            if not path.is_file():
                pickled = any(checkpoint.folder.glob("pytorch_model*.bin"))
                hint = "; pickled .bin weights are never loaded" if pickled else ""
                raise LoadError(f"the weights file {path} is missing{hint}")
            try:
                file = safe_open(path, "pt")
            except (SafetensorError, OSError) as error:
                raise LoadError(f"the weights file {path} is damaged: {error}") from None
            for name in file.keys():  # noqa: SIM118 (it is not a dict)
                if name in self._files:
                    raise LoadError(f"the tensor {name} is stored twice; once in {shard}")
                self._files[name] = file
                shapes[name] = tuple(file.get_slice(name).get_shape())
        super().__init__(shapes)

    def read(self, name: str, shape: tuple[int, ...], backend: Backend) -> Tensor:
        tensor: Tensor = self._files[name].get_tensor(name)
        if tensor.dtype != backend.dtype and not {tensor.dtype, backend.dtype} <= {*_PLAIN}:
            # Converted, codes would pass for weights, or weights for codes.
            raise LoadError(f"the tensor {name} is {tensor.dtype}, which its config does not allow")
        return tensor.to(backend.device).to(backend.dtype)


class RandomTensors(_Listing):
    """Made on the device, at the scale of trained weights."""

    def __init__(self) -> None:
        super().__init__({})

    def read(self, name: str, shape: tuple[int, ...], backend: Backend) -> Tensor:
        tensor = torch.empty(shape, dtype=backend.dtype, device=backend.device)
        if backend.dtype == torch.int32:
            return tensor.random_(-(2**31), 2**31)
        if backend.dtype == FP8:  # spread as widely as 4-bit codes less their zeros
            return torch.empty_like(tensor, dtype=torch.float16).normal_(std=6.5).to(FP8)
        if "scale" in name.rpartition(".")[2]:
            return tensor.fill_(0.02 / 6.5)
        is_gain = len(shape) == 1 and name.endswith("weight")
        return tensor.normal_(mean=float(is_gain), std=0.02)


class _Audit(_Listing):
    """Notes what a recipe asks for, and checks it against `stored` if there is a checkpoint."""

    def __init__(self, stored: dict[str, tuple[int, ...]] | None) -> None:
        super().__init__(stored or {})
        self._stored = stored
        self.taken: dict[str, tuple[int, ...]] = {}

    def read(self, name: str, shape: tuple[int, ...], backend: Backend) -> Tensor:
        if self._stored is not None:
            if name not in self._stored:
                raise LoadError(f"the checkpoint lacks the tensor {name}")
            if self._stored[name] != shape:
                found, wanted = list(self._stored[name]), list(shape)
                raise LoadError(f"the tensor {name} is {found}, but the config makes it {wanted}")
        self.taken[name] = shape
        return torch.empty(shape, dtype=backend.dtype, device="meta")


class _JoinShapes(TorchFunctionMode):
    """torch joins meta tensors in Python code that imports its compiler, which takes seconds."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if func not in (torch.cat, torch.stack) or args[1:] or kwargs:
            return func(*args, **kwargs or {})
        parts = [part[None] if func is torch.stack else part for part in args[0]]
        return parts[0].new_empty((sum(map(len, parts)), *parts[0].shape[1:]))


def audit(
    checkpoint: Checkpoint, stored: dict[str, tuple[int, ...]] | None, fp8: bool = False
) -> int:
    """Builds the model without memory, and returns its number of parameters.

    With `fp8` those of the decoder's layers count for a half, since they take half the room.
    Packed weights likewise count as the 16-bit values that would fill their room.

    Raises LoadError unless the recipe takes exactly the `stored` names and shapes.
    """
    source, scheme = _Audit(stored), scheme_of(checkpoint)
    if scheme and fp8:
        raise LoadError(f"the checkpoint is already {scheme.title}; leave out --quantization fp8")
    packed = QuantizedTensors(source, scheme, random=stored is None) if scheme else None
    with _JoinShapes():
        model = _build(checkpoint, packed or source, Backend(torch.device("meta"), torch.float32))
    left, skipped = (x for x in source.shapes if x not in source.taken), tuple(source.skipped)
    unused = [x for x in left if not x.endswith(_DERIVED) and not x.startswith(skipped)]
    if unused:
        others = f" and {len(unused) - 1} more" if unused[1:] else ""
        raise LoadError(f"the model has no use for the checkpoint's tensor {unused[0]}{others}")
    if packed:
        return packed.size
    halved = model.decoder.layers_prefix if fp8 else ()
    return sum(math.prod(shape) >> x.startswith(halved) for x, shape in source.taken.items())


def build(checkpoint: Checkpoint, source: TensorSource, backend: Backend) -> Model:
    if scheme := scheme_of(checkpoint):
        source = QuantizedTensors(source, scheme, isinstance(source, RandomTensors))
    return _build(checkpoint, source, backend)


def _build(checkpoint: Checkpoint, source: TensorSource, backend: Backend) -> Model:
    recipe = import_module(f"vlm.models.{family_of(checkpoint).recipe}")
    try:
        model: Model = recipe.build(checkpoint, Weights(source, backend))
    except KeyError as error:
        raise LoadError(f"the config files in {checkpoint.folder} lack {error}") from None
    return model
