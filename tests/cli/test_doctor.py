"""`vlm doctor`, and the commands that manage downloads."""

import json
import subprocess

import pytest

from tests.support.checkpoints import SMOLVLM2, write_json
from vlm import __version__
from vlm.config import EngineConfig
from vlm.engine import doctor
from vlm.findings import Examine
from vlm.models.registry import BETTER_MODELS, better_model
from vlm.runtime.examiner import examine, predict
from vlm.wire import Load
from vlm_api.cli import main

GIB = 2**30


@pytest.fixture
def quick(monkeypatch, capsys):
    """The command, with its examiner in this process, which has imported torch already."""

    class Examiner:
        def ask(self, question, _):
            if isinstance(question, Examine):
                self.order, examined = question, examine(question.config, question.card)
                self.device = examined.device
                return examined
            config = self.order.config.on_device(self.device.memory)
            return predict(config, question, self.order.card, self.order.cards)

        def close(self):
            pass

    monkeypatch.setattr(doctor, "_Examiner", Examiner)
    return lambda *words: (main(["doctor", *map(str, words)]), capsys.readouterr().out)


def test_it_predicts_what_the_engine_chooses(qwen, tiny_qwen, capsys):
    assert main(["doctor", str(tiny_qwen), "--device=cpu", "--dtype=float32", "--json"]) == 0
    report, limits = json.loads(capsys.readouterr().out), qwen._model._engine.loaded.intake.limits
    assert report["supported"] and {"decoders", "torch"} <= {x["name"] for x in report["checks"]}
    assert (report["context"], report["picture_tokens"], report["max_running"]) == (
        limits.max_model_len,
        limits.max_slice_tokens,
        limits.max_running,
    )


def test_it_proposes_a_layout_for_several_cards(quick, shared, tmp_path):
    def propose(name, card, cards, *more, **fields):
        config = json.loads((shared / f"checkpoints/{name}/config.json").read_text())
        config["text_config"] |= fields
        write_json(tmp_path / "config.json", config)
        status, text = quick(tmp_path, "--card", card, "--cards", cards, "--json", *more)
        return status, json.loads(text)

    assert propose("Qwen3-VL-8B-Instruct", "80GB", 4)[1]["layout"] == "--data-parallel 4"
    status, report = propose("Qwen3-VL-8B-Instruct", "4GB", 2)
    assert status == 1 and "no layout of 2 cards" in report["why_not"]

    # With an eighth of its experts it takes 95 GB: more than one of these two machines has.
    report = propose("Kimi-K2.5", "40GB", 4, "--cards-per-machine=2", n_routed_experts=48)[1]
    assert report["layout"] == "--pipeline-parallel 2 --data-parallel 2 --expert-parallel"
    first, last = report["stages"]
    assert (first["first_layer"], first["last_layer"] + 1) == (0, last["first_layer"])
    assert first["weights_bytes"] == pytest.approx(last["weights_bytes"], rel=0.06)
    assert first["weights_bytes"] + first["cache_bytes"] < 40e9 and report["context"] >= 32768
    (tensor,) = (x for x in report["alternatives"] if "expert" not in x["layout"])
    assert tensor["kv_tokens"] < 2 * report["kv_tokens"]


def test_it_plans_for_another_card_from_the_config_alone(quick, shared, tmp_path):
    config = shared / "checkpoints/Qwen3-VL-8B-Instruct/config.json"
    (tmp_path / "config.json").write_bytes(config.read_bytes())
    status, text = quick("--model", tmp_path, "--card", "22GiB", "--device=cpu", "--json")
    report = json.loads(text)
    assert (status, report["weights_bytes"]) == (0, 2 * 8_767_123_696)
    assert report["context"] >= 16000 and report["picture_tokens"] >= 4096

    status, text = quick(tmp_path, "--card", "12GiB", "--device=cpu")
    assert status == 1 and "the weights need 17.5 GB" in text
    assert "-> they would fit with --quantization int4 (7.4 GB)" in text
    assert "vlm serve --model Qwen/Qwen3-VL-4B-Instruct" in text


