"""Adapters that `peft` writes, against its own logits."""

import json
import re
import shutil
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from tests.support import parity
from tests.support.adapters import Tuned, question, their_logits, tune, tune_as_stored
from tests.support.backbones import write_backbone
from tests.support.checkpoints import write_json
from tests.support.families import HEARING, WRITERS, load_oracle, sound
from tests.support.pictures import scene, user
from tests.support.quantized import quantize
from tests.support.rig import Rig
from vlm.backends import Backend
from vlm.backends.group import Group
from vlm.backends.mesh import Mesh
from vlm.checkpoint import ADAPTER_CONFIG, ADAPTER_WEIGHTS, Checkpoint
from vlm.errors import LoadError
from vlm.models.loading.adapters import PeftAdapter
from vlm.models.loading.loader import Additions, build
from vlm.models.loading.sources import StoredTensors

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning:peft")

EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]
TABLES = ["embed_tokens", "lm_head"]


def rig_of(folder, tuned, **options):
    return Rig(folder, adapters=[x.folder for x in tuned if x.folder], kv_tokens=1024, **options)


def check(rig, tuned, wanted=None):
    """All in one batch. Returns peft's logits, which differ for each."""
    wanted = wanted or [their_logits(rig, each) for each in tuned]
    results = rig.run(*(question(rig, each) for each in tuned))
    for i, (each, ours, theirs) in enumerate(zip(tuned, results, wanted, strict=True)):
        assert (ours.logits - theirs).abs().max() < 1e-3, each.folder
        assert all((theirs[0] - other[0]).abs().max() > 0.02 for other in wanted[:i])
    return wanted


def tensors_of(folder):
    return load_file(folder / ADAPTER_WEIGHTS)


def rewrite(folder, change=lambda tensors: None, **fields):
    """`change` alters the dict of the adapter's tensors."""
    tensors = {name: x.clone() for name, x in tensors_of(folder).items()}
    change(tensors)
    save_file(tensors, folder / ADAPTER_WEIGHTS)
    write_json(folder / ADAPTER_CONFIG, json.loads((folder / ADAPTER_CONFIG).read_text()) | fields)
    return folder


