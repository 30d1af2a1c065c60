"""Writes the rules for values that fit a schema, in JSON or in the notation of a model's calls.

llguidance's own rules for a schema know only JSON, lack some of its spellings, and fix the order of properties. A model
that is refused a spelling does not stop, but writes something else. So values get their rules here.
"""

import itertools
import json
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any

from forecheck.errors import OptionError
from forecheck.text.structured.constraint import readable_error
from forecheck.text.structured.intersection import all_of, item_of, property_of, types_of
from forecheck.text.structured.json_numbers import interval_of
from forecheck.text.structured.keywords import CONSTRAINTS, UNENFORCED, Json, constraints_of, subschemas, type_of
from forecheck.text.structured.llguidance_schemas import schema_error, schema_rule, standalone
from forecheck.text.structured.markup import PADDING, Notation, escape, pattern_of
from forecheck.text.structured.member_rules import MAX_COUNTED_NAMES, MAX_MEMBERS, MemberSpec, Ordered, members_rule
from forecheck.text.structured.rules import RuleSet, choice, frame, repeated, series
from forecheck.text.structured.scalar_rules import MAX_REPEATS, ScalarRules
from forecheck.text.structured.schema_validator import violations
from forecheck.text.structured.schemas import branches, properties_of
from forecheck.text.structured.string_formats import FORMATS

_WHITESPACE = f"(?:{pattern_of(PADDING)})"
_USUAL_WHITESPACE = r"(?: |\n[ \t]{0,64})?"
_CONSTANTS: Json = {"boolean": [True, False], "null": [None]}
_MAX_RULES = 20_000  # only the merging of recursive schemas can reach this
_MAX_OVERLAPPING_PATTERNS = 3


def answer_value(rules: RuleSet, schema: Json, is_strict: bool, beside: Notation | None, is_loose: bool = True) -> str:
    """The rule for a whole answer under `json_schema`. `beside` is the notation of any calls that begin like JSON."""
    values = _AnswerValueRules(rules, Notation(is_loose=is_loose), schema, is_strict, is_one_line=beside is not None)
    name = values.whole()
    if is_strict and (values.unenforced or any(_unenforced_keywords(schema))) and (error := schema_error(schema, True)):
        raise OptionError(f"json_schema is invalid or unsupported: {readable_error(error)}", param="json_schema")
    return name


def is_enforced(schema: Json, is_strict: bool) -> bool:
    """Whether the grammar alone guarantees that an answer fits the schema. An unknown `format` does not count."""
    return _is_enforced(json.dumps(schema), is_strict)


@lru_cache(16)
def _is_enforced(text: str, is_strict: bool) -> bool:
    if set(_unenforced_keywords(schema := json.loads(text))) - {"format"}:
        return False
    values = _AnswerValueRules(RuleSet(), Notation(), schema, is_strict, is_one_line=True)
    values.whole()
    return not values.unenforced


def _unenforced_keywords(schema: Json) -> Iterator[str]:
    """Yields the keywords that are malformed, or that no rule enforces wherever they stand."""
    for each in subschemas(schema):
        if not isinstance(each, dict):
            yield from ["type"] * (not isinstance(each, bool))
            continue
        own = constraints_of(each)
        yield from (each.keys() & UNENFORCED) | ((each.keys() & CONSTRAINTS) - own.keys())
        if "format" in own and own["format"] not in FORMATS and "string" in types_of(own):
            yield "format"
        if own.get("minProperties", 0) > 1:  # An unlisted key may be repeated, and then counts once.
            yield "minProperties"


def punctuation(notation: Notation, mark: str) -> str:
    """The lexeme for one of `{}[],:` in a value, with its whitespace."""
    return f"/{_punctuation_pattern(notation, mark)}/"


def _punctuation_pattern(notation: Notation, mark: str) -> str:
    if not notation.is_loose:
        return pattern_of({",": notation.comma, ":": notation.colon}.get(mark, mark))
    # Whitespace before the colon would be part of an unquoted key.
    has_before = mark in "}]," or (mark == ":" and not notation.quote)
    return _WHITESPACE * has_before + escape(mark) + _WHITESPACE * (mark in "{[,:")


