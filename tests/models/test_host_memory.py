import re
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from tests.support.checkpoints import write_qwen2_5_vl
from tests.support.drafts import write_eagle
from tests.support.pictures import user
from tests.support.rig import Rig
from vlm.backends import Backend
from vlm.checkpoint import Checkpoint
from vlm.models.loading import sources

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")


def mapped(folder):
    """The resident bytes of each of this process's mappings of a file in `folder`."""
    pattern = rf"{re.escape(str(folder))}/.*?\nRss: +(\d+) kB"
    sizes = re.findall(pattern, Path("/proc/self/smaps").read_text(), re.DOTALL)
    return [int(size) << 10 for size in sizes]


def test_a_load_keeps_little_of_its_shards_resident(tmp_path, monkeypatch):
    monkeypatch.setattr(sources, "_MOST_MAPPED", 4 << 20)
    tensors = {str(i): torch.full((1 << 18,), float(i)) for i in range(48)}  # 1 MiB each
    save_file(tensors, write_qwen2_5_vl(tmp_path) / "model.safetensors")
    stored = sources.StoredTensors(Checkpoint(tmp_path))
    backend = Backend(torch.device("cpu"), torch.bfloat16)
    for name, tensor in tensors.items():
        assert stored.read(name, tensor.shape, backend, ()).equal(tensor.bfloat16())
        assert 0 < sum(mapped(tmp_path)) < 16 << 20


def test_no_weights_file_stays_mapped(tmp_path):
    """Another dtype makes every tensor a copy, as a GPU does."""
    folder = write_qwen2_5_vl(tmp_path / "model", num_hidden_layers=5)
    head = write_eagle(tmp_path / "head", 96, speculators=True)  # it has its own embeddings
    rig = Rig(folder, dtype="bfloat16", draft=head)
    assert not mapped(tmp_path)
    assert len(rig.run(rig.prepare([user("Hi")]))[0].tokens) == 8
