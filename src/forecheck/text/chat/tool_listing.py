"""Restates a tool for a template that fails on its schema. Those that print types in their own way expect much."""

from typing import Any

from forecheck.text.chat.repairs import to_json
from forecheck.text.structured.schemas import Json, branches, properties_of, type_of


def completed(tool: Json) -> Json:
    """With all the fields that templates take for granted."""
    function = {key: value for key, value in tool["function"].items() if value is not None}
    parameters = function.get("parameters", {})
    required = parameters.get("required")
    listed = {"properties": properties_of(parameters), "required": required if isinstance(required, list) else []}
    return tool | {
        "function": {"description": ""} | function | {"parameters": parameters | {"type": "object"} | listed}
    }


def flattened(tool: Json) -> Json:
    """Each parameter has a simple type, and its schema as a description."""
    function = completed(tool)["function"]
    root = function["parameters"]

    def simple(schema: Any) -> Json:
        first = next(iter(branches(schema, root).schemas), {"type": "string"})
        kind = type_of(first["enum"][0]) if "enum" in first else first["type"]
        is_scalar = kind in ("string", "integer", "number", "boolean")
        return {"type": kind if is_scalar else "object", "description": to_json(schema)} | (
            {} if is_scalar else {"additionalProperties": {"type": "string"}, "properties": {}}
        )

    properties = {name: simple(schema) for name, schema in root["properties"].items()}
    required = [name for name in root["required"] if isinstance(name, str)]
    return tool | {
        "function": function | {"parameters": {"type": "object", "properties": properties, "required": required}}
    }
