"""Runs a job's captioning on Ray Data. Listing and storing stay here, as on one machine.

The driver owns every block of entries, so Ray can give a dead actor's blocks to another.
"""

import logging
import pickle
import secrets
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import cached_property, partial
from typing import Any

from msgspec.structs import replace

from vlm.batch.rows import Entry
from vlm.batch.runners import cluster
from vlm.batch.runners.model import Rows, Task
from vlm.batch.runners.stage import BatchEngine
from vlm.batch.store.state import model_settings
from vlm.config import EngineConfig
from vlm.errors import EngineError, VLMError

log = logging.getLogger("vlm")

# Open at once in an actor. They hold twice what fills its engine, as each waits for its last row.
_BLOCKS = 8
_BLOCK_BYTES = 64 << 20


class RayWorkers:
    """Engines on Ray, which starts only once it is needed, and stops with `stack`."""

    def __init__(
        self, address: str, replicas: int | None, config: EngineConfig, stack: ExitStack
    ) -> None:
        cluster.check(address, replicas, config)
        self._config, self._stack = config, stack
        self._connection = cluster.connected(address, replicas, config)

    @cached_property
    def _placement(self) -> cluster.Placement:
        return self._stack.enter_context(self._connection)

    def model(self, chosen: str | None) -> tuple[str, dict[str, Any]]:
        """Return the model's name and settings. Ray starts only if it has to choose the model."""
        config = self._config if self._config.model else self._placement.config
        return model_settings(config.model or "", config, chosen)

    def start(self, task: Task, in_order: bool = True) -> Callable[[Iterator[Entry]], Rows]:
        """Start Ray, and return a function that makes the rows of entries, always in order."""
        placement = self._placement
        log.info("loading %s on Ray; engines: %d", placement.config.model, placement.replicas)
        return partial(_caption, placement, task)


class _Actor:
    """One engine. Our errors travel as results, since Ray would wrap them in tracebacks."""

    def __init__(self, config: EngineConfig, task: Task, run: str) -> None:
        self._markers = f"{tempfile.gettempdir()}/vlm-{run}-"
        self._engine: BatchEngine | VLMError
        try:
            self._engine = BatchEngine(config, task)
        except VLMError as error:
            self._engine = error

    def __call__(self, block: Any) -> Any:
        if isinstance(self._engine, VLMError):
            return _packed(self._engine)
        entries = _unpacked(block)
        # The state folder may not be on this node. An actor that Ray restarts finds these.
        marked = [replace(each, marker=self._markers + each.digest) for each in entries]
        try:
            return _packed(list(zip(entries, self._engine.caption(marked), strict=True)))
        except VLMError as error:
            return _packed(error)


def _caption(placement: cluster.Placement, task: Task, entries: Iterator[Entry]) -> Rows:
    import ray.data

    context = ray.data.DataContext.get_current()
    context.execution_options.preserve_order = True
    context.enable_progress_bars = context.print_on_execution_start = False
    logging.getLogger("ray.data").setLevel(logging.ERROR)
    size = max(2, 2 * placement.max_running // _BLOCKS)
    blocks = [ray.put(_packed(block)) for block in _blocks(entries, size)]  # they spill to disk
    pool = ray.data.ActorPoolStrategy(
        size=placement.replicas,
        max_tasks_in_flight_per_actor=_BLOCKS,
        max_concurrent_calls_per_actor=_BLOCKS,
        enable_true_multi_threading=True,
    )
    try:
        results = ray.data.from_arrow_refs(blocks).map_batches(
            _Actor,
            fn_constructor_args=(placement.config, task, secrets.token_hex(8)),
            batch_size=None,
            batch_format="pyarrow",
            compute=pool,
            **placement.resources,
        )
        for block in results.iter_batches(
            batch_size=None, batch_format="pyarrow", prefetch_batches=0
        ):
            if isinstance(rows := _unpacked(block), VLMError):
                raise rows
            yield from rows
    except ray.exceptions.RayError as error:
        raise EngineError(f"Ray stopped the job: {' '.join(str(error).split())[-600:]}") from None


def _blocks(entries: Iterator[Entry], size: int) -> Iterator[list[Entry]]:
    block: list[Entry] = []
    for entry in entries:
        block.append(entry)
        if len(block) == size or sum(each.size for each in block) > _BLOCK_BYTES:
            yield block
            block = []
    if block:
        yield block


def _packed(value: object) -> Any:
    """Pickle a value into a table of one cell, as Ray does all else between these two ends."""
    import pyarrow

    return pyarrow.table({"block": pyarrow.array([pickle.dumps(value)], pyarrow.large_binary())})


def _unpacked(table: Any) -> Any:
    (cell,) = table["block"].to_pylist()
    return pickle.loads(cell)
