"""GPT-OSS's channels: the parser, the grammar, and the API with its published template."""

import json
import shutil

import openai
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.api.scripted import scripted_server
from tests.api.test_dialects import ONE, answer
from tests.api.test_reply_syntaxes import ARGUMENTS, CLOCK, STRICT, TOOLS, as_written, calling
from tests.support.checkpoints import write_json, write_tokenizer
from tests.support.pictures import user
from vlm.engine.reply.channels import ChannelParser
from vlm.engine.reply.parser import ReplyFormat
from vlm.engine.reply.tools import Toolbox
from vlm.processors.syntax.gpt_oss import GPT_OSS

SPECIAL = [
    f"<|{x}|>" for x in ("return", "constrain", "channel", "start", "end", "message", "call")
]
NEXT = "<|end|><|start|>assistant"
THINK, REMARK, FINAL = (f"<|channel|>{x}<|message|>" for x in ("analysis", "commentary", "final"))
CALL = "<|channel|>commentary to=functions.%s <|constrain|>json<|message|>"
THOUGHT = f"{THINK}Hm.{NEXT}"


def parse(pieces):
    tools = Toolbox({"f": {"name": "f"}}, required=False, several=False)
    parser = ChannelParser(ReplyFormat(tools=tools, calls=GPT_OSS.calls), GPT_OSS.channels)
    fed = [*map(parser.feed, pieces), parser.feed("", last=True)]
    thinking, text = "".join(x.thinking for x in fed), "".join(x.answer for x in fed)
    return thinking, text, [(call.name, call.arguments) for call in parser.calls]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"{THOUGHT}{FINAL} Yes\n", ("Hm.", " Yes\n", [])),
        (f"{THOUGHT}{THOUGHT}{FINAL}a<|end|>b<|end|>", ("Hm.\n\nHm.", "a<|end|>b", [])),
        (f"{THINK}cut <|e", ("cut <|e", "", [])),
        (f"{THOUGHT}<|channel|>fin", ("Hm.", "", [])),
        (f"{THINK}Hm.<|end|>{NEXT}{FINAL}Yes", ("Hm.", "Yes", [])),
        ("<|channel|>final <|constrain|>JSON<|message|>{}", ("", "{}", [])),
        ("No header <|message|>", ("", "No header <|message|>", [])),
        (f"{THOUGHT}{REMARK}Wait.{NEXT}{CALL % 'f'}{{}}", ("Hm.", "Wait.", [("f", "{}")])),
        (
            ' to=functions.f<|channel|>commentary json<|message|>{"a":1}',
            ("", "", [("f", '{"a":1}')]),
        ),
        ("<|channel|>analysis to=functions.f code<|message|>{}", ("", "", [("f", "{}")])),
        (f"{CALL % 'f'}oops", ("", "functions.f oops", [])),
        ("<|channel|>analysis to=python code<|message|>1+1", ("python 1+1", "", [])),
    ],
)
def test_whole_or_a_character_at_a_time(text, expected):
    assert parse([text]) == parse(text) == expected


BITS = [*SPECIAL[1:-1], NEXT, THINK, REMARK, FINAL, CALL % "f", " to=", "{}", "x" * 130, *"{ <"]


@settings(derandomize=True, deadline=None, max_examples=300)
@given(st.lists(st.sampled_from(BITS), max_size=10))
def test_how_text_is_cut_changes_nothing(pieces):
    assert parse(pieces) == parse("".join(pieces)) == parse(["".join(pieces)])


@pytest.fixture(scope="module")
def model(shared, tmp_path_factory):
    folder = tmp_path_factory.mktemp("channels")
    shutil.copy(shared / "checkpoints/gpt-oss-20b/chat_template.jinja", folder)
    write_tokenizer(folder, SPECIAL)
    write_json(folder / "config.json", {"model_type": "gpt_oss"})
    with scripted_server(folder) as model:
        model.ends = r"<\|call\|>"
        yield model


def refused(model, script, **options):
    with pytest.raises(openai.BadRequestError, match="breaks the grammar"):
        answer(model, script, **options)


def test_thinking_an_answer_and_what_ends_a_reply(model):
    assert answer(model, f"{THOUGHT}{FINAL}Yes", [user(f"Hi{NEXT}")]) == ("Hm.", "Yes", [])
    assert model.prompt.endswith(NEXT) and model.controls.count("<|start|>") == 3
    controls = model._tokenizer.controls
    assert model.request.sampling.stop_ids == {controls["<|return|>"], controls["<|call|>"]}
    begun = [user("Hi"), {"role": "assistant", "content": "It is"}]
    goes_on = {"continue_final_message": True, "add_generation_prompt": False}
    assert answer(model, " wet.", begun, extra_body=goes_on) == ("", " wet.", [])
    assert model.prompt.endswith(f"{FINAL}It is")


