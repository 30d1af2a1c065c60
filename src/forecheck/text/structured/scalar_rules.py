"""Writes the lexemes for strings, numbers, constants and keys, in JSON or in the notation of a model's calls."""

import json
import re
from collections.abc import Callable, Collection, Sequence
from typing import Any

from forecheck.text.structured import json_numbers, json_strings
from forecheck.text.structured.argument_parser import python_string_pattern
from forecheck.text.structured.keywords import Json
from forecheck.text.structured.llguidance_schemas import rule_error, schema_error, schema_rule
from forecheck.text.structured.markup import Notation, escape
from forecheck.text.structured.patterns import Ranges, character_class, to_full_match
from forecheck.text.structured.rules import ANYTHING, RuleSet, choice, lexeme
from forecheck.text.structured.string_formats import FORMATS

_NOT_IN_KEY = r"\x00-\x1f\x22\x27(),:<=>\[\]{}"
BARE_KEY = f"/[^ {_NOT_IN_KEY}][^{_NOT_IN_KEY}]*/"
_SINGLE_QUOTED = r"/[^'\\]*/"
# A greater upper limit on a count is dropped, since no answer gets there.
MAX_REPEATS = 10_000_000
# The lexer's work grows with the spellings. Beyond these limits, each value of an enum has only one.
_MAX_SPELLED_CHARACTERS = 2000
_MAX_SPELLED_VALUES = 200
# A pattern that repeats so often compiles, and fails only once an answer gets there.
_ENDLESS_REPEAT = re.compile(r"\{\d{5}")


