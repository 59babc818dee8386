"""A real `vlm serve` on a loopback port of its own choosing."""

import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx

from tests.support.pictures import data_url

VLM_COMMAND = [sys.executable, "-m", "vlm_api"]


def strict_client(url, key="unused"):
    """It refuses an answer that does not fit the types made from OpenAI's specification."""
    import openai

    return openai.OpenAI(
        base_url=f"{url}/v1", api_key=key, max_retries=0, _strict_response_validation=True
    )


def eventually(check, seconds=120):
    """Returns what `check` gives once that is true."""
    start = time.monotonic()
    while not (result := check()):
        waited = time.monotonic() - start
        assert waited < seconds, "it never happened"
        time.sleep(min(0.02 + waited / 50, 0.2))  # a check can take time from what it waits for
    return result


class Server:
    def __init__(self, model, *flags, key=None, verify=True):
        self._log = tempfile.NamedTemporaryFile()  # noqa: SIM115
        command = [*VLM_COMMAND, "serve", "--model", str(model), "--port", "0", *flags]
        environment = {k: v for k, v in os.environ.items() if k != "VLM_API_KEY"}
        environment |= {"VLM_API_KEY": key} if key else {}
        self.process = subprocess.Popen(command, stderr=self._log, env=environment)
        self.model, self._key, self._verify = model, key, verify

    @property
    def log(self):
        return Path(self._log.name).read_text()

    def __enter__(self):
        while not (match := re.search(r"serving at (https?://[^\s\"]+)", self.log)):
            assert self.process.poll() is None, self.log
            time.sleep(0.1)
        self.url = match[1]
        headers = {"Authorization": f"Bearer {self._key}"} if self._key else {}
        self.http = httpx.Client(
            base_url=self.url, headers=headers, timeout=120, verify=self._verify
        )
        return self

    def __exit__(self, *_):
        self.http.close()
        self.process.kill()
        self.process.wait()
        self._log.close()

    def client(self):
        return strict_client(self.url, self._key or "unused")

    def metrics(self):
        """By name, with any labels as they are written."""
        lines = self.http.get("/metrics").text.splitlines()
        pairs = (line.rsplit(" ", 1) for line in lines if not line.startswith("#"))
        return {name: float(value) for name, value in pairs}

    def held(self):
        """The gauges that are not 0, of those that are 0 on an idle server."""
        names = "requests_open queue_bytes sequences_running sequences_waiting kv_pages_used"
        metrics = self.metrics()
        return {n: v for n in [*names.split(), "feature_tokens_used"] if (v := metrics[f"vlm_{n}"])}


def picture(image, kind="PNG"):
    """A message part as a client sends it."""
    return {"type": "image_url", "image_url": {"url": data_url(image, kind)}}
