"""Several ranks on gloo give one rank's answers, and end together."""

import shutil

import pytest
import torch

from tests.engine.adapted import write_adapter
from tests.processors.media.drawn import movie
from tests.support.backbones import write_backbone
from tests.support.checkpoints import write_qwen2_5_vl
from tests.support.drafts import add_nextn, narrow, write_eagle
from tests.support.families import WRITERS
from tests.support.pictures import scene, user
from tests.support.quantized import quantize
from tests.support.ranks import assert_gone, assert_same, processes_of
from tests.support.ranks import start as start_ranks
from tests.support.rig import Rig
from vlm import VLM, EngineError, LoadError
from vlm.backends import Backend
from vlm.backends.group import Group
from vlm.backends.mesh import Mesh
from vlm.backends.reference.quantized import dequantize
from vlm.checkpoint import Checkpoint
from vlm.models.loading.loader import audit, build
from vlm.models.loading.sources import StoredTensors

FILM = movie([i / 2 for i in range(8)], "matroska", "ffv1", draw=lambda n: scene(112, 84, n))
TEXTS = [
    ([user("The quick brown fox")], {"repetition_penalty": 1.3}),
    ([user("Go")], {"structured_outputs": {"regex": "[a-z]{30}"}, "ignore_eos": False}),
    ([user("The lazy dog")], {"temperature": 1.0, "seed": 1}),
]
MEDIA = [
    ([user(scene(200, 150, 1), "What is this?")], {}),
    ([user(scene(90, 260, 2), scene(60, 60, 3), scene(150, 150, 4), "And these?")], {}),
    ([{"role": "user", "content": [{"type": "video_url", "video_url": {"url": FILM}}]}], {}),
]


def start(folder, ranks=2, **options):
    return start_ranks(folder, tensor_parallel=ranks, **options)


def test_qwen2_5_vl_with_an_adapter_and_eagle3_until_it_is_closed(tmp_path):
    folder = write_qwen2_5_vl(tmp_path / "model", num_hidden_layers=4)
    adapter = write_adapter(tmp_path / "tuned", folder)
    head = write_eagle(tmp_path / "head", 96, ids=list(range(384)))
    rig = Rig(folder, adapters=[adapter])
    options = {"lora": {"tuned": adapter}, "draft_model": head, "max_running": 4}
    with VLM(folder, device="cpu", dtype="float32", tensor_parallel=2, **options) as model:
        tuned = [(messages, {"model": "tuned"}) for messages, _ in MEDIA + TEXTS[:1]]
        assert_same(model, rig, MEDIA + TEXTS + tuned)
        assert model._model._engine.loaded.link.gauges.drafted
        processes = processes_of(model)
        places = {c.laddr.ip for each in processes for c in each.net_connections("inet")}
        assert len(processes) == 2 and places <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
    assert_gone(processes)


@pytest.mark.parametrize(("name", "victim"), [("glm4v_moe", 1), ("kimi_vl", 0)])
def test_a_family_until_a_rank_dies(tmp_path, name, victim):
    folder = WRITERS[name](tmp_path)
    with start(folder) as model:
        assert_same(model, Rig(folder), MEDIA + TEXTS)
        processes = processes_of(model)
        stream = model.stream([user("Go on")], max_tokens=4000, ignore_eos=True)
        next(stream)
        processes[victim].kill()
        with pytest.raises(EngineError, match=f"rank {victim} was killed"):
            list(stream)
        assert_gone(processes)


def test_four_ranks_with_biases_two_kv_heads_and_nextn(tmp_path):
    folder = write_backbone(tmp_path, "glm4_moe", vocab_size=389)
    add_nextn(narrow(folder))
    with start(folder, 4, draft_model="nextn") as model:
        assert_same(model, Rig(folder), TEXTS, max_tokens=30)
        assert model._model._engine.loaded.link.gauges.accepted


def test_windows_shared_keys_and_per_layer_inputs(tmp_path):
    folder = write_backbone(tmp_path, "gemma4_text")
    with start(folder) as model:
        assert_same(model, Rig(folder), TEXTS, max_tokens=30, prompt_logprobs=1)


def test_qwen3_5_with_experts_and_its_draft_layer(tmp_path):
    folder = narrow(WRITERS["qwen3_5_moe"](tmp_path))
    with start(folder, draft_model="nextn") as model:
        assert_same(model, Rig(folder), MEDIA + TEXTS)
        assert model._model._engine.loaded.link.gauges.accepted


def test_a_split_that_the_heads_do_not_allow(tiny_qwen):
    with pytest.raises(LoadError, match=r"6 attention heads with 2 KV heads .* only by 1, 2, 6"):
        start(tiny_qwen, 3)


