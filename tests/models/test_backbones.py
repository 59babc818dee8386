"""The text models against transformers. Between them they use every option of the decoder."""

import json
import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

from tests.support.backbones import BACKBONES, YARN, rewrite, write_backbone, write_config
from tests.support.checkpoints import write_json
from tests.support.oracle import hf_greedy
from tests.support.pictures import scene, user
from tests.support.ranks import start
from tests.support.rig import Rig
from vlm import InvalidInput
from vlm.backends import Backend
from vlm.checkpoint import Checkpoint
from vlm.engine.frontend import Frontend
from vlm.errors import LoadError
from vlm.models.loading.loader import audit, build
from vlm.models.loading.sources import RandomTensors, StoredTensors

MESSAGES = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "What is the quick brown fox, and why? Zebras: 0123456789."},
]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    made = {}

    def folder(kind):
        if kind not in made:
            made[kind] = write_backbone(tmp_path_factory.mktemp(kind), kind)
        return made[kind]

    return folder


def expected(folder):
    tokenizer = PreTrainedTokenizerFast.from_pretrained(folder)
    inputs = tokenizer.apply_chat_template(
        MESSAGES, add_generation_prompt=True, return_dict=True, return_tensors="pt"
    )
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    ids = inputs["input_ids"]
    return ids[0].tolist(), *hf_greedy(model, {"input_ids": ids, "attention_mask": ids * 0 + 1}, 8)


def logits_of(folder):
    rig = Rig(folder)
    return rig.run(rig.prepare(MESSAGES))[0].logits


def changed(folder, copy, **fields):
    shutil.copytree(folder, copy, dirs_exist_ok=True)
    write_json(copy / "config.json", {**json.loads((copy / "config.json").read_text()), **fields})
    return copy


def decoder_of(folder, dtype=torch.float32):
    return build(Checkpoint(folder), RandomTensors(), Backend(torch.device("cpu"), dtype)).decoder


@pytest.mark.parametrize("kind", BACKBONES)
def test_prompt_logits_and_greedy_tokens(folders, kind):
    """In chunks beside another sequence, and then from the cache."""
    ids, tokens, logits = expected(folders(kind))
    rig = Rig(folders(kind), step_tokens=24)
    job = rig.prepare(MESSAGES)
    assert job.prompt.token_ids.tolist() == ids
    _, first = rig.run(rig.prepare([user("The lazy dog")]), job)
    for ours in (first, *rig.run(job)):
        assert (ours.logits - logits).abs().max() < 1e-3
        assert ours.tokens == tokens


@pytest.mark.parametrize(
    ("kind", "fault"),
    [
        ("llama", {"rope_scaling": None}),
        ("qwen2", {"rope_scaling": {**YARN, "attention_factor": 1.0}}),
        ("qwen3_moe", {"norm_topk_prob": False}),
        ("mistral", {"sliding_window": None}),
        ("mistral", {"sliding_window": 21}),
        ("qwen2", {"use_sliding_window": True, "max_window_layers": 1}),
        ("qwen2_moe", {"use_sliding_window": True, "sliding_window": 9}),
        ("qwen3_moe", {"use_sliding_window": True, "sliding_window": 9}),
        ("phi3", {"sliding_window": 21}),
        ("gpt_oss", {"sliding_window": 13}),
        ("gpt_oss", {"swiglu_limit": 7.0}),
        ("gpt_oss", {"rope_scaling": YARN}),
        ("phimoe", {"router_jitter_noise": 0.01}),
        ("gemma4_text", {"num_kv_shared_layers": 3}),
        ("deepseek_v2", {"topk_method": "greedy"}),
        ("deepseek_v3", {"n_group": 1, "topk_group": 1}),
        ("deepseek_v3", {"rope_interleave": False}),
    ],
    ids=str,
)
def test_an_option_shows_and_is_followed(folders, tmp_path, kind, fault):
    folder = changed(folders(kind), tmp_path, **fault)
    ours = logits_of(folder)
    assert (ours[0] - logits_of(folders(kind))[0]).abs().max() > 0.01
    assert (ours - expected(folder)[2]).abs().max() < 1e-3