def text_model(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


@pytest.fixture(scope="module")
def base(tiny_qwen):
    return load_oracle(tiny_qwen)


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    """MLA with q_lora_rank, and experts: the base and adapters in every form, with their logits."""
    root = tmp_path_factory.mktemp("mixture")
    folder = write_backbone(root / "base", "deepseek_v3", num_hidden_layers=2)
    model = text_model(folder)
    patterns = {
        "rank_pattern": {"down_proj": 7},
        "alpha_pattern": {"gate_up_proj": 11, "weight": 2},
    }
    tuned = [
        Tuned(None, model),
        tune(root / "all", model, target_modules="all-linear"),
        tune(root / "down", model, target_modules=[], target_parameters=EXPERTS[1:], r=2),
        tune(
            root / "patterns",
            model,
            target_modules=["kv_b_proj", "q_b_proj"],
            target_parameters=[*EXPERTS, "gate.weight"],
            use_rslora=True,
            **patterns,
        ),
    ]
    return folder, tuned, check(rig_of(folder, tuned), tuned)


@pytest.mark.parametrize("name", [x for x in WRITERS if x.startswith(("qwen", "glm", "kimi_vl"))])
def test_each_family_alone_and_in_a_mixed_batch(tmp_path, name):
    """One adapter has the checkpoint's names, and each expert's own pairs if it stores them so."""
    if name == "kimi_vl":
        pytest.importorskip("transformers.models.kimi_k25")
    (folder := tmp_path / "base").mkdir()
    model = load_oracle(WRITERS[name](folder))
    # For GLM, peft itself turns `all-linear` into the fused experts and their routers.
    fused = (
        {"target_parameters": EXPERTS} if name in ("qwen3_vl_moe", "qwen3_5_moe", "kimi_vl") else {}
    )
    stored = fused if name.startswith("qwen") else {}
    # The names of Kimi-VL's successor, its oracle, are its own only in the decoder.
    targets = r".*language_model.*_(proj|mqa)" if name == "kimi_vl" else "all-linear"
    convolutions = [key for key, x in model.named_modules() if hasattr(x, "kernel_size")]
    convolutions = [key for key in convolutions if not re.search("pool|linear_attn", key)]
    tuned = [
        Tuned(None, model),
        tune(tmp_path / "new", model, target_modules=targets, **fused),
        tune_as_stored(tmp_path / "old", folder, target_modules="all-linear", r=3, **stored),
        tune(tmp_path / "convolutions", model, target_modules=convolutions, r=2),
    ]
    tuned[3].oracle.merge_and_unload()  # transformers reads the strides of Whisper's convolutions
    rig = rig_of(folder, tuned)
    wanted = check(rig, tuned)
    assert set(rig.model.tuned_encoders) == ({2, 3} if name == "kimi_vl" else {1, 2, 3})
    mixed = rig.has_experts
    assert [any(".experts." in x for x in tensors_of(t.folder)) for t in tuned[1:3]] == [mixed] * 2
    check(rig_of(folder, tuned[1:2]), tuned[1:2], wanted[1:2])


@pytest.mark.parametrize("name", ["gemma3", "gemma4_e"])
def test_gemma_with_its_towers(families, tmp_path, name):
    family = families(name)
    tuned = tune(tmp_path / "all", family.oracle, target_modules="all-linear")
    adapted = SimpleNamespace(**vars(family) | {"rig": rig_of(family.folder, [tuned])})
    adapted.oracle = tuned.oracle.merge_and_unload()
    media = [scene(84, 112), *[sound(0.4)] * (name in HEARING)]
    parity.check(adapted, [user(*media, "What?")], model="all")


@pytest.mark.weights
def test_smolvlm(tiny_smol, tmp_path):
    model = load_oracle(tiny_smol)
    tuned = [
        Tuned(None, model),
        tune(tmp_path / "all", model, target_modules="all-linear"),
        tune(
            tmp_path / "whole",
            model,
            target_modules=["q_proj", "patch_embedding", "position_embedding"],
            modules_to_save=["connector"],
            r=2,
        ),
    ]
    wanted = check(rig_of(tiny_smol, tuned), tuned)
    check(rig_of(tiny_smol, tuned[1:2]), tuned[1:2], wanted[1:2])


def test_old_and_new_names_on_both_layouts(tiny_qwen, base, tmp_path):
    tuned = [
        Tuned(None, base),
        tune(tmp_path / "new", base, target_modules="all-linear"),
        tune_as_stored(tmp_path / "old", tiny_qwen, target_modules="all-linear", r=8),
    ]
    nested = tmp_path / "nested"
    shutil.copytree(tiny_qwen, nested, ignore=shutil.ignore_patterns("model*"))
    base.save_pretrained(nested, save_original_format=False)
    for folder, start in ((tiny_qwen, "visual."), (nested, "model.visual.")):
        assert any(x.startswith(start) for x in StoredTensors(Checkpoint(folder)).shapes)
    for each, start in zip(tuned[1:], ("model.visual.", "visual."), strict=True):
        assert any(x.startswith(f"base_model.model.{start}") for x in tensors_of(each.folder))
    check(rig_of(nested, tuned), tuned, check(rig_of(tiny_qwen, tuned), tuned))


def test_what_people_save_in_small_chunks_and_padded_decodes(
    tiny_qwen, base, tmp_path, monkeypatch
):
    some = ["q_proj", "v_proj", "o_proj"]
    kinds = {
        "rslora": {"target_modules": some, "use_rslora": True, "r": 9},
        "patterns": {
            "target_modules": [*some, "qkv"],
            "rank_pattern": {"v_proj": 2, r"blocks\.1\.attn\.qkv": 7},
            "alpha_pattern": {"^model.language_model.layers.1.self_attn.o_proj": 20, "qkv": 1},
        },
        "tables": {"target_modules": TABLES},
        "spare tables": {"target_modules": some, "save_embedding_layers": True},
        "merger": {"target_modules": "all-linear", "modules_to_save": ["merger"]},
        "tower biases": {"target_modules": ["qkv"], "bias": "lora_only"},
        "bfloat16": {"target_modules": [*some, "lm_head"]},
    }
    tuned = [Tuned(None, base), *(tune(tmp_path / k, base, **x) for k, x in kinds.items())]
    rewrite(
        tuned[-1].folder, lambda saved: saved.update({k: x.bfloat16() for k, x in saved.items()})
    )
    for name, parameter in tuned[-1].oracle.named_parameters():
        if "lora_" in name:
            parameter.data = parameter.data.bfloat16().float()
    monkeypatch.setattr("vlm.backends.Backend.graph_sizes", lambda self, max_running: [2, 16])
    rig = rig_of(tiny_qwen, tuned, max_running=16, step_tokens=45, overlap=True)
    check(rig, tuned)
    assert set(rig.model.tuned_encoders) == {2, 5, 6}
    for each in tuned[3:5]:
        assert sum(len(x) == 384 == x.numel() / 96 for x in tensors_of(each.folder).values()) == 2


def test_tied_tables(tmp_path):
    model = text_model(folder := write_backbone(tmp_path / "base", "qwen2"))
    tuned = [
        Tuned(None, model),
        tune(tmp_path / "both", model, target_modules=TABLES),
        tune(tmp_path / "head", model, target_modules=TABLES[1:], r=2),
        tune(tmp_path / "tied", model, target_modules=TABLES[:1], ensure_weight_tying=True),
    ]
    check(rig_of(folder, tuned), tuned)
    (name,) = (x for x in tensors_of(tuned[2].folder) if "head.base_layer" in x)
    rewrite(tuned[2].folder, lambda tensors: tensors[name][-1].add_(0.1))
    with pytest.raises(LoadError, match=r"'head': .*lm_head.base_layer.weight differs"):
        rig_of(folder, tuned)


def test_tables_saved_whole_but_never_trained(tiny_qwen, base, tmp_path):
    model = tune(tmp_path / "a", base, target_modules=["q_proj"], modules_to_save=TABLES).oracle
    for table in (model.get_input_embeddings(), model.get_output_embeddings()):
        table.modules_to_save["default"].weight.data.copy_(table.original_module.weight)
    model.save_pretrained(tmp_path / "a", save_embedding_layers=True)
    tuned = [Tuned(None, base), Tuned(tmp_path / "a", model)]
    check(rig_of(tiny_qwen, tuned), tuned)


def test_experts_routers_and_latent_attention_in_padded_decodes(mixture, monkeypatch):
    folder, tuned, wanted = mixture
    monkeypatch.setattr("vlm.backends.Backend.graph_sizes", lambda self, max_running: [8])
    check(rig_of(folder, tuned, step_tokens=19, overlap=True), tuned, wanted)


def test_a_router_alone_and_a_few_experts(tmp_path, monkeypatch):
    monkeypatch.setattr("tests.support.adapters.load_oracle", text_model)
    folder = write_backbone(tmp_path / "base", "qwen2_moe")
    few = r".*(experts\.[014]\.up_proj|experts\.[12]\.(gate|down)_proj|shared_expert_gate)"
    tuned = [
        tune_as_stored(tmp_path / "router", folder, target_modules=["gate"], lora_alpha=40),
        tune_as_stored(tmp_path / "few", folder, target_modules=few, rank_pattern={"1.up_proj": 9}),
    ]
    wanted = check(rig_of(folder, tuned), tuned)
    check(rig_of(folder, tuned[:1]), tuned[:1], wanted[:1])


@pytest.mark.skipif(torch.cuda.is_available(), reason="with a GPU, Triton does not interpret")
def test_on_the_interpreted_cuda_backend(mixture, monkeypatch):
    from tests.support.kernels import fast_backend

    folder, tuned, wanted = mixture
    monkeypatch.setattr("vlm.runtime.worker.open_backend", lambda *_: fast_backend())
    check(rig_of(folder, tuned), tuned, wanted)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_in_bfloat16(tmp_path, device):
    """Every expert is always chosen, since one changed route would swamp the rounding."""
    every = {"n_routed_experts": 3, "n_group": 1, "topk_group": 1}
    model = text_model(folder := write_backbone(tmp_path / "base", "deepseek_v3", **every))
    tuned = [Tuned(None, model), tune(tmp_path / "all", model, target_modules="all-linear")]
    rig = rig_of(folder, tuned, device=device, dtype="bfloat16")
    jobs = [question(rig, each) for each in tuned]
    for i, (job, ours) in enumerate(zip(jobs, rig.run(*jobs), strict=True)):
        ids = torch.tensor([[*job.prompt.token_ids, *ours.tokens[:-1]]])  # rounding may tip a token
        wanted = [each.oracle(ids).logits[0, -len(ours.tokens) :] for each in tuned]
        effect = (wanted[1] - wanted[0]).norm(dim=1)
        assert ((ours.logits - wanted[i]).norm(dim=1) < 0.2 * effect).all()


def test_the_ranks_parts_of_a_mixture_add_up(mixture):
    folder, tuned, _ = mixture
    checkpoint, x, rows = Checkpoint(folder), torch.randn(8, 96), torch.arange(8) % len(tuned)
    additions = Additions([PeftAdapter("a", each.folder) for each in tuned[1:]])

    def part(group):
        backend = Backend(torch.device("cpu"), torch.float32)
        backend.mesh = Mesh(tensor=group)
        model = build(checkpoint, StoredTensors(checkpoint), backend, additions)
        return model.decoder.layers[1].mlp(x, rows)

    torch.testing.assert_close(part(Group(0, 2)) + part(Group(1, 2)), part(Group()))


@pytest.fixture(scope="module")
def packable(tmp_path_factory):
    """Its sizes suit AWQ's groups and FP8's tensor cores."""
    root = tmp_path_factory.mktemp("packable")
    sizes = {"moe_intermediate_size": 64, "num_hidden_layers": 2}
    packed = quantize(folder := write_backbone(root / "base", "qwen3_moe", **sizes), "awq")
    model = text_model(folder)  # now with the weights that the codes stand for
    adapter = tune(root / "all", model, target_modules="all-linear", lora_alpha=16)
    assert any(".experts." in name for name in tensors_of(adapter.folder))
    return folder, packed, [Tuned(None, model), adapter]


def test_on_an_awq_base(packable):
    _, packed, tuned = packable
    rig = rig_of(packed, tuned)
    check(rig, tuned)
    assert rig.model.decoder.layers[1].mlp.experts.down.bits == 4


def test_with_fp8_weights(packable, tmp_path, monkeypatch):
    """peft gets the rounded weights. It cannot round its inputs too, so here neither side does."""

    def linear(self, x, weight, bias):
        return torch.nn.functional.linear(x, weight.values.float() * weight.scales, bias)

    folder, use_fp8 = packable[0], Backend.use_fp8
    monkeypatch.setattr(Backend, "use_fp8", lambda self, *_: use_fp8(self, True, False))
    monkeypatch.setattr(Backend, "linear_fp8", linear)
    model = text_model(folder)
    for name, weight in model.named_parameters():
        if "_proj" in name:
            scales = weight.abs().amax(-1, keepdim=True) / 448
            weight.data = (weight / scales).to(torch.float8_e4m3fn).float().mul(scales).detach()
    tuned = [Tuned(None, model), tune(tmp_path / "all", model, target_modules="all-linear")]
    rig = rig_of(folder, tuned)
    check(rig, tuned)
    assert rig.model.decoder.layers[1].mlp.experts.down.values.dtype == torch.float8_e4m3fn


@pytest.fixture(scope="module")
def saved(base, tmp_path_factory):
    def save(**options):
        folder = tmp_path_factory.mktemp("saved")
        return tune(folder, base, **{"target_modules": ["q_proj"]} | options).folder

    return save


def refusal(model, adapter):
    with pytest.raises(LoadError, match=f"^the adapter '{adapter.name}': ") as caught:
        Rig(model, adapters=[adapter])
    return str(caught.value)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"use_dora": True}, "use_dora"),
        ({"lora_bias": True}, "lora_bias"),
        ({"init_lora_weights": "pissa_niter_2"}, "pissa_niter_2 changes the base weights"),
        ({"init_lora_weights": "olora"}, "olora changes the base weights"),
        ({"trainable_token_indices": [1, 2]}, "trainable_token_indices"),
        ({"bias": "lora_only"}, "q_proj.base_layer.bias whole"),
        ({"modules_to_save": ["input_layernorm"]}, "input_layernorm.weight whole"),
        ({"modules_to_save": ["lm_head"]}, "lm_head.weight differs from the checkpoint's"),
        ({"modules_to_save": ["embed_tokens"]}, "embed_tokens.weight differs"),
    ],
    ids=str,
)
def test_what_cannot_be_served_is_refused_by_name(tiny_qwen, saved, options, cause):
    assert cause in refusal(tiny_qwen, saved(**options))


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"peft_type": "IA3"}, "'IA3'"),
        *(({"init_lora_weights": x}, x) for x in ("corda", "astra", "loftq", "lora_ga")),
        *(({x: True}, x) for x in ("use_qalora", "fan_in_fan_out")),
        *(({x: {"a": 1}}, x) for x in ("use_bdlora", "arrow_config", "kasa_config")),
        *(({x: [1]}, x) for x in ("layer_replication", "alora_invocation_tokens")),
        ({"lora_alpha": None}, "lora_alpha"),
        ({"lora_alpha": float("nan")}, "lora_alpha"),
        ({"alpha_pattern": {"(": 1}}, "alpha_pattern"),
    ],
    ids=str,
)
def test_a_config_is_refused_by_name(tiny_qwen, saved, tmp_path, fields, cause):
    assert cause in refusal(tiny_qwen, rewrite(shutil.copytree(saved(), tmp_path / "a"), **fields))


