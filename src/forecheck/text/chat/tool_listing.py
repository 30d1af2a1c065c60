"""Rewrites tools for a template that prints types in its own notation, and so fails on a schema or drops a part.

A keyword counts as shown if the prompt changes when it is taken out. Whatever the template shows in no form of the
schema is appended to a description, as JSON.
"""

import json
import re
import secrets
from collections.abc import Iterator
from functools import cached_property, lru_cache, partial
from typing import Any

from forecheck.text.chat import probes
from forecheck.text.chat.repairs import to_json
from forecheck.text.chat.simple_schemas import SchemaSimplifier, with_nullable, with_one_type, with_type_lists
from forecheck.text.chat.template import ChatTemplate
from forecheck.text.structured.keywords import Json, rewritten, type_of, with_children
from forecheck.text.structured.normalising import normalised
from forecheck.text.structured.schemas import branches, properties_of

# The keywords that restrict a value, other than those that hold schemas.
_RESTRICTIONS = frozenset(
    """type enum const nullable required format pattern minLength maxLength minimum maximum exclusiveMinimum
    exclusiveMaximum multipleOf minItems maxItems uniqueItems minProperties maxProperties not if""".split()  # noqa: SIM905
)
_SUBSCHEMA_KEYS = ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf")
_NAMED_SUBSCHEMA_KEYS = ("properties", "patternProperties")
_UNLISTED_KEYS = ("additionalProperties", "patternProperties")
_KEYWORD_NAMES = ("description", "type", "properties", "items", "required", "nullable", "enum", "default", "title")
# Appended to a parameter name that the template would take for a keyword, and removed from the prompt afterwards.
_DISGUISE = f"{secrets.randbits(64):020d}"
_GARBLED_TYPES = re.compile(r"\['[A-Z]+'")  # Python's list, in capitals
# The work that one list of tools may cause, in characters of schema. A rendering counts as 200 more.
_TRIAL_BUDGET, _RENDERING_COST = 1_000_000, 200


class ToolListing:
    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        # An agent sends the same tools with every turn.
        self._rewritten = lru_cache(4)(self._rewrite_tools)

    def fully_shown(self, tools: list[Json]) -> list[Json]:
        """The tools, rewritten if the template would drop a part. Pass the rendered prompt to `remove_disguises`."""
        is_compound = any(_is_compound(tool["function"].get("parameters")) for tool in tools)
        is_dropped = tools and (self._drops_parts or (is_compound and self._needs_properties))
        return self._rewritten(json.dumps(tools)) if is_dropped else tools

    def renderable(self, tools: list[Json]) -> list[Json]:
        """The tools, each changed as little as makes the template render it without an error."""

        def forms(index: int) -> Iterator[Json]:
            yield from (tools[index], _with_default_fields(tools[index]))
            yield from (_with_default_fields(simplified[index]), _flattened(simplified[index]))

        simplified = self._rewritten(json.dumps(tools))
        return [
            next((form for form in forms(index) if probes.try_render(self._template, [probes.USER_TURN], [form])), tool)
            for index, tool in enumerate(tools)
        ]

    def _rewrite_tools(self, tools: str) -> list[Json]:
        prober = _SchemaProber(self._template)
        return [_rewritten(tool, prober, self._dropped_names) for tool in json.loads(tools)]

    @cached_property
    def _drops_parts(self) -> bool:
        marks = [f"probe{letter}part" for letter in "abc"]
        inner = {"type": "string", "pattern": marks[0], "anyOf": [{"const": marks[1]}, {"$ref": "#/$defs/a"}]}
        outer = {"type": "object", "description": "A key.", "properties": {"description": inner}}
        definitions = {"$defs": {"a": {"type": "string", "enum": [marks[2]]}}}
        listing = _render_listing(self._template, {"properties": {probes.KEYS[0]: outer}} | definitions)
        return not all(mark in listing for mark in marks)

    @cached_property
    def _needs_properties(self) -> bool:
        """Whether the template skips a schema with no top-level `properties`, as Hermes 3's does."""
        return probes.TEXT not in _render_listing(self._template, {"allOf": [{"required": [probes.TEXT]}]})

    @cached_property
    def _dropped_names(self) -> set[str]:
        shows = partial(_shows_description, self._template)
        return {name for name in _KEYWORD_NAMES if not shows(name) and shows(name + _DISGUISE)}


