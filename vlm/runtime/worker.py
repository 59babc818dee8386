"""Loads the model that the front asks for, then serves its requests, or follows its leader."""

import dataclasses
import gc
from functools import partial
from pathlib import Path
from queue import SimpleQueue

import torch
from msgspec.structs import replace

from vlm import peers
from vlm.backends import Backend, open_backend, open_device
from vlm.backends.mesh import SOLE, Mesh
from vlm.checkpoint import Checkpoint
from vlm.config import EngineConfig
from vlm.errors import LoadError
from vlm.llm.batch import KVGroup
from vlm.models.loading.adapters import PeftAdapter
from vlm.models.loading.loader import Additions, build, outline, smaller_choices, still_to_do
from vlm.models.loading.sources import RandomTensors, StoredTensors
from vlm.models.loading.stages import Parts
from vlm.models.model import Model
from vlm.runtime.agreement import agree_on_sizes, agree_on_stage
from vlm.runtime.arrivals import Arrivals, Inbox
from vlm.runtime.failures import deadline, why_stopped
from vlm.runtime.lockstep import Rounds
from vlm.runtime.loop import Loop
from vlm.runtime.photos import serve_photos
from vlm.runtime.profiling import listen_for_profile_requests
from vlm.runtime.ranks import Leader, connect
from vlm.runtime.runner import Runner
from vlm.runtime.sizing import Sizes, describe_groups, room_after, room_on
from vlm.scheduler.scheduler import Scheduler
from vlm.wire import Channel, Device, Failed, Join, Load, Open, Photo, Ready, ToWorker


@torch.inference_mode()
def run(channel: Channel[ToWorker], inbox: Inbox, photos: SimpleQueue[Photo]) -> None:
    """Be a worker until the process ends."""
    opening = inbox.get()
    assert isinstance(opening, Open)
    try:
        _work(opening, channel, inbox, photos)
    except LoadError as error:
        channel.send(Failed(str(error)))
    except torch.OutOfMemoryError:
        channel.send(Failed("too little memory: the device ran out while the model was loading"))
    except Exception as error:
        if opening.config.layout.ranks == 1:
            raise
        channel.send(Failed(why_stopped(opening.seat.rank, error)))


def load_model(
    device: torch.device, config: EngineConfig, load: Load, mesh: Mesh = SOLE
) -> tuple[Backend, Model]:
    """Load this rank's weights, after checking all that the files' headers can tell."""
    checkpoint = Checkpoint(Path(load.folder), config.overrides)
    stored = None if config.random_weights else StoredTensors(checkpoint)
    additions = Additions(
        [PeftAdapter(name, Path(folder)) for name, folder in load.adapters.items()],
        config.draft_model == "nextn",
        Checkpoint(Path(load.eagle)) if load.eagle else None,
    )
    shapes = stored.shapes if stored else None
    config = replace(config, quantization=still_to_do(checkpoint, config.quantization))
    whole, parameters = outline(checkpoint, shapes, config.quantization, additions, mesh)
    total = parameters
    if mesh.layout.pipeline > 1:
        parts = Parts.of(whole, parameters, config.quantization)
        layers = agree_on_stage(mesh, parts)
        mesh, parameters = dataclasses.replace(mesh, layers=layers), parts.on(layers)
    backend = open_backend(
        device, config.dtype, parameters, config.quantization, config.kv_cache_dtype, mesh
    )
    size = backend.dtype.itemsize
    smaller = partial(
        smaller_choices, checkpoint, config.quantization, additions, mesh, size * parameters / total
    )
    room_after(parameters * size, room_on(backend, config.max_memory), smaller)
    mesh.world.barrier()  # none takes memory that another has yet to measure
    if config.max_memory:
        backend.limit_memory(config.max_memory)
    torch.manual_seed(0)
    kept = [x.shape for x in whole.decoder.cached_layers.values() if isinstance(x, KVGroup)]
    with backend.preparing(whole.decoder.config.vocab_size, kept):
        source = stored or RandomTensors()
        model = build(checkpoint, source, backend, additions, config.quantization)
    if stored:
        stored.close()
    if load.unprintable and model.decoder.is_last:
        model.decoder.head.mute(load.unprintable)
    return backend, model


