"""Models for tests, with one rank or several. Each is forked from a process that has torch."""

import multiprocessing
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from threading import Event, Lock
from unittest.mock import patch

import psutil
import pytest
import torch
from msgspec.structs import replace

from tests.support.server import eventually
from vlm import VLM
from vlm.config import Tuning, engine_config

_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(["vlm.runtime.worker", "tests.support.ranks"])
GREEDY = {"max_tokens": 8, "temperature": 0, "ignore_eos": True, "logprobs": True}


def _be_a_rank(connection, first):
    from vlm.runtime.__main__ import main

    if first:
        first()
    sys.argv = ["", str(connection.detach()), "30"]
    main()


class Forked:
    """As much of a Popen as the front uses."""

    def __init__(self, connection, first):
        self._process = _FORKS.Process(target=_be_a_rank, args=(connection, first), daemon=True)
        self._process.start()
        self.pid, self.kill, self._waiting = self._process.pid, self._process.kill, Lock()

    def wait(self, timeout=20):
        with self._waiting:  # two threads would each read a part of the exit status
            self._process.join(timeout)
        if self._process.exitcode is None:
            raise subprocess.TimeoutExpired("a rank", timeout)
        return self._process.exitcode


def forking(first=None):
    """Within this, each rank is a fork, which calls `first` before anything else."""

    def spawn(_):
        ours, theirs = socket.socketpair()
        with theirs:
            return Forked(theirs, first), ours

    return patch("vlm.engine.transport.processes.spawn", spawn)


def decodes_are_padded():
    """For `first`: makes a rank take the path of CUDA graphs, with their sizes and buffers."""
    from vlm.backends import Backend
    from vlm.backends.mesh import Mesh

    Backend.graph_sizes, Mesh.capturable = lambda *_: [1, 3], True


def meeting_hangs():
    """For `first`: makes a rank wait for the others for ever, as behind a firewall."""
    torch.distributed.new_group = lambda *_: Event().wait()


def tall_pictures_do_not_fit():
    """For `first`: makes a rank's encoders run out of memory on them."""
    from vlm.encoders.encoder import Encoder

    encode = Encoder.__call__

    def fail_or_encode(encoder, items):
        if any(item.size[1] > 2 * item.size[0] for item in items):
            raise torch.OutOfMemoryError
        return encode(encoder, items)

    Encoder.__call__ = fail_or_encode


def tuned(**tuning):
    """Within this, a VLM gets these sizes."""

    def config(*arguments):
        return replace(engine_config(*arguments), tuning=Tuning(**tuning))

    return patch("vlm.facade.engine_config", config)


def start(folder, tuning=(), first=None, **options):
    """A model in float32 on the CPU."""
    with forking(first), tuned(**dict(tuning)):
        return VLM(folder, device="cpu", dtype="float32", **options)


def link_of(model):
    return model._model._engine.loaded.link


def processes_of(model):
    return [psutil.Process(link._process.pid) for link in link_of(model).links]


def answers(rig, requests, **more):
    """What one rank gives each of the (messages, options) alone: its tokens and their logprobs."""
    results = [rig.run(rig.prepare(asked, **GREEDY | more | own))[0] for asked, own in requests]
    return [(x.tokens, x.logits.log_softmax(-1)[range(len(x.tokens)), x.tokens]) for x in results]


def assert_answers(model, requests, expected, **more):
    """Sends all at once. Returns the replies."""
    with ThreadPoolExecutor(len(requests)) as threads:
        replies = list(threads.map(lambda x: model.chat(x[0], **GREEDY | more | x[1]), requests))
    for reply, (tokens, logprobs) in zip(replies, expected, strict=True):
        assert all(each.token_ids == tokens for each in (reply, *reply.alternatives))
        assert [x.logprob for x in reply.logprobs] == pytest.approx(logprobs.tolist(), abs=1e-3)
    return replies


def assert_same(model, rig, requests, **more):
    return assert_answers(model, requests, answers(rig, requests, **more), **more)


def assert_gone(processes):
    def gone(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    assert eventually(lambda: all(map(gone, processes)), 20)
