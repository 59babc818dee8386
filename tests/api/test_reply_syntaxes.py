"""Tools, thinking and schemas through OpenAI's client, with each family's own template.

A scripted reply is what the template itself writes for a message, so no test spells out a call.
"""

import json
import re
from contextlib import ExitStack
from dataclasses import replace

import openai
import pytest

from tests.api.scripted import scripted_server
from tests.api.test_dialects import ONE, answer
from tests.support.checkpoints import write_json, write_tokenizer
from tests.support.pictures import user
from vlm.checkpoint import Checkpoint
from vlm.models.registry import FAMILIES
from vlm.processors.base import Processor

LLAMA = """\
{% if tools %}{{ tools | tojson }}{% endif %}
{% for turn in messages %}
<|start_header_id|>{{ "ipython" if turn.role == "tool" else turn.role }}<|end_header_id|>
{{ turn.content }}{% for call in turn.tool_calls %}
{"name": "{{ call.function.name }}", "parameters": {{ call.function.arguments | tojson }}}\
{% endfor %}<|eot_id|>{% endfor %}
{% if add_generation_prompt %}<|start_header_id|>assistant<|end_header_id|>
{% endif %}"""
LLAMA4 = """\
{% if tools %}Call them as [func_name1(a=1)]: {{ tools | tojson }}{% endif %}
{% for turn in messages %}
<|header_start|>{{ "ipython" if turn.role == "tool" else turn.role }}<|header_end|>
{{ turn.content }}{% for call in turn.tool_calls %}
{{ "[" if loop.first else ", " }}{{ call.function.name }}(\
{% for key, value in call.function.arguments.items() %}
{{ ", " * (not loop.first) }}{{ key }}={{ value if value is boolean else value | tojson }}\
{% endfor %}){{ "]" * loop.last }}{% endfor %}<|eot|>{% endfor %}
{% if add_generation_prompt %}<|header_start|>assistant<|header_end|>
{% endif %}"""
OLDER_MISTRAL = """\
{% if tools %}{{ tools | tojson }}{% endif %}
{% for turn in messages %}
{% if turn.role != "assistant" %}[INST]{{ turn.content }}[/INST]{% else %}{{ turn.content }}\
{% for call in turn.tool_calls %}
{% if call.id | length != 9 %}{{ raise_exception("an id has nine characters") }}{% endif %}
{{ "[TOOL_CALLS][" if loop.first else ", " }}{{ call.function | tojson }}{{ "]" * loop.last }}\
{% endfor %}</s>{% endif %}
{% endfor %}"""
INTERN_S1 = """\
{% if tools %}{{ tools | tojson }}{% endif %}
{% for turn in messages %}
<|im_start|>{{ turn.role }}
{{ turn.content }}{% for call in turn.tool_calls %}
{{ "\\n" * (not loop.first) }}<|action_start|><|plugin|>
{"name": "{{ call.function.name }}", "parameters": {{ call.function.arguments | tojson }}}
<|action_end|>{% endfor %}<|im_end|>{% endfor %}
{% if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""
TEMPLATES = {"llama": LLAMA, "llama4": LLAMA4, "older mistral": OLDER_MISTRAL}
TEMPLATES["intern-s1"] = INTERN_S1
# A model_type, the special tokens that end its turn, its other special ones, and the rest.
THINK_AND_CALL = "<think> </think> <tool_call> </tool_call>"
QWEN = "qwen3_5", "<|im_end|>", "<|im_start|>", THINK_AND_CALL
GEMMA4 = (
    "gemma4",
    "<turn|> <|tool_response>",
    '<|turn> <|think|> <|channel> <channel|> <|"|> <|tool> <tool|> <|tool_call> <tool_call|> '
    "<tool_response|>",
    "",
)
MISTRAL = "mistral", "</s>", "[INST] [/INST] [TOOL_CALLS] [ARGS] [THINK] [/THINK]", ""
# By published folder, or else by one of the templates above.
MODELS = {
    **dict.fromkeys(["Qwen3.5-0.8B", "Qwen3.5-27B", "Qwen3.6-35B-A3B", "Qwen3.8-27B"], QWEN),
    "gemma-4-E2B-it": GEMMA4,
    "gemma-4-31B-it": GEMMA4,
    "gemma-3-4b-it": ("gemma3", "<end_of_turn>", "<start_of_turn>", ""),
    "GLM-4.5V": ("glm4v_moe", "<|user|> <|observation|>", "<|assistant|>", THINK_AND_CALL),
    "Ministral-3-8B-Instruct-2512": MISTRAL,
    "older mistral": MISTRAL,
    "intern-s1": (
        "interns1",
        "<|im_end|>",
        "<|im_start|> <|action_start|> <|plugin|> <|action_end|>",
        "",
    ),
    "Hunyuan-A13B-Instruct": ("hunyuan", "<|eos|>", "<|startoftext|> <|extra_0|> <|extra_4|>", ""),
    "Phi-4-multimodal-instruct": (
        "phi4mm",
        "<|end|>",
        "<|system|> <|user|> <|assistant|>",
        "<|tool|> <|/tool|> <|tool_call|> <|/tool_call|> <|tool_response|>",
    ),
    "llama": (
        "llama",
        "<|eot_id|>",
        "<|start_header_id|> <|end_header_id|> <|python_tag|>",
        "",
    ),
    "llama4": (
        "llama4",
        "<|eot|>",
        "<|header_start|> <|header_end|> <|python_start|>",
        "<|python_end|>",
    ),
}
OPENERS = {"llama": "<|python_tag|>", "llama4": "<|python_start|>"}
THINKERS = [name for name in MODELS if re.match("Qwen|gemma-4", name)]

ARGUMENTS = {"city": '1001 "Oslo"\n <td>', "days": 3, "exact": True, "hours": [{"at": "9"}]}
HOUR = {"type": "object", "properties": {"at": {"type": "string"}}}
PROPERTIES = {
    "city": {"type": "string"},
    "days": {"type": "integer", "maximum": 7},
    "exact": {"type": "boolean"},
    "hours": {"type": "array", "items": HOUR},
}
PLACE = {"type": "object", "properties": PROPERTIES, "required": ["city"]}
WEATHER = {"type": "function", "function": {"name": "weather", "parameters": PLACE}}
CLOCK = {"type": "function", "function": {"name": "clock"}}
TOOLS = [WEATHER, CLOCK]
STRICT = [WEATHER | {"function": WEATHER["function"] | {"strict": True}}, CLOCK]


@pytest.fixture(scope="module")
def served(shared, tmp_path_factory):
    """Starts each model's front once, for text alone."""
    running = {}

    def get(name):
        if name not in running:
            kind, *names = MODELS[name]
            ends, special, visible = map(str.split, names)
            folder = tmp_path_factory.mktemp("syntax")
            template = TEMPLATES.get(name)
            template = template or Checkpoint(shared / "checkpoints" / name).chat_template
            (folder / "chat_template.jinja").write_text(template)
            write_tokenizer(folder, ends + special, visible, eos_token=ends[0])
            write_json(folder / "config.json", {"model_type": kind})
            with pytest.MonkeyPatch.context() as patch:
                patch.setitem(FAMILIES, kind, replace(FAMILIES[kind], processor=Processor))
                running[name] = stack.enter_context(scripted_server(folder))
            running[name].ends = "|".join(map(re.escape, FAMILIES[kind].end_tokens))
        return running[name]

    with ExitStack() as stack:
        yield get


