"""Rewrites a schema of any dialect as JSON Schema 2020-12: drafts 3 to 2019-09, OpenAPI's and Gemini's."""

import contextlib
import json
import re
from typing import Any

from forecheck.errors import OptionError
from forecheck.text.structured.keywords import CONSTRAINTS, COUNTS, NOTES, Json, subschemas, with_children

_WRAPPERS = ["schema", "json_schema", "parameters", "input_schema", "inputSchema", "parametersJsonSchema"]
_WRAPPERS += ["function", "response_format", "format"]
_WRAPPER_TYPES = (None, "function", "custom", "json_schema", "json_object")
# These keywords only name the dialect or serve references, which are resolved here, so they are dropped.
_DROPPED = {"$schema", "$id", "id", "$anchor", "$dynamicAnchor", "$recursiveAnchor", "$defs", "definitions"}
_DYNAMIC = ("$dynamicRef", "$recursiveRef")
_NON_CONSTRAINTS = {*NOTES, *_DROPPED, *_DYNAMIC, "example", "nullable", "contentEncoding", "contentMediaType"}
_NON_CONSTRAINTS |= {"contentSchema", "$vocabulary"}
# Google's Python client writes its fields in snake case.
_RENAMED = {re.sub("[A-Z]", r"_\g<0>", key).lower(): key for key in [*CONSTRAINTS, "propertyOrdering"]}
_RENAMED |= {"x-nullable": "nullable"}
_PYTHON_TYPES = {"str": "string", "int": "integer", "float": "number", "bool": "boolean", "dict": "object"}
_PYTHON_TYPES |= {"list": "array", "tuple": "array"}
_FOR_ALL_TYPES = {"$ref", "allOf", "anyOf", "oneOf", "const", "not", "if"}
_IGNORES_SIBLINGS = re.compile(r"json-schema\.org/draft-0[3-7]/")
_MAX_REFERENCES = 2000
# What the referencing package raises for a malformed keyword.
_MALFORMED = (AttributeError, TypeError, ValueError)


def unwrapped(given: Json) -> Json:
    """Takes the schema out of a tool or a response format. Read as a schema, either would allow any JSON."""
    is_wrapper = given.get("type") in _WRAPPER_TYPES and not given.keys() & CONSTRAINTS - {"type", "format"}
    if is_wrapper and (inner := [given[key] for key in _WRAPPERS if isinstance(given.get(key), dict)]):
        return unwrapped(inner[0])
    if given == {"type": "json_object"}:
        return {"type": "object"}
    unknown = [key for key in given if key not in _NON_CONSTRAINTS and not key.startswith("x-")]
    if unknown and not {*_with_standard_names(given), *given} & {*CONSTRAINTS, "dependencies", "additionalItems"}:
        raise OptionError(
            f"json_schema would allow any JSON, since {unknown[0]!r:.40} is no keyword and nothing else limits the "
            'answer. A schema looks like {"type": "object", "properties": {"city": {"type": "string"}}}.'
        )
    return given


def normalised(schema: Json) -> Json:
    """The schema in draft 2020-12. Each `$ref` whose target is in the document points to "#" or into `$defs`."""
    return _Document(schema).normalised()


