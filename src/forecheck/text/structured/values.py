"""Writes the rules for values that fit a schema, in JSON or in the notation of a model's calls.

llguidance's own rules for a schema know only JSON, and fix the order of properties. A model that has written a later
optional property could then never write an earlier one. So objects, and whatever holds them, get their rules here.
"""

import json
import re
from collections.abc import Callable
from typing import Any

from llguidance import regex_to_lark

from forecheck.text.structured.arguments import python_string_pattern
from forecheck.text.structured.enforceable import (
    INDENTED,
    ONE_LINE,
    fault,
    layout_of,
    loosened,
    rule_fault,
    schema_rule,
)
from forecheck.text.structured.markup import Notation, escape
from forecheck.text.structured.rules import ANYTHING, Rules, choice, frame, lexeme
from forecheck.text.structured.schemas import (
    Json,
    branches,
    properties_of,
    type_of,
    with_children,
)

_BITS = 64  # of a rule's parameter, which says which properties have been written
_MOST_ITEMS = 10_000
_CONSTANTS: Json = {"boolean": [True, False], "null": [None]}
# Those that llguidance enforces, and the rules here do not.
_OTHER_KEYWORDS = {"patternProperties", "minProperties", "maxProperties", "prefixItems", "additionalItems"}
_JSON_KEY = r'/"([^"\\\x00-\x1f]|\\["\\bfnrt])*"/'
_NOT_IN_KEY = r"\x00-\x1f\x22\x27(),:<=>\[\]{}"
BARE_KEY = f"/[^ {_NOT_IN_KEY}][^{_NOT_IN_KEY}]*/"
_PATTERN_PIECE = re.compile(r"(?s)\\.|\[(?:\\.|[^\]\\])*\]|.")
_DATE = r"[0-9]{4}-(0[1-9]|1[0-2])-(0[1-9]|[12][0-9]|3[01])"
_TIME = r"([01][0-9]|2[0-3])(:[0-5][0-9]){2}(\.[0-9]+)?(Z|[+-]([01][0-9]|2[0-3]):[0-5][0-9])"
_FORMATS = {"date": _DATE, "time": _TIME, "date-time": f"{_DATE}T{_TIME}"}
_FORMATS["uuid"] = "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}"


def answer_value(rules: Rules, schema: Json, is_strict: bool, beside: Notation | None) -> str:
    """The rule for a whole answer under `json_schema`. `beside` is the notation of calls that begin as JSON does."""
    # The lexer can follow a value and a call that begin alike only if they have one layout.
    return rules.add(
        schema_rule(schema if is_strict else loosened(schema), is_strict, ONE_LINE if beside else INDENTED)
    )


