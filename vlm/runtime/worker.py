"""Loads the model that the front asks for, then serves its requests, or follows rank 0."""

import gc
import logging
import time
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from typing import NoReturn

import torch
from msgspec.structs import replace

from vlm.backends import Backend, open_backend, open_device
from vlm.backends.group import ALONE, Group
from vlm.checkpoint import Checkpoint
from vlm.config import EngineConfig
from vlm.errors import LoadError
from vlm.models.loading.adapters import PeftAdapter
from vlm.models.loading.loader import Additions, audit, build, smaller_choices, still_to_do
from vlm.models.loading.sources import RandomTensors, StoredTensors
from vlm.models.model import Model
from vlm.runtime.arrivals import Arrivals, Inbox
from vlm.runtime.features import EncoderFailed
from vlm.runtime.loop import Loop
from vlm.runtime.photos import serve_photos
from vlm.runtime.profiling import listen_for_profile_requests
from vlm.runtime.ranks import Followers, what_failed
from vlm.runtime.runner import Runner
from vlm.runtime.sizing import Sizes, choose_sizes, describe_groups, room_after, room_on
from vlm.scheduler.scheduler import Scheduler
from vlm.wire import Channel, Device, Failed, Load, Open, Photo, Ready, Step, ToWorker

log = logging.getLogger("vlm")


@torch.inference_mode()
def run(channel: Channel[ToWorker], inbox: Inbox, photos: SimpleQueue[Photo]) -> None:
    """Be a worker until the process ends."""
    opening = inbox.get()
    assert isinstance(opening, Open)
    try:
        if opening.rank:
            _follow(opening, channel, inbox)
        else:
            _lead(opening, channel, inbox, photos)
    except LoadError as error:
        channel.send(Failed(str(error)))
    except torch.OutOfMemoryError:
        channel.send(Failed("too little memory: the device ran out while the model was loading"))


def load_model(
    device: torch.device, config: EngineConfig, load: Load, group: Group = ALONE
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
    parameters = audit(checkpoint, shapes, config.quantization, additions, group)
    backend = open_backend(
        device, config.dtype, parameters, config.quantization, config.kv_cache_dtype, group
    )
    size = backend.dtype.itemsize
    smaller = partial(smaller_choices, checkpoint, config.quantization, additions, group, size)
    room_after(parameters * size, room_on(backend, config.max_memory), smaller)
    if config.max_memory:
        backend.limit_memory(config.max_memory)
    torch.manual_seed(0)
    model = build(checkpoint, stored or RandomTensors(), backend, additions, config.quantization)
    if stored:
        stored.close()
    if load.unprintable:
        model.decoder.head.mute(load.unprintable)
    return backend, model


def describe(backend: Backend, config: EngineConfig, model: Model, sizes: Sizes) -> Ready:
    """Make the message that tells the front its limits."""
    decoder, budgets, length = model.decoder.config, sizes.budgets, sizes.max_model_len
    why = "the checkpoint's" if length == decoder.max_positions else "all that fits"
    rounded = f" with {config.quantization.upper()} weights" if config.quantization else ""
    summary = (
        f"{str(backend.dtype).removeprefix('torch.')}{rounded} "
        f"on the {backend.name}{f', in {backend.group.size} ranks' * (backend.group.size > 1)}; "
        f"a context of {length} tokens ({'as asked' if config.max_model_len else why}); "
        f"a KV pool of {(budgets.pages - 1) * budgets.page_size}"
        f"{' in FP8' * (config.kv_cache_dtype == 'fp8')}"
        f"{''.join(f'; {each}' for each in describe_groups(budgets))}"
        f"{f'; drafts by {config.draft_model}' * bool(config.draft_model)}"
    )
    limits = budgets.max_running, budgets.feature_tokens, sizes.slice_tokens, decoder.vocab_size
    return Ready(summary, length, *limits, model.decoder.generates)


def _lead(
    opening: Open, channel: Channel[ToWorker], inbox: Inbox, photos: SimpleQueue[Photo]
) -> NoReturn:
    config, group = opening.config, Group(0, opening.config.tensor_parallel)
    device = open_device(config.device, group)
    followers = Followers(opening, channel.send) if group.size > 1 else None
    probe = Backend(device, torch.float32)
    channel.send(Device(probe.name, probe.is_gpu, probe.total_memory()))
    config = config.on_device(probe.total_memory())

    load = inbox.get()
    assert isinstance(load, Load)
    if followers:
        followers.tell(load)
        followers.join(device)
    backend, model = load_model(device, config, load, group)
    sizes = choose_sizes(backend, config, model)
    runner = Runner(backend, model, sizes)
    decodes = sizes.photos and serve_photos(backend, photos, channel.send)
    channel.send(replace(describe(backend, config, model, sizes), decodes_photos=decodes))
    scheduler, vocab_size = Scheduler(sizes.budgets), model.decoder.config.vocab_size
    checkpoint = Checkpoint(Path(load.folder), config.overrides)
    arrivals = Arrivals(scheduler, checkpoint, vocab_size, inbox, channel.send)
    loop = Loop(scheduler, runner, arrivals.report, followers)
    listen_for_profile_requests()
    gc.freeze()  # a full collection over torch's modules would stall a step
    while True:
        if (idle := not loop.turn()) and inbox.empty():
            backend.rest()
        arrivals.take(idle)


def _follow(opening: Open, channel: Channel[ToWorker], inbox: Inbox) -> None:
    config, group = opening.config, Group(opening.rank, opening.config.tensor_parallel)
    device, load = open_device(config.device, group), inbox.get()
    assert isinstance(load, Load)
    group.join(device, opening.port, None)
    config = config.on_device(Backend(device, torch.float32).total_memory())
    backend, model = load_model(device, config, load, group)
    runner = Runner(backend, model, choose_sizes(backend, config, model))
    gc.freeze()
    try:
        while isinstance(step := inbox.get(), Step):
            try:
                runner.forward(step.plan)
            except EncoderFailed as error:  # rank 0 got it too, and takes the step back
                if error.__cause__:
                    log.exception("the encoder failed on rank %d", group.rank)
            runner.finish()
    except Exception as error:
        time.sleep(1)  # if the error only follows from another rank's end, this one ends meanwhile
        log.exception("a step failed on rank %d", group.rank)
        channel.send(Failed(f"rank {group.rank} {what_failed(error)}"))
