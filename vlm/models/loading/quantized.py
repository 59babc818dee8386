"""A quantized checkpoint as a source of matrices, which go by the plain ones' names and shapes."""

import math
import re
from dataclasses import replace

import torch
from torch import Tensor

from vlm.backends import Backend
from vlm.backends.reference.quantized import allocate
from vlm.backends.types import LEAST_GROUP, PIECE, Matrix, Quantized
from vlm.layers.weights import ALL, Index, TensorSource, shape_of
from vlm.models.loading.formats import FORMATS, WeightFormat
from vlm.models.loading.schemes import Scheme
from vlm.models.loading.stored import StoredMatrix

_KV_SCALE = re.compile(r"\.([kv])_scale$")  # ModelOpt stores these under k_proj and v_proj


class QuantizedTensors:
    """Packs a matrix for the kernels where they can take it, and otherwise dequantizes it."""

    def __init__(self, source: TensorSource, scheme: Scheme, random: bool) -> None:
        self._source, self._scheme, self._random = source, scheme, random
        self.size = 0  # of all that has been read, in 16-bit values

    def has(self, prefix: str) -> bool:
        return self._source.has(self._stored_name(prefix))

    def skip(self, prefix: str) -> None:
        self._source.skip(prefix)

    def shape(self, name: str) -> tuple[int, ...] | None:
        if blocks := self._source.shape(f"{name}_blocks"):  # fused experts in MXFP4
            return (*blocks[:-2], 32 * blocks[-2])
        shape = self._source.shape(self._stored_name(name))
        if shape and len(shape) == 3 and self._source.has(f"{name}_weight_scale_2"):
            return shape[0], 2 * shape[1], shape[2]  # ModelOpt's fused NVFP4, with the outputs last
        return shape

    def read(self, name: str, shape: tuple[int, ...], backend: Backend, index: Index) -> Tensor:
        stored = self._format(name, shape, backend, index, transposed=False)
        if stored and self._is_stored(stored):
            return self._dequantized(stored, backend, index)
        self.size += math.prod(shape_of(shape, index))
        return self._source.read(self._stored_name(name), shape, backend, index)

    def read_packed(
        self, name: str, shape: tuple[int, ...], backend: Backend, index: Index, transposed: bool
    ) -> Matrix | None:
        if not (stored := self._format(name, shape, backend, index, transposed)):
            return None
        if not (_fits(stored) if self._random else self._is_stored(stored)):
            return None
        if not _fits(stored):
            return self._dequantized(stored, backend, index)
        matrix, spec = stored.matrix, stored.spec
        parts = {} if self._random else self._read(stored)
        if self._random or backend.device.type == "meta":
            own = (*shape_of(shape, index)[:-2], len(matrix.rows), len(matrix.columns))
            packed = allocate(
                stored.code, own, stored.group, spec.zeros, backend.device, backend.dtype
            )
            packed = packed if packed.words.is_meta else _randomized(packed)
        else:
            packed = stored.unpack(parts).packed(backend.dtype)
            if index[:-2] not in ((), (ALL,)):
                packed = _copy(packed[index[0]])
        self.size += packed.nbytes // 2
        return packed

    def _stored_name(self, name: str) -> str:
        other = _KV_SCALE.sub(r".\1_proj.\1_scale", name)
        return other if self._source.has(other) else name

    def _format(
        self, name: str, shape: tuple[int, ...], backend: Backend, index: Index, transposed: bool
    ) -> WeightFormat | None:
        """The format that the config gives this matrix, bound to the shard that `index` selects."""
        if len(shape) not in (2, 3):
            return None
        if not (spec := self._scheme.spec_of(name.removesuffix(".weight"))):
            return None
        order, cuts = (-1, -2) if transposed else (-2, -1), index or (ALL, ALL)
        outputs, inputs = (shape[axis] for axis in order)
        rows, columns = (range(shape[axis])[cuts[axis]] for axis in order)
        matrix = StoredMatrix(
            self._source,
            backend.device,
            name,
            shape[:-2],
            outputs,
            inputs,
            rows,
            columns,
            transposed,
        )
        return FORMATS[spec.format](spec, matrix)

    def _is_stored(self, stored: WeightFormat) -> bool:
        return stored.matrix.shape_of(stored.marker) is not None

    def _read(self, stored: WeightFormat) -> dict[str, Tensor]:
        for part in stored.unused:
            self.skip(stored.matrix.name_of(part))
        return stored.read()

    def _dequantized(self, stored: WeightFormat, backend: Backend, index: Index) -> Tensor:
        """The shard as [..., outputs, inputs], cut from the whole matrix."""
        matrix = stored.matrix
        rows, columns = matrix.rows, matrix.columns
        shape = *shape_of(matrix.experts, index[:-2]), len(rows), len(columns)
        self.size += math.prod(shape)
        whole = replace(matrix, rows=range(matrix.outputs), columns=range(matrix.inputs))
        stored = replace(stored, matrix=whole)
        parts = self._read(stored)
        out = torch.empty(shape, dtype=backend.dtype, device=backend.device)
        if out.is_meta:
            return out
        weights = stored.unpack(parts).weights()[index[:-2]]
        return out.copy_(weights[..., rows.start : rows.stop, columns.start : columns.stop])


def _fits(stored: WeightFormat) -> bool:
    """Whether the shard can be cut from the stored words, and the kernels can take it."""
    rows, columns = stored.matrix.rows, stored.matrix.columns
    if stored.spec.ordered and len(columns) < stored.matrix.inputs:  # its groups would be uneven
        return False
    misfits = columns.start % PIECE, len(columns) % PIECE, stored.group % LEAST_GROUP
    return not (any(misfits) or (stored.spec.zeros and rows.start % 8))


def _copy(weight: Quantized) -> Quantized:
    """Some experts, in memory of their own, so that the others' can be freed."""
    zeros = None if weight.zeros is None else weight.zeros.clone()
    return replace(weight, words=weight.words.clone(), scales=weight.scales.clone(), zeros=zeros)


def _randomized(weight: Quantized) -> Quantized:
    """Fill it with codes that spread about as widely as trained weights."""
    weight.words.random_(-(2**31), 2**31)
    if weight.code == "fp8":  # no NaN, and small exponents
        weight.words.bitwise_and_(-0x40404041)
    spread = {"int4": 4.6, "int8": 74, "fp8": 0.55, "fp4": 2.9, "nf4": 0.53}[weight.code]
    weight.scales.fill_(0.02 / spread)
    if weight.zeros is not None:
        weight.zeros.random_(2).add_((1 << weight.bits - 1) - 1)
    return weight
