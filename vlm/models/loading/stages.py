"""Cuts a model into the stages of a pipeline, so that the fullest has the fewest bytes."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache

from torch import Tensor

from vlm.backends import Backend
from vlm.backends.types import Quantized
from vlm.config import Quantization
from vlm.errors import LoadError
from vlm.layers.weights import Weights
from vlm.models.model import Model


@dataclass(frozen=True)
class Parts:
    """The parameters of a model's parts on one rank, counted as the loader's `outline` does."""

    entry: int  # the embedding and the encoders, which are on the first stage
    layers: tuple[int, ...]
    exit: int  # the head, which is on the last
    tied: bool  # the head is the embedding's table, so only another stage needs one of its own
    cuts: tuple[int, ...]  # the layers at which a stage may begin

    @staticmethod
    def of(model: Model, parameters: int, quantization: Quantization | None) -> "Parts":
        """Weigh the outline of a whole model, which has so many parameters."""
        decoder, fp8 = model.decoder, quantization in ("fp8", "fp8-all")
        layers = tuple(_weigh(layer) >> fp8 for layer in decoder.layers)
        head = _weigh([decoder.norm, decoder.head])
        tied = decoder.head.linear.weight is decoder.embedding.tokens.table
        cuts = tuple(
            index
            for index in range(1, len(layers))
            if all(layer.stays_with >= index for layer in decoder.layers[index:])
        )
        return Parts(parameters - sum(layers) - head * (not tied), layers, head, tied, cuts)

    def on(self, stage: range) -> int:
        """Return the parameters of the stage that has these layers."""
        first, last = stage.start == 0, stage.stop == len(self.layers)
        ends = self.entry * first + self.exit * (last and not (first and self.tied))
        return ends + sum(self.layers[stage.start : stage.stop])

    def split(self, stages: int) -> list[range]:
        """Return each stage's layers. Raises LoadError if there cannot be so many stages."""
        count = len(self.layers)
        if stages > len(self.cuts) + 1:
            bound = "; layers stay with the keys or deepstack features that they read"
            raise LoadError(
                f"pipeline_parallel is {stages}, but the model's {count} layers allow at most "
                f"{len(self.cuts) + 1}{bound * (len(self.cuts) + 1 < count)}"
            )

        @cache
        def best(start: int, left: int) -> tuple[list[int], list[range]]:
            """The sizes of so many stages from `start` on, the fullest first, and their layers."""
            if left == 1:
                return [self.on(range(start, count))], [range(start, count)]
            later, choices = [cut for cut in self.cuts if cut > start], []
            for cut in later[: len(later) - (left - 2)]:
                (sizes, rest), own = best(cut, left - 1), range(start, cut)
                choices.append((sorted([self.on(own), *sizes], reverse=True), [own, *rest]))
            return min(choices, key=lambda choice: choice[0])

        return best(0, stages)[1]


def contents(part: object, seen: set[int] | None = None) -> Iterator[object]:
    """Yield a part of a model and all that it holds, down to its matrices, each once."""
    seen = set() if seen is None else seen
    if id(part) in seen or isinstance(part, Backend | Weights | type):
        return
    seen.add(id(part))
    yield part
    held = () if isinstance(part, Tensor | Quantized) else getattr(part, "__dict__", part)
    if isinstance(held, Mapping | list | tuple):
        for each in held.values() if isinstance(held, Mapping) else held:
            yield from contents(each, seen)


def _weigh(part: object) -> int:
    held = list(contents(part))
    plain = sum(x.numel() for x in held if isinstance(x, Tensor))
    return plain + sum(x.nbytes // 2 for x in held if isinstance(x, Quantized))