LAYER = "base_model.model.model.language_model.layers.1.self_attn.q_proj"
A, B = f"{LAYER}.lora_A.weight", f"{LAYER}.lora_B.weight"


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda x: x.clear(), "has no tensors"),
        (lambda x: x.pop(B), "lacks the tensor layers.1.self_attn.q_proj.lora_B"),
        (lambda x: x.pop(A), f"no layer that can take {B}"),
        (lambda x: x[B][3].fill_(torch.nan), f"{B} is empty, or has values that are not finite"),
        (lambda x: x.update({A: x[A][:0]}), f"{A} is empty"),
        (lambda x: x.update({A.replace(".1.", ".9."): x[A] + 1}), "no layer that can take"),
        (lambda x: x.update({A.replace("language_model.", ""): x[A] + 1}), "two versions"),
    ],
)
def test_wrong_tensors_are_refused_by_name(tiny_qwen, saved, tmp_path, change, cause):
    assert cause in refusal(tiny_qwen, rewrite(shutil.copytree(saved(), tmp_path / "a"), change))


@pytest.mark.parametrize("name", [ADAPTER_CONFIG, ADAPTER_WEIGHTS])
def test_a_damaged_file_is_refused_by_name(tiny_qwen, saved, tmp_path, name):
    file = shutil.copytree(saved(), tmp_path / "a") / name
    file.write_bytes(file.read_bytes()[:-40])
    assert name in refusal(tiny_qwen, file.parent)