def remove_disguises(prompt: str) -> str:
    return prompt.replace(_DISGUISE, "")


class _SchemaProber:
    """Tests which keywords the template shows. Once the budget is spent, every keyword counts as hidden."""

    def __init__(self, template: ChatTemplate) -> None:
        self._template, self._budget = template, _TRIAL_BUDGET
        self._listings: dict[str, str] = {}

    def hidden_keywords(self, schema: Json) -> set[str]:
        """The schema's top-level keywords that are not shown in full, or all of them if the template fails."""
        if not (whole := self._render_listing(schema)) or _GARBLED_TYPES.search(whole):
            return set(schema)
        # If an object lists no properties, Gemma 4's template prints its keywords as if they were properties.
        if len(self._render_listing(_with_properties(schema)) or whole) < len(whole):
            return set(schema)
        # A reference may be printed, but not what it refers to.
        found = {keyword for keyword, value in schema.items() if '"$ref": "' in json.dumps({keyword: value})}
        for keyword, looser in _relaxations(schema):
            if keyword not in found and (self._budget < 0 or self._render_listing(looser) == whole):
                found.add(keyword)
        return found

    def accepts(self, schema: Json) -> bool:
        return self._budget >= 0 and bool(self._render_listing(schema))

    @cached_property
    def shows_descriptions(self) -> bool:
        return _shows_description(self._template, probes.KEYS[0])

    def _render_listing(self, schema: Json) -> str:
        schema = schema | {"description": "A key."}  # Most parameters differ in nothing else.
        if (key := json.dumps(schema)) not in self._listings and self._budget >= 0:
            self._budget -= len(key) + _RENDERING_COST
            self._listings[key] = _render_listing(self._template, {"properties": {probes.KEYS[0]: schema}})
        return self._listings.get(key, "")


def _render_listing(template: ChatTemplate, parameters: Json) -> str:
    tool = {"type": "function", "function": {"name": probes.NAMES[0], "parameters": parameters}}
    return probes.try_render(template, [probes.USER_TURN], [_with_default_fields(tool)])


def _shows_description(template: ChatTemplate, name: str) -> bool:
    properties = {name: {"type": "string", "description": probes.TEXT}}
    return probes.TEXT in _render_listing(template, {"properties": properties})


def _with_properties(schema: Any) -> Any:
    if not isinstance(schema, dict):
        return schema
    return with_children(schema, _with_properties) | (
        {"properties": {}} if schema.get("type") == "object" and "properties" not in schema else {}
    )


def _relaxations(schema: Any) -> Iterator[tuple[str, Json]]:
    """Yields each copy of the schema that lacks one restriction, with the top-level keyword that held it."""
    for key, value in schema.items() if isinstance(schema, dict) else ():
        if key in _RESTRICTIONS and value is not False and value != []:
            yield key, {other: schema[other] for other in schema if other != key}
        elif key in _NAMED_SUBSCHEMA_KEYS and isinstance(value, dict):
            for name, child in value.items():
                yield key, schema | {key: {other: value[other] for other in value if other != name}}
                yield from ((key, schema | {key: value | {name: looser}}) for _, looser in _relaxations(child))
        elif key in _SUBSCHEMA_KEYS and isinstance(value, list):
            for index, child in enumerate(value):
                for _, looser in _relaxations(child):
                    yield key, schema | {key: [*value[:index], looser, *value[index + 1 :]]}
        elif key in _SUBSCHEMA_KEYS:
            yield from ((key, schema | {key: looser}) for _, looser in _relaxations(value))


