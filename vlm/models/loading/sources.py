"""Where tensors come from: a checkpoint's shards, chance, or nowhere while they are audited."""

import math
import re
from collections import Counter
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from vlm.backends import Backend
from vlm.checkpoint import Checkpoint
from vlm.errors import LoadError
from vlm.layers.weights import Index, TensorSource, shape_of

Shapes = dict[str, tuple[int, ...]]

# Buffers that some checkpoints store, though they follow from the config.
_DERIVED = (".inv_freq", ".position_ids")
_PLAIN = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_OF_A_RANK = re.compile(r"-TP-(\d+)\.safetensors$")  # such a file has pieces of tensors
_MOST_MAPPED = 1 << 30  # bytes; all that was read counts as resident until its shard is unmapped


def piece_name(name: str, rank: int) -> str:
    """Return what one rank's piece of a tensor is listed as. `Presharded` joins them."""
    return f"{name}.TP-{rank:03}"


class _Listing:
    """The names and shapes that are stored."""

    def __init__(self, shapes: Shapes) -> None:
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
        self, name: str, shape: tuple[int, ...], backend: Backend, index: Index, transposed: bool
    ) -> None:
        return None


class Derived:
    """A source that has another's names and shapes, and makes something else of its tensors."""

    def __init__(self, source: TensorSource) -> None:
        self._source = source
        self.has, self.shape, self.skip = source.has, source.shape, source.skip


class StoredTensors(_Listing):
    """The safetensors shards of a checkpoint. Opening them reads only their headers."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._places: dict[str, tuple[Path, str]] = {}  # each tensor's file, and its name there
        self._files: dict[Path, Any] = {}
        self._mapped = 0
        shapes: Shapes = {}
        for shard in checkpoint.shards:
            path = checkpoint.folder / shard
            if not path.is_file():
                pickled = any(path.parent.glob("pytorch_model*.bin"))
                hint = "; pickled .bin weights are never loaded" if pickled else ""
                raise LoadError(f"the weights file {path} is missing{hint}")
            file = self._open(path)
            part, rank = shard.partition("/")[0], _OF_A_RANK.search(shard)
            for key in file.keys():  # noqa: SIM118 (it is not a dict)
                name = f"{part}.{key}" if checkpoint.parts else key
                if (name := piece_name(name, int(rank[1])) if rank else name) in self._places:
                    raise LoadError(f"the tensor {name} is stored twice; once in {shard}")
                self._places[name] = path, key
                shapes[name] = tuple(file.get_slice(key).get_shape())
        super().__init__(shapes)

    def read(self, name: str, shape: tuple[int, ...], backend: Backend, index: Index) -> Tensor:
        if backend.device.type == "meta":  # another stage holds it
            return torch.empty(shape_of(shape, index), dtype=backend.dtype, device="meta")
        if self._mapped > _MOST_MAPPED:
            self.close()
        path, key = self._places[name]
        tensor: Tensor = self._open(path).get_tensor(key)  # read only below
        self._mapped += tensor.nbytes
        if tensor.dtype != backend.dtype and not {tensor.dtype, backend.dtype} <= {*_PLAIN}:
            # Converted, codes would pass for weights, or weights for codes.
            raise LoadError(f"the tensor {name} is {tensor.dtype}, which its config does not allow")
        return tensor[index].contiguous().to(backend.device).to(backend.dtype)

    def close(self) -> None:
        """Unmaps the shards, but for tensors still in use. A model keeps its source alive."""
        self._files, self._mapped = {}, 0

    def _open(self, path: Path) -> Any:
        if path not in self._files:
            try:
                self._files[path] = safe_open(path, "pt")
            except (SafetensorError, OSError) as error:
                raise LoadError(f"the weights file {path} is damaged: {error}") from None
        return self._files[path]


class RandomTensors(_Listing):
    """Made on the device, at the scale of trained weights."""

    def __init__(self) -> None:
        super().__init__({})

    def read(self, name: str, shape: tuple[int, ...], backend: Backend, index: Index) -> Tensor:
        tensor = torch.empty(shape_of(shape, index), dtype=backend.dtype, device=backend.device)
        if tensor.is_meta:
            return tensor
        if backend.dtype == torch.int64:  # offsets
            return tensor.zero_()
        if "scale" in name.rpartition(".")[2]:
            return tensor.fill_(0.02 / 6.5)
        if name.endswith(("_min", "_max")):  # the bounds of a clamp
            return tensor.fill_(-100 if name.endswith("_min") else 100)
        is_gain = len(shape) == 1 and name.endswith("weight")
        return tensor.normal_(mean=float(is_gain), std=0.02)


class Audit(_Listing):
    """Notes what a recipe asks for, and checks it against `stored` if there is a checkpoint."""

    def __init__(self, stored: Shapes | None, fused: bool = False) -> None:
        """With `fused` it claims to have each layer's experts as two tensors, of unknown sizes."""
        super().__init__(stored or {})
        self._stored, self._fused = stored, fused
        self.taken: Counter[str] = Counter()  # values, by name

    def shape(self, name: str) -> tuple[int, ...] | None:
        fused = self._fused and name.endswith(".experts.gate_up_proj")
        return (0, 0, 0) if fused else super().shape(name)

    def read(self, name: str, shape: tuple[int, ...], backend: Backend, index: Index) -> Tensor:
        if self._stored is not None:
            if name not in self._stored:
                raise LoadError(f"the checkpoint lacks the tensor {name}")
            if self._stored[name] != shape:
                found, wanted = list(self._stored[name]), list(shape)
                raise LoadError(f"the tensor {name} is {found}, but the config makes it {wanted}")
        self.taken[name] += math.prod(shape_of(shape, index))
        return torch.empty(shape_of(shape, index), dtype=backend.dtype, device="meta")

    def check_all_taken(self) -> None:
        """Raise LoadError for a stored tensor that the recipe neither took nor skipped."""
        left = (x for x in self.shapes if x not in self.taken and not x.endswith(_DERIVED))
        skipped = set(self.skipped)  # tens of thousands, where other ranks hold most experts
        lengths = set(map(len, skipped))
        if unused := [x for x in left if not any(x[:n] in skipped for n in lengths)]:
            others = f" and {len(unused) - 1} more" if unused[1:] else ""
            raise LoadError(f"the model has no use for the checkpoint's tensor {unused[0]}{others}")
