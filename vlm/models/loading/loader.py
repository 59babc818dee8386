"""Builds a model from a checkpoint's tensors, strictly, or from random ones."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from importlib import import_module
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from vlm.backends import Backend
from vlm.backends.mesh import SOLE, Mesh
from vlm.checkpoint import Checkpoint
from vlm.config import Quantization
from vlm.encoders.encoder import Encoders
from vlm.errors import LoadError
from vlm.layers.weights import Adapter, TensorSource, Weights
from vlm.llm.decoder import Decoder
from vlm.llm.drafts import DraftHead, NextN
from vlm.llm.experts import Mixture
from vlm.models.families import eagle
from vlm.models.loading.adapters import Merged, PeftAdapter
from vlm.models.loading.quantized import QuantizedTensors
from vlm.models.loading.rounding import RoundedTensors
from vlm.models.loading.schemes import scheme_of
from vlm.models.loading.sources import Audit, RandomTensors, Shapes, StoredTensors
from vlm.models.loading.stages import contents
from vlm.models.model import Model
from vlm.models.registry import family_of


@dataclass(frozen=True)
class Additions:
    """What is loaded beside the model itself."""

    adapters: Sequence[PeftAdapter] = ()
    nextn: bool = False
    eagle: Checkpoint | None = None


_NOTHING = Additions()


class _JoinShapes(TorchFunctionMode):
    """torch joins meta tensors in Python code that imports its compiler, which takes seconds."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if func not in (torch.cat, torch.stack) or kwargs or not args[0][0].is_meta:
            return func(*args, **kwargs or {})
        axis = args[1] if args[1:] else 0
        parts = [part.unsqueeze(axis) if func is torch.stack else part for part in args[0]]
        shape = list(parts[0].shape)
        shape[axis] = sum(part.shape[axis] for part in parts)
        return parts[0].new_empty(shape)


def still_to_do(checkpoint: Checkpoint, quantization: Quantization | None) -> Quantization | None:
    """Return the quantization to do at load: none, if the checkpoint is stored in that way."""
    scheme = scheme_of(checkpoint) if quantization == "fp8" else None
    return None if scheme and scheme.is_fp8 else quantization


def audit(
    checkpoint: Checkpoint,
    stored: Shapes | None,
    quantization: Quantization | None = None,
    additions: Additions = _NOTHING,
    mesh: Mesh = SOLE,
) -> int:
    """The number of this rank's parameters, as `outline` counts them."""
    return outline(checkpoint, stored, quantization, additions, mesh)[1]


def outline(
    checkpoint: Checkpoint,
    stored: Shapes | None,
    quantization: Quantization | None = None,
    additions: Additions = _NOTHING,
    mesh: Mesh = SOLE,
) -> tuple[Model, int]:
    """Builds the model on the meta device. With it comes the number of this rank's parameters.

    It has all layers, whatever the rank's stage.

    Quantized to FP8, those of the decoder's layers count for a half, since they take half the room.
    Packed weights likewise count as the 16-bit values that would fill their room.

    Raises LoadError unless the recipe takes exactly the `stored` names and shapes.
    """
    # Without files, experts may as well be fused: one by one, they can be 70,000 matrices.
    scheme, fp8 = scheme_of(checkpoint), quantization in ("fp8", "fp8-all")
    source = Audit(stored, fused=stored is None and not (scheme and scheme.named))
    packed = _packing(checkpoint, source, quantization, random=stored is None)
    backend = Backend(torch.device("meta"), torch.float32)
    backend.mesh = mesh
    with _JoinShapes():
        model = _build(checkpoint, packed or source, backend, additions, stored is None)
    source.check_all_taken()
    if mesh.layout.experts and not any(isinstance(x, Mixture) for x in contents(model.decoder)):
        raise LoadError("expert_parallel needs a mixture of experts, and this model is dense")
    halved = model.decoder.stored_layers.prefix if fp8 else ()
    sizes = (n >> (x.startswith(halved) and ".lora_" not in x) for x, n in source.taken.items())
    size = packed.size if packed else sum(sizes)
    if head := additions.eagle:
        with _naming(f"the draft model in {head.folder}"), _JoinShapes():
            source = Audit(None if stored is None else StoredTensors(head).shapes)
            built = eagle.build(head, Weights(source, backend), model.decoder)
            model = replace(model, draft_head=built)
            source.check_all_taken()
        size += source.taken.total()
    return model, size + sum(adapter.size for adapter in additions.adapters)


