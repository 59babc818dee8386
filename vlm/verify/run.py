"""Runs a checkpoint in our engine and then in transformers, and yields each stage's verdict."""

import gc
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from msgspec.structs import replace
from PIL import Image, ImageDraw
from safetensors.torch import save_file
from torch import Tensor

from vlm.backends import open_device
from vlm.config import EngineConfig
from vlm.engine import hub
from vlm.engine.frontend import Frontend
from vlm.errors import LoadError
from vlm.inputs import Prompt
from vlm.processors.media.sources import Source
from vlm.processors.messages import user_message
from vlm.verify import stages
from vlm.verify.engine import InProcessEngine, Trace
from vlm.verify.pixels import our_pixels
from vlm.verify.reference import Inputs, Reference, their_inputs, why_absent
from vlm.verify.stages import Stage

log = logging.getLogger("vlm")


@dataclass(frozen=True)
class Trial:
    """What to ask, and where things go."""

    media: Sequence[Source] = ()  # by default a drawn picture, if the model takes one
    question: str | None = None
    tokens: int = 16
    dump: Path | None = None
    reference_device: str | None = None


@dataclass(frozen=True)
class _Ours:
    prompt: Prompt
    trace: Trace
    pixels: dict[str, Tensor]


@torch.inference_mode()
def verify(model: str, config: EngineConfig, trial: Trial) -> Iterator[Stage]:
    """Yields the stages in their order. Nothing can follow prompt ids or shapes that differ."""
    checkpoint = hub.find(model, config.revision)
    frontend, device = Frontend(checkpoint), open_device(trial.reference_device or config.device)
    if (absent := why_absent(checkpoint)) and not trial.dump:
        raise LoadError(absent)
    hub.fetch_weights(model, checkpoint)
    ours, inputs = _run_ours(replace(config, max_running=1), frontend, trial, not absent)
    gc.collect()  # transformers needs the device's memory
    torch.cuda.empty_cache()
    if trial.dump:
        _dump(ours, trial.dump)
    if absent:
        raise LoadError(absent)

    def spell(ids: Sequence[int]) -> str:
        return b"".join(map(frontend.tokenizer.token_bytes, ids)).decode(errors="replace")

    ids = ours.prompt.token_ids.tolist()
    yield (same := stages.prompt_ids(ids, inputs["input_ids"][0].tolist(), spell))
    if not same.ok:
        return
    for key, mine in ours.pixels.items():
        yield stages.pixels("frames" if "video" in key else "pixels", mine, inputs[key])
        if mine.shape != inputs[key].shape:
            return
        inputs[key] = mine  # so that later stages show only their own faults

    log.info("running transformers on the %s", "GPU" if device.type == "cuda" else "CPU")
    reference = Reference(checkpoint, ours.trace.states[0].dtype, device)
    if config.quantization or config.kv_cache_dtype != "auto":
        yield stages.cost(ours.trace, reference.logits(inputs, ours.trace.tokens))
        return
    yield from stages.states(ours.prompt, ours.trace, reference.layer_by_layer(inputs, ours.trace))
    yield from stages.reply(ours.trace, reference.logits(inputs, ours.trace.tokens), spell)


def _run_ours(
    config: EngineConfig, frontend: Frontend, trial: Trial, compares: bool
) -> tuple[_Ours, Inputs]:
    """Also returns transformers' inputs, since laying our pixels out like them needs our tower."""
    engine = InProcessEngine(config, frontend)
    log.info("running vlm in %s", engine.limits.summary.partition(";")[0])
    media = trial.media or [_test_card()] * ("image" in engine.model.encoders)
    question = trial.question or ("Describe this in detail." if media else "Why is the sky blue?")
    draft, job = engine.prepare([user_message(question, media)], trial.tokens)
    views = [view for each in draft.views.values() for view in each]
    inputs = their_inputs(frontend.checkpoint, question, views) if compares else {}
    pixels = our_pixels(engine.backend, engine.model.encoders, job.prompt.items, inputs)
    on_host = {key: each.cpu() for key, each in pixels.items()}
    return _Ours(job.prompt, engine.run(job), on_host), inputs


def _test_card() -> Image.Image:
    """A wide picture, which takes few tiles. Its fine stripes and print show a wrong resize."""
    x, y = np.meshgrid(np.arange(890), np.arange(220))
    stripes = np.stack([x // 3 % 2 * 255, x * 255 // 890, y // 3 % 2 * 255], axis=2)
    draw = ImageDraw.Draw(card := Image.fromarray(stripes.astype(np.uint8)))
    draw.rectangle((30, 40, 620, 180), "white")
    draw.text((50, 75), "Total: 42.50", "black", font_size=64)
    draw.ellipse((700, 40, 840, 180), "red")
    return card


def _dump(ours: _Ours, folder: Path) -> None:
    trace, prompt = ours.trace, ours.prompt
    tensors = ours.pixels | {
        "prompt_ids": torch.tensor(prompt.token_ids),
        "positions": torch.tensor(prompt.positions),
        "embeddings": trace.states[0],
        **{f"layers.{index}": each for index, each in enumerate(trace.states[1:])},
        "logits": trace.logits,
        "tokens": torch.tensor(trace.tokens),
    }
    if prompt.spans:
        tensors["features"] = torch.cat([trace.states[0][x.start : x.end] for x in prompt.spans])
    save_file({name: x.contiguous() for name, x in tensors.items()}, folder / "vlm.safetensors")
    log.info("saved %d tensors in %s", len(tensors), folder / "vlm.safetensors")
