"""Grammars on a real server. Random weights write nothing of any form unless they are made to."""

import base64
import io
import json
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import jsonschema
import openai
import pydantic
import pytest
from PIL import Image

from tests.support.pictures import scene, user
from tests.support.ranks import start
from tests.support.server import picture
from vlm import InvalidInput
from vlm.engine.grammar import check as grammar


class Line(pydantic.BaseModel):
    kind: Literal["food", "drink"]
    count: int = pydantic.Field(ge=1, le=99)


class Bill(pydantic.BaseModel):
    store: str = pydantic.Field(max_length=6)
    lines: list[Line] = pydantic.Field(min_length=1, max_length=2)
    total: float
    paid: bool | None


def schema(content):
    return {"type": "json_schema", "json_schema": {"name": "form", "schema": content}}


def tool(name, model):
    return openai.pydantic_function_tool(model, name=name)


@pytest.mark.parametrize("seed", range(3))
def test_parse_gives_a_pydantic_model(client, seed):
    completion = client.chat.completions.parse(
        model="tiny", messages=[user("Bill?")], response_format=Bill, temperature=1, seed=seed
    )
    assert isinstance(completion.choices[0].message.parsed, Bill)


def test_json_object(chat, server):
    (closing,) = server.http.post("/tokenize", json={"prompt": "}"}).json()["tokens"]
    reply = chat(response_format={"type": "json_object"}, logit_bias={closing: 100})
    assert json.loads(reply.choices[0].message.content) == {}


def test_a_number_ends_but_digits_in_a_string_go_on(chat, server):
    (seven,) = server.http.post("/tokenize", json={"prompt": "7"}).json()["tokens"]
    options = {"logit_bias": {seven: 100}, "max_tokens": 60}
    number = chat(response_format=schema({"type": "integer"}), **options)
    assert number.choices[0].message.content == "7" * 20
    string = chat(response_format=schema({"type": "string", "maxLength": 40}), **options)
    assert json.loads(string.choices[0].message.content) == "7" * 40
    for rule in ({"pattern": "^[0-9A-Z]{27}$"}, {"minLength": 27, "maxLength": 27}):
        account = chat(response_format=schema({"type": "string", **rule}), **options)
        assert json.loads(account.choices[0].message.content) == "7" * 27
    numbers = {"type": "array", "items": {"type": "integer"}, "minItems": 1, "maxItems": 1}
    listed = chat(response_format=schema(numbers), **options)
    assert json.loads(listed.choices[0].message.content) == [int("7" * 20)]


def test_odd_characters_in_a_choice_and_in_a_label(chat):
    answer = '\x7f{"bbox_2d": [1, 2, 3, 4], "label": "cup \\ud83d"}'
    extra = {"grounding": True, "detail": "original", "structured_outputs": {"choice": [answer]}}
    reply = chat([user(picture(scene(56, 56)))], extra, max_tokens=99)
    assert (reply.choices[0].message.content, reply.regions[0]["label"]) == (answer, "cup ?")


def test_grammars_share_a_batch_with_free_requests(chat):
    pattern, choices = r"[A-F]{3}/\d{20,30}é", ["naïve", 'say "no"', "a\\b\n", "<think>"]
    forms = [None, {"regex": pattern}, {"choice": choices}] * 4

    def ask(seed, form):
        extra = {"structured_outputs": form, "ignore_eos": not form}
        return chat(extra=extra, temperature=1, seed=seed, max_tokens=60).choices[0].message.content

    with ThreadPoolExecutor(12) as pool:
        texts = list(pool.map(ask, range(12), forms))
    assert [text for text in texts[1::3] if not re.fullmatch(pattern, text)] == []
    assert set(texts[2::3]) <= set(choices)
    assert texts == list(map(ask, range(12), forms))


def test_required_and_named_tools_are_enforced(chat, client):
    tools, options = [tool("bill", Bill), tool("line", Line)], {"max_tokens": 400}
    (choice,) = chat(
        tools=tools, tool_choice="required", parallel_tool_calls=False, **options
    ).choices
    (call,) = choice.message.tool_calls
    assert choice.finish_reason == "tool_calls" and choice.message.content is None
    {"bill": Bill, "line": Line}[call.function.name].model_validate_json(call.function.arguments)

    named = {"type": "function", "function": {"name": "line"}}
    with client.chat.completions.stream(
        model="tiny", messages=[user("Go")], tools=tools, tool_choice=named, **options
    ) as stream:
        (call,) = stream.get_final_completion().choices[0].message.tool_calls
    assert isinstance(call.function.parsed_arguments, Line)


def test_python_takes_the_same_options(qwen):
    reply = qwen.ask("Bill?", response_format=schema(tool("bill", Bill)["function"]["parameters"]))
    assert Bill.model_validate_json(reply.text).lines
    answer = '[{"bbox_2d": [28, 0, 56, 900], "label": "cup"}]'
    reply = qwen.ask(
        "Find it",
        scene(560, 280),
        max_pixels=280 * 140,
        grounding=True,
        structured_outputs={"choice": [answer]},
    )
    assert reply.text == answer and reply.regions[0].box == (56, 0, 112, 280)


