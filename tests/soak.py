"""Wears a server down: `python -m tests.soak [--requests 5000]`. It exits 1 on any fault.

Every request has a picture of its own. A tenth are malformed, and a tenth are abandoned mid-stream.
"""

import argparse
import json
import math
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

from tests.support.pictures import scene, user
from tests.support.server import Server, eventually, picture

CLIENTS, TOKENS, ROUTE = 16, 8, "/v1/chat/completions"
MEDIA_CACHE = 512 << 20
FORMS = [{"ignore_eos": True}] * 6 + [{"structured_outputs": {"regex": "[a-z ]{200}"}}]


def malformed(body, number):
    url = body["messages"][0]["content"][0]["image_url"]["url"]
    cut = {"type": "image_url", "image_url": {"url": url[: len(url) // 8 * 4 - 1]}}
    faults = [
        json.dumps(body)[:-9],
        json.dumps(body | {"messages": [user(cut)]}),  # its header is whole, and its pixels are not
        json.dumps(body | {"temperature": -1}),
        json.dumps(body | {"messages": [*body["messages"], user("word " * 5000)]}),
        json.dumps(body | {"structured_outputs": {"regex": "("}}),
    ]
    return faults[number % len(faults)]


def send(http, number, side):
    """What became of one request."""
    part = picture(scene(90, 90, seed=number).resize((side, side), 0), "JPEG")
    body = {"messages": [user(part, f"Picture {number}?")], "max_pixels": 112 * 112}
    if number % 10 == 3:
        status = http.post(ROUTE, content=malformed(body, number // 10)).status_code
        return "refused" if status == 400 else f"malformed, but {status}"
    if number % 10 == 7:
        with http.stream("POST", ROUTE, json=body | {"stream": True, "ignore_eos": True}) as answer:
            return "abandoned" if '"delta"' in next(answer.iter_lines()) else "no first token"
    body |= {"max_tokens": TOKENS, "stream": number % 2 == 0, **FORMS[number % len(FORMS)]}
    answer = http.post(ROUTE, json=body | {"stream_options": {"include_usage": True}})
    return "answered" if f'"completion_tokens":{TOKENS},' in answer.text else answer.text[-200:]


def soak(model, requests):
    """Prints what it measured, and returns the faults."""
    # Large enough to fill the worker's cache of pictures in the first half: that is no leak.
    side = math.isqrt(int(1.3 * MEDIA_CACHE / (0.45 * requests) / 3))
    outcomes, resident = Counter(), []
    with Server(model, "--device", "cpu", "--no-ui") as server, ThreadPoolExecutor(CLIENTS) as pool:
        front = psutil.Process(server.process.pid)
        for half in (range(requests // 2), range(requests // 2, requests)):
            outcomes.update(pool.map(lambda number: send(server.http, number, side), half))
            eventually(lambda: not server.held(), 30)
            resident.append([each.memory_info().rss for each in (front, *front.children())])
        metrics, log = server.metrics(), server.log

    growth = sum(resident[1]) / sum(resident[0]) - 1
    print(f"{dict(outcomes)}; every pool is empty; memory grew {growth:+.1%} over the second half")
    for name, before, after in zip(("front", "worker"), *resident, strict=True):
        print(f"{name}: {before / 1e6:.0f} MB, then {after / 1e6:.0f} MB")
    faults = [each for each in outcomes if each not in ("answered", "refused", "abandoned")]
    faults += ["memory grew by 5% or more"] * (growth >= 0.05)
    faults += ["the worker died"] * bool(metrics["vlm_worker_restarts_total"])
    return faults + ["the log has a failure"] * (" failed" in log or "Traceback" in log)


def main():
    from tests.support.checkpoints import write_qwen2_5_vl

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=5000, help="300 or more")
    requests = parser.parse_args().requests
    with tempfile.TemporaryDirectory() as folder:
        return "\n".join(soak(write_qwen2_5_vl(Path(folder)), requests)) or 0


if __name__ == "__main__":
    sys.exit(main())
