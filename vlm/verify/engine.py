"""Runs one request through our engine in this process, and keeps what each stage made."""

import asyncio
import logging
import time
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

import torch
from msgspec import structs
from torch import Tensor

from vlm.backends import Backend, open_device
from vlm.config import EngineConfig
from vlm.engine.frontend import Frontend
from vlm.engine.request.decode import read_request
from vlm.engine.request.intake import Draft, Intake, Job
from vlm.errors import EngineError, InvalidInput
from vlm.inputs import Request
from vlm.models.model import Model
from vlm.processors.media.policy import MediaPolicy
from vlm.runtime.loop import Loop
from vlm.runtime.runner import Runner
from vlm.runtime.sizing import Sizes, choose_sizes
from vlm.runtime.worker import describe, load_model
from vlm.scheduler.scheduler import Scheduler
from vlm.step import Progress, StepPlan
from vlm.wire import Load

log = logging.getLogger("vlm")


@dataclass
class Trace:
    """What a model computed for a prompt and its reply. All tensors are on the host."""

    # The input of each layer, and then the final norm's output. Each is [rows, width], with a row
    # for every token but the reply's last.
    states: list[Tensor]
    logits: Tensor  # [the reply's tokens, vocabulary]
    tokens: list[int]


class InProcessEngine:
    """The server's own intake, scheduler, kernels and graphs, with no worker process between."""

    def __init__(self, config: EngineConfig, frontend: Frontend) -> None:
        load = Load(str(frontend.checkpoint.folder), [], None, {})
        self.backend, self.model = load_model(open_device(config.device), config, load)
        self._sizes = choose_sizes(self.backend, config, self.model)
        self._frontend = frontend
        self.limits = describe(self.backend, config, self.model, self._sizes)

    def prepare(self, messages: Sequence[Any], tokens: int) -> tuple[Draft, Job]:
        """Builds a greedy request. Media has the checkpoint's own sizes, on a CPU too."""
        plain = {"repetition_penalty": 1, "vllm_xargs": {"ngram_size": 0}}
        request = read_request(messages, {"max_tokens": tokens, "temperature": 0, **plain})

        async def build(intake: Intake) -> tuple[Draft, Job]:
            draft = await intake.draft(request)
            return draft, await intake.job(request, draft, lambda _: False, time.monotonic())

        with closing(self._frontend.intake(self.limits, MediaPolicy(), gpu=True)) as intake:
            draft, job = asyncio.run(build(intake))
        if any(seen.shrunk for seen in job.media):
            raise InvalidInput(
                "the media had to shrink to fit, which transformers would not do; give less of it"
            )
        # A reply that outgrew LongRoPE's short context would be computed twice, on both sides.
        short = self.model.decoder.config.short_context
        if short and 0 <= (room := short - len(job.prompt)) < job.sampling.max_tokens:
            log.info("the reply ends at token %d, where the model changes its RoPE", short)
            job = replace(job, sampling=structs.replace(job.sampling, max_tokens=room + 1))
        return draft, job

    def run(self, job: Job) -> Trace:
        """Generates the job's reply."""
        runner = _Recorder(self.backend, self.model, self._sizes)
        scheduler = Scheduler(self._sizes.budgets)
        scheduler.add(Request(0, job.prompt, job.sampling))
        progress: list[Progress] = []
        loop = Loop(scheduler, runner, progress.extend)
        while loop.turn():
            pass
        if error := progress[-1].error:
            raise EngineError(error)
        tokens = [token for step in progress for token in step.tokens]
        rows = len(job.prompt) + len(tokens) - 1  # a step may have been in flight at the end
        states = [torch.cat(steps)[:rows] for steps in zip(*runner.states, strict=True)]
        return Trace(states, torch.cat(runner.logits)[: len(tokens)], tokens)


class _Recorder(Runner):
    """Copies every step's hidden states and logits to the host."""

    def __init__(self, backend: Backend, model: Model, sizes: Sizes) -> None:
        super().__init__(backend, model, sizes, range(len(model.decoder.layers) + 1))
        self.states: list[list[Tensor]] = []
        self.logits: list[Tensor] = []

    def forward(self, plan: StepPlan) -> Tensor:
        logits = super().forward(plan)
        (chunk,) = plan.chunks
        rows = chunk.end - chunk.start
        self.states.append([each[:rows].to("cpu", copy=True) for each in self.auxiliary])
        if chunk.sampling:
            self.logits.append(logits.to("cpu", torch.float32, copy=True))
        return logits