def test_an_adapter_for_another_model_is_refused(tiny_qwen, saved, packable, mixture):
    message = refusal(packable[0], saved())
    assert "q_proj.lora_B.weight is [96, 4], but this model makes it [128, 4]" in message
    assert f"trained on {tiny_qwen}" in message
    message = refusal(packable[0], mixture[1][2].folder)
    assert f"experts.lora_A.weight; it was trained on {mixture[0]}" in message


def test_a_changed_or_resized_table_is_refused(tiny_qwen, saved, tmp_path):
    folder = shutil.copytree(saved(target_modules=TABLES), tmp_path / "a")
    name = "base_model.model.model.language_model.embed_tokens.base_layer.weight"
    rewrite(folder, lambda tensors: tensors[name][-1, -1].add_(0.1))
    assert f"{name} differs from the checkpoint's" in refusal(tiny_qwen, folder)
    rewrite(folder, lambda tensors: tensors.update({name: tensors[name].repeat(2, 1)}))
    assert f"{name} is resized to 768 tokens, from the model's 384" in refusal(tiny_qwen, folder)


def test_square_experts_need_a_peft_whose_layout_is_known(tmp_path):
    sizes = {"moe_intermediate_size": 48, "num_hidden_layers": 2}
    folder = write_backbone(tmp_path / "base", "qwen3_moe", **sizes)
    tuned = [tune(tmp_path / "a", text_model(folder), target_modules=[], target_parameters=EXPERTS)]
    check(rig_of(folder, tuned), tuned)
    assert "may be transposed" in refusal(folder, rewrite(tuned[0].folder, peft_version="0.18.1"))
