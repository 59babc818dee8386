"""Loads the model that the front asks for, then serves its requests."""

import gc
from pathlib import Path

import torch

from vlm.backends import Backend, open_backend, open_device
from vlm.checkpoint import Checkpoint
from vlm.config import EngineConfig
from vlm.errors import LoadError
from vlm.models.loader import RandomTensors, StoredTensors, audit, build
from vlm.models.model import Model
from vlm.models.schemes import scheme_of
from vlm.runtime.arrivals import Arrivals, Inbox
from vlm.runtime.loop import Loop
from vlm.runtime.profiling import listen_for_profile_requests
from vlm.runtime.runner import Runner
from vlm.runtime.sizing import Sizes, check_weights_fit, choose_sizes
from vlm.scheduler.scheduler import Scheduler
from vlm.wire import Channel, Device, Failed, Load, Open, Ready, ToWorker


@torch.inference_mode()
def run(channel: Channel[ToWorker], inbox: Inbox) -> None:
    try:
        loop, arrivals = _start(channel, inbox)
    except LoadError as error:
        channel.send(Failed(str(error)))
        return
    except torch.OutOfMemoryError:
        channel.send(Failed("too little memory: the device ran out while the model was loading"))
        return
    listen_for_profile_requests()
    gc.freeze()  # a full collection over torch's modules would stall a step

    while True:
        arrivals.take(idle=not loop.turn())


def load_model(
    device: torch.device, config: EngineConfig, checkpoint: Checkpoint
) -> tuple[Backend, Model]:
    """All that can be checked from the headers is checked before any weights are read."""
    stored = None if config.random_weights else StoredTensors(checkpoint)
    parameters = audit(checkpoint, stored.shapes if stored else None, config.quantization == "fp8")
    dtype = checkpoint.config.get("dtype") or checkpoint.config.get("torch_dtype", "bfloat16")
    if scheme_of(checkpoint):  # AWQ says float16 for its own kernels' sake, and that can overflow
        dtype = "bfloat16"
    backend = open_backend(
        device, config.dtype, dtype, parameters, config.quantization, config.kv_cache_dtype
    )
    check_weights_fit(backend, config, parameters)
    if config.max_memory:
        backend.limit_memory(config.max_memory)
    torch.manual_seed(0)
    return backend, build(checkpoint, stored or RandomTensors(), backend)


def describe(backend: Backend, config: EngineConfig, model: Model, sizes: Sizes) -> Ready:
    decoder, budgets, length = model.decoder.config, sizes.budgets, sizes.max_model_len
    limit = "its sliding window" if length < decoder.rope.reach else "the checkpoint's"
    why = limit if length == decoder.max_positions else "all that fits"
    summary = (
        f"{str(backend.dtype).removeprefix('torch.')}{' with FP8 weights' * backend.fp8_weights} "
        f"on the {backend.name}; "
        f"a context of {length} tokens ({'as asked' if config.max_model_len else why}); "
        f"a KV pool of {(budgets.pages - 1) * budgets.page_size}"
        f"{' in FP8' * (config.kv_cache_dtype == 'fp8')}"
    )
    limits = budgets.seats, budgets.feature_tokens, sizes.slice_tokens, decoder.vocab_size
    return Ready(summary, length, *limits)


def _start(channel: Channel[ToWorker], inbox: Inbox) -> tuple[Loop, Arrivals]:
    opening = inbox.get()
    assert isinstance(opening, Open)
    device = open_device(opening.config.device)
    probe = Backend(device, torch.float32)
    channel.send(Device(probe.name, probe.is_gpu, probe.total_memory()))

    load = inbox.get()
    assert isinstance(load, Load)
    checkpoint = Checkpoint(Path(load.folder))
    backend, model = load_model(device, opening.config, checkpoint)
    config = model.decoder.config
    if load.unprintable:
        head = model.decoder.head.weight
        assert isinstance(head, torch.Tensor)  # only the layers' weights stay packed
        head[[i for i in load.unprintable if i < config.vocab_size]] = 0
    sizes = choose_sizes(backend, opening.config, model)
    runner = Runner(backend, model, sizes)
    channel.send(describe(backend, opening.config, model, sizes))
    scheduler = Scheduler(sizes.budgets)
    arrivals = Arrivals(scheduler, checkpoint, config.vocab_size, inbox, channel.send)
    return Loop(scheduler, runner, arrivals.report), arrivals
