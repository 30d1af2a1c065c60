"""Failures in OpenAI's shape."""

import logging
import re
import traceback
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from fastapi.responses import JSONResponse

from forecheck import ContextLengthError, ForecheckError

logger = logging.getLogger("forecheck.server")

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error", 500: "server_error"}
# The fields that stand for the engine's words.
_FIELDS = {
    "prompt": ("prompt", "messages", "input"),
    "message": ("messages", "input"),
    "json_schema": ("response_format", "text"),
    "model": (),
}


class ApiError(Exception):
    def __init__(
        self,
        message: str,
        param: str | None = None,
        *,
        status: int = 400,
        code: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.param, self.status, self.code, self.headers = param, status, code, headers

    def body(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status, "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}

    def response(self) -> JSONResponse:
        return JSONResponse(self.body(), self.status, self.headers)


def unsupported(param: str, advice: str = "Leave it out.", what: str | None = None) -> ApiError:
    return ApiError(f"This server does not support {what or param}. {advice}", param, code="unsupported_parameter")


def overflow(context: int, size: str, param: str | None) -> ApiError:
    """LiteLLM knows an overflow by the first words, and LangChain by "prompt is too long"."""
    return ApiError(
        f"This model's maximum context length is {context} tokens, the answer included. "
        f"The prompt is too long: it has {size}.",
        param,
        code="context_length_exceeded",
    )


def explain(error: Exception, fields: Collection[str] = ()) -> ApiError:
    """What to tell the client. The engine's messages begin with the option at fault, which may be in `fields`."""
    if isinstance(error, ApiError):
        return error
    if isinstance(error, ContextLengthError):
        return overflow(error.context, f"{error.prompt_tokens} tokens", _field_among(["prompt"], fields))
    if isinstance(error, ForecheckError):
        words = re.findall(r"\w+", str(error).lower())[:6]
        return ApiError(str(error), _field_among(words, fields))
    # Its message may quote a prompt, so the log gets only its kind and its place.
    kind, place = type(error).__name__, "".join(traceback.format_tb(error.__traceback__, -10)).rstrip()
    logger.error("A request failed with %s:\n%s", kind, place)
    return ApiError(f"The server failed with {kind}. Its log shows where.", status=500)


def _field_among(words: Iterable[str], fields: Collection[str]) -> str | None:
    return next((name for word in words for name in _FIELDS.get(word, [word]) if name in fields), None)