class ValueRules:
    """Writes the rules for the schemas inside one root schema. Each method returns the body of a rule."""

    def __init__(self, rules: RuleSet, notation: Notation, root: Json, is_strict: bool) -> None:
        self._rules, self._notation, self._root, self._is_strict = rules, notation, root, is_strict
        self.unenforced: list[str] = []  # the keywords that the rules do not enforce
        self.scalars = ScalarRules(rules, notation, self.unenforced)
        self._names: dict[str, str] = {}  # the name of each schema's rule, by the schema's JSON
        self._pending: list[tuple[str, Any]] = []  # rules to define later, since references may outrun Python's stack

    def finish(self) -> None:
        """Defines the rules that `value` has named."""
        while self._pending:
            name, schema = self._pending.pop()
            self._rules.define(name, self._schema_body(schema))

    def value(self, schema: Any) -> str:
        if len(self._names) >= _MAX_RULES:
            self.unenforced.append("allOf")
            schema = True
        own = schema if schema is False else constraints_of(schema)
        if (key := json.dumps(own)) not in self._names:
            self._names[key] = self._rules.new_name()
            self._pending.append((self._names[key], schema))
        return self._names[key]

    def enum_values(self, schema: Json) -> list[Any]:
        """The values of an enum that fit the keywords beside it, or all of them if none does."""
        return self._valid_enum_values(schema) or list(schema["enum"])

    def in_any_order(self, schema: Json, member: Callable[[str | None, Any], str], separator: str) -> str:
        """The rule for members in any order, each once. Unlisted ones may follow the required ones."""
        others = [*schema.get("patternProperties", {}).values(), schema.get("additionalProperties", True)]
        others = [each for each in others if each is not False]
        other = member(None, others[0] if len(others) == 1 else {"anyOf": others}) if others else None
        return members_rule(self._rules, self._members(schema, member, other), frame(separator), "none")

    def _ordered(self) -> Ordered:
        return "none"

    def _pattern(self, mark: str) -> str:
        return _punctuation_pattern(self._notation, mark)

    def _punctuation(self, mark: str) -> str:
        return self._rules.terminal(f"/{self._pattern(mark)}/")

    def _schema_body(self, schema: Any) -> str:
        known = len(self.unenforced)
        found, is_exact = branches(schema, self._root)
        possible = list(filter(self._is_possible, found))
        self.unenforced += ["allOf"] * (not is_exact or not possible)
        # Where keywords contradict each other, the enum or the type alone holds.
        simple = [{"enum": each["enum"]} if "enum" in each else {"type": each["type"]} for each in found]
        body = self._any_of(possible or simple or branches(True, {}).schemas)
        if self._is_strict and len(self.unenforced) > known and (own := self._llguidance_rule(schema)):
            del self.unenforced[known:]
            return own
        return body

    def _llguidance_rule(self, schema: Any) -> str:
        """llguidance's own rule for the schema, or "". It admits fewer spellings, but enforces more keywords."""
        if not isinstance(schema, dict) or schema_error(whole := standalone(schema, self._root), True):
            return ""
        return schema_rule(whole, True, self._pattern(","), self._pattern(":"))

    def _any_of(self, found: list[Json]) -> str:
        listed = [value for each in found for value in self._values(each)]
        constants = [value for value in listed if not isinstance(value, dict | list)]
        ways = [self.scalars.constants(constants)] if constants else []
        ways += [self.value(_exact_schema(value)) for value in listed if isinstance(value, dict | list)]
        writers = {"object": self._object, "array": self._array, "string": self.scalars.string}
        typed = [each for each in found if "enum" not in each and each["type"] not in _CONSTANTS]
        return choice(ways + [writers.get(each["type"], self.scalars.number)(each) for each in typed])

    def _values(self, schema: Json) -> list[Any]:
        return self.enum_values(schema) if "enum" in schema else list(_CONSTANTS.get(schema["type"], ()))

    def _valid_enum_values(self, schema: Json) -> list[Any]:
        kinds = types_of(schema)
        values = [each for each in schema["enum"] if _narrowest_type(each) in kinds]
        if not (rest := {key: value for key, value in schema.items() if key not in ("enum", "const", "type")}):
            return values
        try:
            return [each for each, error in zip(values, violations(rest, self._root, values), strict=True) if not error]
        except (TimeoutError, RecursionError):
            self.unenforced.append("enum")
            return values

    def _is_possible(self, schema: Json) -> bool:
        """Whether some value fits a branch, as far as that shows without a look at the schemas inside."""
        if "enum" in schema:
            return bool(self._valid_enum_values(schema))
        if (kind := schema["type"]) in ("integer", "number"):
            return not interval_of(schema).is_empty()
        unit = {"string": "Length", "array": "Items", "object": "Properties"}.get(kind)
        least = schema.get(f"min{unit}", 0)
        if kind == "object":
            required = set(schema.get("required", ()))
            if any(property_of(schema, name) is False for name in required) and self._is_strict:
                return False
            least = max(least, len(required))
        if kind == "array" and any(item_of(schema, i) is False for i in range(min(least, MAX_MEMBERS))):
            return False
        return bool(least <= schema.get(f"max{unit}", least))

    def _is_allowed(self, schema: Any) -> bool:
        """Whether an optional part is allowed. A mistake in a schema that is not strict must not cost an argument."""
        found = branches(schema, self._root).schemas
        return any(map(self._is_possible, found)) if self._is_strict else bool(found)

    def _counts(self, schema: Json, unit: str) -> tuple[int, int | None]:
        low, high = schema.get(f"min{unit}", 0), schema.get(f"max{unit}")
        if low > MAX_MEMBERS or MAX_MEMBERS < (high or 0) < MAX_REPEATS:
            self.unenforced.append(f"min{unit}" if low > MAX_MEMBERS else f"max{unit}")
        return low if low <= MAX_MEMBERS else 0, None if (high or 0) > MAX_MEMBERS else high

    def _array(self, schema: Json) -> str:
        (low, high), comma = self._counts(schema, "Items"), self._punctuation(",")
        items = [*schema.get("prefixItems", ()), schema.get("items", True)]
        if barred := [index for index, item in enumerate(items) if index >= low and not self._is_allowed(item)]:
            high = barred[0] if high is None else min(high, barred[0])
        *first, other = items
        first = first[:high]
        left = max(low - len(first), 0), None if high is None else high - len(first)
        other = self.value(other) if left[1] != 0 else ""
        body = repeated(f"{comma} {other}", *left) if first else series(other, comma, *left)
        for index, item in reversed(list(enumerate(first))):
            body = self._rules.add(f"{comma * bool(index)} {self.value(item)} {body}") + "?" * (index >= low)
        return f"{self._punctuation('[')} {body} {self._punctuation(']')}"

    def _object(self, schema: Json) -> str:
        names, colon = [*properties_of(schema), *schema.get("required", ())], self._punctuation(":")
        keys = self.scalars.keys(dict.fromkeys(names))
        others = [f"{key} {colon} {self.value(value)}" for key, value in self._other_members(schema, set(names))]
        other = self._rules.add(choice(others)) if others else None
        spec = self._members(schema, lambda name, value: f"{keys[name]} {colon} {self.value(value)}", other)
        body = members_rule(self._rules, spec, self._punctuation(","), self._ordered())
        return f"{self._punctuation('{')} {body} {self._punctuation('}')}"

    def _members(self, schema: Json, member: Callable[[str, Any], str], other: str | None) -> MemberSpec:
        required, members = set(schema.get("required", ())), {}
        names = list(dict.fromkeys([*properties_of(schema), *schema.get("required", ())]))
        allowed = self._allowed_names(schema.get("propertyNames", True), names)
        self.unenforced += ["propertyNames"] * bool(required - allowed)
        for name in names:
            value = property_of(schema, name)
            if name in required or (name in allowed and self._is_allowed(value)):
                members[name] = member(name, value)
        low, high = self._counts(schema, "Properties")
        spec = MemberSpec(members, required, other, max(low - len(required), 0), high and max(high - len(required), 0))
        if spec.is_counted and (len(members) > MAX_COUNTED_NAMES or (not other and low > len(members))):
            self.unenforced.append("minProperties")
            return MemberSpec(members, required, other)
        return spec

    def _allowed_names(self, limit: Any, names: list[str]) -> set[str]:
        if limit is True or limit == {"type": "string"} or not names:
            return set(names)
        found = branches(all_of([{"enum": names}, limit]), self._root).schemas
        return {name for each in found for name in self._valid_enum_values(each)}

    def _other_members(self, schema: Json, listed: set[str]) -> Iterator[tuple[str, Any]]:
        """Yields the rules for keys that `properties` does not list, each with the schema of its values."""
        given, additional = schema.get("patternProperties", {}), schema.get("additionalProperties", True)
        if not given and additional is False:
            return
        patterns = [pattern for pattern in given if self.scalars.can_enforce([pattern])]
        if len(patterns) < len(given):
            self.unenforced.append("patternProperties")
            additional = True
        sizes = range(len(patterns) + 1 if len(patterns) <= _MAX_OVERLAPPING_PATTERNS else 2)
        keys, is_exact = branches(all_of([{"type": "string"}, schema.get("propertyNames", True)]), self._root)
        self.unenforced += ["propertyNames"] * (not is_exact)
        for key in keys:
            if "enum" in key:
                names = [name for name in self._valid_enum_values(key) if name not in listed]
                members = ((own, property_of(schema, name)) for name, own in self.scalars.keys(names).items())
                yield from (member for member in members if self._is_allowed(member[1]))
                continue
            limits = self.scalars.patterns_of(key)
            for matched in (each for size in sizes for each in itertools.combinations(patterns, size)):
                value = all_of([given[pattern] for pattern in matched]) if matched else additional
                if self._is_allowed(value):
                    excluded = [pattern for pattern in patterns if pattern not in matched]
                    yield self.scalars.other_key([*limits, *matched], excluded, sorted(listed)), value