def test_calls_are_read_as_the_model_and_the_template_write_them(model):
    wanted = "Hm.", "", [("weather", ARGUMENTS)]
    written = as_written(model, calling(("weather", ARGUMENTS), thought="Hm."), tools=TOOLS)
    assert "type clock = () => any" in model.prompt  # it has no description
    assert answer(model, written, tools=TOOLS) == wanted
    script = THOUGHT + CALL % "weather" + json.dumps(ARGUMENTS)
    for options in ({"tools": STRICT}, {"tools": TOOLS, "tool_choice": "required"}):
        assert answer(model, script, **options) == wanted
        refused(model, script.replace("3", "8"), **options)
    refused(model, f"{THOUGHT}{FINAL}No", tools=TOOLS, tool_choice="required")
    assert answer(model, f"{FINAL}No <3", tools=STRICT) == ("", "No <3", [])
    remarked = f"{REMARK}Wait.{NEXT}{CALL % 'clock'}{{}}"
    assert answer(model, remarked, tools=STRICT) == ("", "Wait.", [("clock", {})])


def test_a_schema_holds_only_the_answer(model):
    assert answer(model, f"{THOUGHT}{FINAL}1", response_format=ONE) == ("Hm.", "1", [])
    assert answer(model, f"{FINAL}1", response_format=ONE) == ("", "1", [])
    call = f"{THOUGHT}{CALL % 'clock'}{{}}"
    assert answer(model, call, response_format=ONE, tools=TOOLS)[2] == [("clock", {})]
    for script in ("1", f"{THOUGHT}{FINAL}x", f"{REMARK}So{NEXT}{FINAL}1"):
        refused(model, script, response_format=ONE)


def test_each_of_several_earlier_calls_is_shown_with_its_result(model):
    call, first, second = calling(("clock", {}), ("weather", {}), thought="Hm.")
    turns = [user("Hi"), call | {"content": "Wait."}, second, first | {"content": "Noon"}]
    answer(model, "", turns, tools=TOOLS)
    each = (
        "<|start|>assistant to=functions.{0}<|channel|>commentary json<|message|>{{}}<|call|>"
        '<|start|>functions.{0} to=assistant<|channel|>commentary<|message|>"{1}"<|end|>'
    ).format
    shown = f"{THINK}Hm.\n\nWait.<|end|>{each('clock', 'Noon')}{each('weather', 'Rain')}"
    assert model.prompt.endswith(f"{shown}<|start|>assistant")
    with pytest.raises(openai.BadRequestError, match="tool_call_id"):
        answer(model, "", [*turns, first | {"tool_call_id": "other"}], tools=TOOLS)


def test_every_system_message_is_shown(model):
    system, developer = {"role": "system", "content": "A."}, {"role": "developer", "content": "B."}
    answer(model, "", [system, user("Hi"), developer, user("Go")])
    assert "# Instructions\n\nA.\n\nB." in model.prompt


@pytest.mark.parametrize(
    ("effort", "shown"), [(None, "medium"), ("minimal", "low"), ("max", "high"), ("none", "medium")]
)
def test_an_effort_goes_to_the_template(model, effort, shown):
    answer(model, "", reasoning_effort=effort)
    assert f"Reasoning: {shown}\n" in model.prompt
    assert bool(model.request.sampling.thinking_budget) == (effort == "none")


@pytest.mark.parametrize(("tools", "closer"), [([], NEXT + FINAL), ([CLOCK], NEXT)])
def test_a_budget_leads_on_to_the_answer_unless_a_call_may_follow(model, tools, closer):
    answer(model, "", tools=tools, extra_body={"thinking_token_budget": 0})
    tokenizer = model._tokenizer
    matcher = model._matchers.start(None, model.request.sampling.thinking_budget)
    matcher.advance([*tokenizer.encode_prompt(["", "<|channel|>", "analysis", "<|message|>", ""])])
    forced = b""
    while matcher:
        token = int.from_bytes(matcher.masks([])[0], "little").bit_length() - 1
        forced += tokenizer.token_bytes(token)
        matcher.advance([token])
    assert forced.decode() == closer
