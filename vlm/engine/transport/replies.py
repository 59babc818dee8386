"""Sends a job to the worker, and follows its replies to their ends."""

import asyncio
import dataclasses
import itertools
import time
from collections.abc import AsyncGenerator
from functools import partial

import numpy as np
from msgspec.structs import replace

from vlm.engine.reply.answer import Answer
from vlm.engine.reply.scores import prompt_scores
from vlm.engine.reply.types import Delta, TokenLogprob
from vlm.engine.request.intake import Job
from vlm.engine.stats import Stats
from vlm.engine.transport.link import Link, Mailbox
from vlm.engine.transport.ranks import Ranks
from vlm.engine.transport.turns import Turns
from vlm.errors import EngineError, InvalidInput
from vlm.inputs import Prompt, Request, Sampling
from vlm.processors.prompt.tokenizer import Tokenizer
from vlm.step import Progress


class Replies:
    """Runs jobs on one worker. Each of a job's `n` replies is a request of its own there."""

    def __init__(
        self, link: Link | Ranks, tokenizer: Tokenizer, stats: Stats, max_running: int
    ) -> None:
        self._link, self._tokenizer, self._stats = link, tokenizer, stats
        self.turns, self.ids = Turns(max_running), itertools.count()

    async def generate(self, job: Job) -> AsyncGenerator[Delta, None]:
        """Yields all replies' deltas. The first goes ahead, so the rest hit its prefix."""
        link, stats, mailbox = self._link, self._stats, Mailbox()
        answers: dict[int, Answer] = {}  # the open replies, by request id
        first_token_at: dict[int, float] = {}
        prompt, opened, prefilled = job.prompt, 0, False
        scores: list[TokenLogprob | None] | None = None  # the prompt's
        sent, ending = time.monotonic(), "abandoned"
        self.turns.join(mailbox, job.replies)
        try:
            while answers or opened < job.replies:
                while opened < job.replies and (
                    not answers
                    or (prefilled and self.turns.allows(len(answers), link.open_requests))
                ):
                    request = Request(next(self.ids), prompt, _sampling(job, opened), job.priority)
                    prompt = await self._submit(job, request, mailbox)
                    answers[request.id] = Answer(job, self._tokenizer, opened)
                    opened += 1
                arrived: dict[int, list[Progress]] = {}
                for step in await mailbox.take():
                    if step.id in answers:
                        arrived.setdefault(step.id, []).append(_checked(job, step))
                for request_id, steps in arrived.items():
                    if not prefilled:
                        prefilled = True
                        self._count_prefill(job, steps[0], sent)
                    if request_id not in first_token_at:
                        first_token_at[request_id] = time.monotonic()
                    delta = answers[request_id].extend(steps)
                    if (given := steps[0].prompt_logprobs) is not None:
                        spell = partial(prompt_scores, self._tokenizer, prompt, given)
                        scores = await asyncio.to_thread(spell)
                        delta = dataclasses.replace(delta, prompt_logprobs=scores)
                    if scores and delta.reply:
                        reply = dataclasses.replace(delta.reply, prompt_logprobs=scores)
                        delta = dataclasses.replace(delta, reply=reply)
                    stats.tokens["completion"] += len(delta.token_ids)
                    if delta.reply:
                        del answers[request_id]
                        link.abort(request_id)  # where the front ended it
                        stats.endings[delta.reply.finish_reason] += 1
                        if later := len(delta.reply.token_ids) - 1:
                            seconds = time.monotonic() - first_token_at[request_id]
                            stats.stages["decode"].add(seconds)
                            stats.per_token.add(seconds / later)
                    yield delta
        except (EngineError, InvalidInput):
            ending = "error"
            raise
        finally:
            self.turns.leave(mailbox)
            for request_id in answers:
                link.abort(request_id)
                stats.endings[ending] += 1

    async def embed(self, job: Job) -> np.ndarray:
        """Runs the job's prompt, and returns the final state of its last token."""
        mailbox, sent = Mailbox(), time.monotonic()
        sampling = Sampling(max_tokens=1, embeds=True)
        request = Request(next(self.ids), job.prompt, sampling, job.priority)
        await self._submit(job, request, mailbox)
        try:
            step = _checked(job, (await mailbox.take())[0])
        finally:
            self._link.abort(request.id)
        self._count_prefill(job, step, sent)
        return np.frombuffer(step.embedding or b"", np.float32)

    async def _submit(self, job: Job, request: Request, mailbox: Mailbox) -> Prompt:
        """Returns the prompt that was sent: its media is decoded again if the worker dropped it."""
        while not self._link.submit(request, mailbox):
            request = replace(request, prompt=await job.reload())
        return request.prompt

    def _count_prefill(self, job: Job, step: Progress, sent: float) -> None:
        stats, now = self._stats, time.monotonic()
        stats.first_token.add(now - job.began)
        stats.stages["prepare"].add(sent - job.began)
        stats.stages["queue"].add(step.queued)
        stats.stages["prefill"].add(now - sent - step.queued)
        stats.tokens["prompt"] += len(job.prompt)
        stats.tokens["cached"] += step.cached_tokens
        stats.items.update("hit" if item.data is None else "miss" for item in job.prompt.items)


def _sampling(job: Job, index: int) -> Sampling:
    """Later replies have seeds of their own, and leave the prompt's logprobs to the first."""
    seed = (job.sampling.seed + index) % 2**63
    return replace(job.sampling, seed=seed, prompt_logprobs=None) if index else job.sampling


def _checked(job: Job, step: Progress) -> Progress:
    if step.error:
        raise (InvalidInput if step.callers_fault else EngineError)(step.error)
    return replace(step, cached_tokens=job.cached(step.cached_tokens)) if job.prefilled else step
