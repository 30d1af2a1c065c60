"""Readies a JSON schema for llguidance, and loosens what that cannot enforce."""

import json
import math
import re
from functools import lru_cache
from typing import Any

from llguidance import LLMatcher

from forecheck.text.structured.markup import Notation, pattern_of
from forecheck.text.structured.schemas import Json, resolve, with_children

# A small model that may not indent an answer writes nonsense, and one that may do so without bound never stops.
INDENTED: Json = {"whitespace_pattern": r" |\n[ \t]{0,64}", "item_separator": ",", "key_separator": ": "}
_DEFINITIONS = ("$defs", "definitions")
# The keywords that say most come first, so that they are kept where two clash.
_FIRST = ("type", "properties", "items", "required")
# A pattern that repeats so often compiles, and fails only once an answer gets there.
_ENDLESS_REPEAT = re.compile(r"\{\d{5}")
_LOWEST = math.nextafter(-(2.0**63), 0)


def layout_of(notation: Notation) -> Json:
    separators = {"item_separator": pattern_of(notation.comma), "key_separator": pattern_of(notation.colon)}
    return {"whitespace_flexible": False, "json_allow_general_unicode_escapes": True, **separators}


ONE_LINE = layout_of(Notation())


def schema_rule(schema: Json, is_strict: bool, layout: Json = ONE_LINE) -> str:
    """A schema's own options for llguidance are dropped, since they could make the answer invalid."""
    return "%json " + json.dumps(_with_exact_bounds(schema) | {"x-guidance": layout | {"lenient": not is_strict}})


def fault(schema: Json, is_strict: bool) -> str:
    """Why llguidance refuses the schema, if it does."""
    return rule_fault(schema_rule(schema, is_strict))


def rule_fault(rule: str) -> str:
    return _cached_fault(rule) if len(rule) < 1 << 14 else _fault(rule)


def _fault(rule: str) -> str:
    is_error, messages = LLMatcher.validate_grammar_with_warnings(f"start: {rule}")
    return messages[0] if is_error else ""


_cached_fault = lru_cache(1 << 10)(_fault)  # Agents send the same tools with each request.


def loosened(root: Json) -> Json:
    """Without the keywords that stop it from compiling, each dropped only where it stands."""

    def mended(schema: Any) -> Any:
        if not isinstance(schema, dict):
            return schema if isinstance(schema, bool) else True
        own = with_children(schema, mended)
        if _ENDLESS_REPEAT.search(str(own.get("pattern"))):
            del own["pattern"]
        if "$ref" in own and resolve(root, own["$ref"]) is None:
            del own["$ref"]
        return own

    def loosen(schema: Any) -> Any:
        if not isinstance(schema, dict):
            return schema
        own = with_children(schema, loosen)
        if not fault(_without_references(own), False):
            return own
        kept: Json = {}
        for key in sorted(own, key=lambda key: key not in _FIRST):
            if not fault(_without_references(kept | {key: own[key]}), False):
                kept[key] = own[key]
        return kept

    if not fault(whole := mended(root), False):
        return dict(whole)
    whole = loosen(whole)
    return dict(_without_references(whole) if fault(whole, False) else whole)


def _without_references(schema: Any) -> Any:
    if not isinstance(schema, dict):
        return schema
    own = {key: value for key, value in schema.items() if key not in ("$ref", *_DEFINITIONS)}
    return with_children(own, _without_references)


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