class _Document:
    def __init__(self, root: Json) -> None:
        self._root, self._text = root, json.dumps(root)
        self._ignores_siblings = bool(_IGNORES_SIBLINGS.search(str(root.get("$schema"))))
        self._references = {id(root): "#"}  # the new `$ref` for each target, by the target's `id`
        self._pending: list[tuple[str, Any, Any]] = []  # definitions still to convert: name, target and resolver
        self._definitions: Json = {}

    def normalised(self) -> Json:
        whole = self._schema(self._root, self._resolver())
        while self._pending:
            name, target, resolver = self._pending.pop()
            self._definitions[name] = self._schema(target, resolver)
        whole = whole if isinstance(whole, dict) else {"allOf": [whole]}
        return whole | {"$defs": self._definitions} if self._definitions else whole

    def _resolver(self) -> Any:
        """A resolver of references, if there are any. It knows only this document, and cannot fetch another."""
        if not re.search(r'"\$(ref|dynamicRef|recursiveRef)"', self._text):
            return None
        from referencing import Registry, Resource
        from referencing.jsonschema import DRAFT202012, specification_with

        self._draft = specification_with(str(self._root.get("$schema")), default=DRAFT202012)
        base = name if isinstance(name := self._root.get("$id", self._root.get("id")), str) else ""
        try:
            registry = Registry[Any]().with_resource(base, self._draft.create_resource(self._root)).crawl()
        except _MALFORMED:  # Then only JSON pointers can be resolved, and no anchors.
            registry = Registry[Any]().with_resource(base, Resource.opaque(self._root)).crawl()
        return registry.resolver(base.rstrip("#"))

    def _child(self, schema: Any, resolver: Any) -> Any:
        if resolver and isinstance(schema, dict) and isinstance(schema.get("$id", schema.get("id")), str):
            with contextlib.suppress(*_MALFORMED):
                resolver = resolver.in_subresource(self._draft.create_resource(schema))
        return self._schema(schema, resolver)

    def _schema(self, given: Any, resolver: Any) -> Any:
        if not isinstance(given, dict):
            return given
        own = _with_standard_names(given)
        if own.get("not") in ({}, True):
            return False
        if "$ref" in own and self._ignores_siblings:
            own = {key: value for key, value in own.items() if key == "$ref" or key not in CONSTRAINTS}
        for key in own.keys() & _DYNAMIC:  # With one anchor to find, such a reference is a plain one.
            if "$ref" not in own and len(re.findall(r'"\$(?:dynamic|recursive)Anchor"', self._text)) < 2:
                own["$ref"] = own.pop(key)
        for step in (_convert_bounds, _convert_tuple, _convert_required, _convert_ordering, _convert_enum):
            step(own)
        self._convert_discriminator(own, resolver)
        own = with_children(own, lambda child: self._child(child, resolver))
        if found := _lookup(resolver, own.get("$ref")):
            own["$ref"] = self._reference(own["$ref"], found)
        return _with_null(own) if own.pop("nullable", False) is True else own

    def _reference(self, given: str, found: Any) -> str:
        if id(found.contents) not in self._references:
            if len(self._definitions) == _MAX_REFERENCES:
                raise OptionError(f"A schema has more than {_MAX_REFERENCES:,} different references.")
            name = re.sub(r"[^A-Za-z0-9_.-]", "_", re.split("[/#]", given)[-1]) or "_"
            while name in self._definitions:
                name += f"_{len(self._definitions)}"
            self._definitions[name] = None
            self._references[id(found.contents)] = f"#/$defs/{name}"
            self._pending.append((name, found.contents, found.resolver))
        return self._references[id(found.contents)]

    def _convert_discriminator(self, own: Json, resolver: Any) -> None:
        """Rewrites OpenAPI's discriminator as a required property that names the branch, so that none overlap."""
        given, key = own.pop("discriminator", None), "oneOf" if "oneOf" in own else "anyOf"
        if not (isinstance(given, dict) and isinstance(own.get(key), list)) or own.keys() >= {"oneOf", "anyOf"}:
            return
        if not isinstance(name := given.get("propertyName"), str):
            return
        mapping = given["mapping"] if isinstance(given.get("mapping"), dict) else {}

        def tagged(branch: Any) -> Json:
            tag: Json = {"required": [name]}
            found = _lookup(resolver, branch.get("$ref")) if isinstance(branch, dict) else None
            if found and not _lists_values(found.contents, name):
                last = branch["$ref"].rpartition("/")[2]
                values = [value for value, target in mapping.items() if target in (branch["$ref"], last)]
                tag["properties"] = {name: {"enum": values or [last]}}
            return {"allOf": [branch, tag]}

        own["anyOf"] = list(map(tagged, own.pop(key)))


def _lookup(resolver: Any, reference: object) -> Any:
    if not isinstance(reference, str):
        return None
    from referencing.exceptions import Unresolvable

    try:
        found = resolver.lookup(reference)
    except (Unresolvable, *_MALFORMED):
        return None
    return found if isinstance(found.contents, dict | bool) else None


