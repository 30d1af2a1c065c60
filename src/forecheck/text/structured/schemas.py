"""Splits a JSON schema into simple branches, resolves its references, and checks the limits on its size."""

from collections.abc import Iterator
from typing import Any, NamedTuple
from urllib.parse import unquote

from forecheck.errors import OptionError
from forecheck.text.structured.intersection import intersect, intersects_exactly, property_of, types_of
from forecheck.text.structured.keywords import Json, constraints_of, rewritten

# llguidance's time is superlinear in the first two, and it follows references on a stack that it does not guard.
MAX_ENTRIES = 1000
MAX_STRING = 20_000
MAX_REFERENCE_DEPTH = 1200

# If a schema has only these keywords, forbidding unlisted properties leaves it satisfiable.
_PLAIN_KEYWORDS = {"type", "properties", "required"}
_STRUCTURE_KEYWORDS = {*_PLAIN_KEYWORDS, "$ref", "$defs", "items", "prefixItems", "anyOf", "oneOf", "allOf"}
_STRUCTURE_KEYWORDS |= {"patternProperties", "additionalProperties"}
_COMBINERS = ("$ref", "allOf", "anyOf", "oneOf")
_MAX_BRANCHES = 1000


class Branches(NamedTuple):
    schemas: list[Json]  # each with one `type`, or with an `enum`
    is_exact: bool  # whether the branches allow exactly what the schema does, with `oneOf` read as `anyOf`


def check_limits(name: str, schema: Json) -> None:
    """Refuses a schema that is too large. It must be normalised, so that equal references have one target."""
    values = list(_walk_values(schema, "", 0))
    for key, value, _ in values:
        if isinstance(value, dict | list) and key != "enum" and len(value) > MAX_ENTRIES:
            raise OptionError(f"{name} has {len(value):,} entries in {key!r:.40}, and the limit is {MAX_ENTRIES:,}.")
        if isinstance(value, str) and key != "description" and len(value) > MAX_STRING:
            raise OptionError(f"{name} has a string of {len(value):,} characters, and the limit is {MAX_STRING:,}.")
    # No chain of references takes one twice, so none is deeper than all of them together.
    depths: dict[object, int] = {}
    for key, value, depth in values:
        if key == "$ref" and isinstance(value, str):
            depths[value] = max(depth, depths.get(value, 0))
    if (total := sum(depths.values())) > MAX_REFERENCE_DEPTH:
        raise OptionError(
            f"{name} has {len(depths):,} different references, whose depths add up to {total:,} levels. "
            f"The limit is {MAX_REFERENCE_DEPTH:,}."
        )


def forbid_unlisted(parameters: Json) -> Json:
    """Forbids unlisted arguments if a function lists its parameters, though a schema allows them by default."""
    listed, required = parameters.get("properties"), parameters.get("required", [])
    is_plain = constraints_of(parameters).keys() <= _PLAIN_KEYWORDS
    if not (is_plain and isinstance(listed, dict) and isinstance(required, list)):
        return parameters
    lists_all = all(isinstance(name, str) and name in listed for name in required)
    return parameters | {"additionalProperties": False} if lists_all else parameters


def without_examples(schema: Json) -> Any:
    """Drops `default` and `examples`, which may be large and constrain nothing."""
    return rewritten(schema, lambda own: {key: own[key] for key in own if key not in ("default", "examples")})


def types_only(schema: Json) -> Any:
    return rewritten(schema, lambda own: {key: own[key] for key in own if key in _STRUCTURE_KEYWORDS})


def resolve(root: Json, reference: object) -> Any:
    """The schema that a JSON pointer names. None if there is none, or if its chain of references has no end."""
    seen: list[object] = []
    first = found = _follow_pointer(root, reference)
    while isinstance(found, dict) and "$ref" in found:
        if found["$ref"] in seen:
            return None
        seen.append(found["$ref"])
        found = _follow_pointer(root, found["$ref"])
    return first


def _follow_pointer(root: Json, reference: object) -> Any:
    if not isinstance(reference, str) or (steps := unquote(reference).split("/"))[0] != "#":
        return None
    found: Any = root
    for step in steps[1:]:
        listed = dict(zip(map(str, range(len(found))), found, strict=True)) if isinstance(found, list) else found
        found = listed.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(listed, dict) else None
    return found if isinstance(found, dict | bool) else None


def branches(schema: Any, root: Json) -> Branches:
    """Rewrites the schema as a choice among simple ones, with no combiners on top. Ignores malformed keywords."""
    done, is_exact = list[Json](), True
    pending: list[tuple[Json, list[Any]]] = [({}, [schema])]  # what is known of a branch, and what it must also fit
    for _ in range(10 * _MAX_BRANCHES):
        if not pending:
            return Branches(done, is_exact)
        known, parts = pending.pop()
        if not parts:
            done += _split_by_type(known)
            continue
        part, *parts = parts
        if part is False or part == {"not": {}}:
            continue
        own = constraints_of(part)
        if len(pieces := _split_combiners(own)) > 1:
            pending.append((known, pieces + parts))
        elif "$ref" in own:
            is_exact &= (target := resolve(root, own["$ref"])) is not None
            pending.append((known, [target, *parts]))
        elif "allOf" in own:
            pending.append((known, own["allOf"] + parts))
        elif choices := own.get("anyOf") or own.get("oneOf"):
            pending += [(known, [each, *parts]) for each in reversed(choices)]
        else:
            is_exact &= intersects_exactly(known, own)
            own = intersect(own, {"enum": [own["const"]]}) if "const" in own else own
            pending.append((intersect(known, own) if known else own, parts))
    return Branches(_split_by_type({}), False)


def _split_combiners(schema: Json) -> list[Json]:
    """Splits off each combining keyword. The rest stands where `properties` did, which keeps properties in order."""
    rest = {key: value for key, value in schema.items() if key not in _COMBINERS}
    position = "properties" if "properties" in rest else next(iter(rest), None)
    return [rest if key == position else {key: schema[key]} for key in schema if key == position or key in _COMBINERS]


def _split_by_type(schema: Json) -> list[Json]:
    if "enum" in schema:
        return [schema] if schema["enum"] and types_of(schema) else []
    kinds = types_of(schema)
    is_covered = "type" in schema and "number" in kinds
    return [schema | {"type": kind} for kind in kinds if not (kind == "integer" and is_covered)]


def properties_of(schema: Json) -> Json:
    return listed if isinstance(listed := schema.get("properties"), dict) else {}


def argument_branches(parameters: Json, name: str) -> list[Json]:
    """The branches of the schema for one argument of a function."""
    shapes = branches(parameters, parameters).schemas
    listed = [properties_of(shape)[name] for shape in shapes if name in properties_of(shape)]
    schemas = listed or [property_of(shape, name) for shape in shapes]
    return [each for schema in schemas for each in branches(schema, parameters).schemas] or _split_by_type({})


def _walk_values(value: object, key: str, depth: int) -> Iterator[tuple[str, object, int]]:
    """Yields every value with its key and depth, and every key as a value without a key."""
    yield key, value, depth
    if isinstance(value, dict):
        for name, item in value.items():
            yield "", name, depth + 1
            yield from _walk_values(item, name, depth + 1)
    elif isinstance(value, list):
        for item in value:
            yield from _walk_values(item, "", depth + 1)
