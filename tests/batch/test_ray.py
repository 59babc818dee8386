"""Both Ray paths, each on a local Ray with two engines, which the command itself starts."""

import ipaddress
import json
import re
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from subprocess import PIPE

import httpx
import numpy as np
import psutil
import pytest

from tests.batch.stand_in import python, stored, write
from tests.engine.adapted import write_adapter
from tests.processors.media.drawn import coloured_pages
from tests.support.pictures import data_url, scene, user
from vlm import CaptionStage
from vlm_api.server.affinity import affinity

pytest.importorskip("ray", reason="Ray has no wheel for this Python")

SHORT = {"max_tokens": 6, "temperature": 0}


@contextmanager
def on_ray(model, *arguments):
    flags = ["--model", model, "--device", "cpu", "--dtype", "float32", "--replicas", 2]
    with Path("log").open("w") as log:
        command = python("-m", "vlm_api", *arguments, *flags, stdout=PIPE, stderr=log)
    try:
        yield command
    finally:
        command.terminate()
        command.communicate()
        print(Path("log").read_text())


def picture(seed):
    return {"type": "image_url", "image_url": {"url": data_url(scene(140, 140, seed))}}


def until(command, condition):
    while not (found := condition()):
        assert command.poll() is None
        time.sleep(0.02)
    return found


def family(command, part=""):
    """The command's descendants with `part` in their command line."""
    found = []
    for child in psutil.Process(command.pid).children(recursive=True):
        with suppress(psutil.Error):
            found += [child] * (part in " ".join(child.cmdline()))
    return found


def assert_stays_on_this_machine(command):
    assert not family(command, "dashboard/dashboard.py")  # it asks the clouds' metadata addresses
    assert family(command, "raylet/raylet")[0].environ()["RAY_USAGE_STATS_ENABLED"] == "0"
    pids = {process.pid for process in family(command)} | {command.pid}
    sockets = [each for each in psutil.net_connections("tcp") if each.pid in pids]
    hosts = {end.ip.removeprefix("::ffff:") for s in sockets for end in (s.laddr, s.raddr) if end}
    assert hosts and all(ipaddress.ip_address(host).is_loopback for host in hosts)


def assert_gone(processes):
    alive = psutil.wait_procs(processes, timeout=15)[1]
    assert [process for process in alive if process.status() != psutil.STATUS_ZOMBIE] == []


def test_a_job_on_ray_resumes_and_outlives_an_actor_and_a_worker(qwen, tiny_qwen):
    write(
        {
            "p/007.png": "junk",
            "m.csv": "path,n\n" + "".join(f"p/{i:03}.png,{i}\n" for i in range(120)),
        }
    )
    for i in set(range(120)) - {7}:
        scene(56, 56, i).save(f"p/{i:03}.png")
    job = {"ask": {"more": "Why?"}, "per_page": True, **SHORT}
    list(qwen.caption("m.csv", "{n}?", output="here.jsonl", **job))
    list(qwen.caption("m.csv", "{n}?", output="ray.jsonl", limit=5, **job))
    flags = ["-p", "{n}?", "--max-tokens", 6, "--temperature", 0, "--max-running", 1]
    flags += ["--ask", "more=Why?", "--per-page"]
    with on_ray(tiny_qwen, "caption", "--ray", "m.csv", "-o", "ray.jsonl", *flags) as command:
        until(command, lambda: Path("ray.jsonl").read_bytes().count(b"\n") > 20)
        one, other = until(command, lambda: len(two := family(command, "vlm.runtime")) == 2 and two)
        processes = family(command)
        one.parent().kill()
        other.kill()
        assert Path("ray.jsonl").read_bytes().count(b"\n") < 120
        assert_stays_on_this_machine(command)
        assert command.wait() == 3 and command.stdout.read() == ""
    assert Path("ray.jsonl").read_bytes() == Path("here.jsonl").read_bytes()
    assert len(stored("ray.jsonl")) == 120
    assert_gone(processes)