def describe(backend: Backend, config: EngineConfig, model: Model, sizes: Sizes) -> Ready:
    """Make the message that tells the front its limits."""
    decoder, budgets, length = model.decoder.config, sizes.budgets, sizes.max_model_len
    why = "the checkpoint's" if length == decoder.max_positions else "all that fits"
    rounded = f" with {config.quantization.upper()} weights" if config.quantization else ""
    layout, pool = config.layout, (budgets.pages - 1) * budgets.page_size
    ranks = f", in {layout.ranks} ranks ({layout.flags})" * (layout.ranks > 1)
    summary = (
        f"{str(backend.dtype).removeprefix('torch.')}{rounded} "
        f"on the {backend.name}{ranks}; "
        f"a context of {length} tokens ({'as asked' if config.max_model_len else why}); "
        f"a KV pool of {pool}{' in each group' * (layout.data > 1)}"
        f"{' in FP8' * (config.kv_cache_dtype == 'fp8')}"
        f"{''.join(f'; {each}' for each in describe_groups(budgets))}"
        f"{f'; drafts by {config.draft_model}' * bool(config.draft_model)}"
    )
    limits = budgets.max_running, budgets.feature_tokens, sizes.slice_tokens, decoder.vocab_size
    return Ready(summary, length, *limits, model.decoder.generates, kv_tokens=pool)


def _work(
    opening: Open, channel: Channel[ToWorker], inbox: Inbox, photos: SimpleQueue[Photo]
) -> None:
    seat, layout = opening.seat, opening.config.layout
    config, device, mesh = _open(opening, channel, inbox)
    load = inbox.get()
    assert isinstance(load, Load)
    backend, model = load_model(device, config, load, mesh)
    mesh.world.barrier()
    # A first start compiles kernels here, for minutes.
    with deadline(config, channel.send, "did not finish warming up", steps=4):
        if mesh.fuses:
            backend.prepare_sum_norm(model.decoder.config.width)
        sizes = agree_on_sizes(backend, config, model)
        runner, peer = Runner(backend, model, sizes), connect(mesh, seat, inbox)
    decodes = sizes.photos and serve_photos(backend, photos, channel.send)
    channel.send(replace(describe(backend, config, model, sizes), decodes_photos=decodes))
    listen_for_profile_requests()
    gc.freeze()  # a full collection over torch's modules would stall a step
    try:
        if isinstance(peer, Leader):
            return peer.follow(runner)
        scheduler, vocab_size = Scheduler(sizes.budgets), model.decoder.config.vocab_size
        checkpoint = Checkpoint(Path(load.folder), config.overrides)
        arrivals = Arrivals(scheduler, checkpoint, vocab_size, inbox, channel.send)
        rounds = Rounds(mesh.leaders, channel.send, lambda: arrivals.woken_for)
        loop = Loop(scheduler, runner, arrivals.report, peer, rounds if layout.lockstep else None)
        gc.freeze()  # the prefix cache's empty tables: collecting over full ones stalls a step
        while True:
            if (idle := not loop.turn()) and inbox.empty():
                backend.rest()
            arrivals.take(idle)
    except torch.OutOfMemoryError as error:
        channel.send(Failed(why_stopped(seat.rank, error)))


def _open(
    opening: Open, channel: Channel[ToWorker], inbox: Inbox
) -> tuple[EngineConfig, torch.device, Mesh]:
    """Open the device, tell the front of it, and meet any other ranks."""
    config, seat = opening.config, opening.seat
    device = open_device(config.device, seat.index, seat.neighbours)
    probe, mesh = Backend(device, torch.float32), Mesh.of(config, seat.rank)
    listener = peers.listen(seat.address) if config.layout.ranks > 1 and not seat.rank else None
    port = listener.getsockname()[1] if listener else 0
    channel.send(Device(probe.name, probe.is_gpu, probe.total_memory(), port))
    if config.layout.ranks > 1:
        where = inbox.get()
        assert isinstance(where, Join)
        with deadline(config, channel.send, "could not reach each other"):
            mesh = mesh.joined(device, seat, where, listener)
    return config.on_device(probe.total_memory()), device, mesh
