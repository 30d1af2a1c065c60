"""Restates the Responses API's tools as functions, which is all that a model knows."""

from collections.abc import Iterable
from typing import NamedTuple

from forecheck.server.body import Json
from forecheck.server.errors import ApiError
from forecheck.server.fields import function_tool

SEARCH = "tool_search"
INPUT = "input"  # a custom tool's one parameter


class Tool(NamedTuple):
    """As the client knows it."""

    kind: str
    name: str
    namespace: str | None


def function_name(name: object, namespace: object) -> object:
    return f"{str(namespace).removesuffix('__')}__{name}" if namespace else name


class Tools:
    """One that only OpenAI could run, such as `web_search`, is left out."""

    def __init__(self, given: list[Json], found: Iterable[Json]) -> None:
        """`found` are those that the input adds, perhaps more than once."""
        self.functions: list[Json] = []
        self.by_name: dict[str, Tool] = {}
        self._skips_repeats = self._has_hosted = False
        for index, tool in enumerate(given):
            self._add(tool, f"tools[{index}]")
        self._skips_repeats = True
        for tool in found:
            self._add(tool, "input")

    def options(self, choice: object) -> tuple[list[Json], object]:
        """The functions and the choice among them, as the engine takes them."""
        functions = self.functions
        if isinstance(choice, dict) and choice.get("type") == "allowed_tools":
            listed = choice.get("tools") if isinstance(choice.get("tools"), list) else []
            names = [self._chosen(each) for each in listed or () if isinstance(each, dict)]
            functions, choice = [each for each in functions if each["function"]["name"] in names], choice.get("mode")
        elif isinstance(choice, dict) and choice.get("type") in ("function", "custom"):
            choice = {"type": "function", "function": {"name": self._chosen(choice)}}
        elif isinstance(choice, dict):
            choice = None
        return functions, None if choice == "required" and self._has_hosted and not functions else choice

    def _chosen(self, choice: Json) -> object:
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
        elif kind not in ("function", "custom"):
            self._has_hosted = True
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
