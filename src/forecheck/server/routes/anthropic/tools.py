"""Restates a request's tools as functions.

A tool that Anthropic defines comes with only a type and a name, since its own models know the rest. The schemas here
have the arguments that clients of those tools read.
"""

from typing import Literal

from forecheck.server.body import Json
from forecheck.server.chat_fields import function_tool
from forecheck.server.fields import Shape
from forecheck.server.hosted import required_but_missing


def _text(description: str) -> Json:
    return {"type": "string", "description": description}


def _arguments(properties: Json, *required: str) -> Json:
    return {"type": "object", "properties": properties, "required": list(required), "additionalProperties": False}


_SHELL = {"command": _text("The command line."), "restart": {"type": "boolean", "description": "Starts a new shell."}}
_FILE = {
    "path": _text("The file's path. view also takes a directory."),
    "view_range": {"type": "array", "items": {"type": "integer"}, "description": "For view: the first and last line."},
    "file_text": _text("For create: the whole content."),
    "old_str": _text("For str_replace: text that occurs exactly once."),
    "new_str": _text("For str_replace: what takes its place."),
    "insert_line": {"type": "integer", "description": "For insert: the line after which to insert. 0 is the start."},
    "insert_text": _text("For insert: the text."),
}
_RENAMING = {"old_path": _text("For rename: the present path."), "new_path": _text("For rename: the new path.")}
_COMMANDS = ["view", "create", "str_replace", "insert"]
_MEMORY = (
    "Keeps notes between conversations, as files under /memories. View that directory before you begin a task.",
    _arguments(
        {"command": {"type": "string", "enum": [*_COMMANDS, "delete", "rename"]}} | _FILE | _RENAMING, "command"
    ),
)


def _editor(version: str) -> tuple[str, Json]:
    commands, properties = [*_COMMANDS, *["undo_edit"] * (version < "20250429")], dict(_FILE)
    if version < "20250728":
        del properties["insert_text"]
        properties["new_str"] = _text("For str_replace and insert: the new text.")
    schema = _arguments({"command": {"type": "string", "enum": commands}} | properties, "command", "path")
    return "Views, creates and edits text files.", schema


class Tool(Shape):
    type: str = "custom"
    name: str | None = None
    description: str | None = None
    input_schema: Json | None = None
    strict: bool | None = None

    def as_function(self) -> Json | None:
        """None for one that Anthropic runs, and for `computer` and its like, which need a model that sees."""
        match self.type.rpartition("_"):
            case "", "", "custom":
                described = self.description, self.input_schema
            case "bash", _, _:
                described = "Runs a command in a bash shell that keeps its state between calls.", _arguments(_SHELL)
            case "text_editor", _, version:
                described = _editor(version)
            case "memory", _, _:
                described = _MEMORY
            case _:
                return None
        return function_tool(self.name, *described, self.strict)


class ToolChoice(Shape):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool = False


def tool_options(tools: list[Tool], choice: ToolChoice) -> Json:
    """A tool that is no function is left out, unless the choice needs it."""
    functions = [function for tool in tools if (function := tool.as_function())]
    allowed = [tool for tool in tools if choice.type == "any" or (choice.type == "tool" and tool.name == choice.name)]
    if allowed and not any(tool.as_function() for tool in allowed):
        raise required_but_missing(tool.type for tool in allowed)
    choices: Json = {"any": "required", "tool": {"type": "function", "function": {"name": choice.name}}}
    return {
        "tools": functions,
        "tool_choice": choices.get(choice.type, choice.type),
        "parallel_tool_calls": not choice.disable_parallel_tool_use,
    }
