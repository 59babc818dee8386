"""Whatever a grammar lets a model write, the parser reads, and it fits its schema."""

import json
import random
import re
from decimal import Decimal
from functools import partial
from threading import current_thread
from typing import Annotated, Literal

import jsonschema
import numpy as np
import pydantic
import pytest
from llguidance import LLParserLimits

from tests.support.checkpoints import write_json, write_tokenizer
from vlm import InvalidInput
from vlm.checkpoint import Checkpoint
from vlm.engine.grammar.reply import write_grammar
from vlm.engine.reply.parser import ReplyFormat, ReplyParser
from vlm.engine.reply.tools import Toolbox
from vlm.inputs import ThinkingBudget
from vlm.processors.prompt.tokenizer import JsonTokenizer
from vlm.processors.syntax import gemma, glm, llama, mistral, qwen
from vlm.processors.syntax.types import GENERIC_CALLS, ReplySyntax
from vlm.runtime.matchers import Matchers, _Lane

SEEDS = 4
THINK = "<think>", "</think>"
SPELLINGS = {
    "generic": GENERIC_CALLS,
    "qwen3.5": qwen.QWEN3_5.calls[0],
    "glm": glm.GLM.calls[0],
    "gemma4": gemma.GEMMA4.calls[0],
    "mistral": mistral.MISTRAL.calls[0],
    "older mistral": mistral.MISTRAL.calls[1],
    "llama": llama.LLAMA.calls[1],
    "llama4": llama.LLAMA4.calls[0],
}


# As pydantic 2.13 writes a Decimal of four digits, two of them places.
DIGITS = r"^(?!^[-+.]*$)[+-]?0*(?:\d{0,2}|(?=[\d.]{1,5}0*$)\d{0,2}\.\d{0,2}0*$)"
PRICE = {"anyOf": [{"type": "number"}, {"type": "string", "pattern": DIGITS}]}


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]
    lives: int = pydantic.Field(ge=1, le=9)


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]
    puppies: list["Dog"] = pydantic.Field([], max_length=1)


class Order(pydantic.BaseModel):
    note: str = pydantic.Field(max_length=8)
    price: Annotated[Decimal, pydantic.WithJsonSchema(PRICE)] = pydantic.Field(
        max_digits=4, decimal_places=2
    )
    pet: Cat | Dog = pydantic.Field(discriminator="kind")
    size: Literal["1", "large", 'a "b"'] | None = None
    paid: bool = False
    place: tuple[int, str] | None = None
    counts: dict[str, int] = {}


def fields(**properties):
    return {"type": "object", "properties": properties, "required": [*properties]}


SCHEMAS = {
    "pydantic": Order.model_json_schema(),
    "empty": {"type": "object", "additionalProperties": False},
    "free": {"type": "object"},
    "formats": fields(**{x: {"type": "string", "format": x} for x in ("date", "uuid4", "money")}),
    "constants": fields(a={"const": {"b": [1, "x", None]}}, c={"enum": [1.5, "two", True]}),
    "harmless": fields(
        a={"type": "array", "items": {"type": "boolean"}, "uniqueItems": False, "maxItems": 2},
        b={"type": "object", "propertyNames": {"type": "string"}, "minProperties": 0},
        c={"type": "string", "pattern": "^(?=.*[0-9])(?!0)[a-c0-9]{2,4}$", "uniqueItems": True},
    ),
}


