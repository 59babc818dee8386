"""Each weight format, against the dequantization of the tool that wrote it."""

import json
import re

import pytest
import torch
from huggingface_hub import hf_hub_download
from safetensors import safe_open
from safetensors.torch import save_file

from tests.support.backbones import rewrite, write_backbone
from tests.support.checkpoints import SMOLVLM2
from tests.support.families import WRITERS
from tests.support.makers import MAKERS
from tests.support.pictures import scene, user
from tests.support.quantized import DECODER, configure
from tests.support.rig import Rig
from vlm.backends import Backend
from vlm.backends.reference.quantized import dequantize
from vlm.backends.types import Quantized
from vlm.checkpoint import Checkpoint
from vlm.config import EngineConfig
from vlm.errors import LoadError
from vlm.layers.weights import ALL, Weights
from vlm.models.loading.loader import audit
from vlm.models.loading.quantized import QuantizedTensors
from vlm.models.loading.rounding import round_to_int4
from vlm.models.loading.schemes import scheme_of
from vlm.models.loading.sources import Audit, StoredTensors
from vlm.runtime.worker import load_model
from vlm.wire import Load

CPU = torch.device("cpu")


def stored(folder, config, tensors, audited=False):
    """The weights of a checkpoint that holds only these tensors."""
    (folder / "config.json").write_text(json.dumps({"quantization_config": config}))
    save_file({name: x.contiguous() for name, x in tensors.items()}, folder / "model.safetensors")
    source, device = StoredTensors(Checkpoint(folder)), CPU
    if audited:
        source, device = Audit(source.shapes), torch.device("meta")
    packed = QuantizedTensors(source, scheme_of(Checkpoint(folder)), random=False)
    return Weights(packed, Backend(device, torch.float32), packed=True), source


def assert_same(ours, theirs):
    """Some tools dequantize to bfloat16."""
    rtol = 1e-2 if theirs.dtype == torch.bfloat16 else 1e-5
    torch.testing.assert_close(
        dequantize(ours, torch.float32), theirs.float(), rtol=rtol, atol=1e-9
    )


def check(folder, name, weight, shards):
    config, tensors, theirs = MAKERS[name](weight)
    assert 0 < (theirs - weight).norm() / weight.norm() < 0.25
    tensors = {f"layer.{end}": tensor for end, tensor in tensors.items()}
    weights, outline = (stored(folder, config, tensors, audited) for audited in (False, True))
    for rows, columns, packed in shards:
        ours, shape = (
            (each[0].shard(rows, columns) / "layer").matrix("weight", *weight.shape)
            for each in (weights, outline)
        )
        assert_same(ours, theirs[rows, columns])
        assert isinstance(ours, Quantized) == packed
        assert (type(shape), shape.shape) == (type(ours), ours.shape)
    assert weights[0].source.size == outline[0].source.size
    outline[1].check_all_taken()


@pytest.mark.parametrize("name", MAKERS)
def test_a_matrix_and_its_shards(tmp_path, name):
    torch.manual_seed(0)
    weight, plain_order = torch.randn(96, 192) * torch.rand(96, 1), "act" not in name
    shards = [(ALL, ALL, True), (slice(48, 96), ALL, True), (ALL, slice(96, 192), plain_order)]
    check(tmp_path, name, weight, [*shards, (slice(4, 9), slice(48, 96), False)])


@pytest.mark.weights
@pytest.mark.parametrize("name", MAKERS)
def test_real_weights(tmp_path, name):
    with safe_open(hf_hub_download(SMOLVLM2, "model.safetensors"), "pt") as file:
        weight = file.get_tensor("model.text_model.layers.9.self_attn.v_proj.weight").float()
    check(tmp_path, name, weight, [(ALL, ALL, True)])


@pytest.mark.parametrize(("inputs", "packed"), [(96, True), (76, False)])
def test_nf4_blocks_that_straddle_rows(tmp_path, inputs, packed):
    check(tmp_path, "nested NF4", torch.randn(240, inputs), [(ALL, ALL, packed)])