class _AnswerValueRules(ValueRules):
    """Rules for a whole answer. Required properties keep their order, so reasoning can come before a result."""

    def __init__(self, rules: RuleSet, notation: Notation, root: Json, is_strict: bool, is_one_line: bool) -> None:
        super().__init__(rules, notation, root, is_strict)
        self._is_indented = not (is_one_line or notation.is_loose)

    def whole(self) -> str:
        name = self.value(self._root)
        self.finish()
        # A part that no value fits has no rules alone, but llguidance can leave it out of the whole.
        if self._is_strict and self.unenforced and (own := self._llguidance_rule(self._root)):
            return self._rules.add(own)
        return name

    def _ordered(self) -> Ordered:
        return "required" if self._notation.is_loose else "all"

    def _pattern(self, mark: str) -> str:
        if not self._is_indented or mark == ":":
            return super()._pattern(mark)
        return _USUAL_WHITESPACE + escape(mark) if mark in "}]" else escape(mark) + _USUAL_WHITESPACE


def _narrowest_type(value: object) -> str:
    return "integer" if isinstance(value, float) and value.is_integer() else type_of(value)


def _exact_schema(value: Json | list[Any]) -> Json:
    """The schema that only this object or array fits."""
    if isinstance(value, list):
        items = [{"const": item} for item in value]
        return {"type": "array", "prefixItems": items, "items": False, "minItems": len(items)}
    listed = {name: {"const": item} for name, item in value.items()}
    return {"type": "object", "properties": listed, "required": list(listed), "additionalProperties": False}
