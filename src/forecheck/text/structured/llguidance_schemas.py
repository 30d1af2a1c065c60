"""Asks llguidance what it can enforce, and hands it the few schemas for which Forecheck has no rules of its own."""

import json
import math
from functools import lru_cache

from llguidance import LLMatcher

from forecheck.text.structured.keywords import Json, rewritten

_LOWEST = math.nextafter(-(2.0**63), 0)


def schema_rule(schema: Json, is_strict: bool, comma: str = ",", colon: str = ":") -> str:
    """A rule that has llguidance compile the schema. The separators are regexes. Any `x-guidance` is replaced."""
    options = {"whitespace_flexible": False, "json_allow_general_unicode_escapes": True, "lenient": not is_strict}
    separators = {"item_separator": comma, "key_separator": colon}
    return "%json " + json.dumps(rewritten(schema, _with_exact_bounds) | {"x-guidance": options | separators})


def schema_error(schema: Json, is_strict: bool) -> str:
    """llguidance's error for the schema, or "" if it accepts it."""
    return rule_error(schema_rule(schema, is_strict))


def rule_error(rule: str) -> str:
    return _cached_rule_error(rule) if len(rule) < 1 << 14 else _rule_error(rule)


def _rule_error(rule: str) -> str:
    is_error, messages = LLMatcher.validate_grammar_with_warnings(f"start: {rule}")
    return messages[0] if is_error else ""


_cached_rule_error = lru_cache(1 << 10)(_rule_error)  # Agents send the same tools with each request.


def standalone(schema: Json, root: Json) -> Json:
    """Makes a part of `root` into a whole schema, by adding all that its references need."""
    if schema is root or '"$ref"' not in json.dumps(schema):
        return schema
    part, whole = (rewritten(each, _with_rebased_reference) for each in (schema, root))
    return {**part, "$defs": {"root": whole}}


def _with_rebased_reference(own: Json) -> Json:
    is_local = isinstance(reference := own.get("$ref"), str) and reference.startswith("#")
    return own | {"$ref": "#/$defs/root" + own["$ref"][1:]} if is_local else own


def _with_exact_bounds(own: Json) -> Json:
    """Moves huge bounds inwards, since llguidance reads them as doubles and cannot negate the lowest int64."""
    for key, sign in [("minimum", 1), ("exclusiveMinimum", 1), ("maximum", -1), ("exclusiveMaximum", -1)]:
        bound = own.get(key)
        is_huge = isinstance(bound, int | float) and 2**53 < abs(bound) <= 1e19
        # llguidance stops at the highest int64 by itself.
        if is_huge and not (key == "maximum" and own[key] >= 2**63 - 1):
            own[key] = _round_inwards(own[key], sign)
    return own


def _round_inwards(bound: float, sign: int) -> int:
    near = float(bound)
    return int(max(_LOWEST, near if (int(near) - int(bound)) * sign >= 0 else math.nextafter(near, sign * math.inf)))
