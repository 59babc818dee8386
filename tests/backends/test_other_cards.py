"""Every kernel compiles for cards that are not here, with tiles that fit their shared memory."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton", reason="Triton has no build for this platform")

ROOT = Path(__file__).parents[2]
# The most for one block, from the table of compute capabilities in CUDA's programming guide.
SHARED_MEMORY = {80: 163 << 10, 86: 99 << 10, 89: 99 << 10, 90: 227 << 10, 120: 99 << 10}


def test_every_kernel_fits():
    cards = os.environ.get("VLM_TEST_CARDS", "80 86 89 120").split()
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.support.compile_kernels", *cards]
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    compiled = [json.loads(line) for line in done.stdout.splitlines()]
    assert [x for x in compiled if x[2] > SHARED_MEMORY[x[0]]] == []
    assert max(size for _, _, size in compiled) > 48 << 10

    launched = {
        f"{path.stem}.{name}"
        for path in (ROOT / "vlm/backends/cuda/kernels").glob("*.py")
        for name in re.findall(
            r"(?:^ +|\(|= )(_[a-z_]+)(?:\[\(|, \()", path.read_text(), re.MULTILINE
        )
    }
    assert {"paged._attend", "norms._norm", "softmax._merge"} < launched
    for card in map(int, cards):
        missed = launched - {name for each, name, _ in compiled if each == card}
        missed -= {"gated._gated"} if card != 90 else set()
        assert not missed - ({"fp8._norm", "fp8._quantize", "fp8._matvec"} if card < 89 else set())
