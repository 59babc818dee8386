"""A real `vlm serve` on a loopback port of its own choosing."""

import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

VLM_COMMAND = [sys.executable, "-m", "vlm_api"]


class Server:
    def __init__(self, model, *flags):
        self._log = tempfile.NamedTemporaryFile()  # noqa: SIM115
        command = [*VLM_COMMAND, "serve", "--model", str(model), "--port", "0", *flags]
        self.process = subprocess.Popen(command, stderr=self._log)

    @property
    def log(self):
        return Path(self._log.name).read_text()

    def __enter__(self):
        while not (match := re.search(r"serving at (http://\S+)", self.log)):
            assert self.process.poll() is None, self.log
            time.sleep(0.1)
        self.url = match[1]
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        self._log.close()
