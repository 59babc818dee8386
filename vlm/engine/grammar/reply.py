"""Writes the grammar of a whole reply, in llguidance's Lark: thinking, answer and tool calls."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from vlm.engine.grammar.patterns import has_look_ahead, pattern_terminal
from vlm.engine.grammar.rules import ANY, Rules, UnenforceableError, literal
from vlm.engine.grammar.values import value_rule
from vlm.engine.reply.parser import ReplyFormat
from vlm.engine.reply.tools import Toolbox
from vlm.engine.request.decode import ChatRequest
from vlm.errors import InvalidInput
from vlm.processors.syntax.types import CallSyntax, Channels, JsonCall, NamedCall

AnswerForm = tuple[str, Any]  # a field of `structured_outputs`, and its value

_NO_ARGUMENTS = {"type": "object", "additionalProperties": False}


def answer_form(request: ChatRequest) -> AnswerForm | None:
    """Returns the form that the answer must have, or None where it is free."""
    forms = [(k, v) for k, v in (request.structured_outputs or {}).items() if v is not None]
    form = request.response_format
    if form and (form["type"] == "json_schema") != bool(form.get("json_schema")):
        problem = "json_schema and the type json_schema go together"
        raise InvalidInput.at(("response_format",), problem)
    if form and form["type"] != "text":
        schema = (form.get("json_schema") or {}).get("schema")
        forms.append(("json", {"type": "object"} if schema is None else schema))
    if len(forms) > 1:
        problem = "give one form of output: a response_format, or one of structured_outputs"
        raise InvalidInput(problem, "structured_outputs")
    return next(iter(forms), None)


def write_grammar(answer: AnswerForm | None, form: ReplyFormat, space: bool, param: str) -> str:
    """Returns the grammar of a reply. Thinking is always free.

    With `space`, the model puts one before a text. `param` is the field that gave the `answer`.
    """
    rules, tools, bodies = Rules(), form.tools, []
    if answer:
        with _blamed_on(param):
            bodies.append(_answer(rules, *answer))
    with _blamed_on("tools"):
        if form.channels:
            return _encodable(rules.grammar(_messages(rules, form, form.channels, bodies)), param)
        if tools:
            spelling = form.calls[0]
            calls = _calls(rules, tools, spelling, space)
            if not (answer or tools.required):
                return _encodable(rules.grammar(_free_until_a_call(rules, form, calls)), param)
            opened = f"{literal(spelling.opener)}{'?' * spelling.bare} {calls}"
            bodies = [opened] if tools.required else [opened, *bodies]
    lead = ['" "?' if tools else '" "'] * space  # none stands before a control token
    if form.thinking:
        block = form.thinking[0]
        thought = rules.rule(f"{ANY} {literal(block.closer)}", "[lazy]") + r" /\n{1,2}/?"
        lead.append(thought if form.in_thinking else f"({literal(block.opener)} {thought})?")
    if form.answer:
        lead.append(f"{literal(form.answer.opener)}?")
    return _encodable(rules.grammar(" ".join([*lead, f"({' | '.join(bodies)})"])), param)


def _answer(rules: Rules, kind: str, given: Any) -> str:
    from llguidance import gbnf_to_lark, regex_to_lark

    if kind == "json":
        return value_rule(given, rules)
    if kind == "choice":
        return rules.terminal(" | ".join(map(literal, given)))
    if kind == "grammar":
        try:
            return rules.rule(f"%lark {{\n{gbnf_to_lark.any_to_lark(given)}\n}}")
        except Exception as error:  # the converter raises nothing narrower
            raise UnenforceableError(f"it is neither Lark nor GBNF: {error!s:.200}") from None
    if has_look_ahead(given):
        return pattern_terminal(given, rules, whole=True)
    return rules.terminal(f"/{regex_to_lark(given, use_ascii='d')}/")  # \d is 0 to 9


def _calls(rules: Rules, tools: Toolbox, spelling: CallSyntax, space: bool) -> str:
    """Returns a rule for all that follows the first opener."""
    form, options = spelling.call, []
    for name, function in tools.functions.items():
        checked = tools.required or function.get("strict")
        schema: Mapping[str, Any] = (function.get("parameters") or _NO_ARGUMENTS) if checked else {}
        if schema.get("type", "object") != "object":
            raise UnenforceableError(f"the parameters of {name} must have the type object")
        arguments = value_rule({"type": "object", **schema}, rules, spelling.arguments)
        if isinstance(form, JsonCall):
            head, tail = f'{{"name": "{name}", "{form.arguments_key}": ', "}"
        else:
            head, tail = form.before_name + name + form.after_name, ""
        options.append((head, f"{arguments} {literal(tail + spelling.after_call)}"))

    def call_after(lead: str) -> str:
        return rules.rule(" | ".join(f"{literal(lead + head)} {rest}" for head, rest in options))

    call = call_after("")
    first = f"{literal(spelling.lead)} {call}"
    if spelling.bare and spelling.lead:  # one lexeme, which lasts until no free text can match
        first = call_after(spelling.lead)
    gap = '" "? ' * (space and bool(spelling.lead.strip()))
    more = f"({literal(spelling.between or '')} {call})*" * tools.several
    closer = f" {literal(spelling.closer)}?" * bool(spelling.closer)
    return rules.rule(f"{gap}{first} {more} {literal(spelling.end)}{closer}")


def _free_until_a_call(rules: Rules, form: ReplyFormat, calls: str) -> str:
    """Returns the start rule for any text, in which a call's opener puts the rest under `calls`.

    The lexer is greedy and never goes back, so the text must stop matching where anything else
    starts: the thinking, or a call that has no opener.
    """
    assert form.tools
    spelling = form.calls[0]
    others = [] if form.in_thinking else [literal(each.opener) for each in form.thinking]
    if spelling.bare and isinstance(call := spelling.call, NamedCall):
        names = " | ".join(map(literal, form.tools.functions))
        words = literal(spelling.lead + call.before_name), f"({names})", literal(call.after_name)
        others.append(r" /\s*/ ".join(words))
    elif spelling.bare:
        names = " | ".join(literal(f'"{name}"') for name in form.tools.functions)
        member = r'"[^"]*"\s*:\s*"[^"]*"\s*,\s*'
        others.append(rf'/\{{\s*({member})*"name"\s*:\s*/ ({names})')
    text = rules.terminal(rf"{ANY} & ~(/\s*/ ({' | '.join(others)}) {ANY})" if others else ANY)
    preamble = rules.rule(f"{text} {literal(spelling.opener)}", "[lazy]")
    body = f"({text} | {preamble}{'?' * spelling.bare} {calls})"
    thoughts = [
        rules.rule(
            rf"/\s*/ {literal(each.opener)} " * (not form.in_thinking)
            + f"{ANY} {literal(each.closer)}",
            "[lazy]",
        )
        for each in form.thinking
    ]
    return f"({' | '.join(thoughts)}){'?' * (not form.in_thinking)} {body}" if thoughts else body


def _messages(rules: Rules, form: ReplyFormat, channels: Channels, answers: list[str]) -> str:
    """Returns the start rule for a reply in channels. Without `answers`, the answer is free."""
    tools, lasts = form.tools, []
    text = f"{rules.rule(f'{ANY} {literal(channels.end)}', '[lazy]')} {literal(channels.start)}"
    before = [channels.thinking]
    if not (tools and tools.required):
        body = answers[0] if answers else rules.terminal(ANY)
        lasts.append(f"{literal(channels.header(channels.answer))} {body}")
        before += [channels.remarks] * (not answers)
    if tools:
        spelling = form.calls[0]
        lasts.append(f"{literal(spelling.opener)} {_calls(rules, tools, spelling, False)}")
    lead = [f"({literal(channels.header(channel))} {text})?" for channel in before]
    return " ".join([*lead, f"({' | '.join(lasts)})"])


@contextmanager
def _blamed_on(param: str) -> Iterator[None]:
    """A schema is the caller's JSON, so any of its keywords may hold a value of a wrong type."""
    try:
        yield
    except UnenforceableError as error:
        raise InvalidInput.at((param,), str(error)) from None
    except RecursionError:
        raise InvalidInput.at((param,), "it is too deep to compile; make it simpler") from None
    except (TypeError, ValueError, LookupError, AttributeError, OverflowError) as error:
        problem = f"the schema is malformed, or is not JSON: {error!s:.200}"
        raise InvalidInput.at((param,), problem) from None


def _encodable(grammar: str, param: str) -> str:
    if re.search("[\ud800-\udfff]", grammar):
        raise InvalidInput.at((param,), "it is not valid Unicode: it has a lone surrogate")
    return grammar
