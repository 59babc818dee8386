"""Grok-2, against an oracle of transformers' parts. No file of xAI's was at hand."""

import shutil

import pytest
import torch

from tests.support.checkpoints import write_json
from tests.support.grok import CONFIG, assembled_oracle, tensor_shapes, write_grok
from tests.support.oracle import hf_greedy
from tests.support.pictures import user
from tests.support.rig import Rig
from tests.support.rounding import check_rounding_on_gpu
from vlm import LoadError
from vlm.backends import Backend
from vlm.backends.group import Group
from vlm.backends.mesh import Mesh
from vlm.backends.reference.quantized import dequantize
from vlm.checkpoint import Checkpoint
from vlm.config import EngineConfig
from vlm.engine.frontend import Frontend
from vlm.models.loading.loader import audit, build
from vlm.models.loading.sources import StoredTensors
from vlm.runtime.examiner import predict
from vlm.verify.reference import why_absent
from vlm.wire import Load

MESSAGES = [
    {"role": "system", "content": " Be brief.\n"},
    user("12 <|separator|>"),
    {"role": "assistant", "content": "No."},
    user("Why?"),
]
# With three likely tokens and a penalty, drafts are often right and often wrong.
FEW = {"logit_bias": dict.fromkeys([70, 71, 200], 50), "frequency_penalty": 1.0, "max_tokens": 30}
TEXTS = ["The quick brown fox", "ab ab ab ab", "The quick brown"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_grok(tmp_path_factory.mktemp("grok"))


@pytest.fixture(scope="module")
def sharpened(tmp_path_factory):
    return write_grok(tmp_path_factory.mktemp("sharpened"), attn_temperature_len=36)


def test_logits_and_greedy_tokens(folder):
    rig = Rig(folder, step_tokens=24)
    job = rig.prepare(MESSAGES)
    tokens, logits = hf_greedy(
        assembled_oracle(), {"input_ids": torch.tensor(job.prompt.token_ids)[None]}, 8
    )
    for ours in (*rig.run(job), *rig.run(job)):
        assert (ours.logits - logits).abs().max() < 1e-3 and ours.tokens == tokens


def test_the_prompt_and_what_ends_a_reply(folder):
    rig = Rig(folder)
    ids, tokenizer = rig.prepare(MESSAGES).prompt.token_ids.tolist(), rig.frontend.tokenizer
    turns = ["System: Be brief.", "Human: 12 <|separator|>", "Assistant: No.", "Human: Why?"]
    pieces = [*map(tokenizer.token_bytes, ids)]
    assert b"".join(pieces).decode() == "<|separator|>\n\n".join([*turns, "Assistant:"])
    assert ids.count(1) == 4 and b"Human" in pieces and b"12" not in pieces
    assert rig.frontend.eos_ids == {1, 2}


def test_attention_sharpens_only_past_its_length(folder, sharpened):
    rigs = Rig(folder), Rig(sharpened)
    jobs = [rig.prepare([user("Hi")], max_tokens=40, logit_bias={70: 100}) for rig in rigs]
    plain, ours = (rig.run(job)[0].logits for rig, job in zip(rigs, jobs, strict=True))
    first = 37 - (len(jobs[0].prompt) - 1)  # the row of the token at index 37
    assert torch.equal(ours[:first], plain[:first])
    assert (ours - plain)[first:].abs().amax(1).min() > 1e-4


def test_chunks_preemption_drafts_and_graphs(sharpened, monkeypatch):
    roomy = Rig(sharpened)
    alone = [roomy.run(roomy.prepare([user(text)], **FEW))[0] for text in TEXTS]
    monkeypatch.setattr("vlm.backends.Backend.graph_sizes", lambda self, most: [2, 32])
    sizes = {"page_size": 2, "step_tokens": 9, "kv_tokens": 100, "least_accepted": 0}
    rig = Rig(sharpened, overlap=True, draft="ngram", **sizes)
    results = rig.run(*(rig.prepare([user(text)], **FEW) for text in TEXTS))
    for ours, wanted in zip(results, alone, strict=True):
        assert ours.tokens == wanted.tokens
        assert torch.allclose(ours.logits, wanted.logits, atol=1e-3)
    assert rig.scheduler.preemptions and rig.scheduler.accepted < rig.scheduler.drafted


@pytest.mark.parametrize("quantization", [None, "int4"])
@pytest.mark.parametrize("pieces", [1, 4])
def test_each_rank_takes_its_shard_of_the_pieces(tmp_path, pieces, quantization):
    def down(folder, group, quantization=None):
        checkpoint, backend = Checkpoint(folder), Backend(torch.device("cpu"), torch.float32)
        backend.mesh, stored = Mesh(tensor=group), StoredTensors(checkpoint)
        audit(checkpoint, stored.shapes, quantization, mesh=backend.mesh)
        model = build(checkpoint, stored, backend, quantization=quantization)
        return model.decoder.layers[1].mlp.experts.down

    whole = down(write_grok(tmp_path / "whole", 1), Group())
    folder = write_grok(tmp_path / "cut", pieces)
    shards = [down(folder, Group(rank, 2), quantization) for rank in range(2)]
    assert isinstance(shards[0], torch.Tensor) == (quantization is None)
    joined = torch.cat([dequantize(shard, torch.float32) for shard in shards], 2)
    assert (joined - whole).norm() <= (0.1 * whole.norm() if quantization else 0)


def test_what_is_missing_or_unknown_is_named(folder, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "copy")
    (copy / "pytorch_model-00001-TP-002.safetensors").unlink()
    with pytest.raises(LoadError, match=r"has 2 pieces .* a file may be missing"):
        Rig(copy)
    write_json(copy / "config.json", CONFIG | {"rope_type": "yarn_log"})
    with pytest.raises(LoadError, match="rope_type is 'yarn_log'"):
        Rig(copy)
    write_json(copy / "tokenizer.tok.json", {"word_split": "V1"})
    with pytest.raises(LoadError, match=r"cannot read .*special_tokens"):
        Frontend(Checkpoint(copy))
    (copy / "tokenizer.tok.json").unlink()
    with pytest.raises(LoadError, match="hf download"):
        Frontend(Checkpoint(copy))
    write_json(copy / "config.json", {"model_type": "git", "architectures": ["GitForCausalLM"]})
    with pytest.raises(LoadError, match="'git' is not supported"):
        Frontend(Checkpoint(copy))


def test_it_says_that_nothing_independent_has_checked_it(folder, caplog):
    Frontend(checkpoint := Checkpoint(folder))
    assert "Grok-2 has not been compared with" in caplog.text
    assert "no model of type 'grok-2'" in why_absent(checkpoint)


def test_the_doctor_plans_the_published_sizes_on_eight_cards(tmp_path):
    sizes = {"hidden_size": 8192, "intermediate_size": 32768, "moe_intermediate_size": 16384}
    sizes |= {"num_attention_heads": 64, "num_key_value_heads": 8, "head_dim": 128}
    sizes |= {"num_hidden_layers": 64, "num_local_experts": 8, "vocab_size": 131072}
    write_json(tmp_path / "config.json", config := CONFIG | sizes)
    assert round(audit(Checkpoint(tmp_path), tensor_shapes(config)) / 1e9) == 270
    fit = predict(EngineConfig(tensor_parallel=8), Load(str(tmp_path), []), 140 << 30)
    assert (round(fit.weights_bytes / 1e9), fit.why_not) == (67, None)


@pytest.mark.gpu
def test_on_the_gpu_in_graphs(tmp_path, monkeypatch):
    folder = write_grok(tmp_path, head_dim=128, attn_temperature_len=8)
    texts = [TEXTS[0] * 9, *TEXTS]
    check_rounding_on_gpu(folder, texts, monkeypatch, max_running=4, kv_tokens=1024)