class ScalarRules:
    """Each method returns the body of a rule. Keywords that cannot be enforced are appended to `unenforced`."""

    def __init__(self, rules: RuleSet, notation: Notation, unenforced: list[str]) -> None:
        self._rules, self._notation, self._unenforced = rules, notation, unenforced

    def number(self, schema: Json) -> str:
        interval, is_integer = json_numbers.interval_of(schema), schema["type"] == "integer"
        is_loose = self._notation.is_loose
        if "multipleOf" in schema:
            keys = ("type", "multipleOf", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
            if not schema_error(own := {key: schema[key] for key in keys if key in schema}, True):
                plain, step = self._rules.add(schema_rule(own, True)), json_numbers.decimal(schema["multipleOf"])
                if not is_loose:
                    return plain
                zeros = f" /{json_numbers.ZERO_FRACTION}/?" * (is_integer or isinstance(schema["multipleOf"], int))
                powers = json_numbers.round_multiples(interval, step, is_integer)
                return choice([plain + zeros, *[f"/{powers}/"] * bool(powers)])
            self._unenforced.append("multipleOf")
        return self._rules.terminal(json_numbers.range_terminal(interval, is_integer, is_loose))

    def string(self, schema: Json) -> str:
        notation = self._notation
        if notation.quote:
            return f"{lexeme(notation.quote)} {self.unquoted(schema, notation.quote)}"
        patterns = self.patterns_of(schema)
        if notation.has_python_strings and not patterns:
            return choice(f"/{python_string_pattern(quote)}/" for quote in "\"'")
        return self._rules.terminal(" | ".join(self._quoted(patterns, (), ())))

    def unquoted(self, schema: Json, closing: str) -> str:
        """The rule for a string with no escapes, followed by `closing`."""
        tag = escape(closing.lstrip())  # An empty string may lack the line of its own.
        if not (limits := self.string_limits(schema)):
            return self._rules.lazy(f"/{ANYTHING}{escape(closing)}|{tag}/")
        text = self._rules.terminal(" & ".join([*limits, f"~/({ANYTHING}{escape(closing)}|{tag}){ANYTHING}/"]))
        return self._rules.lazy(f"{text} {lexeme(closing)}")

    def string_limits(self, schema: Json) -> list[str]:
        """Regular expressions that a string with no escapes must all match."""
        return _limits(self.patterns_of(schema), (), character_class)

    def patterns_of(self, schema: Json) -> list[str]:
        """The schema's limits on a string, as patterns. One that cannot hold beside the others is left out."""
        low, high = schema.get("minLength", 0), schema.get("maxLength", MAX_REPEATS)
        patterns = [f"^[^]{{{low},{high if high < MAX_REPEATS else ''}}}$"] * (low > 0 or high < MAX_REPEATS)
        if low > min(high, MAX_REPEATS):
            self._unenforced.append("minLength")
            patterns = []
        for part in (schema, *schema.get("allOf", ())):
            for keyword, pattern in [("format", FORMATS.get(part.get("format", ""))), ("pattern", part.get("pattern"))]:
                if not pattern:
                    continue
                if (keyword == "format" and not patterns) or self.can_enforce([*patterns, pattern]):
                    patterns.append(pattern)
                else:
                    self._unenforced.append(keyword)
        return patterns

    def can_enforce(self, patterns: list[str]) -> bool:
        """Whether llguidance takes the patterns and finds a string that matches all. Only the last is unchecked."""
        try:
            own = [f"^(?:{to_full_match(pattern, character_class)})$" for pattern in patterns]
            spelled = f"/{to_full_match(patterns[-1], json_strings.loose_spelling)}/"
        except ValueError:
            return False
        if _ENDLESS_REPEAT.search(patterns[-1]) or (len(spelled) > 20_000 and rule_error(spelled)):
            return False
        return not schema_error({"type": "string", "allOf": [{"pattern": each} for each in own]}, True)

    def constants(self, values: Collection[Any]) -> str:
        """The rule for any one of these strings, numbers, booleans and nulls."""
        notation, is_large = self._notation, len(values) > _MAX_SPELLED_VALUES
        texts = [each for each in values if isinstance(each, str) and not self._fits_quote(each)]
        ways = list(self._escaped(texts).values())
        if is_large and not (notation.quote or notation.has_python_strings or notation.has_python_constants):
            plain = self._rules.add(schema_rule({"enum": list(values)}, True))  # which compiles much faster
            return choice([plain, self._rules.terminal(choice(ways))]) if ways else plain
        for value in values:
            if type(value) in (int, float) and notation.is_loose and not is_large:
                ways.append(f"/{json_numbers.exact_pattern(json_numbers.decimal(value))}/")
            is_quoted = isinstance(value, str) and self._fits_quote(value)
            ways.append(lexeme(notation.quote + value + notation.quote) if is_quoted else _as_json(value))
            is_constant = isinstance(value, bool | None)
            if notation.has_python_constants if is_constant else notation.has_python_strings and not notation.quote:
                ways.append(lexeme(repr(value)))
        return self._rules.terminal(choice(ways))

    def keys(self, names: Collection[str]) -> dict[str, str]:
        if self._notation.quote:
            return {name: lexeme(name) for name in names}
        escaped, is_python = self._escaped(names), self._notation.has_python_strings
        return {
            name: choice([escaped.get(name) or _as_json(name), *[lexeme(repr(name))] * is_python]) for name in names
        }

    def other_key(self, patterns: Sequence[str], excluded: Sequence[str], listed: Collection[str]) -> str:
        """The rule for a key that matches `patterns` and none of `excluded`, and spells no `listed` key."""
        ways = self._quoted(patterns, excluded, listed)
        if self._notation.quote:
            ways.append(" & ".join([BARE_KEY, *_limits(patterns, excluded, character_class), *none_of(listed)]))
        return self._rules.terminal(" | ".join(ways))

    def _quoted(self, patterns: Sequence[str], excluded: Sequence[str], listed: Collection[str]) -> list[str]:
        spelling = json_strings.loose_spelling if self._notation.is_loose else json_strings.usual_spelling
        # llguidance sees that any ordinary token fits, and skips them, only if the quotes are inside each part.
        limits = _limits(patterns or [""], (), spelling, '"') + _limits((), excluded, json_strings.any_spelling, '"')
        if listed:
            limits.append(f'~/"(?:{"|".join(map(json_strings.every_spelling, listed))})"/')
        ways = [" & ".join(limits)]
        if self._notation.has_python_strings:
            single = [_SINGLE_QUOTED, *_limits(patterns, excluded, character_class), *none_of(listed)]
            ways.append(f'"\'" ({" & ".join(single)}) "\'"')
        return ways

    def _escaped(self, texts: Collection[str]) -> dict[str, str]:
        """The lexemes for those of the texts that have several spellings in JSON, by text."""
        if not self._notation.is_loose:
            return {}
        if sum(len(text) for text in texts if not json_strings.is_plain(text)) > _MAX_SPELLED_CHARACTERS:
            return {}
        spelled = json_strings.enum_spellings(texts)
        if sum(map(len, spelled)) > 5 * _MAX_SPELLED_CHARACTERS:
            return {}
        return {text: f'/"{own}"/' for text, own in spelled.items()}

    def _fits_quote(self, text: str) -> bool:
        return bool(self._notation.quote) and self._notation.quote not in text


def _limits(
    patterns: Sequence[str], excluded: Sequence[str], write: Callable[[Ranges], str], quote: str = ""
) -> list[str]:
    signed = [("", pattern) for pattern in patterns] + [("~", pattern) for pattern in excluded]
    return [f"{sign}/{quote}(?:{to_full_match(pattern, write)}){quote}/" for sign, pattern in signed]


def _as_json(value: object) -> str:
    return lexeme(json.dumps(value, ensure_ascii=False))


def none_of(texts: Collection[str]) -> list[str]:
    return [f"~{choice(map(lexeme, texts))}"] if texts else []
