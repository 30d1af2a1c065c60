"""Checks chat messages, and turns OpenAI's shapes into those that templates expect."""

import json
from collections.abc import Mapping
from typing import Any

from forecheck.errors import PromptError
from forecheck.text.structured.settings import MAX_DEPTH, is_too_deep

Message = dict[str, Any]


def check_message(message: object, index: int) -> Message:
    """The message with its content as one string, so that no spelling can straddle two parts."""
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise PromptError(f'Message {index} needs the form {{"role": "user", "content": "..."}}.')
    if is_too_deep(message):
        raise PromptError(f"Message {index} is nested more than {MAX_DEPTH} levels deep.")
    content = message.get("content")
    if content is None and message["role"] in ("assistant", "tool"):
        content = ""
    if isinstance(content, list | tuple):
        texts = [part.get("text") if isinstance(part, Mapping) else None for part in content]
        content = "".join(map(str, texts)) if all(isinstance(text, str) for text in texts) else None
    if not isinstance(content, str):
        raise PromptError(f'The "content" of message {index} must be a string or a list of text parts.')
    if not isinstance(message.get("reasoning_content"), str | None):
        raise PromptError(f'The "reasoning_content" of message {index} must be a string.')
    if not isinstance(calls := message.get("tool_calls"), list | tuple | None):
        raise PromptError(f'The "tool_calls" of message {index} must be a list.')
    checked = {**message, "content": content, "tool_calls": [_check_call(call, index) for call in calls or ()]}
    if not calls:  # Some templates ask only whether the key is there.
        del checked["tool_calls"]
    return checked


def _check_call(call: object, index: int) -> dict[str, Any]:
    function = call.get("function") if isinstance(call, Mapping) else None
    if isinstance(call, Mapping) and isinstance(function, Mapping) and isinstance(function.get("name"), str):
        arguments = function.get("arguments")
        if isinstance(arguments, str | Mapping | None):
            return {**call, "function": {**function, "arguments": _parsed(arguments or {})}}
    raise PromptError(
        f'A tool call in message {index} needs the form {{"function": {{"name": "...", "arguments": "..."}}}}.'
    )


def _parsed(arguments: str | Mapping[str, Any]) -> object:
    """Templates expect an object. Other text stays as it is, since a limit may have cut the model's own call short."""
    try:
        value = json.loads(arguments) if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError):
        return arguments
    return value if isinstance(value, Mapping) and not is_too_deep(value) else arguments
