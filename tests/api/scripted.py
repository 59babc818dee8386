"""The real front and HTTP server, before a worker that writes what a test tells it to."""

import re
import socket
from contextlib import contextmanager
from threading import Thread

import httpx

from tests.support.server import eventually, strict_client
from vlm.checkpoint import Checkpoint
from vlm.config import EngineConfig
from vlm.engine.engine import Engine, Loaded
from vlm.engine.frontend import Frontend
from vlm.processors.media.policy import MediaPolicy
from vlm.runtime.matchers import Matchers
from vlm.step import Gauges, Logprobs, Progress
from vlm.wire import Ready
from vlm_api.app import create_app
from vlm_api.server.http import Server
from vlm_api.server.queue import Queue
from vlm_api.storage.storage import Storage


class Scripted:
    """Stands in for the link. A script that breaks the request's grammar is a 400."""

    failure, silence, open_requests, gauges = None, 0.0, 0, Gauges()

    def __init__(self, frontend):
        self.script, self.prompt = "", None  # the next reply, and the last request as text
        self.request = None  # the last one
        self.stalls_at = None  # a prompt with this text is never answered
        self.fails_at = None  # one with this text meets an error of the worker's
        self.controls = []  # the control tokens of that prompt
        self._tokenizer, self._end = frontend.tokenizer, min(frontend.eos_ids)
        self._matchers = Matchers(self._tokenizer, self._tokenizer.size, frontend.eos_ids)

    def holds(self, digest):
        return False

    def abort(self, request_id):
        pass

    def submit(self, request, mailbox):
        self.request = request
        tokenizer, ids = self._tokenizer, request.prompt.token_ids.tolist()
        self.prompt = b"".join(map(tokenizer.token_bytes, ids)).decode()
        if self.fails_at and self.fails_at in self.prompt:
            mailbox.put(Progress(request.id, [], error="the device ran out of memory"))
            return True
        if self.stalls_at and self.stalls_at in self.prompt:
            return True
        names = {i: name for name, i in tokenizer.controls.items()}
        self.controls = [names[i] for i in ids if i in names]
        pieces = re.split(f"({'|'.join(map(re.escape, tokenizer.controls))})", self.script)
        tokens = [*tokenizer.encode_prompt(pieces), self._end][: request.sampling.max_tokens]
        matcher = request.sampling.grammar and self._matchers.start(request.sampling.grammar)

        def step(i):
            stops = tokens[i] in {self._end, *request.sampling.stop_ids}
            reason = "stop" if stops else None if i < len(tokens) - 1 else "length"
            # Not by the mask, which allows only one spelling of the text that a grammar forces.
            ends_early = (
                matcher and reason == "stop" and not matcher._grammar.matcher.is_accepting()
            )
            runs_on = matcher and reason != "stop" and matcher._grammar.matcher.is_stopped()
            if ends_early or runs_on or (matcher and matcher.advance([tokens[i]])):
                error = "the script breaks the grammar"
                return mailbox.put(Progress(request.id, [], error=error, callers_fault=True))
            rivals = request.sampling.logprobs
            scores = None if rivals is None else [Logprobs(-1.0, [(tokens[i], -1.0)] * rivals)]
            mailbox.put(Progress(request.id, [tokens[i]], finish_reason=reason, logprobs=scores))
            return reason or mailbox.loop.call_soon(mailbox.loop.call_soon, step, i + 1)

        step(0)
        return True


@contextmanager
def scripted_server(folder, adapters=(), generates=True, storage=None, allows_priority=False):
    """Yields the worker, with an OpenAI `client` and a plain `http` client on it."""
    frontend, policy = Frontend(Checkpoint(folder)), MediaPolicy(trusted=False)
    limits = Ready("", 8192, 8, 8192, 8192, frontend.tokenizer.size, generates)
    engine, worker = Engine(EngineConfig(), policy), Scripted(frontend)
    intake = frontend.intake(limits, policy, gpu=True, models=("tiny", *adapters))
    engine._loaded = Loaded(engine.config, frontend.tokenizer, intake, worker, engine.stats)
    storage = storage or Storage(1 << 20)
    app = create_app(engine, Queue(64, 1 << 30, allows_priority), storage=storage, hosts=())
    server = Server(app, drain=0, close_engine=lambda: None)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            eventually(lambda: server.started)
            url = f"http://127.0.0.1:{listener.getsockname()[1]}"
            with strict_client(url) as worker.client, httpx.Client(base_url=url) as worker.http:
                yield worker
        finally:
            server.should_exit = True
            thread.join()
            intake.close()
            storage.close()
