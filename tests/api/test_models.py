"""Adapters over REST: listed, chosen by `model`, and named in each answer."""

import httpx
import openai
import pytest

from tests.api.scripted import scripted_server
from tests.engine.adapted import write_adapter
from tests.support.server import Server

HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def worker(tiny_qwen):
    with scripted_server(tiny_qwen, ("charts", "acme/receipts")) as running:
        running.script = "Hi there"
        yield running


def post(worker, path, **body):
    return httpx.post(str(worker.client.base_url.join(path)), json=body, timeout=60)


def test_adapters_are_listed_with_their_parent(worker):
    cards = worker.client.models.list().data
    parents = [("tiny", None), ("charts", "tiny"), ("acme/receipts", "tiny")]
    assert [(card.id, card.parent) for card in cards] == parents
    assert [worker.client.models.retrieve(card.id) for card in cards] == cards
    with pytest.raises(openai.NotFoundError, match="choose from"):
        worker.client.models.retrieve("acme")


@pytest.mark.parametrize(
    ("given", "name", "number"),
    [
        (None, "tiny", 0),
        ("", "tiny", 0),
        ("tiny", "tiny", 0),
        ("acme/receipts", "acme/receipts", 2),
    ],
)
def test_an_answer_names_what_gave_it(worker, given, name, number):
    chat, respond = worker.client.chat.completions.create, worker.client.responses.create
    usage = {"stream_options": {"include_usage": True}}
    for answers in (
        lambda: [chat(model=given, messages=HELLO)],
        lambda: chat(model=given, messages=HELLO, stream=True, **usage),
        lambda: [respond(model=given, input="Hello")],
        lambda: [
            e.response
            for e in respond(model=given, input="Hi", stream=True)
            if "response" in dict(e)
        ],
    ):
        assert {answer.model for answer in answers()} == {name}
        assert worker.request.prompt.adapter == number


def test_tokens_are_counted_alike_under_an_adapter(worker):
    for body in ({"messages": HELLO}, {"prompt": "Hello"}):
        counted = post(worker, "/tokenize", model="charts", **body).raise_for_status()
        assert counted.json() == post(worker, "/tokenize", **body).json()


@pytest.mark.parametrize(
    "path", ["/v1/chat/completions", "/v1/responses", "/v1/embeddings", "/tokenize"]
)
def test_an_unknown_model_is_a_404_that_lists_the_names(worker, path):
    response = post(worker, path, model="chart")
    error = response.json()["error"]
    assert (response.status_code, error["code"], error["param"]) == (
        404,
        "model_not_found",
        "model",
    )
    assert "'tiny', 'charts', 'acme/receipts'" in error["message"]


def test_embeddings_name_their_adapter(tiny_qwen, tmp_path):
    flags = ["--served-model-name=tiny", "--device=cpu", "--dtype=float32", "--no-ui"]
    adapter = write_adapter(tmp_path, tiny_qwen)
    with Server(tiny_qwen, *flags, f"--lora=a={adapter}") as server, server.client() as client:
        base, adapted = (
            client.embeddings.create(model=name, input="Hello", encoding_format="float")
            for name in ("tiny", "a")
        )
    assert (base.model, adapted.model) == ("tiny", "a")
    assert base.data[0].embedding != pytest.approx(adapted.data[0].embedding, abs=1e-3)
