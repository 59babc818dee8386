"""GPT-OSS beyond `test_backbones.py`: MXFP4, shards, adapters and the published files."""

import pytest
import torch
from transformers import AutoModelForCausalLM
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from tests.models.test_adapters import EXPERTS, check, rig_of
from tests.models.test_backbones import changed, expected, logits_of
from tests.support.adapters import Tuned, tune
from tests.support.backbones import rewrite, write_backbone
from tests.support.published import listed_tensors
from tests.support.rig import Rig
from tests.support.rounding import check_rounding_on_gpu
from vlm import LoadError
from vlm.backends import Backend
from vlm.backends.group import Group
from vlm.backends.mesh import Mesh
from vlm.backends.types import Quantized
from vlm.checkpoint import Checkpoint
from vlm.config import EngineConfig
from vlm.models.loading.loader import build, outline
from vlm.models.loading.sources import StoredTensors
from vlm.runtime.examiner import predict
from vlm.wire import Load

MXFP4 = {"quantization_config": {"quant_method": "mxfp4"}}


def write_pair(root, **fields):
    """A checkpoint in MXFP4, and a plain one with the weights that transformers unpacks from it."""
    plain, packed = write_backbone(root / "plain", "gpt_oss", num_hidden_layers=2, **fields), {}

    def draw(tensors):
        for name in [x for x in tensors if x.endswith(("gate_up_proj", "down_proj"))]:
            count, inputs, outputs = tensors[name].shape
            blocks = torch.randint(256, (count, outputs, inputs // 32, 16), dtype=torch.uint8)
            scales = torch.randint(121, 124, blocks.shape[:-1], dtype=torch.uint8)
            tensors[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
            packed.update({f"{name}_blocks": blocks, f"{name}_scales": scales})

    def pack(tensors):
        for name in packed:
            tensors.pop(name.rpartition("_")[0], None)
        tensors.update(packed)

    rewrite(plain, draw)
    return plain, rewrite(changed(plain, root / "packed", **MXFP4), pack)


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    return write_pair(tmp_path_factory.mktemp("gpt-oss"))


def layer_of(folder, group):
    backend = Backend(torch.device("cpu"), torch.float32)
    backend.mesh = Mesh(tensor=group)
    return build(Checkpoint(folder), StoredTensors(Checkpoint(folder)), backend).decoder.layers[0]


def test_mxfp4_stays_packed_and_gives_transformers_logits(pair):
    experts = layer_of(pair[1], Group()).mlp.experts
    assert isinstance(experts.gate_up, Quantized) and isinstance(experts.down, Quantized)
    assert (logits_of(pair[1]) - expected(pair[0])[2]).abs().max() < 1e-3


def test_the_sinks_show(pair, tmp_path):
    def swap(tensors):
        tensors |= {name: x.flip(0) for name, x in tensors.items() if name.endswith("sinks")}

    swapped = rewrite(changed(pair[0], tmp_path), swap)
    assert (logits_of(swapped)[0] - logits_of(pair[0])[0]).abs().max() > 0.01


@pytest.mark.parametrize("packed", [False, True])
def test_the_ranks_experts_add_up_and_each_has_its_heads_sinks(tmp_path, packed):
    folder, x = write_pair(tmp_path, intermediate_size=64)[packed], torch.randn(5, 96)
    whole, *parts = (layer_of(folder, group) for group in (Group(), Group(0, 2), Group(1, 2)))
    assert isinstance(parts[1].mlp.experts.down, Quantized) == packed
    torch.testing.assert_close(sum(part.mlp(x, None) for part in parts), whole.mlp(x, None))
    assert torch.equal(torch.cat([part.mixer._sinks[0] for part in parts]), whole.mixer._sinks[0])


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_an_adapter_of_attention_and_experts_on_packed_weights(pair, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(pair[0], dtype=torch.float32)
    adapter = tune(tmp_path / "a", model, target_modules="all-linear", target_parameters=EXPERTS)
    tuned = [Tuned(None, model), adapter]
    check(rig_of(pair[1], tuned), tuned)


@pytest.mark.parametrize("fields", [{"swiglu_alpha": 1.0}, {"swiglu_limit": None}], ids=str)
def test_another_gate_is_refused(pair, tmp_path, fields):
    with pytest.raises(LoadError, match=next(iter(fields))):
        Rig(changed(pair[0], tmp_path, **fields))


def test_the_published_config_takes_exactly_the_published_tensors(shared):
    folder = shared / "checkpoints/gpt-oss-20b"
    model, size = outline(Checkpoint(folder), listed_tensors(folder))
    attention = [layer.mixer for layer in model.decoder.config.layers]
    assert [each.shape.window for each in attention] == [128, 0] * 12
    assert attention[0].rope.gain == pytest.approx(1.3466, abs=1e-4)
    # The doctor has only the config, and must know that nothing but the experts is packed.
    fit = predict(EngineConfig(), Load(str(folder), []), 24 << 30)
    assert fit.weights_bytes == 2 * size and round(size / 5e7) == 144
    assert (fit.window, fit.why_not) == (128, None)


@pytest.mark.gpu
def test_mxfp4_on_the_gpu_in_graphs(tmp_path, monkeypatch):
    folder = write_pair(tmp_path, head_dim=64, num_attention_heads=16)[1]
    texts = ["The quick brown fox? " * 20, *"abcdefg"]
    check_rounding_on_gpu(folder, texts, monkeypatch, max_running=8, kv_tokens=2048)