def thinking(on):
    return {"extra_body": {"chat_template_kwargs": {"enable_thinking": on}}}


def calling(*calls, thought=None):
    """An assistant's message, and a result for each of its calls."""
    functions = [{"name": name, "arguments": json.dumps(given)} for name, given in calls]
    made = [{"id": f"c{i}", "type": "function", "function": x} for i, x in enumerate(functions)]
    results = [{"role": "tool", "tool_call_id": x["id"], "content": "Rain"} for x in made]
    return [{"role": "assistant", "tool_calls": made, "reasoning_content": thought}, *results]


def as_written(model, messages, **options):
    """The reply that the template takes the model to have written, for the first of `messages`."""
    answer(model, "", **options)
    before = model.prompt
    answer(model, "", [user("Hi"), *messages], **options)
    # With thinking off, Gemma's prompt ends with an empty thought that its history leaves out.
    before = before.removesuffix("<|channel>thought\n<channel|>")
    if "<|extra_0|>" in before:  # Hunyuan's has the time of day as well, and no role's name
        before = "".join(model.prompt.partition("<|extra_0|>")[:2])
    assert model.prompt.startswith(before)
    return re.split(model.ends, model.prompt[len(before) :])[0]


@pytest.mark.parametrize("name", MODELS)
def test_calls_are_read_and_enforced_as_the_template_writes_them(served, name):
    model, off = served(name), thinking(False)
    calls = [("weather", ARGUMENTS), ("clock", {})][: 1 if name == "llama" else 2]
    script = as_written(model, calling(*calls), tools=TOOLS, **off)
    script = script.replace("\\u003c", "<")  # a grammar has one spelling of each character
    assert "Rain" in model.prompt
    several = {"parallel_tool_calls": True, **off}
    assert answer(model, script, tools=TOOLS, **several) == ("", "", calls)
    assert answer(model, script, tools=TOOLS, parallel_tool_calls=False, **off)[1:] == (
        "",
        calls[:1],
    )
    assert answer(model, "Sunny <3", tools=STRICT, **off) == ("", "Sunny <3", [])
    assert answer(model, "1", tools=TOOLS, response_format=ONE, **off) == ("", "1", [])
    only_clock = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [CLOCK]}}
    opened = OPENERS.get(name, "") + script  # bare, a call of another function is an answer
    with pytest.raises(openai.BadRequestError, match="breaks the grammar"):
        answer(model, opened, tools=TOOLS, tool_choice=only_clock, **off)
    assert "weather" in model.prompt
    for enforced in ({"tools": STRICT}, {"tools": TOOLS, "tool_choice": "required"}):
        assert answer(model, script, **enforced, **several) == ("", "", calls)
        with pytest.raises(openai.BadRequestError, match="breaks the grammar"):
            answer(model, script.replace("3", "8"), **enforced, **several)


