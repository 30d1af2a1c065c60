"""Restates the Responses API's tools as functions, which is all that a model knows."""

from collections.abc import Iterable
from typing import NamedTuple

from forecheck.server.body import Json
from forecheck.server.chat_fields import function_tool
from forecheck.server.errors import ApiError
from forecheck.server.hosted import required_but_missing

SEARCH = "tool_search"
INPUT = "input"  # a custom tool's one parameter
_DEFINED = ("function", "custom")  # the types of the tools that a request itself defines


class Tool(NamedTuple):
    """As the client knows it."""

    kind: str
    name: str
    namespace: str | None


def function_name(name: object, namespace: object) -> object:
    return f"{str(namespace).removesuffix('__')}__{name}" if namespace else name


class Tools:
    """One that OpenAI defines, such as `web_search`, is left out, unless the choice needs it."""

    def __init__(self, given: list[Json], found: Iterable[Json]) -> None:
        """`found` are those that the input adds, perhaps more than once."""
        self.functions: list[Json] = []
        self.by_name: dict[str, Tool] = {}
        self._left_out: list[object] = []  # their types
        self._skips_repeats = False
        for index, tool in enumerate(given):
            self._add(tool, f"tools[{index}]")
        self._skips_repeats = True
        for tool in found:
            self._add(tool, "input")

    def options(self, choice: object) -> tuple[list[Json], object]:
        """The functions and the choice among them, as the engine takes them."""
        functions, allowed = self.functions, self._left_out
        if isinstance(choice, dict) and choice.get("type") == "allowed_tools":
            listed = choice.get("tools") if isinstance(choice.get("tools"), list) else []
            listed = [each for each in listed or () if isinstance(each, dict)]
            names = list(map(self._chosen, listed))
            functions, choice = [each for each in functions if each["function"]["name"] in names], choice.get("mode")
            allowed = [each.get("type") for each in listed if each.get("type") not in _DEFINED]
        elif isinstance(choice, dict):
            kind = choice.get("type")
            if kind not in _DEFINED and not (kind == SEARCH and SEARCH in self.by_name):
                raise required_but_missing([kind])
            choice = {"type": "function", "function": {"name": self._chosen(choice)}}
        if choice == "required" and allowed and not functions:
            raise required_but_missing(allowed)
        return functions, choice

    def _chosen(self, choice: Json) -> object:
        if choice.get("type") not in _DEFINED:
            return SEARCH if choice.get("type") == SEARCH else None
        name = function_name(choice.get("name"), choice.get("namespace"))
        inside = (key for key, tool in self.by_name.items() if tool.name == name)
        return name if str(name) in self.by_name else next(inside, name)

    def _add(self, tool: object, place: str, namespace: Json | None = None) -> None:
        if not isinstance(tool, dict) or not isinstance(kind := tool.get("type"), str):
            raise ApiError(f"Each tool in {place} needs a type.", place)
        if kind == "namespace" and namespace is None:
            if not isinstance(tool.get("name"), str) or not isinstance(tool.get("tools"), list):
                raise ApiError(f"The namespace in {place} needs a name and a list of tools.", place)
            for index, inner in enumerate(tool["tools"]):
                self._add(inner, place, tool | ({"description": None} if index else {}))
            return
        if kind == SEARCH and tool.get("execution") == "client":
            tool = tool | {"name": SEARCH}
        elif kind not in _DEFINED:
            self._left_out.append(kind)
            return
        space = namespace and namespace["name"]
        name = function_name(tool.get("name"), space)
        if self._skips_repeats and str(name) in self.by_name:
            return
        self.by_name[str(name)] = Tool(kind, str(tool.get("name")), space or None)
        description = tool.get("description")
        if namespace and namespace.get("description"):
            description = f"{namespace['description']}\n\n{description or ''}"
        parameters = _custom(tool) if kind == "custom" else tool.get("parameters")
        self.functions.append(function_tool(name, description, parameters, tool.get("strict")))


def _custom(tool: Json) -> Json:
    """Its grammar is shown to the model, and not enforced."""
    form = tool["format"] if isinstance(tool.get("format"), dict) else {}
    description = "The tool's whole input, as plain text."
    if form.get("definition"):
        description += f" It must match this {form.get('syntax')} grammar:\n{form['definition']}"
    text = {"type": "string", "description": description}
    return {"type": "object", "properties": {INPUT: text}, "required": [INPUT]}
