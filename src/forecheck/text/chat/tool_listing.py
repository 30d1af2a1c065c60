"""Restates tools for a template that prints types in a notation of its own, and so fails on a schema or drops a part.

A keyword counts as shown if the prompt changes when it is taken out. What no form of a schema gets shown is added to a
description, as JSON.
"""

import json
import re
import secrets
from collections.abc import Iterator
from functools import cached_property, lru_cache
from typing import Any

from forecheck.text.chat import probes
from forecheck.text.chat.plain_schemas import PlainSchemas, with_nullable, with_one_type, with_type_lists
from forecheck.text.chat.repairs import to_json
from forecheck.text.chat.template import ChatTemplate
from forecheck.text.structured.normalising import normalised
from forecheck.text.structured.schemas import Json, branches, properties_of, type_of, with_children

# The keywords that restrict a value, other than those that hold schemas.
_RULES = frozenset(
    """type enum const nullable required format pattern minLength maxLength minimum maximum exclusiveMinimum
    exclusiveMaximum multipleOf minItems maxItems uniqueItems minProperties maxProperties not if""".split()  # noqa: SIM905
)
_HOLDERS = ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf")
_NAMED_HOLDERS = ("properties", "patternProperties")
_OTHER_KEYS = ("additionalProperties", "patternProperties")
_KEYWORD_NAMES = ("description", "type", "properties", "items", "required", "nullable", "enum", "default", "title")
# It ends a parameter's name that the template would take for a keyword, and is taken out of the prompt.
_DISGUISE = f"{secrets.randbits(64):020d}"
_GARBLED_TYPES = re.compile(r"\['[A-Z]+'")  # Python's list, in capitals
# The work that one list of tools may cause, in characters of schema. A rendering counts as 200 more.
_TRIAL_BUDGET, _RENDERING_COST = 1_000_000, 200


class ToolListing:
    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        # An agent sends the same tools with every turn.
        self._restated = lru_cache(4)(self._restate)

    def shown_whole(self, tools: list[Json]) -> list[Json]:
        """Tools that the template shows in full are returned as they are. The prompt must go through `undisguised`."""
        is_compound = any(_is_compound(tool["function"].get("parameters")) for tool in tools)
        is_dropped = tools and (self._drops_parts or (is_compound and self._needs_properties))
        return self._restated(json.dumps(tools)) if is_dropped else tools

    def listable(self, tools: list[Json]) -> list[Json]:
        """For a template that fails on the tools. Each is changed as little as will do."""

        def forms(index: int) -> Iterator[Json]:
            yield from (tools[index], _completed(tools[index]))
            yield from (_completed(restated[index]), _flattened(restated[index]))

        restated = self._restated(json.dumps(tools))
        return [
            next((form for form in forms(index) if probes.attempt(self._template, [probes.ASKED], [form])), tool)
            for index, tool in enumerate(tools)
        ]

    def _restate(self, tools: str) -> list[Json]:
        trials = _Trials(self._template)
        return [_restated(tool, trials, self._dropped_names) for tool in json.loads(tools)]

    @cached_property
    def _drops_parts(self) -> bool:
        marks = [f"probe{letter}part" for letter in "abc"]
        inner = {"type": "string", "pattern": marks[0], "anyOf": [{"const": marks[1]}, {"$ref": "#/$defs/a"}]}
        outer = {"type": "object", "description": "A key.", "properties": {"description": inner}}
        definitions = {"$defs": {"a": {"type": "string", "enum": [marks[2]]}}}
        listing = _listing(self._template, {"properties": {probes.KEYS[0]: outer}} | definitions)
        return not all(mark in listing for mark in marks)

    @cached_property
    def _needs_properties(self) -> bool:
        """Hermes 3's template prints a schema as JSON, but only if that has properties at its top."""
        return probes.TEXT not in _listing(self._template, {"allOf": [{"required": [probes.TEXT]}]})

    @cached_property
    def _dropped_names(self) -> set[str]:
        def is_shown(name: str) -> bool:
            properties = {name: {"type": "string", "description": probes.TEXT}}
            return probes.TEXT in _listing(self._template, {"properties": properties})

        return {name for name in _KEYWORD_NAMES if not is_shown(name) and is_shown(name + _DISGUISE)}