def test_replicas_keep_conversations_together_and_outlive_a_death(qwen, tiny_qwen):
    firsts = [user(picture(i), "What?") for i in range(24)]
    flags = ["--port", 0, "--no-ui", "--api-key", "k", "--served-model-name", "tiny"]
    flags += ["--lora", f"a={write_adapter('adapter', tiny_qwen)}", "--data-dir", "data"]
    with on_ray(tiny_qwen, "serve", *flags) as command, ThreadPoolExecutor(24) as pool:
        url = until(command, lambda: re.search(r"serving at (\S+)", Path("log").read_text()))[1]
        client = httpx.Client(base_url=url, headers={"Authorization": "Bearer k"}, timeout=300)

        def post(*messages, **more):
            return client.post("/v1/chat/completions", json={"messages": messages} | SHORT | more)

        def text(response):
            return response.raise_for_status().json()["choices"][0]["message"]["content"]

        assert httpx.get(f"{url}/v1/models").status_code == 401
        assert [card["id"] for card in client.get("/v1/models").json()["data"]] == ["tiny", "a"]
        assert client.get("/v1/models/a").json()["parent"] == "tiny"
        assert post(firsts[0], model="b").status_code == 404
        assert client.get("/health").json() == {"status": "ok", "replicas": 2}
        assert post(temperature=-1).status_code == 400
        assert_stays_on_this_machine(command)

        answers = list(pool.map(post, firsts[:16])) + list(pool.map(post, firsts[16:]))
        wanted = [qwen.chat([first], **SHORT).text for first in firsts]
        assert list(map(text, answers)) == wanted
        assert len({answer.headers["x-replica"] for answer in answers}) == 2
        for first, answer in zip(firsts, answers, strict=True):
            again = post(first, {"role": "assistant", "content": "A"}, user("And?"))
            assert again.headers["x-replica"] == answer.headers["x-replica"]
            assert again.json()["usage"]["prompt_tokens_details"]["cached_tokens"] >= 25

        adapted = post(firsts[0], model="a")
        assert adapted.json()["model"] == "a" and text(adapted) != wanted[0]
        assert adapted.json()["usage"]["prompt_tokens_details"]["cached_tokens"] == 0

        *events, done = re.findall("data: (.*)", post(firsts[0], stream=True).text)
        pieces = [json.loads(event)["choices"][0]["delta"].get("content") for event in events]
        assert ("".join(filter(None, pieces)), done) == (wanted[0], "[DONE]")

        # What is stored is the front's, whichever replica answers.
        brief = {"max_output_tokens": 2, "stream": True}
        id = re.search(
            r"resp_\w+", client.post("/v1/responses", json={"input": firsts[:1]} | brief).text
        )[0]
        body = {"input": "And?", "previous_response_id": id, "max_output_tokens": 2}
        line = json.dumps({"custom_id": "a", "url": "/v1/responses", "body": body}).encode()
        file = client.post("/v1/files", files={"file": line}, data={"purpose": "batch"}).json()
        batch = {"input_file_id": file["id"], "endpoint": "/v1/responses"}
        id = client.post("/v1/batches", json=batch).json()["id"]
        id = until(command, lambda: client.get(f"/v1/batches/{id}").json()["output_file_id"])
        assert len(client.get(f"/v1/files/{id}/content").json()["response"]["body"]["media"]) == 1

        def gauge(name):
            series = re.findall(rf'{name}{{replica="\w+"}} (\S+)', client.get("/metrics").text)
            return list(map(float, series))

        workers = family(command, "vlm.runtime")
        for worker in workers:
            worker.suspend()  # so that the requests below stay open
        answers = [pool.submit(post, first) for first in firsts]
        until(command, lambda: sum(gauge("vlm_requests_open")) == 24)  # over Ray's default of 5
        workers[0].parent().kill()
        workers[0].kill()
        workers[1].resume()
        assert [text(answer.result()) for answer in answers] == wanted
        processes = family(command)
        command.terminate()
        assert command.wait() == 0 and " 499 " not in Path("log").read_text()
    assert_gone(processes)


def test_the_stage_adds_columns_to_a_batch(qwen, tiny_qwen, monkeypatch):
    engine = qwen._model._engine  # which saves starting a worker
    monkeypatch.setattr("vlm.batch.runners.stage.Engine", lambda *_: engine)
    stage = CaptionStage(tiny_qwen, "{text}?", device="cpu", dtype="float32", **SHORT)
    pictures = np.stack([scene(56, 56, i) for i in range(2)])
    batch = stage({"id": np.arange(2), "image": pictures, "text": np.array(["a", "b"])})
    wanted = [
        qwen.ask(f"{q}?", image, **SHORT).text for q, image in zip("ab", pictures, strict=True)
    ]
    assert (list(batch["text"]), list(batch["error"])) == (wanted, ["", ""])
    assert (list(batch["id"]), list(batch["input_text"])) == ([0, 1], ["a", "b"])
    assert "No such file" in stage({"path": np.array(["gone.jpg"]), "text": ["a"]})["error"][0]

    write({"a.pdf": coloured_pages(["red", "blue", "green"], "PDF")})
    stage = CaptionStage(tiny_qwen, choices="x,y", per_page=True, option_columns="pages")
    batch = stage({"path": np.array(["a.pdf", "a.pdf"]), "pages": np.array(["2-", "1"], object)})
    assert (list(batch["pages"]), list(batch["page"])) == (["2-", "2-", "1"], [2, 3, 1])
    assert [max(each, key=each.get) for each in batch["probabilities"]] == list(batch["text"])


def test_affinity_goes_by_the_first_media_and_not_the_text_before_it():
    def key(*messages):
        return affinity(
            json.dumps({"messages": [{"role": "system", "content": "S"}, *messages]}).encode()
        )

    cat, dog = picture(0), picture(1)
    assert key(user("Look", cat)) == key(user(cat, "Why?"), user(dog)) != key(user("Look", dog))
    assert key(user("Hi")) == key(user("Hi"), user("More")) != key(user("Ho"))
    assert affinity(b"--multipart") is affinity(b'{"input": "text"}') is key() is None


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--replicas", "0"], "at least 1"),
        (["--ray", "--device", "cuda:1"], "Ray assigns the GPUs"),
    ],
)
def test_mistakes_are_refused_before_ray_starts(flags, cause):
    write(["a.jpg"])
    command = python("-m", "vlm_api", "caption", "a.jpg", *flags, stderr=PIPE)
    assert cause in command.communicate()[1] and command.returncode == 1


def test_what_ray_prints_as_it_ends_stays_off_stdout(monkeypatch, capsys):
    from vlm.batch.runners import cluster
    from vlm.config import EngineConfig

    monkeypatch.setattr("os.environ", {})
    monkeypatch.setattr(cluster, "join", lambda address: None)
    monkeypatch.setattr(cluster, "_placement", lambda *_: None)
    monkeypatch.setattr("ray.shutdown", lambda: print("repeated 7x"))
    with cluster.connected("auto", None, EngineConfig()):
        pass
    assert capsys.readouterr() == ("", "repeated 7x\n")
