"""Tools that only OpenAI or Anthropic can offer a model: their refusal, and their results in a conversation."""

import json
from collections.abc import Iterable

from forecheck.server.errors import ApiError, unsupported
from forecheck.server.turns import LEFT_OUT

_MEDIA = ("base64", "image", "computer_screenshot")


def required_but_missing(kinds: Iterable[object]) -> ApiError:
    """For a `tool_choice` that only tools of these types could meet."""
    named = " or ".join(dict.fromkeys(map(str, kinds)))
    advice = "tool_choice requires it, and only its vendor can offer it. Define it as a function that your client runs."
    return unsupported("tool_choice", advice, what=f"the tool {named:.200}")


def result_text(result: object) -> str:
    """Text stays as it is, and anything else becomes JSON."""
    return result if isinstance(result, str) else json.dumps(_readable(result), ensure_ascii=False)


def _readable(value: object) -> object:
    """Without what is encrypted or is no text, which would only fill the context."""
    if isinstance(value, list):
        return list(map(_readable, value))
    if not isinstance(value, dict):
        return value
    if value.get("type") in _MEDIA:
        return LEFT_OUT
    return {key: _readable(each) for key, each in value.items() if each is not None and "encrypted" not in key}