def test_too_few_gpus(monkeypatch):
    from vlm.backends import open_device

    monkeypatch.setattr("vlm.backends.probes.gpu_count", lambda: 4)
    with pytest.raises(LoadError, match="ask for 4 ranks, but from 'cuda:1' on torch sees 3"):
        open_device("cuda:1", 0, 4)


def decoders(folder, size):
    """Each rank's, built here without a process group."""
    for rank in range(size):
        backend = Backend(torch.device("cpu"), torch.float32)
        backend.mesh = Mesh(tensor=Group(rank, size))
        yield build(Checkpoint(folder), StoredTensors(Checkpoint(folder)), backend).decoder


@pytest.mark.parametrize(
    ("kind", "scheme"),
    [
        ("qwen3_5", "awq"),
        ("glm4v", "awq"),
        ("glm4v_moe", "channel"),
        ("qwen3_vl_moe", "block"),
        ("kimi_vl", "awq"),
    ],
)
def test_quantized_parts_stay_packed_and_add_up(tmp_path, monkeypatch, kind, scheme):
    """Here a rank's share of 160 or 192 inputs starts inside a block of 64."""
    monkeypatch.setattr("vlm.backends.group._UNITS", (32,))
    monkeypatch.setattr("vlm.backends.group._FEWEST", 1)
    (tmp_path / "plain").mkdir()
    folder = quantize(WRITERS[kind](tmp_path / "plain"), scheme)
    (whole,), parts = decoders(folder, 1), list(decoders(folder, 2))
    x = torch.randn(5, whole.config.width)
    for i, layer in enumerate(whole.layers):
        total = sum(part.layers[i].mlp(x, None) for part in parts)
        assert torch.allclose(total, layer.mlp(x, None), atol=1e-4)
        outs = [part.layers[i].mixer.out.weight for part in parts]
        joined = torch.cat([dequantize(out, torch.float32) for out in outs], 1)
        assert torch.equal(joined, dequantize(layer.mixer.out.weight, torch.float32))
        mlp = parts[1].layers[i].mlp
        down = mlp.experts.down if hasattr(mlp, "experts") else mlp.down.weight
        assert not any(isinstance(each, torch.Tensor) for each in (*outs, down))


def test_quantized_experts_whose_parts_are_too_narrow_to_stay_packed(tmp_path):
    (tmp_path / "plain").mkdir()
    folder = quantize(WRITERS["qwen3_vl_moe"](tmp_path / "plain"), "block")
    (whole,), x = decoders(folder, 1), torch.randn(5, 160)
    total = sum(part.layers[0].mlp(x, None) for part in decoders(folder, 2))
    assert torch.allclose(total, whole.layers[0].mlp(x, None), atol=1e-4)


@pytest.mark.parametrize("size", [2, 3, 4, 8])
@pytest.mark.parametrize("total", [40, 1408, 10944, 151552, 163840, 49281])
def test_shares_cover_a_width_evenly(total, size):
    shares = [range(total)[Group(rank, size).shard(total)] for rank in range(size)]
    assert [index for share in shares for index in share] == list(range(total))
    assert max(map(len, shares)) <= (1 if total % (32 * size) == 0 else 1.25) * total / size


def test_biases_after_a_sum_are_added_once(tmp_path):
    folder = write_backbone(tmp_path, "llama")
    (whole,), parts = decoders(folder, 1), list(decoders(folder, 4))
    x, attended = torch.randn(5, 96), torch.randn(5, 4, 24)
    assert torch.allclose(sum(p.layers[0].mlp(x) for p in parts), whole.layers[0].mlp(x), atol=1e-4)
    outs = [p.layers[0].mixer.out(attended[:, i]) for i, p in enumerate(parts)]
    assert torch.allclose(sum(outs), whole.layers[0].mixer.out(attended.flatten(1)), atol=1e-4)


def test_a_rank_holds_its_share_of_a_large_model(shared, tmp_path):
    shutil.copytree(shared / "checkpoints/GLM-4.5V", tmp_path, dirs_exist_ok=True)
    shutil.copy(shared / "checkpoints/GLM-4.1V-9B-Thinking/preprocessor_config.json", tmp_path)
    meshes = [Mesh(tensor=Group(rank, 4)) for rank in (0, 3)]
    sizes = [2 * audit(Checkpoint(tmp_path), None, mesh=mesh) / 1e9 for mesh in meshes]
    assert all(215.4 / 4 < size < 56 for size in sizes)


def test_pictures_and_frames_are_shared_out(tiny_qwen):
    rig = Rig(tiny_qwen)
    rig.backend.mesh = Mesh(tensor=Group(0, 2))
    for messages, _ in MEDIA[1:]:
        items = list(rig.prepare(messages).prompt.items)
        loads = [sum(x.tokens for _, x in own) for own in rig.runner.features.share_out(items)]
        assert sum(loads) == sum(item.tokens for item in items) and min(loads) > 0.4 * sum(loads)
