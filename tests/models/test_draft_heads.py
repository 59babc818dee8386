"""The draft heads against independent code, and the checkpoints that they take or refuse."""

import copy
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file

from tests.support.backbones import rewrite, write_backbone
from tests.support.checkpoints import write_qwen2_5_vl
from tests.support.drafts import LIVE, add_nextn, narrow, plain_eagle, write_eagle
from tests.support.families import load_oracle, write_qwen3_5, write_qwen3_vl
from tests.support.oracle import hf_inputs
from tests.support.pictures import scene, user
from tests.support.ranks import start
from tests.support.rig import Rig
from vlm import VLM, LoadError
from vlm.backends import Backend
from vlm.checkpoint import Checkpoint
from vlm.layers.weights import Weights
from vlm.models.families import eagle
from vlm.models.loading.loader import build
from vlm.models.loading.sources import Audit, RandomTensors
from vlm.runtime.batches import buffer_index

TAPS = "eagle_aux_hidden_state_layer_ids"


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return narrow(write_qwen2_5_vl(tmp_path_factory.mktemp("qwen"), num_hidden_layers=8))


def rounds(rig, job):
    """For each round of one request: the tokens known before it, and its last pass's logits."""
    head, made = rig.model.draft_head, []
    guess = head._head

    def spy(*arguments):
        made.append(guess(*arguments))
        return made[-1]

    head._head = spy
    tokens = torch.tensor([*job.prompt.token_ids, *rig.run(job)[0].tokens])
    logits, chunks = iter(made), [c for plan in rig.plans for c in plan.decodes if c.drafted]
    assert 0 < rig.scheduler.accepted < rig.scheduler.drafted
    return [
        (tokens[: c.start + 1], [next(logits) for _ in range(c.drafted)][-1][: c.drafted])
        for c in chunks
    ]


@pytest.mark.parametrize(
    ("layout", "taps", "graphs"),
    [
        ({}, [2, 4, 5], []),
        ({"eagle_config": {TAPS: [0, 2, 6]}}, [1, 3, 7], [2, 16]),
        ({"speculators": True, "norm_before_residual": True, TAPS: [0, 3, 7]}, [0, 3, 7], []),
    ],
    ids=["default", "specforge", "speculators"],
)
@torch.inference_mode()
def test_eagle3_with_pictures(qwen, tmp_path, monkeypatch, layout, taps, graphs):
    monkeypatch.setattr("vlm.backends.Backend.graph_sizes", lambda self, rows: graphs)
    folder = write_eagle(tmp_path / "head", 96, **layout)
    rig = Rig(qwen, draft=folder, step_tokens=13, page_size=4, least_accepted=0.7)
    messages = [user("Look: ", scene(140, 84, 1), scene(56, 112, 2), "What is this?")]
    job = rig.prepare(messages, max_tokens=60)
    oracle = transformers.AutoModelForImageTextToText.from_pretrained(qwen, dtype=torch.float32)
    given = hf_inputs(transformers.AutoProcessor.from_pretrained(qwen), messages)
    pixels = torch.cat([rig.patches(item).flatten(0, 1) for item in job.prompt.items])
    if pixels.shape != given["pixel_values"].shape:  # a still has one time slice here
        pixels = pixels.view(len(pixels), 3, 1, -1).expand(-1, -1, 2, -1).flatten(1)
    table = oracle.get_input_embeddings().weight
    if layout.get("speculators"):
        table = rig.model.draft_head._embedding.table
        assert not torch.equal(table, oracle.get_input_embeddings().weight)

    made = rounds(rig, job)
    assert any(not plan.decodes[0].drafted for plan in rig.plans[9:-1]), "it should also rest"
    for ids, logits in made:
        kinds, grids = (ids == oracle.config.image_token_id)[None], given["image_grid_thw"]
        positions = oracle.model.get_rope_index(ids[None], kinds.int(), grids)[0]
        inputs = {"pixel_values": pixels, "image_grid_thw": grids, "position_ids": positions}
        states = oracle(ids[None], **inputs, output_hidden_states=True).hidden_states
        embedded = torch.where(kinds.T, states[0][0], table[ids])
        expected = plain_eagle(
            folder,
            [states[tap][0, :-1] for tap in taps],
            embedded[1:],
            table,
            positions[:, 0, 1:],
            len(logits),
            layout.get("norm_before_residual"),
        )
        assert torch.allclose(logits, expected, atol=1e-3)


