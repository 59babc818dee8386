"""Writes the grammar of the values that fit a JSON Schema, where llguidance cannot do so itself.

That is so for arguments in a spelling other than JSON, and for a pattern with a look-ahead. Every
part of a schema that llguidance can take is still left to it.
"""

import json
from collections.abc import Iterator, Mapping
from itertools import combinations
from typing import Any

from vlm.engine.grammar.patterns import has_look_ahead, pattern_terminal
from vlm.engine.grammar.rules import Rules, UnenforceableError, literal, without
from vlm.engine.grammar.schema import (
    CONSTRAINTS,
    FORMATS,
    KEYWORDS,
    PYTHON_CONSTANTS,
    Schema,
    allowed_types,
    allows_all,
    declared_types,
    resolve,
    simplified,
    types_of,
)
from vlm.processors.syntax.types import (
    Arguments,
    JsonArguments,
    PythonArguments,
    QuotedArguments,
    TaggedArguments,
)

Fields = Mapping[str, Any]

_JSON, _PYTHON = JsonArguments(), PythonArguments()
_ENFORCED = {"type", "items", "prefixItems", "minItems", "maxItems", "properties", "required"}
_ENFORCED |= {"additionalProperties", *KEYWORDS["number"], *KEYWORDS["string"]}
_UNESCAPED = r'/[^"\\\x00-\x1F\x7F]*/'
_ANY_KEY = r"/[\p{L}\p{N}_$@.-]([\p{L}\p{N}_$@. -]*[\p{L}\p{N}_$@.-])?/"