def undisguised(prompt: str) -> str:
    return prompt.replace(_DISGUISE, "")


class _Trials:
    """Tries the schemas of parameters. Once the budget is spent, a keyword counts as not shown."""

    def __init__(self, template: ChatTemplate) -> None:
        self._template, self._budget = template, _TRIAL_BUDGET
        self._listings: dict[str, str] = {}

    def unshown(self, schema: Json) -> set[str]:
        """The schema's own keywords that are not shown in full. That is all of them if the template fails on it."""
        if not (whole := self._listing(schema)) or _GARBLED_TYPES.search(whole):
            return set(schema)
        # Gemma 4's template takes the keywords of an object that lists no properties for its properties.
        if len(self._listing(_with_properties(schema)) or whole) < len(whole):
            return set(schema)
        # A reference may be printed, but not what it refers to.
        found = {keyword for keyword, value in schema.items() if '"$ref": "' in json.dumps({keyword: value})}
        for keyword, less in _lessened(schema):
            if keyword not in found and (self._budget < 0 or self._listing(less) == whole):
                found.add(keyword)
        return found

    def takes(self, schema: Json) -> bool:
        return self._budget >= 0 and bool(self._listing(schema))

    @cached_property
    def shows_descriptions(self) -> bool:
        properties = {probes.KEYS[0]: {"type": "string", "description": probes.TEXT}}
        return probes.TEXT in _listing(self._template, {"properties": properties})

    def _listing(self, schema: Json) -> str:
        schema = schema | {"description": "A key."}  # Most parameters differ in nothing else.
        if (key := json.dumps(schema)) not in self._listings and self._budget >= 0:
            self._budget -= len(key) + _RENDERING_COST
            self._listings[key] = _listing(self._template, {"properties": {probes.KEYS[0]: schema}})
        return self._listings.get(key, "")


def _listing(template: ChatTemplate, parameters: Json) -> str:
    tool = {"type": "function", "function": {"name": probes.NAMES[0], "parameters": parameters}}
    return probes.attempt(template, [probes.ASKED], [_completed(tool)])


def _with_properties(schema: Any) -> Any:
    if not isinstance(schema, dict):
        return schema
    return with_children(schema, _with_properties) | (
        {"properties": {}} if schema.get("type") == "object" and "properties" not in schema else {}
    )


def _lessened(schema: Any) -> Iterator[tuple[str, Json]]:
    """Each copy that lacks one restriction, after the schema's own keyword under which that lay."""
    for key, value in schema.items() if isinstance(schema, dict) else ():
        if key in _RULES and value is not False and value != []:
            yield key, {other: schema[other] for other in schema if other != key}
        elif key in _NAMED_HOLDERS and isinstance(value, dict):
            for name, child in value.items():
                yield key, schema | {key: {other: value[other] for other in value if other != name}}
                yield from ((key, schema | {key: value | {name: less}}) for _, less in _lessened(child))
        elif key in _HOLDERS and isinstance(value, list):
            for index, child in enumerate(value):
                for _, less in _lessened(child):
                    yield key, schema | {key: [*value[:index], less, *value[index + 1 :]]}
        elif key in _HOLDERS:
            yield from ((key, schema | {key: less}) for _, less in _lessened(value))


def _restated(tool: Json, trials: _Trials, dropped_names: set[str]) -> Json:
    function = tool["function"]
    if not isinstance(root := function.get("parameters"), dict):
        return tool
    parameters = root = normalised(root)
    schemas = PlainSchemas(root)
    if _is_compound(root):
        parameters = _as_one_object(schemas.plain(root), schemas)
    properties = {
        name: _parameter(schema, schemas, trials, dropped_names) for name, schema in properties_of(parameters).items()
    }
    if properties:
        parameters = _with_names_disguised(parameters | {"properties": properties}, dropped_names)
    has_other_keys = any(isinstance(root.get(key), dict) and root[key] for key in _OTHER_KEYS)
    if not schemas.is_whole or has_other_keys or (parameters != root and not trials.shows_descriptions):
        function = function | {"description": _with_note(function.get("description"), root)}
    return tool | {"function": function | {"parameters": parameters}}


