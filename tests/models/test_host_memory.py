import sys

import psutil
import pytest

from tests.support.checkpoints import write_qwen2_5_vl
from tests.support.drafts import write_eagle
from tests.support.pictures import user
from tests.support.rig import Rig


@pytest.mark.skipif(sys.platform == "darwin", reason="psutil lists no maps there")
def test_no_weights_file_stays_mapped(tmp_path):
    """Another dtype makes every tensor a copy, as a GPU does."""
    folder = write_qwen2_5_vl(tmp_path / "model", num_hidden_layers=5)
    head = write_eagle(tmp_path / "head", 96, speculators=True)  # it has its own embeddings
    rig = Rig(folder, dtype="bfloat16", draft=head)
    assert not [x.path for x in psutil.Process().memory_maps() if str(tmp_path) in x.path]
    assert len(rig.run(rig.prepare([user("Hi")]))[0].tokens) == 8