class Walker:
    """A model that writes at random, and is keen to close what it has opened."""

    def __init__(self, folder):
        special = ["<eos>", "<|tool_call>", "<tool_call|>", '<|"|>', "[TOOL_CALLS]", "[ARGS]"]
        closers = ["\n</parameter>\n", "</arg_value>", "</function>", "</think>"]
        self.ids = write_tokenizer(folder, special, ["<think>", "<tool_call>", *closers])
        write_json(folder / "config.json", {"model_type": "any"})
        syntax = ReplySyntax(calls=tuple(SPELLINGS.values()))
        self.tokenizer = tokenizer = JsonTokenizer(Checkpoint(folder), syntax)
        self.pieces = [tokenizer.token_bytes(i) for i in range(tokenizer.size)]
        padded = -(-tokenizer.size // 32) * 32  # as most models' vocabularies are
        self.matchers = Matchers(tokenizer, padded, frozenset([self.ids["<eos>"]]))
        keen = {each.encode() for each in [*special, *closers, *'"}]),\n']}
        self.odds = np.array([40 if piece in keen else 1 for piece in self.pieces])

    def allowed(self, mask):
        bits = np.unpackbits(np.frombuffer(mask, np.uint8), bitorder="little")
        return bits[: len(self.pieces)].nonzero()[0]

    def write(self, grammar, seed):
        matcher, chance, text = self.matchers.start(grammar), random.Random(seed), b""
        for _ in range(5000):
            allowed = self.allowed(matcher.masks([])[0])
            (token,) = chance.choices(allowed, self.odds[allowed])
            if token == self.ids["<eos>"]:
                return text.decode()
            assert matcher.advance([int(token)]) is None
            text += self.pieces[token]
        raise AssertionError(f"it never ends: {text[:300]}")


@pytest.fixture(scope="module")
def walker(tmp_path_factory):
    return Walker(tmp_path_factory.mktemp("walker"))


def calls_format(spelling, schema):
    tools = Toolbox({"f": {"name": "f", "parameters": schema}}, True, spelling.between is not None)
    return ReplyFormat(tools=tools, calls=(spelling,))


def check(value, name):
    jsonschema.validate(value, SCHEMAS[name], format_checker=jsonschema.FormatChecker())
    if name == "pydantic" and isinstance(value["price"], str):
        Order.model_validate(value)


@pytest.mark.parametrize("name", SCHEMAS)
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_required_calls_fit_their_schema(walker, spelling, name):
    form = calls_format(SPELLINGS[spelling], SCHEMAS[name])
    grammar = write_grammar(None, form, False, "tools")
    for seed in range(SEEDS):
        text, parser = walker.write(grammar, seed), ReplyParser(form)
        assert parser.feed(text, last=True).answer == "" and parser.calls, text
        for call in parser.calls:
            check(json.loads(call.arguments), name)


@pytest.mark.parametrize("name", SCHEMAS)
def test_answers_fit_their_schema(walker, name):
    grammar = write_grammar(("json", SCHEMAS[name]), ReplyFormat(), False, "response_format")
    for seed in range(SEEDS):
        check(json.loads(walker.write(grammar, seed)), name)


def test_masks_made_for_a_whole_batch_are_those_made_alone(walker):
    schemas = [*SCHEMAS.values(), {"type": "boolean"}, {"type": "integer"}]
    grammars = [write_grammar(("json", x), ReplyFormat(), False, "format") for x in schemas]
    batch, chance = [*map(walker.matchers.start, grammars)], random.Random(0)
    assert batch[-1].advance(walker.tokenizer.encode("1" * 20)) is None  # it must end now
    for grammar in (None, 'start: thought "!"\nthought[lazy]: /.*/ "</think>"'):
        batch.append(walker.matchers.start(grammar, ThinkingBudget(2, *THINK)))
        assert batch[-1].advance([walker.ids["<think>"]]) is None
    for _ in range(30):
        tokens = [int(chance.choice(walker.allowed(each.masks([])[0]))) for each in batch]
        drafts = [[token] * (chance.random() < 0.2) for token in tokens]
        pairs = list(zip(batch, drafts, strict=True))
        alone = [mask for each, own in pairs for mask in each.masks(own)]
        assert [row.tobytes() for row in batch[0].batch_masks(pairs)] == alone
        assert not any(each.advance([x]) for each, x in zip(batch, tokens, strict=True))


def test_a_crowd_is_spread_over_threads_and_gets_the_same_masks(walker, monkeypatch):
    monkeypatch.setattr("vlm.host.cores", lambda: 4)
    compiled, compile_grammar = [], Matchers._compile
    monkeypatch.setattr(
        Matchers, "_compile", lambda *given: compiled.append(given) or compile_grammar(*given)
    )
    matchers = Matchers(walker.tokenizer, walker.tokenizer.size, frozenset([walker.ids["<eos>"]]))
    schema = fields(a={"type": "string", "maxLength": 9}, b={"type": "integer"})
    grammar = write_grammar(("json", schema), ReplyFormat(), False, "format")
    for _ in range(70):
        matchers.start(grammar)
    assert len(compiled) == 1  # replies that come one by one share a lane
    crowd, chance = [matchers.start(grammar) for _ in range(70)], random.Random(0)
    assert len(compiled) == 4
    filled, fill = {}, _Lane.fill
    monkeypatch.setattr(
        _Lane, "fill", lambda *given: filled.update({given[0]: current_thread()}) or fill(*given)
    )
    twins = [walker.matchers.start(grammar) for _ in crowd]
    for _ in range(20):
        alone = [each.masks([])[0] for each in twins]
        assert [row.tobytes() for row in crowd[0].batch_masks([(x, []) for x in crowd])] == alone
        for mask, *pair in zip(alone, crowd, twins, strict=True):
            token = int(chance.choice(walker.allowed(mask)))
            assert not any(each.advance([token]) for each in pair)
    assert len(filled) == 4 and current_thread() not in filled.values()


def test_a_reply_that_exhausts_a_lexer_does_not_spoil_its_grammar(walker, monkeypatch):
    limits = partial(LLParserLimits, max_lexer_states=2000)
    monkeypatch.setattr("vlm.runtime.matchers.LLParserLimits", limits)
    grammar, chance = "start: /[ab]*a[ab]{24}/", random.Random(0)
    first = walker.matchers.start(grammar)
    tokens = (walker.tokenizer.encode(chance.choice("ab")) for _ in range(5000))
    assert "too many states" in next(filter(None, map(first.advance, tokens)))
    assert walker.matchers.start(grammar).advance(walker.tokenizer.encode("ab")) is None


@pytest.mark.parametrize(
    ("kind", "given", "pattern"),
    [
        ("regex", "(?!ab)[ab]{2}(?=c)[cd]", "(aa|ba|bb)c"),
        ("grammar", 'root ::= "(" item ("," item)? ")"\nitem ::= [0-9]', r"\(\d(,\d)?\)"),
        ("grammar", 'start: "x=" N\nN: /[0-9]{2}/  // two digits', r"x=\d\d"),
    ],
)
def test_other_forms_of_an_answer(walker, kind, given, pattern):
    grammar = write_grammar((kind, given), ReplyFormat(), False, "structured_outputs")
    texts = {walker.write(grammar, seed) for seed in range(12)}
    assert len(texts) > 2 and all(re.fullmatch(pattern, text) for text in texts)


@pytest.mark.parametrize(
    ("schema", "told"),
    [
        (fields(a={"type": "array", "uniqueItems": True}), "uniqueItems cannot be enforced"),
        (fields(a={"oneOf": [{"type": "string"}, {"maxLength": 3}]}), "may overlap"),
        (fields(a={"$ref": "#/$defs/gone"}), "malformed"),
        (fields(a={"type": "string", "maxLength": []}), "malformed"),
        (fields(a=False), "no value fits"),
    ],
)
def test_what_cannot_be_enforced_is_refused(schema, told):
    with pytest.raises(InvalidInput, match=f"tools: .*{told}"):
        write_grammar(None, calls_format(SPELLINGS["gemma4"], schema), False, "tools")


@pytest.mark.parametrize("grammar", [None, 'start: thought "!"\nthought[lazy]: /.*/ "</think>"'])
def test_a_budget_forces_the_end_of_thinking_also_after_drafts(walker, grammar):
    (x,), opener, closer = walker.tokenizer.encode("x"), *map(walker.ids.get, THINK)
    matcher = walker.matchers.start(grammar, ThinkingBudget(2, *THINK))
    *free, forced, after = matcher.masks([opener, x, x, closer])
    assert all(x in walker.allowed(mask) for mask in free)
    assert list(walker.allowed(forced)) == [closer]
    assert (x in walker.allowed(after)) == (grammar is None)
    assert len(after) == len(walker.matchers.start('start: "x"').masks([])[0])  # rows of one batch
    assert matcher.advance([opener, x, x]) is None and matcher.masks([]) == [forced]
    assert matcher.advance([closer]) is None and bool(matcher) == bool(grammar)


def test_a_budget_lets_go_of_a_reply_that_does_not_think(walker):
    matcher = walker.matchers.start(None, ThinkingBudget(0, *THINK))
    assert matcher and not matcher.advance(walker.tokenizer.encode("x")) and not matcher
