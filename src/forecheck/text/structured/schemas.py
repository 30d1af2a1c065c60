"""Readies a JSON schema for llguidance."""

import re
from collections.abc import Iterator
from typing import Any

from forecheck.errors import OptionError

Json = dict[str, Any]

# llguidance takes time that grows faster than these two, and follows references on a stack that it does not guard.
MAX_ENTRIES = 1000
MAX_STRING = 20_000
MAX_REFERENCE_DEPTH = 1200

# Beside these alone, closing an object to unlisted properties leaves it satisfiable.
_PLAIN_KEYWORDS = {"type", "properties", "required", "title", "description", "$schema", "$defs", "definitions"}
_LOOKAROUND = re.compile(r"\(\?<?[=!]")


def check_limits(name: str, schema: Json) -> None:
    values = list(_values(schema, "", 0))
    for key, value, _ in values:
        if isinstance(value, dict | list) and key != "enum" and len(value) > MAX_ENTRIES:
            raise OptionError(f"{name} has {len(value):,} entries in {key!r:.40}, and the limit is {MAX_ENTRIES:,}.")
        if isinstance(value, str) and key != "description" and len(value) > MAX_STRING:
            raise OptionError(f"{name} has a string of {len(value):,} characters, and the limit is {MAX_STRING:,}.")
    # No chain of references takes one twice, so none is deeper than all of them together.
    has_scopes = any(key in ("$id", "id") and isinstance(value, str) and depth > 1 for key, value, depth in values)
    depths: dict[object, int] = {}
    for index, (key, value, depth) in enumerate(values):
        if key == "$ref" and isinstance(value, str):
            target = index if has_scopes else value
            depths[target] = max(depth, depths.get(target, 0))
    if (total := sum(depths.values())) > MAX_REFERENCE_DEPTH:
        raise OptionError(
            f"{name} has {len(depths):,} different references, whose depths add up to {total:,} levels. "
            f"The limit is {MAX_REFERENCE_DEPTH:,}."
        )


def closed(parameters: Json) -> Json:
    """A function that lists its parameters takes no others, though a schema by default allows them."""
    listed, required = parameters.get("properties"), parameters.get("required", [])
    if not (parameters.keys() <= _PLAIN_KEYWORDS and isinstance(listed, dict) and isinstance(required, list)):
        return parameters
    lists_all = all(isinstance(name, str) and name in listed for name in required)
    return parameters | {"additionalProperties": False} if lists_all else parameters


def without_lookaround(value: Any) -> Any:
    """Drops the patterns that llguidance refuses even when it is told to be lenient."""
    if isinstance(value, dict):
        return {
            key: without_lookaround(item)
            for key, item in value.items()
            if not (key == "pattern" and isinstance(item, str) and _LOOKAROUND.search(item))
        }
    return list(map(without_lookaround, value)) if isinstance(value, list) else value


def _values(value: object, key: str, depth: int) -> Iterator[tuple[str, object, int]]:
    """Every value with its key, and every key as a value without one."""
    yield key, value, depth
    if isinstance(value, dict):
        for name, item in value.items():
            yield "", name, depth + 1
            yield from _values(item, name, depth + 1)
    elif isinstance(value, list):
        for item in value:
            yield from _values(item, "", depth + 1)
