"""Reads and parses a request's JSON body, within the limits on size, time and nesting."""

import asyncio
from typing import Any

from pydantic_core import from_json
from starlette.requests import Request

from forecheck import PromptError
from forecheck.files import decode_text, without_lone_surrogates
from forecheck.server import limits
from forecheck.server.errors import ApiError

Json = dict[str, Any]


async def read_body(request: Request) -> bytes:
    declared = request.headers.get("content-length", "")
    _check_size(int(declared) if declared.isdecimal() else 0)
    body = bytearray()
    try:
        async with asyncio.timeout(limits.STALL_SECONDS):
            async for piece in request.stream():
                body += piece
                _check_size(len(body))
    except TimeoutError:
        message = f"The body did not arrive within {limits.STALL_SECONDS:g} seconds."
        raise ApiError(message, status=408, headers={"Connection": "close"}) from None
    return bytes(body)


def parse_body(body: bytes) -> Json:
    """Refuses bad UTF-8, NaN and infinities, and replaces lone surrogates, so that no later code meets them."""
    too_deep = ApiError(f"The body is nested more than {limits.NESTING} levels deep.")
    try:
        text = without_lone_surrogates(decode_text(body, "The body"))
        fields = from_json(text, allow_inf_nan=False, cache_strings=False)
    except PromptError as error:
        raise ApiError(str(error), code="invalid_json") from None
    except ValueError as error:
        if "recursion" in str(error):
            raise too_deep from None
        raise ApiError(f"The body is not valid JSON: {error}.", code="invalid_json") from None
    if not isinstance(fields, dict):
        raise ApiError("The body must be a JSON object.")
    if len(fields) > limits.FIELDS:
        raise ApiError(f"The body has {len(fields)} fields, and the limit is {limits.FIELDS}.")
    if _depth(fields) > limits.NESTING:
        raise too_deep
    return fields


def _check_size(size: int) -> None:
    if size > limits.BODY_BYTES:
        message = f"The body is larger than the limit of {limits.BODY_BYTES >> 20} MiB."
        raise ApiError(message, status=413, code="request_too_large")


def _depth(fields: Json) -> int:
    level: list[Any] = [fields]
    depth = 0
    while level:
        children = (child for parent in level for child in (parent.values() if type(parent) is dict else parent))
        level = [child for child in children if type(child) in (dict, list)]
        depth += 1
    return depth