@pytest.mark.parametrize(
    "kind",
    [
        "qwen2",
        "qwen2_moe",
        "glm4_moe",
        "deepseek_v3",
        "gemma3_text",
        "gemma4_text",
        "phimoe",
        "gpt_oss",
    ],
)
def test_the_layout_that_transformers_saves(folders, tmp_path, kind):
    """It has `rope_parameters`, `layer_types` and fused experts."""
    shutil.copytree(folders(kind), tmp_path, dirs_exist_ok=True)
    model = AutoModelForCausalLM.from_pretrained(folders(kind))
    model.save_pretrained(tmp_path, save_original_format=False)
    assert "rope_parameters" in Checkpoint(tmp_path).config
    assert torch.allclose(logits_of(tmp_path), logits_of(folders(kind)), atol=1e-5)


@pytest.mark.parametrize("inner", [40, 48, 96], ids=["oblong", "square gate_up", "square down"])
@pytest.mark.parametrize("transposed", [False, True])
def test_both_fused_layouts_of_experts(tmp_path, inner, transposed):
    folder = write_backbone(tmp_path, "qwen3_moe", moe_intermediate_size=inner)
    one_by_one = logits_of(folder)

    def fuse(tensors):
        prefix = "model.layers.1.mlp.experts"
        gate, up, down = (
            torch.stack([tensors.pop(f"{prefix}.{i}.{name}_proj.weight") for i in range(6)])
            for name in ("gate", "up", "down")
        )
        for name, fused in {"gate_up": torch.cat([gate, up], 1), "down": down}.items():
            tensors[f"{prefix}.{name}_proj"] = fused.mT.contiguous() if transposed else fused

    assert torch.allclose(logits_of(rewrite(folder, fuse)), one_by_one, atol=1e-5)


def test_only_the_declared_prediction_layers_may_go_unused(folders, tmp_path):
    extra = {"model.layers.3.eh_proj.weight": torch.zeros(2, 2)}
    rewrite(changed(folders("deepseek_v3"), tmp_path), lambda tensors: tensors.update(extra))
    shapes = StoredTensors(Checkpoint(tmp_path)).shapes
    with pytest.raises(LoadError, match=r"no use for .*layers\.3\.eh_proj"):
        audit(Checkpoint(tmp_path), shapes)
    changed(folders("deepseek_v3"), tmp_path, num_nextn_predict_layers=1)
    assert audit(Checkpoint(tmp_path), shapes) > 0


def test_the_routers_bias_stays_in_float32(tmp_path):
    router = decoder_of(write_config(tmp_path, "glm4_moe"), torch.bfloat16).layers[1].mlp.router
    assert (router.weight.dtype, router.bias.dtype) == (torch.bfloat16, torch.float32)


def test_latent_attention_caches_one_short_vector_a_token(tmp_path):
    shape = decoder_of(write_config(tmp_path, "deepseek_v2")).layers[0].mixer.group.shape
    assert torch.Size(shape.cache_shape(1, 1)).numel() == 32 + 16


@pytest.mark.parametrize(
    ("kind", "fields", "context"),
    [
        ("mistral", {}, 512),
        ("qwen3", {"rope_scaling": {**YARN, "original_max_position_embeddings": 512}}, 4096),
    ],
    ids=str,
)
def test_the_longest_context(tmp_path, kind, fields, context):
    assert decoder_of(write_config(tmp_path, kind, **fields)).config.max_positions == context


@pytest.mark.parametrize(
    ("kind", "fields", "named"),
    [
        ("llama", {"rope_scaling": {"type": "spiral", "factor": 2}}, "'spiral'"),
        ("phi3", {"partial_rotary_factor": 0.5}, "short_factor has 12 values"),
        ("phimoe", {"num_experts_per_tok": 3}, "num_experts_per_tok is 3"),
        ("llama", {"rope_scaling": {"rope_type": "llama3"}}, "low_freq_factor"),
        ("qwen3", {"layer_types": ["linear_attention"] * 3}, "'linear_attention'"),
        ("qwen3_moe", {"num_experts_per_tok": 7}, "7 of 6 experts"),
        ("deepseek_v3", {"scoring_func": "softmax"}, "scoring_func 'softmax'"),
        ("deepseek_v3", {"n_group": 5}, "of 5 groups"),
    ],
    ids=str,
)
def test_what_cannot_be_run_is_refused_by_name(tmp_path, kind, fields, named):
    with pytest.raises(LoadError, match=named):
        decoder_of(write_config(tmp_path, kind, **fields))


