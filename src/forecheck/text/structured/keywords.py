"""The keywords of JSON Schema 2020-12: what each must hold, and which hold other schemas."""

from collections.abc import Callable, Iterator
from typing import Any

Json = dict[str, Any]

TYPES = ("string", "integer", "number", "boolean", "null", "array", "object")
LOWER_LIMITS = {"minimum", "exclusiveMinimum", "minLength", "minItems", "minProperties"}
UPPER_LIMITS = {"maximum", "exclusiveMaximum", "maxLength", "maxItems", "maxProperties"}
COUNTS = {f"{end}{unit}" for end in ("min", "max") for unit in ("Length", "Items", "Properties", "Contains")}
# No grammar enforces these keywords. Grammars treat `oneOf` as `anyOf`.
UNENFORCED = {"not", "if", "uniqueItems", "contains", "dependentRequired", "dependentSchemas", "oneOf"}
UNENFORCED |= {"unevaluatedItems", "unevaluatedProperties", "$dynamicRef", "$recursiveRef"}
NOTES = {"title", "description", "default", "examples", "deprecated", "readOnly", "writeOnly", "$comment", "$defs"}

# The keywords that hold one schema, a list of schemas, and a schema under each name.
_HOLDS_ONE = {"items", "additionalProperties", "propertyNames", "contains", "not", "if", "then", "else"}
_HOLDS_ONE |= {"unevaluatedItems", "unevaluatedProperties"}
_HOLDS_LIST = {"prefixItems", "anyOf", "oneOf", "allOf"}
_HOLDS_MAP = {"properties", "patternProperties", "dependentSchemas", "$defs"}


def _is_number(value: object) -> bool:
    return type(value) in (int, float)


def _are_names(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(each, str) for each in value)


_IS_WELL_FORMED: dict[str, Callable[[Any], bool]] = {
    **dict.fromkeys(LOWER_LIMITS | UPPER_LIMITS, _is_number),
    **dict.fromkeys(COUNTS, lambda value: type(value) is int and value >= 0),
    **dict.fromkeys(_HOLDS_ONE, lambda value: isinstance(value, dict | bool)),
    **dict.fromkeys(_HOLDS_LIST, lambda value: isinstance(value, list) and bool(value)),
    **dict.fromkeys(_HOLDS_MAP, lambda value: isinstance(value, dict)),
    **dict.fromkeys(["pattern", "format", "$ref"], lambda value: isinstance(value, str)),
    "type": lambda value: all(each in TYPES for each in value) if value and isinstance(value, list) else value in TYPES,
    "const": lambda _: True,
    "enum": lambda value: isinstance(value, list),
    "required": _are_names,
    "dependentRequired": lambda value: isinstance(value, dict) and all(map(_are_names, value.values())),
    "multipleOf": lambda value: _is_number(value) and value > 0,
    "uniqueItems": lambda value: value is True,
}
CONSTRAINTS = _IS_WELL_FORMED.keys() - NOTES


def constraints_of(schema: object) -> Json:
    """The keywords that limit a value, without malformed ones such as `"minItems": "one"`."""
    given = schema if isinstance(schema, dict) else {}
    return {key: value for key, value in given.items() if key in CONSTRAINTS and _IS_WELL_FORMED[key](value)}


def with_children(schema: Json, change: Callable[[Any], Any]) -> Json:
    """A copy of the schema, with `change` applied to each schema directly inside it."""

    def changed(key: str, value: Any) -> Any:
        if key in _HOLDS_MAP and isinstance(value, dict):
            return {name: change(child) for name, child in value.items()}
        if key in _HOLDS_LIST and isinstance(value, list):
            return list(map(change, value))
        return change(value) if key in _HOLDS_ONE else value

    return {key: changed(key, value) for key, value in schema.items()}


def rewritten(schema: Any, change: Callable[[Json], Json]) -> Any:
    """A copy of the schema, with `change` applied to it and to each schema inside it, at any depth."""
    if not isinstance(schema, dict):
        return schema
    return change(with_children(schema, lambda child: rewritten(child, change)))


def subschemas(schema: object) -> Iterator[object]:
    pending = [schema]
    while pending:
        yield (own := pending.pop())
        if isinstance(own, dict):
            with_children(own, pending.append)


def type_of(value: object) -> str:
    return TYPES[(str, int, float, bool, type(None), list, dict).index(type(value))]


def equality_key(value: object) -> object:
    """A hashable key that is equal where JSON Schema calls two values equal: 1 is 1.0, but is not true."""
    if isinstance(value, dict):
        return frozenset((key, equality_key(item)) for key, item in value.items())
    return tuple(map(equality_key, value)) if isinstance(value, list) else (isinstance(value, bool), value)
