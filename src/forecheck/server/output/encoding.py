"""Encodes replies as JSON, server-sent events (SSE) or lines of JSON, and makes their ids."""

import secrets

from fastapi.sse import format_sse_event
from pydantic_core import to_json

from forecheck.server.parsing.body import Json


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


def encode_json(value: object) -> bytes:
    return to_json(value, inf_nan_mode="null")


def sse_event(fields: Json, name: str | None = None) -> bytes:
    return format_sse_event(data_str=_single_line_json(fields), event=name)


def json_line(fields: Json) -> bytes:
    return _single_line_json(fields).encode() + b"\n"


def _single_line_json(fields: Json) -> str:
    data = encode_json(fields).decode()
    # JSON allows these separators unescaped, but clients that use `str.splitlines` would end the line there.
    for separator in "\x85\u2028\u2029":
        data = data.replace(separator, f"\\u{ord(separator):04x}")
    return data
