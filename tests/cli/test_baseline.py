"""The transformers side of `vlm bench --baseline`."""

import io
import json

from tests.support.pictures import scene, user
from tests.support.server import picture
from vlm import baseline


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
