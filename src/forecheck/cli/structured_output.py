"""Parses the flags for JSON schemas, tools and chat template options."""

import json
import os
from pathlib import Path
from typing import Any

from forecheck import OptionError
from forecheck.files import describe_json_error, read_text, reject_duplicate_keys, trailing_comma


def read_schema(given: str | Path) -> dict[str, Any]:
    """Reads a JSON schema that is given inline or as a path."""
    is_inline = str(given).lstrip().startswith("{") and not os.path.exists(given)  # noqa: PTH110 - Path.exists raises.
    schema = _parse_json(str(given), "--json-schema") if is_inline else read_json(Path(given))
    if not isinstance(schema, dict):
        raise OptionError(f'{given} must hold one JSON schema, such as {{"type": "object"}}.')
    return schema


def read_tools(path: Path) -> list[Any]:
    """Reads a JSON file that holds a list of tools, one tool, or a whole request with `tools`."""
    found = read_json(path)
    if not isinstance(tools := found.get("tools", [found]) if isinstance(found, dict) else found, list):
        raise OptionError(f"{path} must hold a JSON list of tools.")
    return tools


def parse_tool_choice(text: str) -> str | dict[str, Any]:
    return text if text in ("auto", "none", "required") else {"type": "function", "function": {"name": text}}


def parse_template_option(text: str) -> tuple[str, Any]:
    """Parses NAME=VALUE. The value is JSON or else a string, and Python's `False` counts as JSON's `false`."""
    name, equals, value = text.partition("=")
    if not name.isidentifier() or not equals:
        raise OptionError(f"--template-option takes a name and a value, as in enable_thinking=false, not {text!r}.")
    try:
        return name, json.loads(value.lower() if value.lower() in ("true", "false") else value)
    except json.JSONDecodeError as cause:
        # `Hello,` and `3,` are text, but a list or an object was meant as one.
        if value.lstrip().startswith(("[", "{")) and (fault := trailing_comma(f"--template-option {name}", cause)):
            raise OptionError(fault) from None
        return name, value
    except (ValueError, RecursionError):
        return name, value


def read_json(path: Path) -> Any:
    return _parse_json(read_text(path, OptionError), path)


def _parse_json(text: str, path: Path | str) -> Any:
    try:
        return json.loads(text, object_pairs_hook=lambda pairs: reject_duplicate_keys(path, OptionError, pairs))
    except json.JSONDecodeError as cause:
        raise OptionError(describe_json_error(path, cause)) from None
    except OptionError:
        raise
    except (ValueError, RecursionError):
        raise OptionError(f"{path} is nested too deeply, or has too long a number.") from None