@pytest.mark.parametrize(
    ("name", "gigabytes"),
    [
        ("Phi-4-multimodal-instruct", 11.1),
        ("MiniCPM-V-2_6", 16.2),
        ("VILA1.5-3b", 6.3),
        ("InternVL3-8B-hf", 15.9),  # it stores a head, though its config does not say so
        ("Mistral-Small-3.1-24B-Instruct-2503", 48.0),
    ],
)
def test_it_weighs_a_published_config(quick, shared, tmp_path, name, gigabytes):
    config = shared / "checkpoints" / name / "config.json"
    (tmp_path / "config.json").write_bytes(config.read_bytes())
    status, text = quick(tmp_path, "--card", "80GiB", "--device=cpu", "--json")
    assert (status, round(json.loads(text)["weights_bytes"] / 1e9, 1)) == (0, gigabytes)


@pytest.mark.parametrize(
    ("name", "line"), [("gemma-3-4b-it", "sliding windows of 1024"), ("Qwen3.5-0.8B", "slots of")]
)
def test_it_shows_the_other_cache_groups(quick, shared, tmp_path, name, line):
    config = json.loads((shared / "checkpoints" / name / "config.json").read_text())
    write_json(tmp_path / "config.json", config["text_config"])
    status, text = quick(tmp_path, "--card", "24GiB", "--device=cpu")
    assert status == 0 and line in text


def test_each_problem_has_a_remedy(quick, tmp_path, monkeypatch):
    write_json(tmp_path / "config.json", {"model_type": "bert"})
    monkeypatch.setattr(doctor, "_CODECS", ("h264", "h299"))
    monkeypatch.setattr(doctor, "_LEAST_SHARED_MEMORY", 2**60)
    status, text = quick(tmp_path, "--device=cpu", "--json")
    report = json.loads(text)
    faults = {check["name"]: check for check in report["checks"] if check["status"] != "ok"}
    assert (status, report["supported"]) == (1, False)
    assert "'bert' is not supported" in faults["model"]["found"]
    assert faults["decoders"]["found"].endswith("cannot decode h299")
    assert all(check["remedy"] for check in faults.values())


@pytest.mark.parametrize(
    ("model", "gibibytes"), [x for x in BETTER_MODELS.items() if "Qwen" in x[0]]
)
def test_a_suggested_model_fits_the_smallest_card_that_it_is_suggested_for(
    shared, model, gibibytes
):
    card, folder = int(gibibytes * GIB) + 1, shared / "checkpoints" / model.partition("/")[2]
    assert better_model(card).endswith(f"vlm serve --model {model}")
    assert 2000 <= predict(EngineConfig(), Load(str(folder), []), card).context < 8192


@pytest.mark.parametrize("gibibytes", [0, 2, 16, 24])
def test_nothing_is_suggested_where_the_default_is_right(gibibytes):
    assert better_model(gibibytes * GIB) is None


@pytest.mark.weights
def test_a_pulled_model_is_listed(capsys):
    assert main(["pull", SMOLVLM2, "--transcriber", "openai/whisper-tiny"]) == 0
    assert "snapshots" in capsys.readouterr().out
    assert main(["models", "--json"]) == 0
    listing = json.loads(capsys.readouterr().out)
    assert {SMOLVLM2, "openai/whisper-tiny"} <= {
        x["model"] for x in listing["cached"] if x["complete"]
    }
    assert {"model_type": "smolvlm", "title": "SmolVLM2"} in listing["families"]


def test_bash_completes_a_flag(capsys):
    assert main(["completion", "bash"]) == 0
    typed = 'COMP_WORDS=(vlm serve --max-mo); COMP_CWORD=2; _shtab_vlm; echo "${COMPREPLY[@]}"'
    script = f"{capsys.readouterr().out}\n{typed}"
    done = subprocess.run(["bash"], input=script, capture_output=True, text=True)
    assert done.stdout.split() == ["--max-model-len"]


def test_the_version(capsys):
    with pytest.raises(SystemExit):
        main(["--version"])
    assert capsys.readouterr().out == f"vlm {__version__}\n"