def test_llamas_calls_are_read_in_both_forms_and_brackets_stay_text(served):
    clock, model = ("", "", [("clock", {})]), served("llama4")
    assert answer(served("llama"), "[clock()]", tools=TOOLS) == clock
    assert answer(model, '{"name": "clock", "parameters": {}}', tools=TOOLS) == clock
    for tools in (TOOLS, STRICT):
        assert answer(model, "<|python_start|>[clock()]<|python_end|>", tools=tools) == clock
        assert answer(model, "[clock](a link)", tools=tools) == ("", "[clock](a link)", [])


def test_mistrals_thinking_and_hunyuans_answer_tags_are_read(served):
    assert answer(served("older mistral"), "[THINK]Hm[/THINK]Yes") == ("Hm", "Yes", [])
    hunyuan, wrapped = served("Hunyuan-A13B-Instruct"), "<think>\nHm\n</think>\n<answer>{}"
    assert answer(hunyuan, wrapped.format("\nYes\n</answer>")) == ("Hm", "Yes", [])
    assert answer(hunyuan, wrapped.format("1"), response_format=ONE) == ("Hm", "1", [])


@pytest.mark.parametrize("name", THINKERS)
def test_thinking_is_free_and_comes_before_the_form(served, name):
    model, on = served(name), thinking(True)
    call = as_written(model, calling(("weather", ARGUMENTS)), tools=TOOLS, **thinking(False))
    thought = f"Maybe {call[:20]}"
    begun = f"{thought}\n</think>\n\n"
    if name.startswith("gemma"):
        begun = f"<|channel>thought\n{thought}\n<channel|>"
    assert answer(model, f"{begun}Yes", **on)[1:] == ("Yes", [])
    assert answer(model, f"{begun}1", response_format=ONE, **on) == (thought, "1", [])
    for options in ({"tools": STRICT}, {"tools": TOOLS, "tool_choice": "required"}):
        assert answer(model, begun + call, **options, **on) == (
            thought,
            "",
            [("weather", ARGUMENTS)],
        )
    with pytest.raises(openai.BadRequestError, match="breaks the grammar"):
        answer(model, f"{begun}1", response_format=ONE, **thinking(False))


