"""Turns pydantic classes into schemas, and plain functions into tools."""

import inspect
from collections.abc import Callable
from typing import Any

from forecheck.errors import OptionError
from forecheck.text.structured.keywords import Json, rewritten
from forecheck.text.structured.unlisted_keys import forbid_unlisted_throughout


def schema_of(annotated: Any, name: str) -> Json:
    """The schema of a class's fields or of a function's arguments. `name` is what an error calls it."""
    from pydantic import TypeAdapter  # pydantic is slow to import, and most requests do not need it.

    try:
        return TypeAdapter(annotated).json_schema()
    except Exception as cause:  # Resolving annotations runs the user's code, which may raise anything.
        reason = str(cause).partition("\n")[0].partition(". Set `arbitrary")[0].rstrip(".")
        raise OptionError(f"{name} has a type that JSON cannot describe: {reason}.") from None


def tool_of(function: Callable[..., object], position: str) -> Json:
    """The tool in OpenAI's format. The docstring may be in Google's, NumPy's or Sphinx's style."""
    import docstring_parser

    if not (inspect.isfunction(function) or inspect.ismethod(function)) or function.__name__ == "<lambda>":
        raise OptionError(f"{position} must be a named function or method, not {function!r:.80}.")
    name = function.__name__
    for each in inspect.signature(function).parameters.values():
        if each.kind in (each.POSITIONAL_ONLY, each.VAR_POSITIONAL):
            raise OptionError(f"A model passes arguments by name, which {each.name!r} of the tool {name} forbids.")
    parameters = rewritten(schema_of(function, f"The tool {name}"), _without_title)
    parameters = forbid_unlisted_throughout(parameters)
    if parameters.get("additionalProperties") is False:  # That goes without saying for a tool, and costs tokens.
        del parameters["additionalProperties"]
    docstring = docstring_parser.parse(inspect.getdoc(function) or "")
    for argument in docstring.params:
        if argument.description and argument.arg_name in parameters["properties"]:
            parameters["properties"][argument.arg_name].setdefault("description", argument.description)
    description = (docstring.description or "").strip()
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


def _without_title(schema: Json) -> Json:
    """pydantic titles each field with its own name, which tells a model nothing."""
    return {key: value for key, value in schema.items() if key != "title"}
