"""The parser of replies, on each spelling of thinking and tool calls."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from vlm.engine.reply.parser import ReplyFormat, ReplyParser
from vlm.engine.reply.text import LoopWatch
from vlm.engine.reply.tools import Toolbox
from vlm.processors.syntax import gemma, glm, kimi, llama, mistral, qwen
from vlm.processors.syntax.types import GENERIC_CALLS, GENERIC_THINKING, PLAIN

TYPED = {"s": {"type": "string"}, "n": {"type": "integer"}, "o": {"type": ["string", "null"]}}
TOOLS = Toolbox({"f": {"name": "f", "parameters": {"properties": TYPED}}}, False, several=True)
BLOCKS = GENERIC_THINKING, kimi.KIMI_VL.thinking, gemma.GEMMA4.thinking
SYNTAXES = qwen.QWEN3_5, glm.GLM, gemma.GEMMA4, mistral.MISTRAL, llama.LLAMA, llama.LLAMA4
SPELLINGS = (*(each for syntax in SYNTAXES for each in syntax.calls), GENERIC_CALLS)
ALL = ReplyFormat(BLOCKS, answer=PLAIN.answer, tools=TOOLS, calls=SPELLINGS)
CALL = '<tool_call>{"name": "f", "arguments": %s}</tool_call>'
XML = "<tool_call>\n<function=f>\n<parameter=%s>\n%s\n</parameter>\n</function>\n</tool_call>"
GEMMA = "<|tool_call>call:f{%s}<tool_call|>"


def parse(pieces):
    """The thinking, the answer, and each call's arguments. Only whole calls stream valid JSON."""
    parser = ReplyParser(ALL)
    fed = [*map(parser.feed, pieces), parser.feed("", last=True)]
    streamed = {}
    for delta in (delta for each in fed for delta in each.calls):
        streamed[delta.id] = streamed.get(delta.id, "") + delta.arguments
    assert [streamed.pop(x.id) for x in parser.calls] == [x.arguments for x in parser.calls]
    for broken in streamed.values():
        with pytest.raises(json.JSONDecodeError):
            json.loads(broken)
    thinking, answer = "".join(x.thinking for x in fed), "".join(x.answer for x in fed)
    return thinking, answer, [call.arguments for call in parser.calls]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("<think>cut </thi", ("cut </thi", "", [])),
        ("<think></think>\n\nYes", ("", "Yes", [])),
        ("◁think▷Hm◁/think▷Yes", ("Hm", "Yes", [])),
        ("<|channel>thought\nHm\n<channel|>Yes", ("Hm", "Yes", [])),
        ("<think>a<tool_call></think>b<think>", ("a<tool_call>", "b<think>", [])),
        (f"<tool_call> So\n{CALL % '{}'}\nDone", ("", "<tool_call> SoDone", ["{}"])),
        ('[TOOL_CALLS] [{"name": "f"}, {"name": "f", "id": "x"}]', ("", "", ["{}", "{}"])),
        ("[TOOL_CALLS]f[ARGS]{}[TOOL_CALLS]f[CALL_ID]x1[ARGS]{}", ("", "", ["{}", "{}"])),
        (' [f(n=1), g(s="x")]\nDone', ("", "Done", ['{"n": 1}', '{"s": "x"}'])),
        ("So <|python_start|>[g()]<|python_end|>", ("", "So", ["{}"])),
        ("<|python_start|>[\n f(),\n f(),\n]<|python_end|>", ("", "", ["{}", "{}"])),
        ("[f(), f(n=1", ("", ", f(n=1", ["{}"])),
    ],
)
def test_whole_or_a_character_at_a_time(text, expected):
    assert parse([text]) == parse(text) == expected