def value_rule(schema: Fields, rules: Rules, spelling: Arguments = _JSON) -> str:
    """Returns a rule for the values that fit the schema, in this spelling."""
    rules.charge(len(json.dumps(schema, allow_nan=False)) // 16)  # before any work on a huge one
    root = simplified(schema)
    if spelling == _JSON and not _needs_us(root, references=False):
        return rules.json(root)
    return _Compiler(root, rules).value(root, spelling, top=True)


def _needs_us(part: Any, references: bool) -> bool:
    """Whether it holds a look-ahead, or a reference, which llguidance resolves only in a root."""
    if isinstance(part, Mapping):
        pattern, reference = part.get("pattern"), references and part.get("$ref")
        if isinstance(reference, str) or (isinstance(pattern, str) and has_look_ahead(pattern)):
            return True
        part = list(part.values())
    return isinstance(part, list) and any(_needs_us(each, references) for each in part)


class _Compiler:
    """Translates the parts of one schema.

    With tagged arguments, the `top` object is the tags, and each value's rule includes the tag that
    closes it. Inside an array or an object that is such a value, all is JSON. With Python's,
    the `top` object is the keywords, and the rest is JSON that may have Python's constants.
    """

    def __init__(self, root: Fields, rules: Rules) -> None:
        self._root, self._rules = root, rules
        self._named: dict[tuple[str, Arguments, bool], str] = {}

    def value(self, schema: Schema, spelling: Arguments, top: bool = False) -> str:
        schema = _fields(schema)
        key = json.dumps(schema), spelling, top
        if key not in self._named:
            self._rules.charge(len(key[0]) // 16)
            self._named[key] = name = self._rules.name()
            options = list(self._options(schema, spelling, top))
            if not options:
                raise UnenforceableError(f"no value fits the schema {key[0]:.100}")
            self._rules.define(name, " | ".join(options))
        return self._named[key]

    def _options(self, schema: Fields, spelling: Arguments, top: bool) -> Iterator[str]:
        if spelling == _JSON and not _needs_us(schema, references=True):
            yield self._rules.json(schema)
        elif (branches := self._branches(schema)) is not None:
            yield from (self.value(each, spelling, top) for each in branches if each["type"])
        elif "const" in schema or "enum" in schema:
            values = [schema["const"]] if "const" in schema else schema["enum"]
            for value in values:
                if types_of(value) & declared_types(schema):
                    yield from self._constant(value, spelling, top)
        else:
            for kind in sorted(declared_types(schema)):
                keywords = KEYWORDS["any"] | KEYWORDS.get(kind.replace("integer", "number"), set())
                own = {k: v for k, v in schema.items() if k in keywords} | {"type": kind}
                yield from self._typed(own, spelling, top)

    def _branches(self, schema: Fields) -> list[Fields] | None:
        """The alternatives that a reference or a combination stands for, each with its siblings."""
        key = next((k for k in ("$ref", "allOf", "anyOf", "oneOf") if k in schema), None)
        if key is None:
            return None
        rest = {k: v for k, v in schema.items() if k != key}
        if key == "$ref":
            return [_merged(rest, resolve(schema[key], self._root))]
        if key == "allOf":
            return [_merged(rest, *schema[key])]
        if key == "oneOf":
            self._rules.charge(len(schema[key]) ** 2)
            if not all(self._disjoint(*pair) for pair in combinations(schema[key], 2)):
                raise UnenforceableError("the branches of a oneOf may overlap; use anyOf")
        return [_merged(rest, each) for each in schema[key] if each is not False]

    def _disjoint(self, one: Schema, other: Schema) -> bool:
        """Whether they differ in type, in their constants, or so in a required property."""
        one, other = (
            _fields(resolve(each["$ref"], self._root) if "$ref" in _fields(each) else each)
            for each in (one, other)
        )
        if not allowed_types(one, self._root) & allowed_types(other, self._root):
            return True
        ours, theirs = ([x["const"]] if "const" in x else x.get("enum") for x in (one, other))
        if ours and theirs:
            return not any(value in theirs for value in ours)
        shared = set(one.get("required", ())) & set(other.get("required", ()))
        pairs = ([x.get("properties", {}).get(key, {}) for x in (one, other)] for key in shared)
        return any(self._disjoint(*pair) for pair in pairs if "$ref" not in _fields(pair[0]))

    def _constant(self, value: Any, spelling: Arguments, top: bool) -> Iterator[str]:
        nests = isinstance(spelling, QuotedArguments | PythonArguments)
        if isinstance(value, dict) and (top or nests):
            members = {key: {"const": each} for key, each in value.items()}
            fixed = {"properties": members, "required": [*value], "additionalProperties": False}
            yield self._object(fixed, spelling, top)
        elif isinstance(value, list) and nests:
            items = [{"const": each} for each in value]
            yield self._array(
                {"prefixItems": items, "minItems": len(items), "items": False}, spelling
            )
        elif isinstance(value, str) and spelling not in (_JSON, _PYTHON):
            yield self._string(literal(value), spelling)
        else:
            text = json.dumps(value, ensure_ascii=False)
            others = [python for python, usual in PYTHON_CONSTANTS.items() if usual == text]
            for each in [text, *others * (spelling != _JSON)]:
                yield _closed(literal(each), spelling)

    def _typed(self, schema: Fields, spelling: Arguments, top: bool) -> Iterator[str]:
        kind = schema["type"]
        if kind in ("null", "boolean"):
            for value in [None] if kind == "null" else [True, False]:
                yield from self._constant(value, spelling, top)
        elif kind not in ("string", "array", "object"):
            yield _closed(self._rules.json(schema), spelling)
        elif isinstance(spelling, TaggedArguments) and kind != "string" and not top:
            yield _closed(self.value(schema, _JSON), spelling)
        elif spelling == _PYTHON and not top and (kind == "string" or schema.keys() - _ENFORCED):
            yield self.value(schema, _JSON)
        elif unknown := sorted(schema.keys() - _ENFORCED):
            raise UnenforceableError(f"{unknown[0]} cannot be enforced in this place")
        elif kind == "string":
            yield self._string(self._text(schema), spelling)
        elif kind == "array":
            yield self._array(schema, spelling)
        else:
            yield self._object(schema, spelling, top)

    def _text(self, schema: Fields) -> str:
        """The terminal of a string's content."""
        least, most = int(schema.get("minLength", 0)), schema.get("maxLength")
        parts = [f"/(?s:.){{{least},{'' if most is None else int(most)}}}/"]
        if "pattern" in schema:
            parts.append(pattern_terminal(schema["pattern"], self._rules))
        if "format" in schema:
            parts.append(pattern_terminal(FORMATS[schema["format"]], self._rules, whole=True))
        return " & ".join(parts)

    def _string(self, text: str, spelling: Arguments) -> str:
        """One terminal with its closer, since the lexer is greedy and would run past the end."""
        if isinstance(spelling, TaggedArguments):
            opener, closer = "", spelling.after_value
        elif isinstance(spelling, QuotedArguments):
            opener = closer = spelling.quote
        else:
            return self._rules.terminal(f'"\\"" ({text} & {_UNESCAPED}) "\\""')
        content = f"({text} & {without(closer.strip())})"
        return self._rules.terminal(f"{literal(opener)} {content} {literal(closer)}")

    def _array(self, schema: Fields, spelling: Arguments) -> str:
        comma = literal("," if isinstance(spelling, QuotedArguments) else ", ")
        first, others = list(schema.get("prefixItems", ())), schema.get("items", True)
        least, most = int(schema.get("minItems", 0)), schema.get("maxItems")
        if others is False:
            most = len(first) if most is None else min(most, len(first))
        if most is not None and most < least:
            raise UnenforceableError("no array fits: minItems is over the most items allowed")
        if most == 0:
            return '"[" "]"'
        first = first[:most] or [others]
        items = ""
        if most is None or most > len(first):
            count = f"{max(least - len(first), 0)},{'' if most is None else most - len(first)}"
            items = f"({comma} {self.value(others, spelling)}){{{count}}}"
        for i, each in reversed(list(enumerate(first))):
            items = self._rules.rule(f"{comma * bool(i)} {self.value(each, spelling)} {items}")
            items += "?" * (i >= least)
        return f'"[" {items} "]"'

    def _object(self, schema: Fields, spelling: Arguments, top: bool) -> str:
        """Members come in a fixed order, and undeclared ones only where the schema invites them."""
        others = schema.get("additionalProperties", "properties" not in schema)
        required = schema.get("required", ())
        members = {key: schema.get("additionalProperties", True) for key in required}
        members = {**schema.get("properties", {}), **members, **schema.get("properties", {})}
        keys = [key for key, each in members.items() if each is not False or key in required]
        if isinstance(spelling, TaggedArguments):
            opener = comma = closer = ""
            before, after = spelling.before_key, spelling.after_key
        elif isinstance(spelling, QuotedArguments):
            opener, comma, closer, before, after = "{", ",", "}", "", ":"
            keys.sort(key=str.lower)
        elif spelling == _PYTHON and top:
            opener, comma, closer, before, after = "", ", ", "", "", "="
        else:
            opener, comma, closer, before, after = "{", ", ", "}", '"', ": "
        quoted = before == '"'

        def member(key: str, value: Schema) -> str:
            name = self._rules.terminal(f"{literal(before)} {key} {literal(before * quoted)}")
            return self._rules.rule(f"{name} {literal(after)} {self.value(value, spelling)}")

        def spelled(key: str) -> str:
            return literal(json.dumps(key, ensure_ascii=False)[1:-1] if quoted else key)

        # From the last member back: all from here on, as the `first` written or as a `later` one.
        first = later = '""'
        if others is not False:
            declared = " | ".join(['""', *map(spelled, members)])
            other = member(f"({_ANY_KEY} & ~({declared}))", others)
            later = f"({literal(comma)} {other})*"
            first = f"({other} {later})?"
        for key in reversed(keys):
            this, optional = member(spelled(key), members[key]), key not in required
            first = self._rules.rule(f"{this} {later}" + f" | {first}" * optional)
            later = self._rules.rule(f"({literal(comma)} {this}){'?' * optional} {later}")
        return f"{literal(opener)} {first} {literal(closer)}"


def _closed(rule: str, spelling: Arguments) -> str:
    if isinstance(spelling, TaggedArguments):
        return f"{rule} {literal(spelling.after_value)}"
    return rule


def _fields(schema: Schema) -> Fields:
    """The schema's constraints, without its annotations and definitions."""
    if allows_all(schema):
        return {}
    if not isinstance(schema, Mapping):
        raise UnenforceableError(f"no value fits the schema {json.dumps(schema):.100}")
    return {key: value for key, value in schema.items() if key in CONSTRAINTS}


def _merged(*schemas: Schema) -> Fields:
    """One schema that asks for what all of these do. Its `type` is empty if nothing can fit."""
    merged: dict[str, Any] = {}
    types = declared_types({})
    for schema in map(_fields, schemas):
        own = declared_types(schema)
        types &= own | {"integer"} if "number" in own else own
        for key, value in schema.items():
            if key == "type" or merged.setdefault(key, value) == value:
                continue
            if key in ("required", "allOf"):
                merged[key] = [*merged[key], *value]
            elif key == "properties" and all(
                allows_all(_fields(each).get("additionalProperties", True)) for each in schemas
            ):
                both = {
                    name: {"allOf": [merged[key].get(name, True), x]} for name, x in value.items()
                }
                merged[key] = merged[key] | both
            else:
                raise UnenforceableError(f"{key} is given twice for one value")
    return merged | {"type": sorted(types - {"integer"} if "number" in types else types)}
