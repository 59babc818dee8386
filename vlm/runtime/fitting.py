"""Predicts a model's memory on each rank from its config, and proposes a layout for some cards.

It runs the worker's own cutting and sizing, on a model that is built on the meta device.
"""

import copy
import dataclasses
from collections.abc import Iterator
from contextlib import suppress
from itertools import groupby, product

from msgspec.structs import replace

from vlm.backends.mesh import Mesh
from vlm.checkpoint import Checkpoint
from vlm.config import EngineConfig, check_ranks
from vlm.errors import LoadError
from vlm.findings import Cards, Fit, StageFit
from vlm.layout import Layout
from vlm.models.loading.loader import Additions, outline, smaller_choices
from vlm.models.loading.stages import Parts
from vlm.models.model import Model
from vlm.runtime.agreement import plan_together
from vlm.runtime.sizing import Needs, Room, needs_of, room_after
from vlm.scheduler.budgets import Budgets

_NCCL_SPACE = 1 << 30  # bytes: an allowance for its buffers. A running rank measures them
_USEFUL_CONTEXT = 32768  # tokens that a proposed layout should have room for


class Fitter:
    """Fits one checkpoint, in any layout."""

    def __init__(self, checkpoint: Checkpoint, additions: Additions, config: EngineConfig) -> None:
        self._checkpoint, self._additions, self._config = checkpoint, additions, config
        self._outlines: dict[Layout, tuple[Model, Parts]] = {}

    def parameters(self, layout: Layout) -> int:
        """Return those of the fullest rank."""
        parts = self._outline(layout)[1]
        return max(map(parts.on, parts.split(layout.pipeline)))

    def fit(self, layout: Layout, room: Room, dtype: str, value_bytes: int) -> Fit:
        """Predict the sizes that the ranks would choose. Raises LoadError if it cannot be built."""
        config, (model, parts) = self._laid_out(layout), self._outline(layout)
        stages = parts.split(layout.pipeline)
        weights = [parts.on(stage) * value_bytes for stage in stages]
        cache_bytes = 1 if config.kv_cache_dtype == "fp8" else value_bytes
        needs = [needs_of(_stage_of(model, stage), value_bytes, cache_bytes) for stage in stages]
        if room.is_gpu and not layout.solitary:
            room = dataclasses.replace(room, size=room.size - _NCCL_SPACE)
        fit = Fit(max(weights), dtype, layout.flags, layout.data)
        share = max(weights) / parts.on(range(len(parts.layers)))  # bytes for each parameter
        given = self._checkpoint, config.quantization, self._additions, Mesh.of(config), share
        try:
            room_after(max(weights), room, lambda: smaller_choices(*given))
            rooms = [room_after(size, room) for size in weights]
            sizes = plan_together(list(zip(needs, rooms, strict=True)), config)
        except LoadError as error:
            return replace(fit, why_not=str(error))
        budgets, sees = sizes.budgets, "image" in model.encoders
        return replace(
            fit,
            context=sizes.max_model_len,
            picture_tokens=min(sizes.slice_tokens, sizes.max_model_len) * sees,
            max_running=budgets.max_running,
            kv_tokens=(budgets.pages - 1) * budgets.page_size,
            window=budgets.window,
            window_tokens=max(budgets.window_pages - 1, 0) * budgets.page_size,
            state_slots=max(budgets.state_slots - 1, 0),
            state_bytes=max(each.state for each in needs),
            stages=[
                StageFit(stage.start, stage.stop - 1, size, _cache_bytes(own, budgets))
                for stage, size, own in zip(stages, weights, needs, strict=True)
            ],
        )

    def propose(self, cards: Cards, room: Room, dtype: str, value_bytes: int) -> Fit:
        """Return the fit of the best layout for all the cards, with its rivals as `alternatives`.

        Of those with room for a useful context, the best has the least `_cost`, and then the
        largest cache. If none has, it is the one with the longest context.
        """
        model, parts = self._outline(Layout())
        whole = parts.on(range(len(parts.layers))) * value_bytes
        wanted = self._config.max_model_len or min(
            model.decoder.config.max_positions, _USEFUL_CONTEXT
        )
        fits: list[Fit] = []
        ranked = sorted(_layouts(cards.count), key=lambda x: _cost(x, cards))
        for (_, copy_ranks, _), rivals in groupby(ranked, lambda x: _cost(x, cards)):
            for layout in rivals if whole < copy_ranks * room.size else ():
                with suppress(LoadError):  # its heads, experts or layers do not allow that one
                    fits.append(self.fit(layout, room, dtype, value_bytes))
            if any(fit.context >= wanted for fit in fits):
                break
        fits = [fit for fit in fits if not fit.why_not]
        if not fits:
            cause = f"too little memory: no layout of {cards.count} cards has room for it"
            return Fit(-(-whole // cards.count), dtype, why_not=cause)
        fits.sort(
            key=lambda fit: (min(fit.context, wanted), fit.groups * fit.kv_tokens), reverse=True
        )
        return replace(fits[0], alternatives=fits[1:4])

    def _laid_out(self, layout: Layout) -> EngineConfig:
        config = replace(
            self._config,
            tensor_parallel=layout.tensor,
            pipeline_parallel=layout.pipeline,
            data_parallel=layout.data,
            expert_parallel=layout.experts,
        )
        check_ranks(config)
        return config

    def _outline(self, layout: Layout) -> tuple[Model, Parts]:
        """All layers, as rank 0 would shard them."""
        key = Layout(layout.tensor, 1, layout.data if layout.lockstep else 1, layout.experts)
        if key not in self._outlines:
            quantization, mesh = self._config.quantization, Mesh.of(self._laid_out(layout))
            model, count = outline(self._checkpoint, None, quantization, self._additions, mesh)
            self._outlines[key] = model, Parts.of(model, count, quantization)
        return self._outlines[key]


def _layouts(cards: int) -> Iterator[Layout]:
    divisors = [n for n in range(1, min(cards, 64) + 1) if cards % n == 0]
    for tensor, pipeline, experts in product(divisors, divisors, (False, True)):
        if cards % (tensor * pipeline) == 0:
            yield Layout(tensor, pipeline, cards // (tensor * pipeline), experts)


def _cost(layout: Layout, cards: Cards) -> tuple[bool, int, int]:
    """Whether a layer's collectives cross machines; the ranks of one copy; its stages."""
    talking = layout.tensor * (layout.data if layout.lockstep else 1)
    apart = cards.count > cards.per_machine and cards.per_machine % talking != 0
    return apart, talking * layout.pipeline, layout.pipeline


def _stage_of(model: Model, layers: range) -> Model:
    decoder = copy.copy(model.decoder)
    decoder.layers = decoder.layers[layers.start : layers.stop]
    return dataclasses.replace(
        model, decoder=decoder, encoders={} if layers.start else model.encoders
    )


def _cache_bytes(needs: Needs, budgets: Budgets) -> int:
    paged = budgets.pages * needs.kv + budgets.window_pages * needs.window_kv
    return paged * budgets.page_size + budgets.state_slots * needs.state
