"""Published quantization schemes, against transformers on the dequantized weights."""

import json
import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.support.backbones import rewrite, write_backbone, write_config
from tests.support.families import WRITERS, load_oracle
from tests.support.oracle import hf_greedy
from tests.support.pictures import scene, user
from tests.support.quantized import CONFIGS, DECODER, compressed, configure, quantize
from tests.support.rig import Rig
from vlm.backends import Backend
from vlm.backends.types import Quantized
from vlm.checkpoint import Checkpoint
from vlm.config import EngineConfig
from vlm.engine.frontend import Frontend
from vlm.errors import LoadError
from vlm.models.loading.loader import audit, still_to_do
from vlm.models.loading.schemes import scheme_of
from vlm.runtime.worker import load_model
from vlm.wire import Load

CPU = torch.device("cpu")


def backbone(tmp_path, kind="qwen2", **fields):
    return write_backbone(tmp_path / "plain", kind, num_hidden_layers=2, **fields)


def family(tmp_path, name):
    (tmp_path / "plain").mkdir()
    return WRITERS[name](tmp_path / "plain")


def answer(rig, *parts):
    job = rig.prepare([user(*parts, "What is the quick brown fox?")], max_tokens=3)
    return job, rig.run(job)[0]


def assert_matches(folder, oracle):
    rig = Rig(folder)
    job, ours = answer(rig)
    ids = torch.tensor(job.prompt.token_ids)[None]
    tokens, logits = hf_greedy(oracle, {"input_ids": ids, "attention_mask": ids * 0 + 1}, 3)
    assert (ours.logits - logits).abs().max() < 1e-3
    assert ours.tokens == tokens
    return rig.model.decoder.layers


@pytest.mark.parametrize(
    ("name", "scheme"),
    [
        ("qwen2_vl", "awq"),
        ("qwen3_vl", "block"),
        ("qwen3_vl_moe", "block"),
        ("qwen3_5", "awq"),
        ("qwen3_5_moe", "block"),
        ("gemma4_31b", "channel"),
        ("glm4v", "awq"),
        ("glm4v_moe", "channel"),
        ("kimi_vl", "awq"),
        ("qwen2_audio", "compressed block"),
    ],
)
def test_a_family_stays_packed_and_matches(tmp_path, name, scheme):
    if name == "kimi_vl":
        pytest.importorskip("transformers.models.kimi_k25")
    plain = family(tmp_path, name)
    last = assert_matches(quantize(plain, scheme), load_oracle(plain))[-1]
    mlp = getattr(last.mlp, "experts", last.mlp)
    matrices = last.mixer.qkv, last.mixer.out, mlp.gate_up, mlp.down
    assert all(isinstance(getattr(x, "weight", x), Quantized) for x in matrices)


@pytest.mark.parametrize(
    ("kind", "scheme", "layers"),
    [
        ("deepseek_v3", "block", DECODER),  # with ragged blocks, and experts too narrow to pack
        ("llama", "awq", r"(0.*[qv]_proj|1.*(up|down)_proj|lm_head)\.weight"),
        ("qwen2_moe", "channel", r"(experts\.[0-3].*|gate)\.weight"),
    ],
)
def test_the_tensors_decide_for_each_layer(tmp_path, kind, scheme, layers):
    plain = backbone(tmp_path, kind)
    folder = quantize(plain, scheme, layers)
    assert_matches(folder, AutoModelForCausalLM.from_pretrained(plain, dtype=torch.float32))


def test_a_picture_through_a_quantized_tower(tmp_path):
    plain = family(tmp_path, "qwen2_vl")
    folder = quantize(plain, "awq", r"(_proj|attn\.qkv|fc\d)\.weight")
    ours, exact = (answer(Rig(each), scene(90, 60))[1].logits for each in (folder, plain))
    assert (ours - exact).abs().max() < 1e-3


def with_cache_scales(folder, shape, scale):
    def add(tensors):
        for i in range(2):
            for name, factor in {"k": 1, "v": 0.7, "q": 9, "o_proj.input": 9}.items():
                uneven = scale * factor * (1 + torch.rand(shape))
                tensors[f"model.layers.{i}.self_attn.{name}_scale"] = uneven

    return rewrite(folder, add)


def fp8_cache(monkeypatch):
    backend = Backend(CPU, torch.float32)
    backend.use_fp8(False, True)
    monkeypatch.setattr("vlm.runtime.worker.open_backend", lambda *_: backend)


@pytest.mark.parametrize("shape", [(1,), (2, 1, 1)])
def test_stored_kv_scales_keep_an_fp8_cache_in_range(tmp_path, monkeypatch, shape):
    def enlarge(tensors):
        for name, tensor in tensors.items():
            factors = {"k_proj": 1e4, "q_proj": 1e-4, "v_proj": 1e4, "o_proj": 1e-4}
            tensor *= factors.get(name.split(".")[-2], 1)

    def error():
        return ((answer(Rig(folder))[1].logits[0] - exact).norm() / exact.norm()).item()

    plain = rewrite(backbone(tmp_path, tie_word_embeddings=False), enlarge)
    folder = quantize(plain, "channel")
    exact = answer(Rig(plain))[1].logits[0]
    with monkeypatch.context() as patch:
        fp8_cache(patch)
        assert error() > 0.5  # it saturates
    with_cache_scales(folder, shape, 300)
    assert error() < 1e-4  # a full cache needs no scales
    fp8_cache(monkeypatch)
    assert 1e-3 < error() < 0.2