def _is_compound(schema: object) -> bool:
    return isinstance(schema, dict) and bool(schema.keys() & {"$ref", "allOf", "anyOf", "oneOf"})


def _as_one_object(plain: Json, schemas: PlainSchemas) -> Json:
    """Templates list the `properties` alone, so a choice among objects gets those of them all."""
    shapes = [each for each in plain.get("oneOf", [plain]) if each.get("type") == "object"]
    if len(shapes) == 1:
        return dict(shapes[0])
    schemas.is_whole = False
    properties = {name: own for each in shapes for name, own in properties_of(each).items()}
    required = [name for name in properties if all(name in _required(each) for each in shapes)]
    return {"type": "object", "properties": properties, "required": required}


def _parameter(given: Any, schemas: PlainSchemas, trials: _Trials, dropped_names: set[str]) -> Any:
    """The first form that is shown in full, or else the best with a note."""
    own = _disguised(given, dropped_names)
    if not isinstance(own, dict) or not trials.unshown(own):
        return own
    plain = _disguised(schemas.plain(given), dropped_names)
    flagged = with_nullable(plain)
    for form in (flagged, with_type_lists(plain)):
        if not trials.unshown(form):
            return form
    simple = with_one_type(flagged)
    unshown = trials.unshown(simple)
    note = {key: value for key, value in plain.items() if key != "description"}
    if simple == flagged and "nullable" not in unshown:
        note = {key: value for key, value in simple.items() if key in unshown and key != "description"}
    if not trials.takes(simple):
        simple = _flat(plain, plain)
    return simple | {"description": _with_note(plain.get("description"), note)}


def _with_note(description: object, schema: Json) -> str:
    return f"{description or ''} JSON schema: {to_json(schema)}".lstrip()


def _disguised(schema: Any, names: set[str]) -> Any:
    if not (names and isinstance(schema, dict)):
        return schema
    return _with_names_disguised(with_children(schema, lambda child: _disguised(child, names)), names)


def _with_names_disguised(schema: Json, names: set[str]) -> Json:
    def disguised(name: Any) -> Any:
        return name + _DISGUISE if isinstance(name, str) and name in names else name

    if not names & properties_of(schema).keys():
        return schema
    changed: Json = {"properties": {disguised(name): own for name, own in schema["properties"].items()}}
    if required := _required(schema):
        changed["required"] = list(map(disguised, required))
    return schema | changed


def _required(schema: Json) -> list[Any]:
    return listed if isinstance(listed := schema.get("required"), list) else []


def _completed(tool: Json) -> Json:
    """With all the fields that templates take for granted."""
    function = {key: value for key, value in tool["function"].items() if value is not None}
    parameters = function.get("parameters", {})
    listed = {"properties": properties_of(parameters), "required": _required(parameters)}
    return tool | {
        "function": {"description": ""} | function | {"parameters": parameters | {"type": "object"} | listed}
    }


def _flattened(tool: Json) -> Json:
    """Each parameter has a simple type, and its schema as a description."""
    function = _completed(tool)["function"]
    root = function["parameters"]
    properties = {name: _flat(own, root) | {"description": to_json(own)} for name, own in root["properties"].items()}
    required = [name for name in root["required"] if isinstance(name, str)]
    return tool | {
        "function": function | {"parameters": {"type": "object", "properties": properties, "required": required}}
    }


def _flat(schema: Any, root: Json) -> Json:
    """A type that every template can print."""
    first = next(iter(branches(schema, root).schemas), {"type": "string"})
    kind = type_of(first["enum"][0]) if "enum" in first else first["type"]
    if kind in ("string", "integer", "number", "boolean"):
        return {"type": kind}
    return {"type": "object", "additionalProperties": {"type": "string"}, "properties": {}}