def test_fused_experts_in_openais_mxfp4(tmp_path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    blocks = torch.randint(256, (3, 16, 2, 16), dtype=torch.uint8)
    scales = torch.randint(118, 130, (3, 16, 2), dtype=torch.uint8)
    tensors = {"down_proj_blocks": blocks, "down_proj_scales": scales}
    weights, _ = stored(tmp_path, {"quant_method": "mxfp4"}, tensors)
    theirs = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).mT
    assert weights.shape("down_proj") == (3, 16, 64)
    assert_same(
        weights.shard(inputs=slice(32, 64)).matrix("down_proj", 3, 16, 64), theirs[..., 32:]
    )


@pytest.mark.parametrize("name", ["ModelOpt FP8", "NVFP4 in ModelOpt's names"])
def test_fused_experts_as_modelopt_saves_llama_4s(tmp_path, name):
    """Their outputs are last, and one number scales all experts."""
    config, made, theirs = MAKERS[name](torch.randn(3 * 16, 64))
    tensors = {
        f"down_proj_{end}".removesuffix("_weight"): x.view(3, 16, -1).mT if x.ndim else x
        for end, x in made.items()
    }
    weights, outline = (stored(tmp_path, config, tensors, audited) for audited in (False, True))
    assert weights[0].shape("down_proj") == (3, 64, 16)
    ours, _ = (
        each.shard(inputs=slice(32, 64)).matrix("down_proj", 3, 64, 16, transposed=True)
        for each, _ in (weights, outline)
    )
    assert isinstance(ours, Quantized)
    assert_same(ours, theirs.view(3, 16, 64)[..., 32:])
    outline[1].check_all_taken()


@pytest.mark.parametrize("tool", ["modelopt", "compressed-tensors"])
def test_mixed_precision(tmp_path, tool):
    names = ["ModelOpt FP8", "NVFP4 in ModelOpt's names"]
    names = names if tool == "modelopt" else ["per-tensor FP8", "NVFP4"]
    layers = "model.language_model.layers.1.q_proj", "model.language_model.layers.10.mlp.up_proj"
    made = {x: MAKERS[name](torch.randn(8, 32)) for x, name in zip(layers, names, strict=True)}
    if tool == "modelopt":
        listed = dict(zip(["model.layers.1", "model.layers.10.mlp"], made.values(), strict=True))
        config = {"quant_algo": "MIXED_PRECISION"}
        config["quantized_layers"] = {layer: each[0] for layer, each in listed.items()}
    else:
        first, second = (each[0] for each in made.values())
        groups = [{**x["config_groups"]["group_0"], "format": x["format"]} for x in (first, second)]
        groups[1]["targets"] = [r"re:language_model\.model\.layers.*mlp"]
        config = first | {"format": "mixed-precision", "config_groups": dict(enumerate(groups))}
    tensors = {f"{layer}.{end}": x for layer, each in made.items() for end, x in each[1].items()}
    weights, _ = stored(tmp_path, config, tensors)
    for layer, code in zip(layers, ["fp8", "fp4"], strict=True):
        ours = (weights / layer).matrix("weight", 8, 32)
        assert ours.code == code
        assert_same(ours, made[layer][2])


def test_modelopts_kv_scales_go_by_the_usual_name(tmp_path):
    tensors = {"self_attn.k_proj.k_scale": torch.tensor(3.0)}
    weights = stored(tmp_path, {"quant_algo": "NVFP4"}, tensors)[0] / "self_attn"
    assert weights.has("k_scale") and not weights.has("v_scale")
    assert weights.take("k_scale", *weights.shape("k_scale")) == 3


@pytest.mark.parametrize(
    ("name", "end", "damage", "named"),
    [
        ("GPTQ with desc_act", "g_idx", torch.zeros_like, "g_idx whose groups are not of 32"),
        ("nested NF4", "weight.quant_state.bitsandbytes__nf4", lambda x: x[:9], "is damaged"),
        ("pack 4", "weight_scale", lambda x: x[:, :1], r"weight_scale is \[8, 1\]"),
        ("NVFP4", "weight_scale", lambda x: x.view(torch.uint8), "weight_scale is torch.uint8"),
    ],
)
def test_damaged_tensors_are_named(tmp_path, name, end, damage, named):
    config, tensors, _ = MAKERS[name](torch.randn(8, 64))
    tensors = {f"a.{x}": damage(tensor) if x == end else tensor for x, tensor in tensors.items()}
    with pytest.raises(LoadError, match=named):
        for audited in (True, False):
            stored(tmp_path, config, tensors, audited)[0].matrix("a.weight", 8, 64)