@pytest.mark.parametrize(
    ("kind", "scale", "named"), [("deepseek_v3", 1, "latent attention"), ("qwen2", 0, "positive")]
)
def test_kv_scales_that_cannot_be_used(tmp_path, monkeypatch, kind, scale, named):
    folder = with_cache_scales(quantize(backbone(tmp_path, kind), "channel"), (1,), scale)
    fp8_cache(monkeypatch)
    with pytest.raises(LoadError, match=named):
        Rig(folder)


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"quant_method": "hqq"}, "hqq"),
        ({"quant_method": "gptq", "bits": 3}, "gptq whose bits is 3"),
        ({"quant_method": "gptq", "bits": 4, "dynamic": {"+:(": {}}}, "malformed"),
        ({"quant_method": "bitsandbytes", "load_in_8bit": True}, "load_in_8bit"),
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, "quant_type is 'fp4'"),
        ({"quant_algo": "NVFP4_AWQ"}, "ModelOpt's NVFP4_AWQ"),
        ({"load_in_4bit": True}, "an unnamed method"),
        ({**CONFIGS["awq"], "bits": 8}, "bits is 8"),
        ({**CONFIGS["awq"], "version": "gemv"}, "version is 'gemv'"),
        ({**CONFIGS["awq"], "zero_point": False}, "zero_point is False"),
        ({**CONFIGS["awq"], "group_size": 8}, "1 x 8"),
        ({**CONFIGS["block"], "fmt": "e5m2"}, "e5m2"),
        ({**CONFIGS["channel"], "format": "pack-quantized"}, "pack-quantized"),
        ({**CONFIGS["channel"], "transform_config": {"config_groups": 1}}, "transform_config"),
        ({**CONFIGS["channel"], "kv_cache_scheme": {"type": "int"}}, "values whose type is 'int'"),
        (compressed(strategy="token"), "strategy is 'token'"),
        ("awq", "malformed"),
    ],
)
def test_other_schemes_are_refused_by_name_before_any_weights(tmp_path, fields, named):
    with pytest.raises(LoadError, match=named):
        Frontend(Checkpoint(write_config(tmp_path, "qwen2", quantization_config=fields)))


@pytest.mark.parametrize("scheme", CONFIGS)
def test_fp8_at_load_is_done_already_in_any_fp8_checkpoint(tmp_path, scheme):
    checkpoint = Checkpoint(write_config(tmp_path, "qwen2", quantization_config=CONFIGS[scheme]))
    assert still_to_do(checkpoint, "fp8") == ("fp8" if scheme == "awq" else None)


def test_codes_never_pass_for_weights(tmp_path):
    folder = quantize(backbone(tmp_path), "block")
    load_model(CPU, EngineConfig(quantization="fp8"), Load(str(folder), []))  # as vLLM takes it
    with pytest.raises(LoadError, match="already block-wise FP8"):
        load_model(CPU, EngineConfig(quantization="int4"), Load(str(folder), []))
    rewrite(folder, lambda tensors: tensors.pop("model.layers.1.mlp.up_proj.weight_scale_inv"))
    with pytest.raises(LoadError, match=r"1\.mlp\.up_proj\.weight is torch\.float8"):
        Rig(folder)


@pytest.mark.parametrize("scheme", ["awq", "block", "channel"])
def test_random_weights_are_packed_and_counted_as_packed(tmp_path, scheme):
    folder = write_config(tmp_path, "mistral", quantization_config=CONFIGS[scheme])
    config = EngineConfig(dtype="bfloat16", random_weights=True)
    decoder = load_model(CPU, config, Load(str(folder), []))[1].decoder
    size = 2 * (2 * 384 + 7) * 96  # the embeddings, the head and the norms
    for layer in decoder.layers:
        for linear in layer.mixer.qkv, layer.mixer.out, layer.mlp.gate_up, layer.mlp.down:
            size += sum(x.nbytes for x in linear.weight.tensors)
    assert 2 * audit(Checkpoint(folder), None) == size
    made = linear(torch.eye(160, dtype=torch.bfloat16))
    assert made.float().std() == pytest.approx(0.02, rel=0.2)


def test_the_published_configs(shared, tmp_path):
    def gigabytes(name, fields):
        folder = shutil.copytree(shared / "checkpoints" / name, tmp_path / name)
        for path in (folder, folder / "config.json"):
            path.chmod(0o700)
        checkpoint = Checkpoint(configure(folder, quantization_config=fields))
        return 2 * audit(checkpoint, None) / 1e9

    awq = Checkpoint(shared / "checkpoints/Qwen2-VL-2B-Instruct-AWQ").config["quantization_config"]
    fp8 = shared / "checkpoints/Qwen3-VL-30B-A3B-Instruct-FP8/quantization_config.json"
    assert gigabytes("Qwen2.5-VL-7B-Instruct", awq) == pytest.approx(6.95, abs=0.05)
    assert gigabytes("Qwen3-VL-4B-Instruct", json.loads(fp8.read_text())) == pytest.approx(
        5.3, abs=0.05
    )
    published = {
        "EXAONE-4.5-33B-AWQ": "pack",
        "Gemma-4-31B-IT-NVFP4": "modelopt nvfp4",
        "Kimi-K2.5": "pack",
        "Ministral-3-8B-Instruct-2512": "inverse fp8",
        "Qwen2.5-Omni-7B-GPTQ-Int4": "gptq",
        "aya-vision-32b-bnb-4bit": "nf4",
        "gpt-oss-20b": "mxfp4 blocks",
    }
    for name, expected in published.items():
        scheme = scheme_of(Checkpoint(shared / "checkpoints" / name))
        assert (scheme.default or scheme.spec_of("mlp.experts.down_proj")).format == expected
