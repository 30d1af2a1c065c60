"""Translates the Responses API's tools into function tools, the only kind that a model knows."""

from collections.abc import Iterable
from typing import NamedTuple

from forecheck.server.errors import ApiError
from forecheck.server.parsing.body import Json
from forecheck.server.parsing.chat_fields import function_tool
from forecheck.server.parsing.vendor_tools import vendor_tool_error

TOOL_SEARCH = "tool_search"
CUSTOM_INPUT = "input"  # a custom tool's one parameter
_CLIENT_TYPES = ("function", "custom")  # the types of the tools that a request itself defines


class Tool(NamedTuple):
    """A tool as the client knows it, before its namespace is folded into a function's name."""

    kind: str
    name: str
    namespace: str | None


def function_name(name: object, namespace: object) -> object:
    return f"{str(namespace).removesuffix('__')}__{name}" if namespace else name


class ToolSet:
    """A request's tools. OpenAI's own, such as `web_search`, are left out, or refused if the choice requires them."""

    def __init__(self, given: list[Json], found: Iterable[Json]) -> None:
        """`found` are the tools that input items add, perhaps more than once."""
        self.functions: list[Json] = []
        self.by_name: dict[str, Tool] = {}
        self._omitted_types: list[object] = []
        self._skips_repeats = False
        for index, tool in enumerate(given):
            self._add(tool, f"tools[{index}]")
        self._skips_repeats = True
        for tool in found:
            self._add(tool, "input")

    def options(self, choice: object) -> tuple[list[Json], object]:
        """The functions and the `tool_choice`, as the engine takes them."""
        functions, allowed = self.functions, self._omitted_types
        if isinstance(choice, dict) and choice.get("type") == "allowed_tools":
            listed = choice.get("tools") if isinstance(choice.get("tools"), list) else []
            listed = [each for each in listed or () if isinstance(each, dict)]
            names = list(map(self._chosen_name, listed))
            functions, choice = [each for each in functions if each["function"]["name"] in names], choice.get("mode")
            allowed = [each.get("type") for each in listed if each.get("type") not in _CLIENT_TYPES]
        elif isinstance(choice, dict):
            kind = choice.get("type")
            if kind not in _CLIENT_TYPES and not (kind == TOOL_SEARCH and TOOL_SEARCH in self.by_name):
                raise vendor_tool_error([kind])
            choice = {"type": "function", "function": {"name": self._chosen_name(choice)}}
        if choice == "required" and allowed and not functions:
            raise vendor_tool_error(allowed)
        return functions, choice

    def _chosen_name(self, choice: Json) -> object:
        if choice.get("type") not in _CLIENT_TYPES:
            return TOOL_SEARCH if choice.get("type") == TOOL_SEARCH else None
        name = function_name(choice.get("name"), choice.get("namespace"))
        inside = (key for key, tool in self.by_name.items() if tool.name == name)
        return name if str(name) in self.by_name else next(inside, name)

    def _add(self, tool: object, param: str, namespace: Json | None = None) -> None:
        if not isinstance(tool, dict) or not isinstance(kind := tool.get("type"), str):
            raise ApiError(f"Each tool in {param} needs a type.", param)
        if kind == "namespace" and namespace is None:
            if not isinstance(tool.get("name"), str) or not isinstance(tool.get("tools"), list):
                raise ApiError(f"The namespace in {param} needs a name and a list of tools.", param)
            for index, inner in enumerate(tool["tools"]):
                self._add(inner, param, tool | ({"description": None} if index else {}))
            return
        if kind == TOOL_SEARCH and tool.get("execution") == "client":
            tool = tool | {"name": TOOL_SEARCH}
        elif kind not in _CLIENT_TYPES:
            self._omitted_types.append(kind)
            return
        space = namespace and namespace["name"]
        name = function_name(tool.get("name"), space)
        if self._skips_repeats and str(name) in self.by_name:
            return
        self.by_name[str(name)] = Tool(kind, str(tool.get("name")), space or None)
        description = tool.get("description")
        if namespace and namespace.get("description"):
            description = f"{namespace['description']}\n\n{description or ''}"
        parameters = _custom_schema(tool) if kind == "custom" else tool.get("parameters")
        self.functions.append(function_tool(name, description, parameters, tool.get("strict")))


def _custom_schema(tool: Json) -> Json:
    """The parameter schema of a custom tool. The tool's grammar is shown to the model, and not enforced."""
    form = tool["format"] if isinstance(tool.get("format"), dict) else {}
    description = "The tool's whole input, as plain text."
    if form.get("definition"):
        description += f" It must match this {form.get('syntax')} grammar:\n{form['definition']}"
    text = {"type": "string", "description": description}
    return {"type": "object", "properties": {CUSTOM_INPUT: text}, "required": [CUSTOM_INPUT]}
