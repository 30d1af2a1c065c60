"""Merges two schemas into one that a value fits if it fits both. Neither has a `$ref`, `allOf` or `anyOf` on top."""

import json
import math
from fractions import Fraction
from typing import Any

from forecheck.text.structured.keywords import LOWER_LIMITS, TYPES, UPPER_LIMITS, Json, equality_key
from forecheck.text.structured.patterns import search_pattern

_OBJECT_KEYWORDS = {"properties", "patternProperties", "additionalProperties"}


def intersect(first: Json, second: Json) -> Json:
    """The intersection of two schemas. A second `pattern` or `format` goes into the result's `allOf`."""
    both = first | second
    for key in sorted(first.keys() & second.keys()):
        one, other = first[key], second[key]
        if key in LOWER_LIMITS | UPPER_LIMITS:
            both[key] = max(one, other) if key in LOWER_LIMITS else min(one, other)
        elif key == "type":
            both[key] = [kind for kind in types_of(first) if kind in types_of(second)]
        elif key == "enum":
            kept = set(map(equality_key, other))
            both[key] = [value for value in one if equality_key(value) in kept]
        elif key == "required":
            both[key] = list(dict.fromkeys(one + other))
        elif key == "multipleOf":
            both[key] = _common_multiple(one, other)
        elif key in ("items", "additionalProperties", "propertyNames"):
            both[key] = all_of([one, other])
        elif key in ("pattern", "format") and one != other:
            both["allOf"] = [*both.get("allOf", ()), {key: one}]
    if first.keys() & _OBJECT_KEYWORDS and second.keys() & _OBJECT_KEYWORDS:
        names = first.get("properties", {}) | second.get("properties", {})
        both["properties"] = {name: all_of([property_of(first, name), property_of(second, name)]) for name in names}
    if "patternProperties" in both:
        patterns = first.get("patternProperties", {}) | second.get("patternProperties", {})
        both["patternProperties"] = {
            pattern: all_of([_under_pattern(first, pattern), _under_pattern(second, pattern)]) for pattern in patterns
        }
    if count := max(len(each.get("prefixItems", ())) for each in (first, second)):
        both["prefixItems"] = [all_of([item_of(first, index), item_of(second, index)]) for index in range(count)]
    return both


def intersects_exactly(first: Json, second: Json) -> bool:
    """False if both have different `patternProperties` and either limits other names: no one schema says that."""
    patterns = [each.get("patternProperties", {}).keys() for each in (first, second)]
    limits_others = any(each.get("additionalProperties", True) is not True for each in (first, second))
    return not (all(patterns) and patterns[0] != patterns[1] and limits_others)


def types_of(schema: Json) -> list[str]:
    """The types that the schema allows, with "integer" wherever there is "number"."""
    named = [given] if isinstance(given := schema.get("type", TYPES), str) else given
    return [kind for kind in TYPES if kind in named or (kind == "integer" and "number" in named)]


def property_of(schema: Json, name: str) -> Any:
    """The schema that the property of this name must fit."""
    parts = [own for pattern, own in schema.get("patternProperties", {}).items() if _matches(pattern, name)]
    if name in (listed := schema.get("properties", {})):
        parts.insert(0, listed[name])
    return all_of(parts) if parts else schema.get("additionalProperties", True)


def item_of(schema: Json, index: int) -> Any:
    return listed[index] if index < len(listed := schema.get("prefixItems", ())) else schema.get("items", True)


def all_of(schemas: list[Any]) -> Any:
    """An `allOf` of the schemas, flattened and without repeats so that merging recursive schemas terminates."""
    if len(schemas := [each for each in schemas if each is not True]) < 2:
        return schemas[0] if schemas else True
    flat = [part for each in schemas for part in (each["allOf"] if _is_bare_all_of(each) else [each])]
    parts = list({json.dumps(part): part for part in flat}.values())
    return False if any(part is False for part in parts) else parts[0] if len(parts) == 1 else {"allOf": parts}


def _is_bare_all_of(schema: object) -> bool:
    return isinstance(schema, dict) and schema.keys() == {"allOf"} and isinstance(schema["allOf"], list)


def _under_pattern(schema: Json, pattern: str) -> Any:
    own = schema.get("patternProperties", {})
    return own.get(pattern, True) if own else schema.get("additionalProperties", True)


def _matches(pattern: str, name: str) -> bool:
    try:
        return search_pattern(pattern, name)
    except (ValueError, TimeoutError):
        return False


def _common_multiple(first: float, second: float) -> float:
    one, other = Fraction(repr(first)), Fraction(repr(second))
    least = Fraction(math.lcm(one.numerator, other.numerator), math.gcd(one.denominator, other.denominator))
    return int(least) if least.denominator == 1 else float(least)
