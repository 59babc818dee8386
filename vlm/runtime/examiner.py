"""The half of `vlm doctor` that needs torch: `python -m vlm.runtime.examiner FD LOG_LEVEL`.

It checks the device, and predicts what would fit on it.
"""

import contextlib
import logging
import socket
import sys
from pathlib import Path

import torch
from msgspec.structs import replace

from vlm.backends import Backend, open_backend, open_device, probes
from vlm.backends.mesh import Mesh
from vlm.checkpoint import Checkpoint
from vlm.config import EngineConfig
from vlm.errors import LoadError
from vlm.findings import Cards, Check, Examine, Examined, Fit
from vlm.models.loading.adapters import PeftAdapter
from vlm.models.loading.loader import Additions, still_to_do
from vlm.runtime.fitting import Fitter
from vlm.runtime.sizing import room_on, room_on_card
from vlm.wire import Channel, Device, Failed, Load


def examine(config: EngineConfig, card: int | None) -> Examined:
    """Checks the GPU and its tools, and opens the device unless a `card` stands in for it."""
    checks = [Check("torch", str(torch.__version__))]
    if config.device != "cpu":
        index = config.device.partition(":")[2]
        known = index.isdecimal() and int(index) < probes.gpu_count()
        checks.append(probes.check_gpu(int(index) if known else 0))
        if probes.gpu_count():
            checks += [probes.check_compiler(), probes.check_flashinfer()]
    if card:
        return Examined(checks, Device(f"{card / 2**30:.3g} GiB card", True, card))
    try:
        probe = Backend(open_device(config.device, 0, config.layout.ranks), torch.float32)
    except LoadError as error:
        remedy = "choose another --device, or plan for a GPU that is not here with --card"
        return Examined([*checks, Check("device", str(error), "problem", remedy)], None)
    return Examined(checks, Device(probe.name, probe.is_gpu, probe.total_memory()))


def predict(config: EngineConfig, load: Load, card: int | None, cards: Cards | None = None) -> Fit:
    """Predicts the sizes that a worker would choose. Raises LoadError if it cannot be built."""
    checkpoint = Checkpoint(Path(load.folder), config.overrides)
    try:
        checkpoint.image_config  # noqa: B018 (reading it may fail)
    except LoadError:  # there is only config.json, and no size depends on how pixels are scaled
        checkpoint.image_config = {"image_mean": [0] * 3, "image_std": [1] * 3}
    additions = Additions(
        [PeftAdapter(name, Path(folder)) for name, folder in load.adapters.items()],
        config.draft_model == "nextn",
        Checkpoint(Path(load.eagle)) if load.eagle else None,
    )
    config = replace(config, quantization=still_to_do(checkpoint, config.quantization))
    fitter, layout = Fitter(checkpoint, additions, config), config.layout

    if card:
        dtype: str = "bfloat16" if config.dtype == "auto" else config.dtype
        room = room_on_card(card, config.max_memory)
    else:
        device = open_device(config.device)
        mesh = Mesh(neighbours=layout.ranks if device.type == "cpu" else 1)
        given = fitter.parameters(layout), config.quantization, config.kv_cache_dtype, mesh
        backend = open_backend(device, config.dtype, *given)
        dtype, room = str(backend.dtype).removeprefix("torch."), room_on(backend, config.max_memory)
    value_bytes = getattr(torch, dtype).itemsize
    if cards:
        return fitter.propose(cards, room, dtype, value_bytes)
    return fitter.fit(layout, room, dtype, value_bytes)


def main() -> None:
    """Answers an Examine, and then each Load, until the front closes the socket."""
    channel: Channel[Examine | Load] = Channel(
        socket.socket(fileno=int(sys.argv[1])), Examine | Load
    )
    logging.disable()  # the checks say what start-up would log
    with contextlib.suppress(EOFError, ConnectionError):
        order = channel.receive()
        assert isinstance(order, Examine)
        channel.send(examined := examine(order.config, order.card))
        while examined.device and isinstance(load := channel.receive(), Load):
            config = order.config.on_device(examined.device.memory)
            try:
                channel.send(predict(config, load, order.card, order.cards))
            except LoadError as error:
                channel.send(Failed(str(error)))


if __name__ == "__main__":
    main()
