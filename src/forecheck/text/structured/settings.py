"""Validates the options for structured output: schemas, grammars, tools and the chat template's switches."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from forecheck import checks
from forecheck.errors import OptionError
from forecheck.text.structured.keywords import Json
from forecheck.text.structured.normalising import normalised, unwrapped
from forecheck.text.structured.python_types import schema_of, tool_of
from forecheck.text.structured.schemas import check_limits, forbid_unlisted, without_examples
from forecheck.text.structured.unlisted_keys import forbid_unlisted_throughout

MAX_BYTES = 1 << 20
MAX_DEPTH = 64
MAX_TOOLS = 512

NAME_CHARACTER = "[A-Za-z0-9_.:/-]"

_NAME = re.compile(NAME_CHARACTER + "{1,128}")
_TOOL_SHAPE = '{"type": "function", "function": {"name": ..., "parameters": ...}}'


@dataclass(frozen=True)
class Function:
    name: str
    parameters: Json  # in JSON Schema 2020-12, whichever dialect the tool came in
    is_strict: bool  # whether a keyword that cannot be enforced is an error, or is passed over


@dataclass(frozen=True)
class StructureOptions:
    """A request's validated options for structured output and for its chat template."""

    json_schema: Json | None = None  # in JSON Schema 2020-12
    is_strict: bool = True  # whether a keyword of `json_schema` that cannot be enforced is an error
    grammar: str | None = None  # GBNF
    tools: list[Json] = field(default_factory=list)  # as given, for the prompt
    functions: list[Function] = field(default_factory=list)  # the tools that the answer may call
    must_call: bool = False
    parallel_calls: bool = True
    template_options: Json = field(default_factory=dict)
    continues: bool = False  # whether the answer goes on from the last message's text
    add_generation_prompt: bool = True  # whether the prompt ends with the header of the assistant's turn

    @property
    def has_value(self) -> bool:
        """Whether the content is held to a schema or a grammar."""
        return self.json_schema is not None or self.grammar is not None

    @property
    def needs_grammar(self) -> bool:
        return self.has_value or bool(self.functions)

    @property
    def grammar_option(self) -> str:
        """The name of the option to blame for an error in the grammar as a whole."""
        return "grammar" if self.grammar else "tools" if self.json_schema is None else "json_schema"


def check_structure(options: Mapping[str, Any]) -> StructureOptions:
    """Validates the options, of which none may be None. The result is a deep copy."""
    tools = _json_copy("tools", _with_functions_described(options.get("tools", [])), list, "a list of tools")
    choice = options.get("tool_choice", "auto")
    chosen = _callable_functions(choice, _check_tools(tools))
    parallel_calls = checks.boolean("parallel_tool_calls", options.get("parallel_tool_calls", True))
    if "json_schema" in options and "grammar" in options:
        raise OptionError("Give json_schema or grammar, not both.", param="grammar")
    continues = checks.boolean("continue_final_message", options.get("continue_final_message", False))
    add_generation_prompt = checks.boolean("add_generation_prompt", options.get("add_generation_prompt", not continues))
    if continues and add_generation_prompt:
        message = "continue_final_message goes on with the last turn, so add_generation_prompt must be false."
        raise OptionError(message, param="add_generation_prompt")
    is_class = isinstance(options.get("json_schema"), type)
    allows_unlisted = checks.boolean("unlisted_keys", options.get("unlisted_keys", not is_class))
    return StructureOptions(
        json_schema=_check_schema(options["json_schema"], allows_unlisted) if "json_schema" in options else None,
        is_strict=checks.boolean("strict_schema", options.get("strict_schema", True)),
        grammar=_json_copy("grammar", options["grammar"], str, "GBNF, as a string") if "grammar" in options else None,
        continues=continues,
        add_generation_prompt=add_generation_prompt,
        tools=tools if chosen else [],
        functions=chosen,
        must_call=bool(chosen) and choice != "auto",
        parallel_calls=parallel_calls and isinstance(choice, str),
        template_options=_json_copy("template_options", options.get("template_options", {}), dict, "a mapping"),
    )


def is_too_deep(value: object) -> bool:
    """Whether a value nests more than `MAX_DEPTH` levels, as one that contains itself does."""
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        holders = {id(item): item for item in level if isinstance(item, Mapping | list | tuple)}.values()
        if not holders:
            return False
        level = [item for holder in holders for item in (holder.values() if isinstance(holder, Mapping) else holder)]
    return True


