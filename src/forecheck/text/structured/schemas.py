"""What a JSON schema says, and the limits on its size."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from urllib.parse import unquote

from forecheck.errors import OptionError

Json = dict[str, Any]

# llguidance takes time that grows faster than these two, and follows references on a stack that it does not guard.
MAX_ENTRIES = 1000
MAX_STRING = 20_000
MAX_REFERENCE_DEPTH = 1200

# Beside these alone, closing an object to unlisted properties leaves it satisfiable.
_PLAIN_KEYWORDS = {"type", "properties", "required", "title", "description", "$schema", "$defs", "definitions"}

TYPES = ("string", "integer", "number", "boolean", "null", "array", "object")
# The keywords that hold a schema or a list of them, and those that hold one under each name.
_HOLDERS = {"items", "prefixItems", "additionalItems", "additionalProperties", "anyOf", "oneOf", "allOf"}
_NAMED_HOLDERS = {"properties", "patternProperties", "$defs", "definitions"}
_OUTLINE_KEYWORDS = {"type", "required", "$ref", *_HOLDERS, *_NAMED_HOLDERS}
_NOTES = {"title", "description", "default", "examples", "deprecated", "$comment", "$schema", "$defs", "definitions"}
_MOST_BRANCHES = 1000


class Branches(NamedTuple):
    schemas: list[Json]  # each with one `type`, or with an `enum`
    is_exact: bool  # whether a value fits the whole just if it fits one of them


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


def with_children(schema: Json, change: Callable[[Any], Any]) -> Json:
    """A copy in which each schema directly inside is changed."""

    def changed(key: str, value: Any) -> Any:
        if key in _NAMED_HOLDERS and isinstance(value, dict):
            return {name: change(child) for name, child in value.items()}
        if key in _HOLDERS:
            return list(map(change, value)) if isinstance(value, list) else change(value)
        return value

    return {key: changed(key, value) for key, value in schema.items()}


def without_samples(schema: Any) -> Any:
    """They may be large, and hold an answer to nothing."""
    if not isinstance(schema, dict):
        return schema
    return with_children({key: schema[key] for key in schema if key not in ("default", "examples")}, without_samples)


def outline(schema: Any) -> Any:
    """Only its names and types."""
    if not isinstance(schema, dict):
        return schema
    return with_children({key: schema[key] for key in schema if key in _OUTLINE_KEYWORDS}, outline)


def resolve(root: Json, reference: object) -> Any:
    """What a JSON pointer names, or None. So does a chain of references that has no end."""
    seen: list[object] = []
    first = found = _pointed(root, reference)
    while isinstance(found, dict) and "$ref" in found:
        if found["$ref"] in seen:
            return None
        seen.append(found["$ref"])
        found = _pointed(root, found["$ref"])
    return first


def _pointed(root: Json, reference: object) -> Any:
    if not isinstance(reference, str) or (steps := unquote(reference).split("/"))[0] != "#":
        return None
    found: Any = root
    for step in steps[1:]:
        listed = dict(zip(map(str, range(len(found))), found, strict=True)) if isinstance(found, list) else found
        found = listed.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(listed, dict) else None
    return found if isinstance(found, dict | bool) else None


def branches(schema: Any, root: Json) -> Branches:
    """The schema as a choice among simple ones. What makes no sense in it is passed over."""
    done, is_exact = list[Json](), True
    pending: list[tuple[Json, list[Any]]] = [({}, [schema])]  # what is known of a branch, and what it must also fit
    for _ in range(10 * _MOST_BRANCHES):
        if not pending:
            return Branches(done, is_exact)
        known, parts = pending.pop()
        if not parts:
            done += _by_type(known)
            continue
        part, *parts = parts
        if part is False or part == {"not": {}}:
            continue
        own = {key: value for key, value in part.items() if key not in _NOTES} if isinstance(part, dict) else {}
        if "$ref" in own:
            parts.append(target := resolve(root, own.pop("$ref")))
            is_exact &= target is not None
        parts += _listed(own.pop("allOf", None))
        parts += [{"anyOf": own.pop("oneOf")}] if "oneOf" in own else []
        choices = _listed(own.pop("anyOf", None)) or [True]
        is_exact &= _survives(known, own) and _survives(own, known)
        pending += [(_merged(known, own), parts if each is True else [each, *parts]) for each in reversed(choices)]
    return Branches(_by_type({}), False)


def _listed(value: object) -> list[Any]:
    return value if isinstance(value, list) else []


def _survives(schema: Json, other: Json) -> bool:
    """Whether all that it says still holds once the two are merged."""
    listed, others = properties_of(schema), properties_of(other)
    added = [name for name in [*others, *_listed(other.get("required"))] if str(name) not in listed]
    return (
        all(schema[key] == other[key] for key in schema.keys() & other.keys() - {"properties", "required"})
        and all(listed[name] == others[name] for name in listed.keys() & others.keys())
        and not (added and schema.get("additionalProperties", True) is not True)
    )


def _merged(first: Json, second: Json) -> Json:
    merged = first | second
    if isinstance(first.get("properties"), dict) and isinstance(second.get("properties"), dict):
        merged["properties"] = first["properties"] | second["properties"]
    if "required" in merged:
        merged["required"] = _listed(first.get("required")) + _listed(second.get("required"))
    return merged


def _by_type(schema: Json) -> list[Json]:
    if "const" in schema:
        return [schema | {"enum": [schema["const"]]}]
    if _listed(schema.get("enum")):
        return [schema]
    named = _listed(schema.get("type")) or [schema.get("type")]
    rest = {key: value for key, value in schema.items() if key != "enum"}
    return [rest | {"type": kind} for kind in [kind for kind in TYPES if kind in named] or TYPES]


def type_of(value: object) -> str:
    return TYPES[(str, int, float, bool, type(None), list, dict).index(type(value))]


def properties_of(schema: Json) -> Json:
    return listed if isinstance(listed := schema.get("properties"), dict) else {}


def argument_branches(parameters: Json, name: str) -> list[Json]:
    """What one argument of a function may be."""
    shapes = branches(parameters, parameters).schemas
    listed = [properties_of(shape)[name] for shape in shapes if name in properties_of(shape)]
    schemas = listed or [shape.get("additionalProperties", True) for shape in shapes]
    return [each for schema in schemas for each in branches(schema, parameters).schemas] or _by_type({})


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
