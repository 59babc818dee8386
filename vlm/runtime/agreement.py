"""What all ranks of a model must choose alike at start-up: the stages, and the pools' sizes."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import msgspec
from msgspec import structs

from vlm.backends import Backend
from vlm.backends.mesh import Mesh
from vlm.config import EngineConfig
from vlm.models.loading.stages import Parts
from vlm.models.model import Model
from vlm.runtime.sizing import Needs, Room, Sizes, needs_of, plan_sizes, room_on


def agree_on_stage(mesh: Mesh, parts: Parts) -> range:
    """Return this rank's layers. Shards differ a little in size, so rank 0's cuts hold for all."""
    starts = [stage.start for stage in parts.split(mesh.layout.pipeline)]
    bounds, stage = [*mesh.world.poll(starts)[0], len(parts.layers)], mesh.place.stage
    return range(bounds[stage], bounds[stage + 1])


def agree_on_sizes(backend: Backend, config: EngineConfig, model: Model) -> Sizes:
    """Plan for a model whose weights are loaded on all its ranks."""
    needs = needs_of(model, backend.dtype.itemsize, backend.cache_dtype.itemsize)
    own = msgspec.msgpack.encode((needs, room_on(backend, config.max_memory)))
    every = backend.mesh.world.exchange(own)
    ranks = [msgspec.msgpack.decode(x, type=tuple[Needs, Room]) for x in every]
    return plan_together(ranks, config)


def plan_together(ranks: Sequence[tuple[Needs, Room]], config: EngineConfig) -> Sizes:
    """Return sizes that fit every rank: of each pool, the least that a rank which has it chose.

    One scheduler numbers the pages of all stages, though each stage stores only its own layers'.
    """
    if len(ranks) == 1:
        return plan_sizes(*ranks[0], config)
    window, two_way = max(x.window for x, _ in ranks), any(x.two_way for x, _ in ranks)
    ranks = [
        (replace(needs, window=needs.window and window, two_way=two_way), room)
        for needs, room in dict.fromkeys(ranks)
    ]
    # Other sizes follow from the step's, so that is settled first.
    step_tokens = min(plan_sizes(*rank, config).budgets.step_tokens for rank in ranks)
    config = structs.replace(config, tuning=structs.replace(config.tuning, step_tokens=step_tokens))
    plans = [plan_sizes(*rank, config) for rank in ranks]
    every = [plan.budgets for plan in plans]
    budgets = replace(
        every[0],
        max_running=min(x.max_running for x in every),
        pages=min(x.pages for x in every),
        feature_tokens=_least(x.feature_tokens for x in every),
        window=window,
        window_pages=_least(x.window_pages for x in every),
        state_slots=_least(x.state_slots for x in every),
        reply_window=_least(x.reply_window for x in every),
    )
    return replace(
        plans[0],
        budgets=budgets,
        max_model_len=min(x.max_model_len for x in plans),
        slice_tokens=_least(x.slice_tokens for x in plans),
        tower_tokens=_least(x.tower_tokens for x in plans),
        decode_rows=min(x.decode_rows for x in plans),
        lean=any(x.lean for x in plans),
    )


def _least(sizes: Iterable[int]) -> int:
    return min(filter(None, sizes), default=0)