def _json_copy(name: str, value: object, kind: type, allowed: str) -> Any:
    if is_too_deep(value):
        raise OptionError(f"{name} is nested more than {MAX_DEPTH} levels deep.", param=name)
    try:
        encoded = json.dumps(value, ensure_ascii=False, allow_nan=False, default=_as_dict).encode()
    except (TypeError, ValueError) as cause:
        raise OptionError(f"{name} cannot be written as JSON: {cause}.", param=name) from None
    if len(encoded) > MAX_BYTES:
        raise OptionError(f"{name} takes {len(encoded):,} bytes as JSON, and the limit is {MAX_BYTES:,}.", param=name)
    if not isinstance(copy := json.loads(encoded), kind):
        raise checks.invalid_value(name, allowed, value)
    return copy


def _as_dict(value: object) -> dict[Any, Any]:
    if not isinstance(value, Mapping):
        raise TypeError(f"it holds an object of type {type(value).__name__}")
    return dict(value)


@checks.argument("json_schema")
def _check_schema(given: object, allows_unlisted: bool) -> Json:
    if isinstance(given, type):
        given = schema_of(given, f"The class {given.__name__}")
    schema = unwrapped(_json_copy("json_schema", given, dict, "a JSON schema, as a mapping"))
    schema = normalised(schema if allows_unlisted else forbid_unlisted_throughout(schema))
    check_limits("json_schema", schema)
    return schema


@checks.argument("tools")
def _with_functions_described(tools: object) -> object:
    if not isinstance(tools, list | tuple):
        return tools
    return [tool_of(tool, f"tools[{index}]") if callable(tool) else tool for index, tool in enumerate(tools)]


@checks.argument("tools")
def _check_tools(tools: list[object]) -> dict[str, Function]:
    if len(tools) > MAX_TOOLS:
        raise OptionError(f"tools has {len(tools)} entries, and the limit is {MAX_TOOLS}.")
    functions: dict[str, Function] = {}
    for index, tool in enumerate(tools):
        function = _check_tool(f"tools[{index}]", tool)
        if functions.setdefault(function.name, function) is not function:
            raise OptionError(f"tools has two functions named {function.name!r}.")
    return functions


def _check_tool(position: str, tool: object) -> Function:
    if (function := _function_of(tool)) is None:
        raise checks.invalid_value(position, _TOOL_SHAPE, tool)
    name, given = function.get("name"), {key: value for key, value in function.items() if value is not None}
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise checks.invalid_value(f"The name of {position}", "1 to 128 ASCII letters, digits or any of _-.:/", name)
    if not isinstance(given.get("description", ""), str):
        raise checks.invalid_value(f"The description of {position}", "a string", given["description"])
    if given.get("parameters") is True or given.get("parameters") == []:  # The second is PHP's empty map.
        given["parameters"] = function["parameters"] = {}
    parameters = given.get("parameters", {})
    parameters = without_examples(normalised(parameters)) if isinstance(parameters, dict) else parameters
    is_strict = checks.boolean(f"In {position}, strict", given.get("strict", False))
    if not isinstance(parameters, dict) or (is_strict and parameters.get("type", "object") != "object"):
        raise checks.invalid_value(f"The parameters of {position}", "the JSON schema of an object", parameters)
    check_limits(f"In tools, the schema of {name!r}", parameters)
    return Function(name, forbid_unlisted((parameters or {"properties": {}}) | {"type": "object"}), is_strict)


def _function_of(tool: object) -> Json | None:
    function = tool.get("function") if isinstance(tool, Mapping) and tool.get("type") == "function" else None
    return function if isinstance(function, dict) else dict(function) if isinstance(function, Mapping) else None


@checks.argument("tool_choice")
def _callable_functions(choice: object, functions: dict[str, Function]) -> list[Function]:
    if isinstance(choice, str) and choice in ("auto", "none", "required"):
        if choice == "required" and not functions:
            raise OptionError("tool_choice is 'required', but there are no tools.")
        return [] if choice == "none" else list(functions.values())
    if not isinstance(name := (_function_of(choice) or {}).get("name"), str):
        named = '{"type": "function", "function": {"name": ...}}'
        raise checks.invalid_value("tool_choice", f"'auto', 'none', 'required' or {named}", choice)
    if name not in functions:
        raise OptionError(f"tool_choice names {name!r:.130}, which is not among the tools.")
    return [functions[name]]