def test_a_batch_drafts_what_each_request_would_alone(qwen, tmp_path):
    head = write_eagle(tmp_path / "head", 96)

    def drafts(max_running):
        rig = Rig(qwen, draft=head, max_running=max_running, page_size=2, least_accepted=0)
        made, uneven, propose = {}, [], rig.runner._drafter.propose

        def spy(decodes):
            propose(decodes)
            uneven.append(len({c.drafted for c in decodes}) > 1)
            for c in (c for c in decodes if c.drafted):
                cells = [buffer_index(c.request_slot, index) for index in range(c.start, c.end)]
                made[c.id, c.start] = rig.runner._sampler.tokens[cells].tolist()

        rig.runner._drafter.propose = spy
        texts = ["A fox", "The dog is lazy", "Quick, brown", "Jumps over"]
        jobs = [rig.prepare([user(x)], max_tokens=9 + 4 * i) for i, x in enumerate(texts)]
        rig.run(*jobs)
        return made, any(uneven)

    (alone, _), (together, uneven) = drafts(1), drafts(4)
    assert uneven and together == alone


def test_eagle3_beside_deepstack(tmp_path):
    folder = narrow(write_qwen3_vl(tmp_path))
    drafting = Rig(folder, draft=write_eagle(tmp_path / "head", 160), step_tokens=9)
    plain, ours = (
        rig.run(rig.prepare([user(scene(200, 150, 1), "What?")], max_tokens=20))[0]
        for rig in (Rig(folder), drafting)
    )
    assert ours.tokens == plain.tokens and drafting.scheduler.drafted


@pytest.mark.parametrize("kind", ["glm4_moe", "deepseek_v3"])
@torch.inference_mode()
def test_nextn_against_transformers(tmp_path, kind):
    from transformers import modeling_layers

    if not hasattr(modeling_layers, "MtpModel"):
        pytest.skip("this transformers has no multi-token prediction")
    folder = add_nextn(narrow(write_backbone(tmp_path, kind)))
    rig = Rig(folder, draft="nextn", step_tokens=7, least_accepted=0)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    model._keys_to_ignore_on_load_unexpected = [r"model\.layers\.3.*"]
    layer = modeling_layers.MtpModel.from_pretrained(model)

    for ids, logits in rounds(rig, rig.prepare([user("The quick brown fox")], max_tokens=24)):
        states, ids = model.model(ids[None, :-1]).last_hidden_state, ids[None, 1:]
        for ours in logits:
            positions = torch.arange(ids.shape[1])[None] + 1
            own = layer.forward_layer(0, states, positions, None, input_ids=ids)[:, -1:]
            assert torch.allclose(ours, model.lm_head(own)[0, 0], atol=1e-3)
            states, ids = torch.cat([states, own], 1), torch.cat([ids, ours.argmax().view(1, 1)], 1)


@torch.inference_mode()
def test_qwen3_5s_draft_layer_against_transformers_parts(tmp_path):
    """transformers skips `mtp`, so the layer is put together from its classes."""
    folder = narrow(write_qwen3_5(tmp_path))
    rig = Rig(folder, draft="nextn", step_tokens=7, least_accepted=0)
    oracle = load_oracle(folder)
    model, head = oracle.model.language_model, torch.nn.Module()
    head.layers, head.fc = copy.deepcopy(model.layers[-1:]), torch.nn.Linear(256, 128, bias=False)
    for name in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"):
        head.add_module(name, copy.deepcopy(model.norm))
    stored = load_file(folder / "model.safetensors")
    head.load_state_dict({name[4:]: x for name, x in stored.items() if name.startswith("mtp.")})

    for ids, logits in rounds(rig, rig.prepare([user("The quick brown fox")], max_tokens=16)):
        states, ids = model(ids[None, :-1]).last_hidden_state, ids[None, 1:]
        for ours in logits:
            embedded = head.pre_fc_norm_embedding(model.embed_tokens(ids))
            x = head.fc(torch.cat([embedded, head.pre_fc_norm_hidden(states)], -1))
            angles = model.rotary_emb(x, 1 + torch.arange(ids.shape[1]).expand(3, 1, -1))
            own = head.norm(head.layers[0](x, position_embeddings=angles))[:, -1:]
            assert torch.allclose(ours, oracle.lm_head(own)[0, 0], atol=1e-3)
            states, ids = torch.cat([states, own], 1), torch.cat([ids, ours.argmax().view(1, 1)], 1)


