"""The keywords of JSON Schema 2020-12: what each must hold, and which hold other schemas."""

from collections.abc import Callable, Iterator
from typing import Any

Json = dict[str, Any]

TYPES = ("string", "integer", "number", "boolean", "null", "array", "object")
LOWER_LIMITS = {"minimum", "exclusiveMinimum", "minLength", "minItems", "minProperties"}
UPPER_LIMITS = {"maximum", "exclusiveMaximum", "maxLength", "maxItems", "maxProperties"}
COUNTS = {f"{end}{unit}" for end in ("min", "max") for unit in ("Length", "Items", "Properties", "Contains")}
# No grammar holds an answer to these. It takes `oneOf` for `anyOf`.
UNENFORCED = {"not", "if", "uniqueItems", "contains", "dependentRequired", "dependentSchemas", "oneOf"}
UNENFORCED |= {"unevaluatedItems", "unevaluatedProperties", "$dynamicRef", "$recursiveRef"}
NOTES = {"title", "description", "default", "examples", "deprecated", "readOnly", "writeOnly", "$comment", "$defs"}

# These hold a schema, a list of schemas, and a schema under each name.
_SINGLE = {"items", "additionalProperties", "propertyNames", "contains", "not", "if", "then", "else"}
_SINGLE |= {"unevaluatedItems", "unevaluatedProperties"}
_LISTED = {"prefixItems", "anyOf", "oneOf", "allOf"}
_NAMED = {"properties", "patternProperties", "dependentSchemas", "$defs"}


def _is_number(value: object) -> bool:
    return type(value) in (int, float)


def _are_names(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(each, str) for each in value)


_TESTS: dict[str, Callable[[Any], bool]] = {
    **dict.fromkeys(LOWER_LIMITS | UPPER_LIMITS, _is_number),
    **dict.fromkeys(COUNTS, lambda value: type(value) is int and value >= 0),
    **dict.fromkeys(_SINGLE, lambda value: isinstance(value, dict | bool)),
    **dict.fromkeys(_LISTED, lambda value: isinstance(value, list) and bool(value)),
    **dict.fromkeys(_NAMED, lambda value: isinstance(value, dict)),
    **dict.fromkeys(["pattern", "format", "$ref"], lambda value: isinstance(value, str)),
    "type": lambda value: all(each in TYPES for each in value) if value and isinstance(value, list) else value in TYPES,
    "const": lambda _: True,
    "enum": lambda value: isinstance(value, list),
    "required": _are_names,
    "dependentRequired": lambda value: isinstance(value, dict) and all(map(_are_names, value.values())),
    "multipleOf": lambda value: _is_number(value) and value > 0,
    "uniqueItems": lambda value: value is True,
}
CONSTRAINTS = _TESTS.keys() - NOTES


def constraints_of(schema: object) -> Json:
    """The keywords that limit a value, without those that hold what they may not, such as `"minItems": "one"`."""
    given = schema if isinstance(schema, dict) else {}
    return {key: value for key, value in given.items() if key in CONSTRAINTS and _TESTS[key](value)}


def with_children(schema: Json, change: Callable[[Any], Any]) -> Json:
    """A copy in which each schema directly inside is changed."""

    def changed(key: str, value: Any) -> Any:
        if key in _NAMED and isinstance(value, dict):
            return {name: change(child) for name, child in value.items()}
        if key in _LISTED and isinstance(value, list):
            return list(map(change, value))
        return change(value) if key in _SINGLE else value

    return {key: changed(key, value) for key, value in schema.items()}


def subschemas(schema: object) -> Iterator[object]:
    """The schema, and all that stands in a schema's place inside it."""
    pending = [schema]
    while pending:
        yield (own := pending.pop())
        if isinstance(own, dict):
            with_children(own, pending.append)


def type_of(value: object) -> str:
    return TYPES[(str, int, float, bool, type(None), list, dict).index(type(value))]


def identity(value: object) -> object:
    """Hashable, and equal where JSON Schema calls two values equal: 1 is 1.0, but is not true."""
    if isinstance(value, dict):
        return frozenset((key, identity(item)) for key, item in value.items())
    return tuple(map(identity, value)) if isinstance(value, list) else (isinstance(value, bool), value)