def logits(folder):
    rig = Rig(folder)
    return rig, rig.run(rig.prepare([user("The quick brown fox")], max_tokens=1))[0].logits


def moe(folder):
    sizes = {"hidden_size": 64, "moe_intermediate_size": 32, "shared_expert_intermediate_size": 64}
    return write_backbone(folder, "qwen2_moe", num_hidden_layers=1, num_attention_heads=2, **sizes)


@pytest.mark.parametrize("name", ["GPTQ with desc_act", "pack 4", "NVFP4", "nested NF4"])
def test_a_model_with_experts_stays_packed(tmp_path, name):
    plain, folder, parts, config = moe(tmp_path / "plain"), moe(tmp_path / "packed"), {}, {}

    def quantize(tensors):
        for key, weight in tensors.items():
            parts[key] = weight
            if re.search(DECODER, key):
                fields, made, theirs = MAKERS[name](parts.pop(key).float())
                tensors[key] = theirs.float().contiguous()
                parts.update({key[:-6] + end: x.clone().contiguous() for end, x in made.items()})
                config.update(fields)

    rewrite(plain, quantize)
    rewrite(folder, lambda tensors: (tensors.clear(), tensors.update(parts)))
    (rig, ours), (_, exact) = logits(configure(folder, quantization_config=config)), logits(plain)
    assert (ours - exact).norm() / exact.norm() < (0.03 if name == "NVFP4" else 1e-4)
    layer = rig.model.decoder.layers[0]
    matrices = layer.mixer.qkv.weight, layer.mlp.experts.gate_up, layer.mlp.experts.down
    assert all(isinstance(matrix, Quantized) for matrix in matrices)


def test_rounding_to_int4_beats_the_plain_range(monkeypatch):
    monkeypatch.setattr("vlm.models.loading.rounding._AT_ONCE", 5000)
    torch.manual_seed(0)
    weight = torch.randn(5, 16, 128) * torch.rand(5, 16, 1)
    weight[0, 0], weight[1, 1] = 0, weight[1, 1].abs()
    ours = dequantize(round_to_int4(weight), torch.float32)
    groups = weight[2:].view(-1, 64)
    step = (groups.amax(1, True) - groups.amin(1, True)) / 15
    assert (ours - weight)[2:].norm() < ((groups / step).round() * step - groups).norm()
    assert not ours[0, 0].any() and (ours - weight)[1, 1].norm() < 0.1 * weight[1, 1].norm()


def test_int4_at_load_is_counted_as_it_is_held(tmp_path):
    folder = moe(tmp_path)
    plain, packed = (
        load_model(CPU, EngineConfig(dtype="bfloat16", quantization=each), Load(str(folder), []))[1]
        for each in (None, "int4")
    )

    def matrices(model):
        layer = model.decoder.layers[0]
        linears = layer.mixer.qkv, layer.mixer.out, layer.mlp.shared.gate_up, layer.mlp.shared.down
        return [layer.mlp.experts.gate_up, layer.mlp.experts.down, *(x.weight for x in linears)]

    saved = 0
    for before, after in zip(matrices(plain), matrices(packed), strict=True):
        assert 0.03 < (dequantize(after, torch.float32) - before).norm() / before.norm() < 0.12
        saved += before.nbytes - sum(x.nbytes for x in after.tensors)
    assert 2 * (audit(Checkpoint(folder), None) - audit(Checkpoint(folder), None, "int4")) == saved


@pytest.mark.parametrize("family", ["qwen3_vl", "gemma4_e"])
def test_fp8_all_rounds_the_encoder_too(tmp_path, family):
    rig = Rig(WRITERS[family](tmp_path))
    items = list(rig.prepare([user(scene(64, 64), "What?")], detail="low").prompt.items)
    exact = rig.features(items)

    def error(quantization):
        config = EngineConfig(dtype="float32", quantization=quantization)
        model = load_model(CPU, config, Load(str(tmp_path), []))[1]
        return (model.encoders["image"](items) - exact).norm() / exact.norm()

    assert error("fp8") < 1e-5
    assert 1e-3 < error("fp8-all") < 0.3