def _rewritten(tool: Json, prober: _SchemaProber, dropped_names: set[str]) -> Json:
    function = tool["function"]
    if not isinstance(root := function.get("parameters"), dict):
        return tool
    parameters = root = normalised(root)
    simplifier = SchemaSimplifier(root)
    if _is_compound(root):
        parameters = _as_one_object(simplifier.simplify(root), simplifier)
    properties = {
        name: _shown_parameter(schema, simplifier, prober, dropped_names)
        for name, schema in properties_of(parameters).items()
    }
    if properties:
        parameters = _with_names_disguised(parameters | {"properties": properties}, dropped_names)
    has_other_keys = any(isinstance(root.get(key), dict) and root[key] for key in _UNLISTED_KEYS)
    if not simplifier.is_lossless or has_other_keys or (parameters != root and not prober.shows_descriptions):
        function = function | {"description": _with_note(function.get("description"), root)}
    return tool | {"function": function | {"parameters": parameters}}


def _is_compound(schema: object) -> bool:
    return isinstance(schema, dict) and bool(schema.keys() & {"$ref", "allOf", "anyOf", "oneOf"})


def _as_one_object(plain: Json, simplifier: SchemaSimplifier) -> Json:
    """Merges a choice among objects into one object, since templates list only top-level `properties`."""
    shapes = [each for each in plain.get("oneOf", [plain]) if each.get("type") == "object"]
    if len(shapes) == 1:
        return dict(shapes[0])
    simplifier.is_lossless = False
    properties = {name: own for each in shapes for name, own in properties_of(each).items()}
    required = [name for name in properties if all(name in _required(each) for each in shapes)]
    return {"type": "object", "properties": properties, "required": required}


def _shown_parameter(given: Any, simplifier: SchemaSimplifier, prober: _SchemaProber, dropped_names: set[str]) -> Any:
    """The first form of a parameter's schema that is shown in full, or else the closest, with a JSON note."""
    own = _disguised(given, dropped_names)
    if not isinstance(own, dict) or not prober.hidden_keywords(own):
        return own
    plain = _disguised(simplifier.simplify(given), dropped_names)
    flagged = rewritten(plain, with_nullable)
    for form in (flagged, rewritten(plain, with_type_lists)):
        if not prober.hidden_keywords(form):
            return form
    simple = rewritten(flagged, with_one_type)
    hidden_keywords = prober.hidden_keywords(simple)
    note = {key: value for key, value in plain.items() if key != "description"}
    if simple == flagged and "nullable" not in hidden_keywords:
        note = {key: value for key, value in simple.items() if key in hidden_keywords and key != "description"}
    if not prober.accepts(simple):
        simple = _basic(plain, plain)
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


def _with_default_fields(tool: Json) -> Json:
    function = {key: value for key, value in tool["function"].items() if value is not None}
    parameters = function.get("parameters", {})
    listed = {"properties": properties_of(parameters), "required": _required(parameters)}
    parameters = parameters | {"type": "object"} | listed
    return tool | {"function": {"description": ""} | function | {"parameters": parameters}}


def _flattened(tool: Json) -> Json:
    """The tool, with a basic type for each parameter and the real schema as that parameter's description."""
    function = _with_default_fields(tool)["function"]
    root = function["parameters"]
    properties = {name: _basic(own, root) | {"description": to_json(own)} for name, own in root["properties"].items()}
    required = [name for name in root["required"] if isinstance(name, str)]
    parameters = {"type": "object", "properties": properties, "required": required}
    return tool | {"function": function | {"parameters": parameters}}


def _basic(schema: Any, root: Json) -> Json:
    """The schema reduced to a type that every template can print."""
    first = next(iter(branches(schema, root).schemas), {"type": "string"})
    kind = type_of(first["enum"][0]) if "enum" in first else first["type"]
    if kind in ("string", "integer", "number", "boolean"):
        return {"type": kind}
    return {"type": "object", "additionalProperties": {"type": "string"}, "properties": {}}
