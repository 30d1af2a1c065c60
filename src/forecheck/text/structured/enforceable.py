"""Asks llguidance what it can enforce, and hands it the few schemas for which Forecheck has no rules of its own."""

import json
import math
from functools import lru_cache
from typing import Any

from llguidance import LLMatcher

from forecheck.text.structured.keywords import Json, with_children

_LOWEST = math.nextafter(-(2.0**63), 0)


def schema_rule(schema: Json, is_strict: bool, comma: str = ",", colon: str = ":") -> str:
    """The separators are regular expressions. A schema's own options are dropped, as they could make it invalid."""
    options = {"whitespace_flexible": False, "json_allow_general_unicode_escapes": True, "lenient": not is_strict}
    separators = {"item_separator": comma, "key_separator": colon}
    return "%json " + json.dumps(_with_exact_bounds(schema) | {"x-guidance": options | separators})


def fault(schema: Json, is_strict: bool) -> str:
    """Why llguidance refuses the schema, if it does."""
    return rule_fault(schema_rule(schema, is_strict))


def rule_fault(rule: str) -> str:
    return _cached_fault(rule) if len(rule) < 1 << 14 else _fault(rule)


def _fault(rule: str) -> str:
    is_error, messages = LLMatcher.validate_grammar_with_warnings(f"start: {rule}")
    return messages[0] if is_error else ""


_cached_fault = lru_cache(1 << 10)(_fault)  # Agents send the same tools with each request.


def standing_alone(schema: Json, root: Json) -> Json:
    """A part of `root`, with all that its references need."""
    if schema is root or '"$ref"' not in json.dumps(schema):
        return schema
    return dict(_moved(schema) | {"$defs": {"root": _moved(root)}})


def _moved(schema: Any) -> Any:
    if not isinstance(schema, dict):
        return schema
    own = with_children(schema, _moved)
    if isinstance(reference := own.get("$ref"), str) and reference.startswith("#"):
        own["$ref"] = "#/$defs/root" + reference[1:]
    return own


def _with_exact_bounds(schema: Any) -> Any:
    """llguidance reads a bound as a double, and cannot negate the lowest int64. So such bounds move inwards."""
    if not isinstance(schema, dict):
        return schema
    own = with_children(schema, _with_exact_bounds)
    for key, sign in [("minimum", 1), ("exclusiveMinimum", 1), ("maximum", -1), ("exclusiveMaximum", -1)]:
        bound = own.get(key)
        is_huge = isinstance(bound, int | float) and 2**53 < abs(bound) <= 1e19
        # It stops at the highest int64 by itself.
        if is_huge and not (key == "maximum" and own[key] >= 2**63 - 1):
            own[key] = _inwards(own[key], sign)
    return own


def _inwards(bound: float, sign: int) -> int:
    near = float(bound)
    return int(max(_LOWEST, near if (int(near) - int(bound)) * sign >= 0 else math.nextafter(near, sign * math.inf)))
