"""Messages and tools as the Go values that Ollama gives to a template, and the functions that it adds to Go's.

Ollama's types hold only some of a schema's keywords. `ToolListing` finds what is lost, as with any other template.
"""

from collections.abc import Callable, Mapping, Sequence
from datetime import date, timedelta
from typing import Any

from forecheck.text.chat.go.functions import BUILTINS
from forecheck.text.chat.go.syntax import GoTemplateError
from forecheck.text.chat.go.values import Map, Slice, Stringer, Struct, from_json, to_json

_TYPESCRIPT_TYPES = {name: name for name in ("string", "number", "boolean", "null")}
_TYPESCRIPT_TYPES |= {"integer": "number", "array": "any[]", "object": "Record<string, any>"}


class _PrintedAsJson(Stringer):
    def __str__(self) -> str:
        return to_json(self)


class _Tools(_PrintedAsJson, Slice):
    pass


class _Arguments(_PrintedAsJson, Map):
    pass


class _Properties(_PrintedAsJson, Map):
    def get(self, key: str) -> Any:
        return super().get(key) or _Property({})


class _NestedProperties(_Properties):
    """Below the top level of a schema, Ollama keeps the properties in their given order."""

    def __init__(self, entries: Mapping[str, Any]) -> None:
        self.entries = dict(entries)


class _Types(Stringer, Slice):
    """The types that a property allows. A single one is written without brackets."""

    def __str__(self) -> str:
        return Slice.__str__(self) if len(self) > 1 else "".join(self)

    def marshal(self) -> Any:
        return self[0] if len(self) == 1 else super().marshal()


class _SchemaStruct(Struct):
    """A struct whose JSON has the keys of JSON Schema, and leaves out the unset fields that are not `required_keys`."""

    required_keys: tuple[str, ...] = ()

    def marshal(self) -> Any:
        keys = ("$defs" if name == "Defs" else name[0].lower() + name[1:] for name in self.fields)
        return {
            key: value
            for key, value in zip(keys, self.fields.values(), strict=True)
            if value or key in self.required_keys or (key in ("items", "$defs", "properties") and value is not None)
        }


class _Property(_SchemaStruct):
    def __init__(self, given: object) -> None:
        schema = _mapping(given)
        kind, choices = schema.get("type"), _list(schema.get("anyOf"))
        super().__init__(
            AnyOf=Slice(choices and [_Property(each) for each in choices]),
            Type=_Types([kind] if isinstance(kind, str) else _strings(kind)),
            Items=from_json(schema.get("items")),
            Description=_text(schema.get("description")),
            Enum=from_json(_list(schema.get("enum"))) or Slice(None),
            Properties=_NestedProperties(_properties(schema)) if "properties" in schema else None,
            Required=Slice(_strings(schema.get("required"))),
        )

    def get(self, name: str) -> Any:
        return _typescript_type(self) if name == "ToTypeScriptType" else super().get(name)


class _Parameters(_PrintedAsJson, _SchemaStruct):
    required_keys = ("type", "properties")

    def __init__(self, schema: Mapping[str, Any]) -> None:
        super().__init__(
            Type=_text(schema.get("type")),
            Defs=from_json(schema.get("$defs")),
            Items=from_json(schema.get("items")),
            Required=Slice(_strings(schema.get("required"))),
            Properties=_Properties(_properties(schema)),
        )
        self._has_properties = "properties" in schema

    def marshal(self) -> Any:
        return super().marshal() | ({} if self._has_properties else {"properties": None})


class _Function(_PrintedAsJson, _SchemaStruct):
    """Templates put `{{ .Function }}` inside JSON. Newer versions of Ollama print a Go struct there, which is a bug."""

    required_keys = ("name", "description", "parameters")


class _Tool(_PrintedAsJson, _SchemaStruct):
    required_keys = ("type", "function")


def go_tools(tools: Sequence[Any]) -> Slice:
    def go_tool(function: Mapping[str, Any]) -> Struct:
        name, description = _text(function.get("name")), _text(function.get("description"))
        parameters = _Parameters(_mapping(function.get("parameters")))
        return _Tool(
            Type="function", Items=None, Function=_Function(Name=name, Description=description, Parameters=parameters)
        )

    return _Tools([go_tool(tool["function"]) for tool in tools] or None)


def go_messages(messages: Sequence[Mapping[str, Any]]) -> Slice:
    converted = list[Struct]()
    called: dict[str, str] = {}  # the function of each call so far, by its id, for a result that does not name it
    for message in messages:
        calls, call_id = message.get("tool_calls", ()), _text(message.get("tool_call_id"))
        called |= {call["id"]: call["function"]["name"] for call in calls if _text(call.get("id"))}
        converted.append(
            Struct(
                Role=message["role"],
                Content=message["content"],
                Thinking=_text(message.get("reasoning_content")),
                Images=Slice(None),
                ToolCalls=Slice([_go_call(index, call) for index, call in enumerate(calls)] or None),
                ToolName=_text(message.get("name") or message.get("tool_name") or called.get(call_id)),
                ToolCallID=call_id,
            )
        )
    return Slice(converted)


def _go_call(index: int, call: Mapping[str, Any]) -> Struct:
    function = call["function"]
    if not isinstance(function["arguments"], Mapping):
        raise GoTemplateError("the arguments of a tool call must be an object")
    arguments = _Arguments(from_json(function["arguments"]).entries)
    return Struct(ID=_text(call.get("id")), Function=Struct(Index=index, Name=function["name"], Arguments=arguments))


def _typescript_type(value: object) -> str:
    if not isinstance(value, _Property):
        return "any"
    types = [_typescript_type(each) for each in value.get("AnyOf")]
    return " | ".join(types or (_TYPESCRIPT_TYPES.get(name, "any") for name in value.get("Type"))) or "any"


def _properties(schema: Mapping[str, Any]) -> dict[str, _Property]:
    return {name: _Property(each) for name, each in _mapping(schema.get("properties")).items()}


# Ollama refuses a request whose schema does not fit its types. Here such a part counts as unset.
def _mapping(value: object) -> Mapping[str, Any]:
    return value if isinstance(value, Mapping) else {}


def _list(value: object) -> Sequence[Any] | None:
    return value if isinstance(value, list | tuple) else None


def _strings(value: object) -> list[str] | None:
    return None if (items := _list(value)) is None else [each for each in items if isinstance(each, str)]


def _text(value: object) -> str:
    return value if isinstance(value, str) else ""


FUNCTIONS: dict[str, Callable[..., Any]] = BUILTINS | {
    "json": to_json,
    "toTypeScriptType": _typescript_type,
    # Ollama accepts a format for these dates, and ignores it.
    "currentDate": lambda *_: date.today().isoformat(),
    "yesterdayDate": lambda *_: (date.today() - timedelta(days=1)).isoformat(),
}