def _lists_values(schema: object, name: str) -> bool:
    """Whether a branch gives the values of its discriminator itself, as pydantic's do."""
    listings = [each.get("properties") for each in subschemas(schema) if isinstance(each, dict)]
    own = [listed.get(name) for listed in listings if isinstance(listed, dict)]
    return any(isinstance(each, dict) and each.keys() & {"const", "enum", "$ref"} for each in own)


def _with_standard_names(given: Json) -> Json:
    """A copy with the standard's names for keywords and types, and without the keywords that say nothing."""
    own = {}
    for key, value in given.items():
        key = _RENAMED.get(key, key)
        # Typed clients write null for what is not set, and PHP writes a list for an empty map.
        if key in _DROPPED or (value is None and key not in ("const", "default")):
            continue
        if key == "properties" and value == []:
            value = {}
        elif key == "type":
            value = list(map(_type_name, value)) if isinstance(value, list) else _type_name(value)
        elif key in COUNTS and re.fullmatch(r"[0-9]{1,20}(\.0)?", str(value)):  # Protobuf's JSON quotes an int64.
            value = int(str(value).removesuffix(".0"))
        if (key, value) not in [("uniqueItems", False), ("format", "enum"), ("type", "type_unspecified")]:
            own[key] = value
    return own


def _type_name(given: object) -> object:
    return _PYTHON_TYPES.get(given.lower(), given.lower()) if isinstance(given, str) else given


def _convert_bounds(own: Json) -> None:
    """Converts draft 4's and OpenAPI 3.0's bounds, where `exclusiveMinimum` is a flag on `minimum`."""
    for flag, bound in [("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")]:
        if isinstance(own.get(flag), bool) and own.pop(flag) and bound in own:
            own[flag] = own.pop(bound)


def _convert_tuple(own: Json) -> None:
    others = own.pop("additionalItems", None)
    if isinstance(listed := own.get("items"), list):
        del own["items"]
        own |= {"prefixItems": listed} if listed else {}
        own |= {} if others is None else {"items": others}


def _convert_required(own: Json) -> None:
    """Converts draft 3's `required` flag on a property, and the `dependencies` keyword of drafts up to 7."""
    if isinstance(own.get("required"), bool):
        del own["required"]
    listed, required = own.get("properties"), own.get("required", [])
    if isinstance(listed, dict) and isinstance(required, list):
        marked = [name for name, each in listed.items() if isinstance(each, dict) and each.get("required") is True]
        own |= {"required": required + [name for name in marked if name not in required]} if marked else {}
    if isinstance(dependencies := own.pop("dependencies", None), dict):
        for name, each in dependencies.items():
            key = "dependentRequired" if isinstance(each, list) else "dependentSchemas"
            own[key] = (own[key] if isinstance(own.get(key), dict) else {}) | {name: each}


def _convert_ordering(own: Json) -> None:
    order, listed = own.pop("propertyOrdering", None), own.get("properties")
    if isinstance(order, list) and isinstance(listed, dict):
        own["properties"] = {name: listed[name] for name in map(str, order) if name in listed} | listed


def _convert_enum(own: Json) -> None:
    """Parses the numbers in Gemini's enums, which hold only strings whatever their type."""
    if own.get("type") in ("integer", "number") and isinstance(values := own.get("enum"), list):
        number = re.compile(r"-?(0|[1-9][0-9]{0,20})(\.[0-9]+)?")
        own["enum"] = [
            json.loads(each) if isinstance(each, str) and number.fullmatch(each) else each for each in values
        ]


def _with_null(own: Json) -> Json:
    if own.keys() & _FOR_ALL_TYPES:
        limits = {key: value for key, value in own.items() if key in CONSTRAINTS}
        return {key: value for key, value in own.items() if key not in limits} | {"anyOf": [limits, {"type": "null"}]}
    for key, null in [("type", "null"), ("enum", None)]:
        if key in own and null not in (listed := own[key] if isinstance(own[key], list) else [own[key]]):
            own[key] = [*listed, null]
    return own
