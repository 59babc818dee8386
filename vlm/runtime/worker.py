"""Loads the model that the front asks for, then serves its requests."""

import gc
from pathlib import Path
from queue import SimpleQueue

import numpy as np
import torch
from msgspec.structs import replace

from vlm.backends import Backend, open_backend, open_device
from vlm.checkpoint import Checkpoint
from vlm.config import EngineConfig
from vlm.errors import LoadError
from vlm.inputs import Request
from vlm.models.loader import RandomTensors, StoredTensors, audit, build
from vlm.models.model import Model
from vlm.runtime.loop import Loop
from vlm.runtime.runner import Runner
from vlm.runtime.sizing import Sizes, check_weights_fit, choose_sizes
from vlm.scheduler.scheduler import Scheduler
from vlm.wire import Abort, Channel, Device, Failed, Load, Open, Ready, Stepped, Submit, ToWorker


@torch.inference_mode()
def run(channel: Channel[ToWorker], inbox: SimpleQueue[ToWorker]) -> None:
    try:
        loop = _start(channel, inbox)
    except LoadError as error:
        channel.send(Failed(str(error)))
        return
    except torch.OutOfMemoryError:
        channel.send(Failed("too little memory: the device ran out while the model was loading"))
        return
    gc.freeze()  # a full collection over torch's modules would stall a step

    held: dict[bytes, np.ndarray] = {}
    while True:
        idle = not loop.turn()
        while idle or not inbox.empty():
            message, idle = inbox.get(), False
            if isinstance(message, Submit):
                loop.scheduler.add(_with_data(message, held))
            elif isinstance(message, Abort):
                loop.scheduler.abort(message.id)


def load_model(
    device: torch.device, config: EngineConfig, checkpoint: Checkpoint
) -> tuple[Backend, Model]:
    """All that can be checked from the headers is checked before any weights are read."""
    stored = None if config.random_weights else StoredTensors(checkpoint)
    parameters = audit(checkpoint, stored.shapes if stored else None)
    dtype = checkpoint.config.get("dtype") or checkpoint.config.get("torch_dtype", "bfloat16")
    backend = open_backend(device, config.dtype, dtype, parameters)
    check_weights_fit(backend, config, parameters)
    if config.max_memory:
        backend.limit_memory(config.max_memory)
    torch.manual_seed(0)
    return backend, build(checkpoint, stored or RandomTensors(), backend)


def describe(backend: Backend, config: EngineConfig, model: Model, sizes: Sizes) -> Ready:
    decoder, budgets, length = model.decoder.config, sizes.budgets, sizes.max_model_len
    why = "the checkpoint's" if length == decoder.max_positions else "all that fits"
    summary = (
        f"{str(backend.dtype).removeprefix('torch.')} on the {backend.name}; "
        f"a context of {length} tokens ({'as asked' if config.max_model_len else why}); "
        f"a KV pool of {(budgets.pages - 1) * budgets.page_size}"
    )
    limits = budgets.seats, budgets.feature_tokens, sizes.slice_tokens, decoder.vocab_size
    return Ready(summary, length, *limits)


def _start(channel: Channel[ToWorker], inbox: SimpleQueue[ToWorker]) -> Loop:
    opening = inbox.get()
    assert isinstance(opening, Open)
    device = open_device(opening.config.device)
    probe = Backend(device, torch.float32)
    channel.send(Device(probe.name, probe.is_gpu, probe.total_memory()))

    load = inbox.get()
    assert isinstance(load, Load)
    backend, model = load_model(device, opening.config, Checkpoint(Path(load.folder)))
    config = model.decoder.config
    if load.unprintable:
        model.decoder.head.weight[[i for i in load.unprintable if i < config.vocab_size]] = 0
    sizes = choose_sizes(backend, opening.config, model)
    runner = Runner(backend, model, sizes)
    channel.send(describe(backend, opening.config, model, sizes))
    return Loop(Scheduler(sizes.budgets), runner, lambda progress: channel.send(Stepped(progress)))


def _with_data(submit: Submit, held: dict[bytes, np.ndarray]) -> Request:
    prompt = submit.request.prompt
    held.update({item.digest: item.data for item in prompt.items if item.data is not None})
    items = tuple(replace(item, data=held[item.digest]) for item in prompt.items)
    for digest in submit.drop:
        del held[digest]
    return replace(submit.request, prompt=replace(prompt, items=items))
