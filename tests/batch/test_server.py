"""Jobs on a running server: ours, and a stand-in for another that misbehaves on cue."""

import base64
import json
import threading
import time
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from subprocess import PIPE

import numpy as np
import pytest

from tests.batch.stand_in import python, stored, write
from tests.processors.media.drawn import coloured_pages, movie
from tests.support.pictures import scene
from tests.support.server import Server, eventually
from vlm import EngineError, InvalidInput, RemoteVLM

SHORT = {"max_tokens": 3, "temperature": 0}
PNG = b"\x89PNG\r\n\x1a\n"


@pytest.fixture(scope="module")
def ours(tiny_qwen):
    flags = "--served-model-name tiny small --device cpu --dtype float32 --no-ui"
    with Server(tiny_qwen, *flags.split(), "--no-store", key="secret") as running:
        yield running


def test_our_server_gives_the_rows_of_an_engine_in_process(ours, qwen):
    write({"v.mp4": movie(range(8)), "bad.jpg": "junk"})
    write({"a.tif": coloured_pages(["red", "blue"], "TIFF")})
    inputs = ["v.mp4", "bad.jpg", "a.tif", scene(56, 56)]
    remote = RemoteVLM(ours.url, api_key="secret")
    job = {"ask": {"more": "Why?"}, "every": 4, "per_page": True, **SHORT}
    assert list(remote.caption(inputs, "?", **job)) == list(qwen.caption(inputs, "?", **job))
    there, here = (next(m.caption(inputs[3], choices="a,b", embed=True)) for m in (remote, qwen))
    assert there.columns["probabilities"] == pytest.approx(here.columns["probabilities"], rel=1e-3)
    assert np.allclose(there.columns["embedding"], here.columns["embedding"], atol=1e-5)

    with pytest.raises(EngineError, match=r"401.*--api-key"):
        list(RemoteVLM(ours.url, api_key="wrong").caption(inputs))
    with pytest.raises(InvalidInput, match=r"no model 'big'.*has: tiny, small"):
        list(RemoteVLM(ours.url, "big", api_key="secret").caption(inputs))
    with pytest.raises(InvalidInput, match="needs logprobs"):
        list(remote.caption(inputs, top_logprobs=2))


def test_the_command_is_killed_and_resumes(ours):
    def lines():
        return Path("o.csv").exists() and Path("o.csv").read_bytes().count(b"\n")

    pages = [(i * 6, 0, 0) for i in range(40)]
    write({"a.tif": coloured_pages(pages, "TIFF"), "m.csv": "path,pages\na.tif,1-30\na.tif,35-"})
    schema = {"properties": {"ok": {"type": "boolean"}}, "required": ["ok"], "type": "object"}
    schema["additionalProperties"] = False
    flags = ["m.csv", "-o", "o.csv", "--url", ours.url, "--api-key", "secret", "--concurrency", 2]
    flags += ["-p", "Dropped", "-p", "Page {page}?", "--ask", "b=Is a=b?", "--per-page", "--embed"]
    flags += ["--option-columns", "pages", "--schema", json.dumps(schema), "--expand"]
    with python("-m", "vlm_api", "caption", *flags, "--temperature", 0) as command:
        eventually(lambda: lines() > 2 or command.poll() is not None)
        command.kill()
    assert 2 < lines() < 37
    command = python("-m", "vlm_api", "caption", *flags, "--temperature", 0, stderr=PIPE)
    assert "--ask NAME=PROMPT" in command.communicate()[1] and command.returncode == 0
    rows = stored("o.csv")
    assert [int(row["page"]) for row in rows] == [*range(1, 31), *range(35, 41)]
    assert list(rows[0])[6:] == ["pages", "page", "ok", "b", "b_ok", "embedding"]
    assert all(json.loads(row["b"]) == {"ok": json.loads(row["b_ok"])} for row in rows)