@pytest.mark.parametrize(
    ("text", "arguments"),
    [
        (CALL % '{"a": "</tool_call>"}', '{"a": "</tool_call>"}'),
        (CALL % '"{\\"a\\": 1}"', '{"a": 1}'),
        (CALL % '{"a": 1.10}', '{"a": 1.10}'),
        ((CALL % "{}").removesuffix("</tool_call>"), "{}"),
        ('<tool_call>{"arguments": {"a": {}}, "name": "f"}</tool_call>', '{"a": {}}'),
        ("<tool_call>f</tool_call>", "{}"),
        ("<tool_call>f\n<arg_key>s</arg_key>\n<arg_value>1</arg_value></tool_call>", '{"s": "1"}'),
        (XML % ("s", "12"), '{"s": "12"}'),
        (XML % ("n", "12"), '{"n": 12}'),
        (XML % ("n", "twelve"), '{"n": "twelve"}'),
        (XML % ("s", '\n  "a" }\n'), '{"s": "\\n  \\"a\\" }\\n"}'),
        (XML % ("s", "null"), '{"s": "null"}'),
        (XML % ("o", "None"), '{"o": null}'),
        (XML % ("other", "True"), '{"other": true}'),
        (GEMMA % 'a:[1,{b:<|"|>x"}<|"|>}],c:None', '{"a": [1, {"b": "x\\"}"}], "c": null}'),
        (' {"name": "f", "parameters": {"n": 1}}', '{"n": 1}'),
        ('<|python_tag|>{"type": "function", "name": "f", "parameters": {}}', "{}"),
        ('<|python_start|>{"name": "f", "parameters": {}}<|python_end|>', "{}"),
        ("[ f ( a = (1, -2.5e3,), b={1: None},\n)]", '{"a": [1, -2.5e3], "b": {"1": null}}'),
        ("[f(a='''it's\n\"x\")''', b='')]", r"""{"a": "it's\n\"x\")", "b": ""}"""),
        (r"[f(a='\d\101\0\a', b=true)]", r'{"a": "\\dA\u0000\u0007", "b": true}'),
        ("[f(a=[.5, -2., +3, 1_000, 0xe, 1.10])]", '{"a": [0.5, -2.0, 3, 1000, 14, 1.10]}'),
        (r"[f(a=r'\d\b\'', b=R'')]", r"""{"a": "\\d\\b\\'", "b": ""}"""),
        ("[f(a=('x'), b=((1,)), c=(), d=(1, (2)))]", '{"a": "x", "b": [1], "c": [], "d": [1, 2]}'),
    ],
)
def test_a_calls_arguments_become_json(text, arguments):
    assert parse([text]) == parse(text) == ("", "", [arguments])


@pytest.mark.parametrize(
    "text",
    [
        " plain <b> \n",
        "<thin",
        "So\n" + CALL % "{oops",
        CALL % '{"a": NaN}',
        '<tool_call>{"name": "f", "argu',
        "<tool_call>f\n<arg_key>a</arg_key>",
        (XML % ("s", "cut"))[:-30],
        GEMMA % ("a:" + "[" * 2000),
        '{"name": "Ada", "parameters": {}}',
        ' {"name": "f", "age": 3}',
        "[g(n=1)]",
        "[f](link)",
        "[f(1)]",
        "[f(n=f())]",
        "[f(n=12",
        "[f(n=007)]",
        "[f(n=1.e999)]",
        "[f(n=(1 2))]",
        r"[f(s='\xzz')]",
        "[f(n=" + "(" * 2000,
    ],
    ids=lambda text: text[:40],
)
def test_what_is_no_call_stays_text(text):
    assert parse([text]) == parse(text) == ("", text, [])


LITERALS = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-1e30, 1e30) | st.text(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=5,
)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(LITERALS, st.sampled_from([repr, ascii, json.dumps]))
def test_a_python_call_gives_the_value_that_was_written(value, spell):
    *text, (arguments,) = parse(f"[f(a={spell(value)})]")
    assert text == ["", ""] and json.loads(arguments) == {"a": value}


def test_arguments_stream_before_their_call_ends():
    for begun in (CALL % '{"s": "', XML % ("s", "#"), GEMMA % 's:<|"|>#', "[f(s='"):
        begun = begun.partition("#")[0].removesuffix("}</tool_call>")
        deltas = ReplyParser(ALL).feed(begun + "a long story " * 3).calls
        assert "".join(each.arguments for each in deltas).startswith('{"s": "a long story')


BITS = [marker for block in (*BLOCKS, PLAIN.answer) for marker in (block.opener, block.closer)]
BITS += [marker for each in SPELLINGS for marker in each.markers]
BITS += [CALL % "{}", XML % ("s", "x"), GEMMA % "", '{"name": "f"', "[f(", "s='x'", *"f \n<{}"]


@settings(derandomize=True, deadline=None, max_examples=300)
@given(st.lists(st.sampled_from(BITS), max_size=10))
def test_how_text_is_cut_changes_nothing(pieces):
    assert parse(pieces) == parse("".join(pieces)) == parse(["".join(pieces)])


@given(st.text(' \n<>/thinka◁{"['))
def test_text_without_markers_comes_through_whole(text):
    if "<think>" not in text:
        assert parse(text) == ("", text, [])


@given(st.lists(st.integers(0, 1), max_size=30), st.integers(1, 3), st.integers(2, 4))
def test_loops_are_found_as_by_brute_force(tokens, least, count):
    watch = LoopWatch({"min_pattern_size": least, "max_pattern_size": 4, "min_count": count})
    for end, token in enumerate(tokens, 1):
        seen = tokens[:end]
        looped = any(
            size * count <= end and seen[-size * count :] == seen[-size:] * count
            for size in range(least, 5)
        )
        assert watch.loops(token) == looped
