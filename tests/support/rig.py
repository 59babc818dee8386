"""The front's intake and the worker's loop in one process, so that tests can look inside."""

import asyncio
import itertools
from collections import defaultdict
from types import SimpleNamespace

import torch

from vlm.backends import open_device
from vlm.checkpoint import Checkpoint
from vlm.config import EngineConfig, Tuning
from vlm.engine.frontend import Frontend
from vlm.engine.request.decode import read_request
from vlm.inputs import Request
from vlm.processors.media.policy import MediaPolicy
from vlm.runtime.loop import Loop
from vlm.runtime.matchers import Matchers
from vlm.runtime.runner import Runner
from vlm.runtime.sizing import choose_sizes
from vlm.runtime.worker import describe, load_model
from vlm.scheduler.scheduler import Scheduler
from vlm.wire import Load


def result_of(coroutine):
    """Python 3.11's `asyncio.run` formats what it returns, which takes long for a job's arrays."""
    results = []

    async def keep():
        results.append(await coroutine)

    asyncio.run(keep())
    return results[0]


class Rig:
    def __init__(
        self,
        folder,
        device="cpu",
        dtype="float32",
        overlap=False,
        max_running=8,
        length=None,
        draft=None,
        adapters=(),
        **tuning,
    ):
        """With `overlap` no result is ready before it is waited for, as on a busy GPU.

        `adapters` are folders, and a request's `model` is the name of one.
        """
        if device == "cpu" and length is None:  # the engine would clear room for full contexts
            tuning.setdefault("kv_tokens", 8192)
        config = EngineConfig(
            dtype=dtype,
            max_running=max_running,
            max_model_len=length,
            draft_model=draft and str(draft),
            tuning=Tuning(**tuning),
        )
        checkpoint = Checkpoint(folder)
        load = Load(str(folder), [], config.eagle, {each.name: str(each) for each in adapters})
        with torch.inference_mode():
            self.backend, self.model = load_model(open_device(device), config, load)
            sizes = choose_sizes(self.backend, config, self.model)
            self.runner = Runner(self.backend, self.model, sizes)
        self.scheduler = Scheduler(sizes.budgets)
        self.loop = Loop(self.scheduler, self.runner, self._report)
        self.frontend = Frontend(checkpoint)
        self.limits = describe(self.backend, config, self.model, sizes)
        models = ("base", *load.adapters)
        self.intake = self.frontend.intake(self.limits, MediaPolicy(), gpu=True, models=models)
        self.progress, self.logits, self.plans = defaultdict(list), defaultdict(dict), []
        self._ids = itertools.count()

        sample, download = self.runner.sample, self.backend.download

        def spy(plan, logits):
            self.plans.append(plan)
            rows = iter(logits.float().clone())
            for chunk in (chunk for chunk in plan.chunks if chunk.sampling):
                for index in range(chunk.end - chunk.drafted, chunk.end + 1):
                    self.logits[chunk.id][index] = next(rows)  # in place of a rejected draft's
            return sample(plan, logits)

        self.runner.sample = spy
        if overlap:
            self.backend.download = lambda tensors: SimpleNamespace(
                ready=lambda: False, wait=download(tensors).wait
            )

    def prepare(self, messages, **options):
        options = {"temperature": 0, "max_tokens": 8, "ignore_eos": True, **options}
        return result_of(self.intake.prepare(read_request(messages, options), lambda _: False))

    @property
    def has_experts(self):
        text = self.frontend.checkpoint.text_config
        return any(text.get(x) for x in ("num_experts", "num_local_experts", "n_routed_experts"))

    def patches(self, item):
        """A picture or video as its tower cuts it: [tokens, patches in a token, values]."""
        return self.model.encoders[item.modality].tower.patches(item)

    def pixels(self, item):
        """A picture or video as its tower sees it: [frames, 3, height, width]."""
        return self.model.encoders[item.modality].tower.patches.pixels(item)

    @torch.inference_mode()
    def features(self, items):
        """Encodes items of one modality in one pass."""
        return self.model.encoders[items[0].modality](items)

    def add(self, job):
        request = Request(next(self._ids), job.prompt, job.sampling)
        self.scheduler.add(request, job.sampling.grammar and self._matcher(job.sampling))
        return request.id

    @torch.inference_mode()
    def turn(self):
        return self.loop.turn()

    def run(self, *jobs):
        """Runs all to their end together. Returns their `result`s."""
        ids = [self.add(job) for job in jobs]
        while self.turn():
            pass
        return [self.result(i) for i in ids]

    def result(self, request_id):
        steps = self.progress[request_id]
        tokens = [token for step in steps for token in step.tokens]
        rows = list(self.logits[request_id].values())[: len(tokens)]
        logits = torch.stack(rows).cpu() if tokens else None
        return SimpleNamespace(tokens=tokens, logits=logits, last=steps[-1])

    def _matcher(self, sampling):
        matchers = Matchers(self.frontend.tokenizer, self.limits.vocab_size, sampling.stop_ids)
        return matchers.start(sampling.grammar)

    def _report(self, progress):
        for each in progress:
            self.progress[each.id].append(each)