@pytest.mark.parametrize(
    "kind", ["mistral", "gemma3_text", "gemma4_text", "qwen3_5_text", "gpt_oss"]
)
def test_cache_groups_under_pressure(folders, kind, monkeypatch):
    """Pools so small that pages and snapshots are reused, in graphs' layouts, with preemption."""
    monkeypatch.setattr("vlm.backends.Backend.graph_sizes", lambda self, most: [2, 8])
    prompts = [MESSAGES, [user("ab " * 12)], [user("The lazy dog")], MESSAGES]
    roomy = Rig(folders(kind))
    options = {"max_tokens": 40, "logit_bias": {70: 50, 71: 50, 72: 50}}  # so that n-grams recur
    wanted = [roomy.run(roomy.prepare(each, **options))[0] for each in prompts]
    pools = {"kv_tokens": 160, "window_tokens": 72, "state_slots": 9, "least_accepted": 0}
    for draft in (None, "ngram"):
        rig = Rig(folders(kind), overlap=True, draft=draft, page_size=4, step_tokens=16, **pools)
        results = rig.run(*(rig.prepare(each, **options) for each in prompts))
        for ours, theirs in zip(results, wanted, strict=True):
            assert ours.tokens == theirs.tokens
            assert torch.allclose(ours.logits, theirs.logits, atol=1e-3)
        assert rig.scheduler.preemptions
        assert not draft or rig.scheduler.drafted > rig.scheduler.accepted


def test_logits_that_are_not_finite_end_that_request_alone(folders, tmp_path):
    """Its pages are then reused, with NaN left in them."""
    healthy = Rig(folders("qwen3"))
    bad, good = (healthy.prepare([user(text)]) for text in ("0123456789" * 3, "The lazy dog"))
    (wanted,) = healthy.run(good)
    poison = min(set(bad.prompt.token_ids) - {*good.prompt.token_ids, *wanted.tokens})
    folder = changed(folders("qwen3"), tmp_path)
    rewrite(folder, lambda tensors: tensors["model.embed_tokens.weight"][poison].fill_(torch.inf))
    rig = Rig(folder, overlap=True, kv_tokens=128, page_size=16)
    for failed, ours in (rig.run(bad, good), rig.run(bad, good)):
        assert "not finite" in failed.last.error and not failed.tokens
        assert ours.tokens == wanted.tokens


def test_a_fine_tune_stops_at_its_tokenizers_end_token(tmp_path):
    frontend = Frontend(Checkpoint(write_config(tmp_path, "llama", eos_token_id=7)))
    assert frontend.eos_ids == {7, frontend.tokenizer.controls["<|im_end|>"]}


def test_tokenizer_files_that_disagree_are_refused(tmp_path):
    listed = {"added_tokens_decoder": {"999": {"content": "<|far|>"}}, "chat_template": "x"}
    write_json(write_config(tmp_path, "llama") / "tokenizer_config.json", listed)
    with pytest.raises(LoadError, match=r"<\|far\|> the id 999"):
        Frontend(Checkpoint(tmp_path))


def test_the_public_interface_answers_text_and_refuses_a_picture(folders):
    folder = folders("deepseek_v3")
    with start(folder) as model:
        with pytest.raises(InvalidInput, match="picture"):
            model.ask("What is this?", scene(64, 64))
        reply = model.chat(MESSAGES, max_tokens=8, temperature=0, ignore_eos=True)
    assert reply.token_ids == expected(folder)[1]


def test_a_checkpoint_with_no_head_embeds_and_says_why_it_cannot_chat(folders, tmp_path):
    rewrite(changed(folders("qwen3"), tmp_path), lambda tensors: tensors.pop("lm_head.weight"))
    with start(tmp_path) as model:
        with pytest.raises(InvalidInput, match="no language model head"):
            model.ask("Hello")
        (vector,) = model.embed([MESSAGES])
    reference = AutoModelForCausalLM.from_pretrained(folders("qwen3")).model
    state = reference(torch.tensor([expected(folders("qwen3"))[0]])).last_hidden_state[0, -1]
    assert torch.allclose(torch.from_numpy(vector), state / state.norm(), atol=1e-4)
