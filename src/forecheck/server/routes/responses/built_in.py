"""Restates the items of OpenAI's built-in tools, from a conversation that began there, as calls of functions."""

from forecheck.server.body import Json
from forecheck.server.hosted import result_text
from forecheck.server.turns import LEFT_OUT

# OpenAI runs these, and one item holds both the call and its result.
_HOSTED = ("web_search_call", "file_search_call", "code_interpreter_call", "image_generation_call", "mcp_call")
# The client runs these, and sends the result as an item of its own.
_LOCAL = ("local_shell_call", "shell_call", "apply_patch_call", "computer_call")
_ARGUMENT_KEYS = ("action", "actions", "operation", "queries", "code", "revised_prompt")
_RESULT_KEYS = ("results", "outputs", "output", "error")


def as_function_items(item: object) -> list[object]:
    """Any other item stays as it is."""
    if not isinstance(item, dict) or not isinstance(kind := item.get("type"), str):
        return [item]
    if kind in _HOSTED:
        return [_call(item), _output(item)]
    if kind.removesuffix("_output") in _LOCAL:
        return [_call(item) if kind in _LOCAL else _output(item)]
    return [] if kind == "mcp_list_tools" else [item]  # It lists tools that the model is not offered.


def _call(item: Json) -> Json:
    arguments = item.get("arguments") or {key: item[key] for key in _ARGUMENT_KEYS if item.get(key) is not None}
    name = item.get("name") or item["type"].removesuffix("_call")
    return {"type": "function_call", "call_id": _call_id(item), "name": name, "arguments": arguments}


def _output(item: Json) -> Json:
    """OpenAI returns some tools' results only on request. The status is then all that is known."""
    results = [result_text(item[key]) for key in _RESULT_KEYS if item.get(key)]
    text = "\n".join(results) or (LEFT_OUT if item.get("result") else str(item.get("status") or ""))
    return {"type": "function_call_output", "call_id": _call_id(item), "output": text}


def _call_id(item: Json) -> object:
    return item.get("call_id") or item.get("id") or ""
