"""The errors that clients see. Their bodies have OpenAI's shape unless a protocol has its own."""

import logging
import os
import re
import traceback
from collections.abc import Collection, Mapping
from typing import Any

from forecheck import ContextLengthError, ModelError, OptionError, PromptError

logger = logging.getLogger("forecheck.server")

_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
# The request fields that can set each argument of the engine, so that an error names the one that the client sent.
_FIELDS_BY_ARGUMENT = {
    "prompt": ("messages", "input", "prompt"),
    "json_schema": ("json_schema", "response_format", "text"),
    "thinking_budget": ("thinking_budget", "thinking_token_budget", "reasoning_budget_tokens", "reasoning", "thinking"),
    "repetition_penalty": ("repetition_penalty", "repeat_penalty"),
    "max_tokens": ("max_tokens", "n_predict"),
    "logprobs": ("top_logprobs", "logprobs", "n_probs"),
    "prompt_logprobs": ("logprobs",),
    "template_options": ("template_options", "chat_template_kwargs"),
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
        overflow: ContextLengthError | None = None,
    ) -> None:
        super().__init__(message)
        self.param, self.status, self.code, self.headers = param, status, code, headers
        self.overflow = overflow

    @property
    def kind(self) -> str:
        return "server_error" if self.status >= 500 else _ERROR_TYPES.get(self.status, "invalid_request_error")

    @property
    def code_or_type(self) -> str:
        return self.code or self.kind

    def body(self) -> dict[str, Any]:
        return {"error": {"message": str(self), "type": self.kind, "param": self.param, "code": self.code}}


def unsupported(param: str, advice: str = "Leave it out.", what: str | None = None) -> ApiError:
    return ApiError(f"This server does not support {what or param}. {advice}", param, code="unsupported_parameter")


def to_api_error(error: Exception, fields: Collection[str] = ()) -> ApiError:
    """The error to send to the client for any exception. `fields` are the names in the request's body."""
    if isinstance(error, ApiError):
        return error
    if isinstance(error, ContextLengthError):
        # LiteLLM recognises a context overflow by the first words, and LangChain by "prompt is too long".
        return ApiError(
            f"This model's maximum context length is {error.context} tokens, the answer included. "
            f"The prompt is too long: it has {'at least ' * error.is_lower_bound}{error.prompt_tokens} tokens.",
            _field_name(error.param, fields),
            code="context_length_exceeded",
            overflow=error,
        )
    if isinstance(error, OptionError | PromptError):
        return ApiError(str(error), _field_name(error.param, fields))
    # The exception's message may quote a prompt, so the log gets only its type and traceback.
    kind, frames = type(error).__name__, "".join(traceback.format_tb(error.__traceback__, -10)).rstrip()
    logger.error("A request failed with %s:\n%s", kind, frames)
    if isinstance(error, MemoryError):
        message = "The server ran out of memory. Try again later, or with a shorter prompt."
        return ApiError(message, status=503, code="out_of_memory")
    if isinstance(error, ModelError) and os.sep in str(error):  # A client must not learn the server's paths.
        logger.error("%s", error)
        return ApiError("The model's files cannot be read. The server's log says why.", status=500, code="model_error")
    if isinstance(error, ModelError):
        return ApiError(str(error), status=500, code="model_error")
    return ApiError(f"The server failed with {kind}. Its log shows where.", status=500)


def without_paths(reason: str, *names: str) -> str:
    """Why a model cannot be used, for a client, which must not learn the server's paths. The log has the full text."""
    rest = re.sub("|".join(map(re.escape, names)), "", reason)  # A model's own names may have a slash.
    return "the server's log says why." if os.sep in rest else reason


def _field_name(param: str | None, fields: Collection[str]) -> str | None:
    return param and next((name for name in _FIELDS_BY_ARGUMENT.get(param, [param]) if name in fields), None)
