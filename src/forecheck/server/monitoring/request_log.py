"""The request log: a line of JSON for each request, with counts and times but no text of a client or a model."""

import json
import logging
from dataclasses import dataclass, field
from datetime import UTC, datetime
from http import HTTPMethod
from typing import Any

from starlette.types import Scope

from forecheck import Chunk

logger = logging.getLogger("forecheck.server.requests")

_SCOPE_KEY = "forecheck.figures"
_PROMPT_COUNTS = ("prompt_tokens", "cached_tokens")
_ANSWER_COUNTS = ("generated_tokens", "target_passes", "drafted", "accepted")


@dataclass
class LogEntry:
    """The part of a request's log line that the route fills in and the middleware cannot see."""

    model: str | None = None
    error: str | None = None  # the code, never the message, which may quote a prompt
    first_token_seconds: float | None = None
    num_choices: int = 1  # for each prompt
    finished: dict[int, Chunk] = field(default_factory=dict)  # the last chunk of each finished answer
    unfinished: int = 0
    pooled_tokens: int | None = None  # of the texts that were embedded or reranked


def log_entry_of(scope: Scope) -> LogEntry:
    log_entry: LogEntry = scope.setdefault(_SCOPE_KEY, LogEntry())
    return log_entry


def log_request(scope: Scope, route: str, status: int, seconds: float) -> None:
    if not logger.isEnabledFor(logging.INFO) or not logger.handlers:
        return
    log_entry, method = log_entry_of(scope), scope["method"] if scope["method"] in HTTPMethod.__members__ else "other"
    line: dict[str, Any] = {"time": datetime.now(UTC).isoformat(timespec="milliseconds"), "method": method}
    line |= {"route": route, "status": status, "seconds": seconds, "error": log_entry.error, "model": log_entry.model}
    line |= {"first_token_seconds": log_entry.first_token_seconds, "unfinished": log_entry.unfinished or None}
    line["prompt_tokens"] = log_entry.pooled_tokens
    by_index = {index: last.stats for index, last in log_entry.finished.items() if last.stats}
    if answers := by_index.values():
        prompts = {index // log_entry.num_choices: stats for index, stats in reversed(by_index.items())}.values()
        line |= {name: sum(getattr(stats, name) for stats in prompts) for name in _PROMPT_COUNTS}
        line |= {name: sum(getattr(stats, name) for stats in answers) for name in _ANSWER_COUNTS}
        line["truncated_messages"] = sum(stats.truncated_messages for stats in prompts) or None
        decoding = sum(stats.decode_seconds for stats in answers)
        line["tokens_per_second"] = (line["generated_tokens"] - len(answers)) / decoding if decoding else None
        line["finish_reason"] = ",".join(sorted({str(last.finish_reason) for last in log_entry.finished.values()}))
    known = {name: value for name, value in line.items() if value is not None}
    logger.info(json.dumps({name: round(value, 3) if type(value) is float else value for name, value in known.items()}))