@pytest.mark.parametrize(
    ("name", "effort", "budget", "ending"),
    [
        ("Qwen3.5-0.8B", "low", 1024, "<think>\n"),
        ("Qwen3.5-27B", "high", None, "<think>\n"),
        ("Qwen3.5-27B", "none", None, "</think>\n\n"),
        ("Qwen3.8-27B", "minimal", None, "<think>\n"),
        ("gemma-4-31B-it", "minimal", 256, "model\n"),
        ("gemma-3-4b-it", "low", None, "model\n"),
    ],
)
def test_an_effort_goes_to_the_template_or_is_a_budget(served, name, effort, budget, ending):
    model = served(name)
    answer(model, "", reasoning_effort=effort)
    given = model.request.sampling.thinking_budget
    assert (given and given.tokens) == budget and model.prompt.endswith(ending)
    assert ("effort is set to low" in model.prompt) == (name == "Qwen3.8-27B")


@pytest.mark.parametrize("name", ["gemma-4-E2B-it", "gemma-4-31B-it"])
@pytest.mark.parametrize("text", [None, "Let me see."])
def test_gemmas_turn_goes_on_after_a_result(served, name, text):
    model, (call, result) = served(name), calling(("clock", {}))
    answer(model, "Wet.", [user("Hi"), call | {"content": text}, result], tools=TOOLS)
    turn = model.prompt.rpartition("<|turn>model\n")[2]
    assert 'response:clock{value:<|"|>Rain<|"|>}' in turn and "<turn|>" not in turn


def test_a_template_that_wants_turns_to_alternate_gets_them_joined(served):
    model = served("gemma-3-4b-it")
    answer(model, "", [user("Hi"), *calling(("clock", {})), user("And?")], tools=TOOLS)
    assert "</tool_response>\n\nAnd?<end_of_turn>" in model.prompt
    model = served("Ministral-3-8B-Instruct-2512")
    answer(model, "", [user("A"), {"role": "assistant", "content": ""}, user("B")])
    assert model.prompt.endswith("[INST]A\n\nB[/INST]")


def test_special_tokens_and_stops_can_be_kept(served):
    model, script = served("gemma-4-E2B-it"), "a<channel|><|tool>b. c"
    assert answer(model, script)[1] == "ab. c"
    assert answer(model, script, extra_body={"skip_special_tokens": False})[1] == script
    keep = {"include_stop_str_in_output": True}
    assert answer(model, script, stop=".", extra_body=keep)[1] == "ab."
    both = keep | {"skip_special_tokens": False}
    assert answer(model, "a", extra_body=both)[1] == "a<turn|>"


def test_arguments_stream_as_they_come_in_both_apis(served):
    model, story = served("Qwen3.5-0.8B"), {"city": "a long story " * 9}
    model.script = as_written(model, calling(("weather", story)), tools=TOOLS)
    with model.client.chat.completions.stream(
        model="tiny", messages=[user("Hi")], tools=STRICT[:1]
    ) as stream:
        pieces = [event for event in stream if event.type == "tool_calls.function.arguments.delta"]
        (call,) = stream.get_final_completion().choices[0].message.tool_calls
    assert len(pieces) > 3 and (call.function.name, call.function.parsed_arguments) == (
        "weather",
        story,
    )

    tool = {"type": "function", "strict": False, **WEATHER["function"]}
    allowed = [{"type": "function", "name": "weather"}]
    choice = {"type": "allowed_tools", "mode": "required", "tools": allowed}
    request = {"model": "tiny", "input": "Hi", "tools": [tool], "tool_choice": choice}
    events = list(model.client.responses.create(**request, stream=True))
    pieces = [x.delta for x in events if x.type == "response.function_call_arguments.delta"]
    (call,) = events[-1].response.output
    assert len(pieces) > 3 and "".join(pieces) == call.arguments == json.dumps(story)
    assert call.status == "completed"
    *_, last = model.client.responses.create(**request, stream=True, max_output_tokens=50)
    assert [item.status for item in last.response.output] == ["incomplete", "incomplete"]