def test_regions_are_in_the_upright_original(chat):
    file, exif = io.BytesIO(), Image.Exif()
    exif[0x0112] = 6  # stored on its side
    scene(1120, 560).save(file, "JPEG", exif=exif)
    turned = {"type": "file", "file": {"file_data": base64.b64encode(file.getvalue()).decode()}}
    answer = 'Picture 1: {"bbox_2d": [14, 28, 70, 280], "label": "cup"}'
    extra = {"grounding": True, "max_pixels": 140 * 280, "structured_outputs": {"choice": [answer]}}
    messages = [user(turned, picture(scene(56, 56)), "Find the cup")]
    whole = chat(messages, extra, max_tokens=99)
    assert whole.choices[0].message.content == answer
    assert whole.regions == [
        {"label": "cup", "box": [56, 112, 280, 1120], "point": None, "media": 0, "time": None}
    ]
    assert list(chat(messages, extra, max_tokens=99, stream=True))[-1].regions == whole.regions


CHAIN = {f"a{i}": {"$ref": f"#/$defs/a{i + 1}"} for i in range(6000)} | {"a6000": {}}
FLAG = {"type": "function", "function": {"name": "flag", "parameters": {"type": "boolean"}}}


@pytest.mark.parametrize(
    ("fields", "told"),
    [
        ({"response_format": schema({"type": "array", "uniqueItems": True})}, "uniqueItems"),
        ({"response_format": schema({"type": "integer", "minimum": 3, "maximum": 1})}, "minimum"),
        ({"response_format": schema({"$defs": CHAIN, "$ref": "#/$defs/a0"})}, "too deep"),
        ({"response_format": schema({"description": "x" * 300_000})}, "over the limit"),
        ({"response_format": {"type": "json_schema"}}, "go together"),
        ({"response_format": {"type": "json_object"}, "ignore_eos": True}, "ignore_eos"),
        ({"structured_outputs": {"regex": "(a"}}, "unclosed"),
        ({"structured_outputs": {"regex": "a", "choice": ["a"]}}, "one form"),
        ({"tools": [FLAG], "tool_choice": "required"}, "the type object"),
    ],
)
def test_bad_grammars_are_refused_before_admission(chat, fields, told):
    with pytest.raises(openai.BadRequestError, match=told):
        chat(extra=fields, stream=True)


def test_a_grammar_has_a_time_limit(qwen, monkeypatch):
    monkeypatch.setattr(grammar, "_SECONDS", 0)
    with pytest.raises(InvalidInput, match="did not compile within"):
        qwen.ask("Hi", structured_outputs={"regex": "slow+"})
    monkeypatch.undo()  # the machine was only busy
    assert qwen.ask("Hi", structured_outputs={"regex": "slow+"}, max_tokens=1).text


@pytest.mark.parametrize("name", ["schema-decimal", "schema-harmless-keyword", "older-vllm-fields"])
def test_forms_from_bug_reports_are_enforced(server, shared, name):
    body = json.loads((shared / "cases" / f"{name}.json").read_bytes())
    schema = body.get("guided_json") or body["response_format"]["json_schema"]["schema"]
    (closing,) = server.http.post("/tokenize", json={"prompt": "}"}).json()["tokens"]
    body |= {"max_tokens": 200, "seed": 0, "logit_bias": {closing: 100}}
    (choice,) = server.http.post("/v1/chat/completions", json=body).json()["choices"]
    jsonschema.validate(json.loads(choice["message"]["content"]), schema)


def test_a_budget_ends_the_thinking_in_the_worker(tiny_qwen, tmp_path):
    folder = shutil.copytree(tiny_qwen, tmp_path / "thinker")
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }}<think>")
    with start(folder, draft_model="ngram") as model:
        free = model.ask("Hi", max_tokens=30, ignore_eos=True, temperature=0)
        assert (free.usage.reasoning_tokens, free.text) == (30, "")
        form = {"choice": ["yes", "no"]}
        reply = model.ask("Hi", thinking_token_budget=4, structured_outputs=form, temperature=0)
        assert reply.text in form["choice"] and reply.usage.reasoning_tokens < 16
        reply = model.ask("Hi", thinking_token_budget=4, max_tokens=30, temperature=0)
        assert reply.token_ids[:4] == free.token_ids[:4] and reply.text


def test_a_checkpoint_with_no_end_token_takes_a_budget_but_no_form(tiny_qwen, tmp_path):
    folder = shutil.copytree(tiny_qwen, tmp_path / "endless")
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }}<think>")
    for file in folder.glob("*.json"):
        text = file.read_text().replace("<|im_end|>", "<|other|>").replace('"eos_token', '"other')
        file.write_text(text)
    (folder / "generation_config.json").write_text('{"eos_token_id": 99999}')  # it has no such row
    with start(folder) as model:
        assert model.ask("Hi", thinking_token_budget=4, max_tokens=30, temperature=0).text
        with pytest.raises(InvalidInput, match=r"structured_outputs needs .* eos_token_id"):
            model.ask("Hi", structured_outputs={"choice": ["yes", "no"]})
