"""The transformers side of `vlm bench --baseline`."""

import io
import json
from unittest.mock import AsyncMock, MagicMock

from tests.support.pictures import scene, user
from tests.support.server import picture
from vlm import baseline
from vlm_api.cli import main
from vlm_api.cli.commands import bench


def test_a_batch_is_padded_though_the_tokenizer_has_no_pad_token(tiny_qwen, monkeypatch, capsys):
    assert "pad_token" not in (tiny_qwen / "tokenizer_config.json").read_text()
    small, large = (
        {"messages": [user(picture(scene(side, side)), "What?")], "max_tokens": 2}
        for side in (56, 112)
    )
    runs = {"both": (2, [small, small, large])}
    order = {"model": str(tiny_qwen), "options": {"device": "cpu"}, "runs": runs}
    monkeypatch.setattr("sys.stdin", io.StringIO(json.dumps(order)))
    baseline.main()
    _, ((*_, short, _), (*_, long, _)) = json.loads(capsys.readouterr().out)["both"]
    assert long - short == 16 - 4  # the pictures' tokens, and no padding


def test_prompts_of_other_lengths_are_warned_of(monkeypatch, caplog):
    ours = {"tiled": {"prompt_tokens": 1040}, "one-tile": {"prompt_tokens": 285}}
    theirs = {f"{name}, transformers": {"prompt_tokens": 1050} for name in ours}
    monkeypatch.setattr(bench, "local", MagicMock(baseline=lambda *_: theirs))
    monkeypatch.setattr(bench, "_measure", AsyncMock(return_value=("tiny", ours)))
    assert main(["bench", "--only=tiled,one-tile", "--scale=0.1", "--baseline"]) == 0
    (warning,) = caplog.messages
    assert warning.startswith("one-tile") and "285 tokens, its 1050" in warning