class Other(ThreadingHTTPServer):
    """Answers with what follows a picture's signature. `cue` may return another response."""

    request_queue_size = 64
    cards = ({"id": "theirs"},)

    def __init__(self, port=0, cue=lambda word: None):
        super().__init__(("127.0.0.1", port), Handler)
        self.cue, self.seen, self.url = cue, [], f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.respond(200, {"data": self.server.cards})

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        part = body["messages"][-1]["content"][0]
        picture = base64.b64decode(part.get("image_url", {"url": ","})["url"].partition(",")[2])
        word = picture.removeprefix(PNG).decode("latin-1")
        self.server.seen.append((time.monotonic(), word, body))
        answer = {"choices": [{"message": {"content": word}, "finish_reason": "stop"}]}
        self.respond(*(word and self.server.cue(word)) or (200, answer))

    def respond(self, status, body=None, headers=()):
        if status:  # else it hangs up
            self.send_response(status)
            for header in headers:
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass


def pictures(count):
    return [PNG + b"%d" % i for i in range(count)]


def test_a_model_must_be_named_only_if_the_names_are_of_several():
    with Other() as server:
        server.cards = [{"id": name, "root": "acme/model"} for name in "ab"]
        list(RemoteVLM(server.url).caption(pictures(1)))
        assert server.seen[-1][2]["model"] == "a"
        for roots in (["acme/model", "acme/other"], [None, None]):
            server.cards = [{"id": x, "root": root} for x, root in zip("ab", roots, strict=True)]
            with pytest.raises(InvalidInput, match="say which model with --model"):
                list(RemoteVLM(server.url).caption(pictures(1)))


def test_it_keeps_as_many_requests_open_as_it_is_told():
    all_open = threading.Barrier(12, timeout=60)
    with Other(cue=lambda word: all_open.wait() and None) as server:
        rows = list(RemoteVLM(server.url, concurrency=12).caption(pictures(36)))
    assert [row.text for row in rows] == list(map(str, range(36)))


def test_it_waits_as_long_as_a_busy_server_asks():
    refusals = iter([(429, {}, [("Retry-After", "1")])])
    with Other(cue=lambda word: next(refusals, None)) as server:
        rows = list(RemoteVLM(server.url, concurrency=1).caption(pictures(2)))
    _, refused, again, _ = server.seen
    assert [row.text for row in rows] == ["0", "1"] and again[0] - refused[0] >= 1


def test_it_outlasts_a_restart():
    with ExitStack() as running:
        server = running.enter_context(Other())
        rows = RemoteVLM(server.url, concurrency=2).caption(pictures(200), output="o.jsonl")
        next(rows)
        running.close()
        assert len(server.seen) < 200
        restart = threading.Timer(1, lambda: running.enter_context(Other(server.server_port)))
        restart.start()
        list(rows)
    assert [row["text"] for row in stored("o.jsonl")] == list(map(str, range(200)))


def test_a_request_that_always_fails_is_an_error_row_but_a_dead_server_stops_the_job(monkeypatch):
    cues = {"1": (400, {"error": {"message": "too dark"}}), "2": (500, "oops")}
    with Other(cue=cues.get) as server:
        rows = list(RemoteVLM(server.url).caption(pictures(4)))
    assert [row.text for row in rows] == ["0", None, None, "3"]
    assert rows[1].error == "too dark" and "500" in rows[2].error

    monkeypatch.setattr("vlm.batch.outage.PATIENCE", 1)
    with Other(cue=lambda word: (None,)) as server, pytest.raises(EngineError, match="gave up"):
        list(RemoteVLM(server.url).caption(pictures(4), output="o.jsonl"))
    assert stored("o.jsonl") == []
    with pytest.raises(EngineError, match="cannot reach"):
        list(RemoteVLM(server.url).caption(pictures(1)))


def test_another_server_gets_pages_as_pictures_and_no_option_that_it_would_ignore():
    write({"a.pdf": coloured_pages(["red", "green", "blue"], "PDF")})
    with Other() as server:
        list(
            RemoteVLM(server.url.removeprefix("http://") + "/v1/").caption(
                "a.pdf", pages="2-", detail="low"
            )
        )
        body = server.seen[-1][2]
        assert body.keys() == {"model", "messages", "max_tokens"} and body["model"] == "theirs"
        *parts, _ = body["messages"][0]["content"]
        assert [part["image_url"]["detail"] for part in parts] == ["low", "low"]
        with pytest.raises(EngineError, match="fps needs a vlm server"):
            list(RemoteVLM(server.url).caption("a.pdf", fps=2))
