"""Rewrites a JSON schema in the few keywords that are read by templates which print types in their own notation."""

from typing import Any

from forecheck.text.structured.keywords import TYPES, Json, type_of, with_children
from forecheck.text.structured.schemas import branches, properties_of, resolve

_NULL = {"type": "null"}
_TYPE_OF_KEYWORD = {"properties": "object", "required": "object", "additionalProperties": "object", "items": "array"}
_MAX_DEPTH = 16
# Inlined references can grow exponentially. The result may exceed four times the schema by this many characters.
_MAX_GROWTH = 20_000


class SchemaSimplifier:
    """Inlines references, `allOf` and `const` in the parts of one schema. Each choice becomes a `oneOf`."""

    def __init__(self, root: Json) -> None:
        self._root, self._budget = root, 4 * len(repr(root)) + _MAX_GROWTH
        self.is_lossless = True  # cleared once something is lost, as from a recursive schema

    def simplify(self, schema: Any, outer: tuple[int, ...] = ()) -> Json:
        """Simplifies one part of the root schema. `outer` has the `id` of each schema that encloses it."""
        if self._budget < 0:
            self.is_lossless = False
            return {}
        found, is_exact = branches(schema, self._root)
        self._budget -= len(repr(found))
        is_cut = id(schema) in outer or len(outer) > _MAX_DEPTH
        self.is_lossless &= is_exact and not is_cut
        choices = _split_by_type(found)
        if is_cut:
            choices = [{key: each[key] for key in each.keys() & {"type"}} for each in choices]
        if isinstance(schema, dict) and schema.get("nullable") is True and _NULL not in choices:
            choices.append(_NULL)
        inner = [
            with_children(each, lambda child: child and self.simplify(child, (*outer, id(schema)))) for each in choices
        ]
        annotations = self._annotations(schema)
        self._budget -= len(repr(annotations))
        return (inner[0] if len(inner) == 1 else {"oneOf": inner} if inner else {}) | annotations

    def _annotations(self, schema: Any) -> Json:
        """The schema's description and default, or else those of its only branch, or of its reference's target."""
        if not isinstance(schema, dict):
            return {}
        parts = [part for key in ("allOf", "anyOf") if isinstance(schema.get(key), list) for part in schema[key]]
        parts = [part for part in parts if part != _NULL]
        referring = [each for each in (*parts * (len(parts) == 1), schema) if isinstance(each, dict)]
        targets = (resolve(self._root, each["$ref"]) for each in referring if "$ref" in each)
        sources = [each for each in (*targets, *referring) if isinstance(each, dict)]
        return {key: each[key] for each in sources for key in ("description", "default") if each.get(key) is not None}


def with_nullable(schema: Json) -> Json:
    """Rewrites a simplified schema as OpenAPI does, with `"nullable": true` in place of a null branch."""
    if _NULL in (choices := schema.get("oneOf", [])):
        others = [each for each in choices if each != _NULL]
        del schema["oneOf"]
        schema = (others[0] if len(others) == 1 else {"oneOf": others}) | schema | {"nullable": True}
    return schema


def with_type_lists(schema: Json) -> Json:
    """Rewrites a simplified schema so that a choice among bare types becomes a list in `type`."""
    choices = schema.pop("oneOf", [])
    if choices and all(each.keys() == {"type"} for each in choices):
        return {"type": [each["type"] for each in choices]} | schema
    # Templates that know no type "null" still print a list of types.
    return schema | ({"oneOf": [{"type": ["null"]} if each == _NULL else each for each in choices]} if choices else {})


def with_one_type(schema: Json) -> Json:
    """Cuts each choice in a simplified schema down to its first branch."""
    return next(iter(schema.pop("oneOf", [])), {}) | schema


def _split_by_type(found: list[Json]) -> list[Json]:
    """Gives each branch one type and only that type's keywords. All enum values of a type join in one branch."""
    if [each.get("type") for each in found] == list(TYPES) and "enum" not in found[0]:  # The schema names no type.
        meant = {kind for key, kind in _TYPE_OF_KEYWORD.items() if key in found[0]}
        untyped = {key: value for key, value in found[0].items() if key != "type"}
        found = [each for each in found if each["type"] in meant] or [untyped]
    choices, listed = list[Json](), dict[str, list[Any]]()
    for each in found:
        for value in each.get("enum", ()):
            if (kind := type_of(value)) not in listed:
                listed[kind] = []
                choices.append(_NULL if value is None else {"type": kind, "enum": listed[kind]})
            listed[kind].append(value)
        if "enum" not in each:
            choices.append(_without_foreign_keywords(each))
    return [each for each in choices if each != _NULL] + [_NULL] * (_NULL in choices)


def _without_foreign_keywords(schema: Json) -> Json:
    if (kind := schema.get("type")) == "null":
        return _NULL
    own = {key: value for key, value in schema.items() if _TYPE_OF_KEYWORD.get(key, kind) == kind and key != "nullable"}
    return own | {"properties": properties_of(own)} if kind == "object" else own