def smaller_choices(
    checkpoint: Checkpoint,
    quantization: Quantization | None,
    additions: Additions,
    mesh: Mesh,
    value_bytes: float,
) -> dict[Quantization, int]:
    """Return the bytes of this rank's weights with each `--quantization` that would shrink them.

    A stage of a pipeline gives its share of `value_bytes`.
    """
    if quantization == "int4" or scheme_of(checkpoint):
        return {}
    choices: list[Quantization] = ["int4"] if quantization else ["fp8", "int4"]
    return {x: int(value_bytes * audit(checkpoint, None, x, additions, mesh)) for x in choices}


def build(
    checkpoint: Checkpoint,
    source: TensorSource,
    backend: Backend,
    additions: Additions = _NOTHING,
    quantization: Quantization | None = None,
) -> Model:
    """Build the model on the backend's device."""
    random = isinstance(source, RandomTensors)
    source = _packing(checkpoint, source, quantization, random) or source
    with _JoinShapes() if backend.mesh.layers else nullcontext():  # other stages' parts are shapes
        model = _build(checkpoint, source, backend, additions, random)
    if head := additions.eagle:
        with _naming(f"the draft model in {head.folder}"):
            stored = None if random else StoredTensors(head)
            weights = Weights(stored or RandomTensors(), backend)
            model = replace(model, draft_head=eagle.build(head, weights, model.decoder))
            if stored:
                stored.close()
    return model


def _packing(
    checkpoint: Checkpoint, source: TensorSource, quantization: Quantization | None, random: bool
) -> QuantizedTensors | RoundedTensors | None:
    """The source that gives the layers packed weights, if they get any."""
    if not (scheme := scheme_of(checkpoint)):
        return RoundedTensors(source) if quantization == "int4" else None
    if quantization:
        raise LoadError(
            f"the checkpoint is already {scheme.title}; leave out --quantization {quantization}"
        )
    return QuantizedTensors(source, scheme, random)


def _build(
    checkpoint: Checkpoint,
    source: TensorSource,
    backend: Backend,
    additions: Additions,
    random: bool,
) -> Model:
    recipe = import_module(f"vlm.models.families.{family_of(checkpoint).recipe}")
    # A text model has no encoders.
    build_encoders: Callable[..., Encoders] = getattr(recipe, "encoders", lambda *_: {})
    find_adapters = getattr(recipe, "adapters", lambda *_: ())  # those stored in the checkpoint
    adapters, tuned = [adapter.unused() for adapter in additions.adapters], {}
    try:
        own: Sequence[Adapter] = find_adapters(checkpoint, Weights(source, backend))
        if own and adapters:
            raise LoadError(
                "this model has adapters built in, and each request's media chooses among them; "
                "it takes no others, so leave out --lora"
            )
        weights = Weights(source, backend, adapters=own or adapters)
        decoder: Decoder = recipe.decoder(checkpoint, weights)
        towers = Weights(source, backend).held(decoder.is_first)
        encoders = build_encoders(checkpoint, towers, decoder.config.width)
    except KeyError as error:
        raise LoadError(f"the config files in {checkpoint.folder} lack {error}") from None
    for number, adapter in enumerate(adapters, 1):
        if adapter.left:  # the decoder has taken its part
            merged = replace(towers, source=Merged(source, adapter))
            tuned[number] = build_encoders(checkpoint, merged, decoder.config.width)
        adapter.check_all_taken()
    if not decoder.is_first:
        encoders, tuned = {}, {}
    head = _nextn(decoder, Weights(source, backend), additions.nextn, random)
    return Model(decoder, encoders, len(weights.adapters), tuned, head)


def _nextn(decoder: Decoder, root: Weights, wanted: bool, random: bool) -> DraftHead | None:
    """Build the checkpoint's own draft head if it is wanted, and skip the tensors that are not."""
    config, layers = decoder.config.nextn, replace(root, prefix=decoder.stored_layers.prefix)
    scopes = []
    if config and config.scope:
        scopes = [root / config.scope]
    elif config:
        scopes = [layers / (len(decoder.config.layers) + extra) for extra in range(config.count)]
    for scope in scopes[wanted:]:
        scope.skip()
    if not wanted:
        return None
    if not (config and config.count and (random or scopes[0].exists)):
        raise LoadError("draft_model is nextn, but the checkpoint has no NextN layer; try ngram")
    return NextN(config, scopes[0], decoder)


@contextmanager
def _naming(what: str) -> Iterator[None]:
    try:
        yield
    except KeyError as error:
        raise LoadError(f"{what}: its config lacks {error}") from None
    except LoadError as error:
        raise LoadError(f"{what}: {error}") from None
