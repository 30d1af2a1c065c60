"""Forbids the keys that a schema does not list, in each object for which that cannot contradict the rest."""

from collections.abc import Iterator
from typing import Any

from forecheck.text.structured.keywords import Json, constraints_of, with_children
from forecheck.text.structured.schemas import forbid_unlisted, properties_of, resolve

_ALTERNATIVES = {"$ref", "anyOf", "oneOf", "allOf"}
_MEMBERS = {"properties", "patternProperties", "additionalProperties", "required", "minProperties"}
_MEMBERS |= {"items", "prefixItems"}
_CONDITIONS = {"not", "if", "contains", "dependentSchemas", "dependentRequired", "dependencies"}


def forbid_unlisted_throughout(root: Json) -> Json:
    """Objects that several schemas describe together, as under `allOf`, stay open: each lists only some keys."""
    shared: set[int] = set()
    pending = [each for each in _subschemas(root) if _is_described_jointly(each, root)]
    while pending:
        if id(part := pending.pop()) in shared:
            continue
        for each in _subschemas(part, with_definitions=False):
            if id(each) not in shared and "$ref" in each:
                if (target := resolve(root, each["$ref"])) is None:
                    return root  # The target is named by an anchor, so it could be any part.
                pending.append(target)
            shared.add(id(each))

    def closed(schema: Any) -> Any:
        if not isinstance(schema, dict):
            return schema
        copy = with_children(schema, closed)
        if isinstance(schema.get("definitions"), dict):
            copy["definitions"] = {name: closed(each) for name, each in schema["definitions"].items()}
        return copy if id(schema) in shared else forbid_unlisted(copy)

    return dict(closed(root))


def _is_described_jointly(schema: Json, root: Json) -> bool:
    own = constraints_of(schema)
    descriptions = len(own.keys() & _ALTERNATIVES) + bool(own.keys() & _MEMBERS)
    if descriptions > 1 or len(own.get("allOf", ())) > 1 or schema.keys() & _CONDITIONS:
        return True
    if not isinstance(discriminator := schema.get("discriminator"), dict):
        return False
    # OpenAPI's discriminator adds its key to the branches that do not list it.
    choices = [each for each in own.get("oneOf") or own.get("anyOf") or () if isinstance(each, dict)]
    targets = (resolve(root, each["$ref"]) if "$ref" in each else each for each in choices)
    tag = str(discriminator.get("propertyName"))
    return not all(isinstance(each, dict) and tag in properties_of(each) for each in targets)


def _subschemas(root: object, with_definitions: bool = True) -> Iterator[Json]:
    """The schema and all those inside it. It is not yet normalised, so `definitions` may stand for `$defs`."""
    pending = [root]
    while pending:
        if isinstance(own := pending.pop(), dict):
            yield own
            with_children({key: value for key, value in own.items() if key != "$defs"}, pending.append)
            for key in ("$defs", "definitions") if with_definitions else ():
                pending += own[key].values() if isinstance(own.get(key), dict) else ()
