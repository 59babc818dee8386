"""Captioning under an adapter, and what adapters, heads and ranks ask of Ray."""

import json
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.batch.stand_in import Echo, stored, write
from vlm import CaptionStage, InvalidInput, LoadError
from vlm.batch.job import CaptionJob
from vlm.batch.runners.cluster import _placement
from vlm.batch.store.state import model_settings
from vlm.config import engine_config

LORA = {"a": "a", "b": "b"}


@pytest.fixture
def run(tiny_qwen):
    """A job whose state is that of real files, though no model reads them."""
    write(
        [f"{name}/adapter_{file}" for name in LORA for file in ("config.json", "model.safetensors")]
    )
    write(["p/1.jpg", "p/2.jpg"])

    def run(model=None, limit=None, overwrite=False, **engine):
        config, workers = engine_config(tiny_qwen, {"served_model_name": "tiny", **engine}), Echo()
        workers.model = lambda chosen: model_settings(config.model, config, chosen)
        options = {"output": "o.jsonl", "model": model, "limit": limit, "overwrite": overwrite}
        return len(list(CaptionJob("p", "", options).run(workers)))

    return run


def test_a_job_resumes_only_under_its_own_adapter(run):
    assert run("a", limit=1, lora=LORA) == 1
    with pytest.raises(InvalidInput, match=r"the adapter \S+/a, not \S+ with the adapter \S+/b;"):
        run("b", lora=LORA)
    with pytest.raises(InvalidInput, match=r"the adapter \S+/a, not \S+;"):
        run(lora=LORA)
    with pytest.raises(InvalidInput, match="begun with another model"):
        run("a", lora={"a": "b"})
    shutil.move("a", "moved")
    assert run("renamed", lora={"renamed": "moved"}) == 1


@pytest.mark.parametrize("file", ["adapter_config.json", "adapter_model.safetensors"])
def test_changed_adapter_files_stop_a_resume(run, file):
    run("a", limit=1, lora=LORA)
    write({f"a/{file}": "trained further"})
    with pytest.raises(InvalidInput, match=r"the adapter \S+/a have changed"):
        run("a", lora=LORA)


def test_what_does_not_change_answers_is_not_stored(run):
    run(limit=1)
    before = (path := Path(".o.jsonl.vlm/job.json")).read_bytes()
    assert json.loads(before)["settings"].keys() == {"model", "prompt", "max_tokens"}
    with pytest.raises(InvalidInput, match="begun with another model"):
        run("a", lora=LORA)
    assert run("tiny", lora=LORA, tensor_parallel=2, draft_model="ngram") == 1
    assert path.read_bytes() == before


def test_an_unknown_adapter_is_refused_before_rows_are_overwritten(run):
    run()
    with pytest.raises(InvalidInput, match="there is no model 'c'"):
        run("c", overwrite=True, lora=LORA)
    assert len(stored("o.jsonl")) == 2


def test_the_stage_uses_its_one_adapter(monkeypatch):
    monkeypatch.setattr("vlm.batch.runners.stage.BatchEngine", lambda config, question: question)
    assert CaptionStage("tiny", lora={"a": "a"})._engine.options["model"] == "a"
    with pytest.raises(LoadError, match="only one adapter"):
        CaptionStage("tiny", lora=LORA)


@pytest.fixture
def place(monkeypatch):
    """On a cluster that exists only as a list, with so many GPUs on each node."""

    def place(gpus, replicas=None, **options):
        nodes = [
            {"Alive": True, "Resources": {"CPU": 16} | ({"GPU": n} if n else {})} for n in gpus
        ]
        monkeypatch.setitem(sys.modules, "ray", SimpleNamespace(nodes=lambda: nodes))
        return _placement(replicas, engine_config("acme/model", options))

    return place


@pytest.mark.parametrize(
    ("gpus", "ranks", "replicas", "asked"),
    [([4, 3, 1], 1, 8, (1, 1)), ([4, 3, 1], 2, 3, (2, 2)), ([0], 2, 1, (0, 16))],
)
def test_a_replica_takes_a_gpu_for_each_rank(place, gpus, ranks, replicas, asked):
    placement = place(gpus, tensor_parallel=ranks)
    assert (placement.replicas, (placement.gpus, placement.cpus)) == (replicas, asked)


@pytest.mark.parametrize(("gpus", "replicas"), [([1], None), ([3, 1], 2)])
def test_ranks_that_fit_a_node_stay_on_one_and_never_fall_back_to_cpus(place, gpus, replicas):
    with pytest.raises(LoadError, match="each takes 2 on one node"):
        place(gpus, replicas, tensor_parallel=2)


def test_ranks_that_fit_no_node_are_placed_by_their_engine(place):
    options = {"tensor_parallel": 8, "pipeline_parallel": 2}
    placement = place([8] * 5, **options)
    assert (placement.replicas, placement.gpus, placement.config.ray) == (2, 0, "auto")
    with pytest.raises(LoadError, match="the GPUs for 0 engines of 16 ranks, not 1"):
        place([8, 7], **options)


def test_folders_are_named_for_any_node(place):
    write(["a/file", "head/file", "ngram/file"])
    config = place([0], lora={"z": "acme/z", "a": "a"}, draft_model="head").config
    assert list(config.lora.items()) == [("z", "acme/z"), ("a", str(Path.cwd() / "a"))]
    assert config.draft_model == str(Path.cwd() / "head")
    assert place([0], draft_model="ngram").config.draft_model == "ngram"