class ValueRules:
    """For the schemas inside one root schema. Each method gives the body of a rule."""

    def __init__(self, rules: Rules, notation: Notation, root: Json, is_strict: bool) -> None:
        self._rules, self._notation, self._root, self._is_strict = rules, notation, root, is_strict
        self._names: dict[str, str] = {}  # of rules, by schema
        self._pending: list[tuple[str, Any]] = []  # since a chain of references may be deeper than Python's stack

    def finish(self) -> None:
        """Defines the rules that `value` has named."""
        while self._pending:
            name, schema = self._pending.pop()
            self._rules.define(name, self._choice(schema))

    def value(self, schema: Any) -> str:
        if (key := json.dumps(schema)) not in self._names:
            self._names[key] = self._rules.new_name()
            self._pending.append((self._names[key], schema))
        return self._names[key]

    def _choice(self, schema: Any) -> str:
        found, is_exact = branches(schema, self._root)
        is_exact &= not any(each.keys() & _OTHER_KEYWORDS or isinstance(each.get("items"), list) for each in found)
        # The parser reads JSON in any notation, but a model that has another writes it badly. And an argument that
        # is lost by its order does more harm than a keyword that is passed over.
        is_loosened = not self._is_strict and (self._notation.quote or any(map(properties_of, found)))
        if not is_exact and not is_loosened:
            return self._json(schema if isinstance(schema, dict) else {})
        return choice(map(self._typed, found or branches(True, {}).schemas))

    def _typed(self, schema: Json) -> str:
        notation, kind = self._notation, schema.get("type")
        if "enum" in schema and not notation.has_python_constants:
            return self._json(schema)
        if "enum" in schema or kind in _CONSTANTS:
            values = self.fitting(schema) if "enum" in schema else _CONSTANTS[str(kind)]
            return choice(lexeme(spelling) for value in values for spelling in self._spellings(value))
        if kind == "object":
            return self._object(schema)
        if kind == "array":
            return self._array(schema)
        if kind == "string" and notation.quote:
            return f"{lexeme(notation.quote)} {self.unquoted(schema, notation.quote)}"
        if kind == "string" and notation.has_python_strings:
            if not (limits := self.string_limits(schema)):
                return choice(f"/{python_string_pattern(quote)}/" for quote in "\"'")
            single = self._rules.terminal(" & ".join([r"/[^'\\]*/", *limits]))
            return choice([self._json(schema), self._rules.terminal(f'"\'" {single} "\'"')])
        return self._json(schema)

    def _json(self, schema: Json) -> str:
        if '"$ref"' in json.dumps(schema) and schema is not self._root:
            schema = _moved(schema) | {"$defs": {"root": _moved(self._root)}}
        # A strict schema has compiled as a whole. But a part that no value fits compiles only inside it.
        is_strict = self._is_strict and not fault(schema, True)
        rule = schema_rule(schema if is_strict else loosened(schema), is_strict, layout_of(self._notation))
        return self._rules.add(rule)

    def fitting(self, schema: Json) -> list[Any]:
        named = given if isinstance(given := schema.get("type"), list) else [given]
        types = [*named, "integer"] if "number" in named else named
        return [value for value in schema["enum"] if type_of(value) in types] or list(schema["enum"])

    def _spellings(self, value: Any) -> set[str]:
        notation, plain = self._notation, json.dumps(value, ensure_ascii=False)
        if isinstance(value, str) and notation.quote and notation.quote not in value:
            return {notation.quote + value + notation.quote}
        is_python = notation.has_python_constants if isinstance(value, bool | None) else notation.has_python_strings
        return {plain, repr(value)} if is_python else {plain}

    def _array(self, schema: Json) -> str:
        low, high = _count(schema.get("minItems")) or 0, _count(schema.get("maxItems"))
        high = None if high is not None and high < low else high
        if high == 0 or (items := schema.get("items", True)) is False:
            return '"[" "]"'
        item = self.value(items)
        counts = f"{{{max(low - 1, 0)},{'' if high is None else high - 1}}}"
        more = "" if high == 1 else f"({frame(self._notation.comma)} {item}){counts}"
        return f'"[" ({item} {more}){"" if low else "?"} "]"'

    def _object(self, schema: Json) -> str:
        notation = self._notation

        def spellings(name: str) -> set[str]:
            return {name} if notation.quote else self._spellings(name)

        def member(name: str | None, value: Any) -> str:
            if name is None:
                keys = [_JSON_KEY] + [BARE_KEY] * bool(notation.quote) + [r"/'[^'\\]*'/"] * notation.has_python_strings
                listed = properties_of(schema)
                key = self.other_key(keys, {text for name in listed for text in [*spellings(name), lexeme(name)]})
            else:
                key = choice(map(lexeme, spellings(name)))
            return f"{key} {frame(notation.colon)} {self.value(value)}"

        return f'"{{" {self.in_any_order(schema, member, notation.comma)} "}}"'

    def unquoted(self, schema: Json, closing: str) -> str:
        """A string with no escapes, and its `closing`."""
        tag = escape(closing.lstrip())  # An empty string may lack the line of its own.
        if not (limits := self.string_limits(schema)):
            return self._rules.lazy(f"/{ANYTHING}{escape(closing)}|{tag}/")
        text = self._rules.terminal(" & ".join([*limits, f"~/({ANYTHING}{escape(closing)}|{tag}){ANYTHING}/"]))
        return self._rules.lazy(f"{text} {lexeme(closing)}")

    def string_limits(self, schema: Json) -> list[str]:
        """Regular expressions that a string must all match."""
        own, limits = loosened(schema), []
        if own.keys() & {"minLength", "maxLength"}:
            limits.append(f"/(?s:.{{{own.get('minLength', 0)},{own.get('maxLength', '')}}})/")
        if isinstance(name := own.get("format"), str) and name in _FORMATS:
            limits.append(f"/{_FORMATS[name]}/")
        if "pattern" in own and not rule_fault(pattern := _searching(own["pattern"])):
            limits.append(pattern)
        return limits

    def other_key(self, patterns: list[str], listed: set[str]) -> str:
        taken = f" & ~{choice(map(lexeme, listed))}" if listed else ""
        return self._rules.terminal(choice(patterns) + taken)

    def in_any_order(self, schema: Json, member: Callable[[str | None, Any], str], separator: str) -> str:
        """Each property once, the required ones among them. Unlisted ones may come once those are there.

        A rule's parameter has a bit for each of a group of properties. The groups come in order.
        """
        listed = properties_of(schema)
        others = "patternProperties" in schema or schema.get("additionalProperties", True)
        given = schema.get("required")
        required = list(dict.fromkeys(filter(lambda name: isinstance(name, str), given if type(given) is list else ())))
        names = required + [name for name, own in listed.items() if name not in required and own is not False]
        groups = [names[start : start + _BITS] for start in range(0, len(names), _BITS)] or [[]]
        if not names and others is False:
            return '""'
        following = ""
        for number, group in reversed(list(enumerate(groups))):
            needed = min(max(0, len(required) - number * _BITS), _BITS)
            has_needed = f"is_ones([0:{needed}])" if needed else "true"
            one, rest = self._rules.new_name(), self._rules.new_name()
            ways = [
                f"{member(name, listed.get(name, others))} {rest}::set_bit({bit}) %if bit_clear({bit})"
                for bit, name in enumerate(group)
            ]
            if following:
                ways.append(f"{following} %if {has_needed}")
            elif others is not False:
                ways.append(f"{member(None, others)} {rest}::_ %if {has_needed}")
            has_room = "true" if following or others is not False else f"not(is_ones([0:{len(group)}]))"
            ends = [f'"" %if {has_needed}'] * (len(required) <= (number + 1) * _BITS)
            self._rules.define(f"{one}::_", " | ".join(ways))
            self._rules.define(f"{rest}::_", " | ".join([f"{frame(separator)} {one}::_ %if {has_room}", *ends]))
            following = f"{one}::0x0"
        return following if required else f"{self._rules.add(following)}?"


def _count(value: object) -> int | None:
    return value if type(value) is int and 0 <= value <= _MOST_ITEMS else None


def _searching(pattern: str) -> str:
    """Each alternative of a schema's pattern may match anywhere, unless it has anchors."""
    alternatives, depth = [""], 0
    for piece in _PATTERN_PIECE.findall(pattern):
        depth += (piece == "(") - (piece == ")")
        if piece == "|" and not depth:
            alternatives.append("")
        else:
            alternatives[-1] += piece

    def anywhere(alternative: str) -> str:
        start, body, end = re.split(r"(?s)^(\^?)(.*?)((?<!\\)\$)?\Z", alternative)[1:4]
        return f"{'' if start else ANYTHING}(?:{regex_to_lark(body, 'dw')}){'' if end else ANYTHING}"

    return f"/{'|'.join(map(anywhere, alternatives))}/"


def _moved(schema: Any) -> Any:
    """With its references pointing to where `_json` puts the root."""
    if not isinstance(schema, dict):
        return schema
    own = with_children(schema, _moved)
    if isinstance(reference := own.get("$ref"), str) and reference.startswith("#"):
        own["$ref"] = "#/$defs/root" + reference[1:]
    return own