def test_qwen3_5_is_exact_through_rejected_drafts_after_a_picture(tmp_path):
    folder, messages = narrow(write_qwen3_5(tmp_path)), [user(scene(200, 150, 1), "What?")]
    drafting = Rig(folder, draft="nextn", overlap=True, least_accepted=0)
    plain, ours = (x.run(x.prepare(messages, max_tokens=24))[0] for x in (Rig(folder), drafting))
    assert ours.tokens == plain.tokens and torch.allclose(ours.logits, plain.logits, atol=1e-3)
    assert 0 < drafting.scheduler.accepted < drafting.scheduler.drafted


@pytest.mark.parametrize(
    ("head", "model", "taps"),
    [
        ("EAGLE3-Qwen2.5-VL-7B", "Qwen2.5-VL-7B-Instruct", [2, 14, 25]),
        ("EAGLE3-Qwen3-VL-4B", "Qwen3-VL-4B-Instruct", [2, 18, 33]),
    ],
)
def test_the_trainers_configs_take_the_listed_tensors(shared, head, model, taps):
    folder, meta = shared / "checkpoints", Backend(torch.device("meta"), torch.float32)
    lines = (folder / head / "tensors.txt").read_text().splitlines()
    listed = (line.split(maxsplit=1) for line in lines if not line.startswith("#"))
    source = Audit({name: tuple(map(int, shape[1:-1].split(","))) for name, shape in listed})
    decoder = build(Checkpoint(folder / model), RandomTensors(), meta).decoder
    made = eagle.build(Checkpoint(folder / head), Weights(source, meta), decoder)
    source.check_all_taken()
    assert made.auxiliary_layers == taps
    assert made._rope.axes == decoder.config.layers[0].mixer.rope.axes


def test_a_head_with_random_weights(qwen, tmp_path):
    head = write_eagle(tmp_path / "head", 96)
    (head / "model.safetensors").unlink()
    with start(qwen, random_weights=True, draft_model=head) as model:
        assert len(model.ask("Hi", max_tokens=9, ignore_eos=True).token_ids) == 9


@pytest.mark.parametrize(
    ("layout", "change", "message"),
    [
        ({"width": 64}, None, r"for another model.*\(64, 384\), not \(96, 384\)"),
        ({TAPS: [1, 2, 8]}, None, r"layers \[1, 2, 8\], but the model has 8"),
        ({"ids": [*LIVE, 384]}, None, "d2t points outside"),
        ({}, lambda tensors: tensors.pop("d2t"), "head: the checkpoint lacks the tensor d2t"),
        ({}, lambda tensors: tensors.update(extra=torch.ones(1)), "no use for .* extra"),
        ({"quantization_config": {"bits": 4}}, None, "quantized heads"),
    ],
    ids=["width", "taps", "offsets", "missing", "left over", "quantized"],
)
def test_a_wrong_head(qwen, tmp_path, layout, change, message):
    head = write_eagle(tmp_path / "head", **{"width": 96, **layout})
    with pytest.raises(LoadError, match=message):
        Rig(qwen, draft=rewrite(head, change) if change else head)


def test_what_cannot_draft(qwen, tmp_path):
    with pytest.raises(LoadError, match="has no NextN layer"):
        Rig(qwen, draft="nextn")
    with pytest.raises(LoadError, match="not an EAGLE3 head"):
        Rig(qwen, draft=shutil.copytree(qwen, tmp_path / "copy"))
    with pytest.raises(LoadError, match="draft_model is ngram, nextn or an EAGLE3 head"):
        VLM(qwen, draft_model="./ngrams")
