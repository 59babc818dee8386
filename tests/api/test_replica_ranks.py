"""Replicas whose model has several ranks: what each Ray actor runs, here without Ray."""

import asyncio
import json
from contextlib import ExitStack
from queue import SimpleQueue
from types import SimpleNamespace

import psutil

from tests.support.pictures import scene, user
from tests.support.ranks import assert_gone, forking
from tests.support.server import picture
from vlm.config import engine_config
from vlm.processors.media.policy import MediaPolicy
from vlm_api.server import replicas
from vlm_api.server.queue import Queue

QUESTION = {"messages": [user(picture(scene(56, 56)), "What?")], "max_tokens": 6, "temperature": 0}


async def ask(replica):
    scope = {"type": "http", "method": "POST", "path": "/v1/chat/completions", "query_string": b""}
    scope["headers"] = [(b"content-type", b"application/json")]
    batches = replica.answer(scope, json.dumps(QUESTION).encode())
    _, *pieces = [message async for batch in batches for message in batch]
    return json.loads(b"".join(x["body"] for x in pieces))["choices"][0]["message"]["content"]


def test_a_lost_rank_ends_its_own_replica_and_no_other(qwen, tiny_qwen, monkeypatch):
    exits = SimpleQueue()
    monkeypatch.setattr(replicas, "os", SimpleNamespace(_exit=exits.put))
    monkeypatch.setattr(replicas, "gc", SimpleNamespace(freeze=lambda: None))
    monkeypatch.setattr(replicas, "_keep_to_loopback", lambda: None)
    config = engine_config(tiny_qwen, {"device": "cpu", "dtype": "float32", "tensor_parallel": 2})
    wanted = qwen.chat(**QUESTION).text

    with forking(), ExitStack() as running:
        one, other = (replicas.Replica(config, MediaPolicy(), Queue(8, 1 << 30), ()) for _ in "ab")
        running.callback(one._engine.close)
        running.callback(other._engine.close)
        assert [asyncio.run(ask(each)) for each in (one, other)] == [wanted, wanted]

        ranks = [psutil.Process(link._process.pid) for link in one._engine.loaded.link.links]
        ranks[1].kill()
        assert exits.get(timeout=60) == 1  # so that Ray Serve starts another
        assert_gone(ranks)
        assert asyncio.run(ask(other)) == wanted and exits.empty()
