"""Takes the front's messages to the scheduler, and reports back."""

import logging
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from queue import SimpleQueue
from typing import TYPE_CHECKING

import numpy as np
from msgspec.structs import replace

from vlm.checkpoint import Checkpoint
from vlm.errors import InvalidInput
from vlm.inputs import Request
from vlm.models.registry import family_of
from vlm.scheduler.scheduler import Scheduler
from vlm.step import GrammarMatcher, Progress
from vlm.wire import Abort, Stepped, Submit, ToWorker, Wake

if TYPE_CHECKING:
    from vlm.runtime.matchers import Matchers

log = logging.getLogger("vlm")

_HEARTBEAT = 0.25  # seconds


@dataclass(frozen=True)
class Compiled:
    """From the thread that compiles grammars, which keeps that work out of the steps."""

    id: int
    outcome: GrammarMatcher | Progress


Inbox = SimpleQueue[ToWorker | Compiled]


class Arrivals:
    """The worker's end of the link. It queues requests, holds media and compiles grammars."""

    def __init__(
        self,
        scheduler: Scheduler,
        checkpoint: Checkpoint,
        vocab_size: int,
        inbox: Inbox,
        send: Callable[[Stepped], None],
    ) -> None:
        self._scheduler, self._checkpoint, self._vocab_size = scheduler, checkpoint, vocab_size
        self._inbox, self._send, self._sent_at = inbox, send, 0.0
        self._held: dict[bytes, np.ndarray] = {}
        self._compiling: dict[int, Request] = {}
        self._compiler = ThreadPoolExecutor(1, "vlm-grammars")
        self._matchers: Matchers | None = None
        self.woken_for = 0  # the latest round that a group which shares the experts has called

    def report(self, progress: list[Progress]) -> None:
        """Send a step's progress to the front, with the scheduler's gauges."""
        self._sent_at = time.monotonic()
        self._send(Stepped(progress, self._scheduler.gauges()))

    def take(self, idle: bool) -> None:
        """Handles all that has come. When `idle`, it waits for something first."""
        if (idle and self._inbox.empty()) or time.monotonic() - self._sent_at > _HEARTBEAT:
            self.report([])
        while idle or not self._inbox.empty():
            message, idle = self._inbox.get(), False
            if isinstance(message, Submit):
                self._submit(self._with_data(message))
            elif isinstance(message, Abort):
                self._compiling.pop(message.id, None)
                self._scheduler.abort(message.id)
            elif isinstance(message, Wake):
                self.woken_for = max(self.woken_for, message.round)
            elif isinstance(message, Compiled) and message.id in self._compiling:
                request = self._compiling.pop(message.id)
                if isinstance(message.outcome, Progress):
                    self.report([message.outcome])
                else:
                    self._scheduler.add(request, message.outcome)

    def _submit(self, request: Request) -> None:
        if request.sampling.grammar is None and request.sampling.thinking_budget is None:
            self._scheduler.add(request)
        else:
            self._compiling[request.id] = request
            self._compiler.submit(
                lambda: self._inbox.put(Compiled(request.id, self._matcher(request)))
            )

    def _matcher(self, request: Request) -> GrammarMatcher | Progress:
        try:
            if self._matchers is None:
                from vlm.runtime.matchers import Matchers

                family = family_of(self._checkpoint)
                tokenizer = family.open_tokenizer(self._checkpoint)
                eos_ids = family.eos_ids(self._checkpoint, tokenizer)
                self._matchers = Matchers(tokenizer, self._vocab_size, eos_ids)
            return self._matchers.start(request.sampling.grammar, request.sampling.thinking_budget)
        except InvalidInput as error:
            return Progress(request.id, [], error=str(error), callers_fault=True)
        except Exception:
            log.exception("a grammar failed")
            return Progress(request.id, [], error="the grammar failed; the log has the details")

    def _with_data(self, submit: Submit) -> Request:
        prompt, held = submit.request.prompt, self._held
        held.update({item.digest: item.data for item in prompt.items if item.data is not None})
        items = tuple(replace(item, data=held[item.digest]) for item in prompt.items)
        for digest in submit.drop:
            del held[digest]
        return replace(submit.request, prompt=replace(prompt, items=items))
