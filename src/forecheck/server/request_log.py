"""One line of JSON for each request. It has figures, and no text that a client or a model wrote."""

import json
import logging
from dataclasses import dataclass, field
from datetime import UTC, datetime
from http import HTTPMethod
from typing import Any

from starlette.types import Scope

from forecheck import Chunk

logger = logging.getLogger("forecheck.server.requests")

_KEY = "forecheck.figures"
_PROMPT_COUNTS = ("prompt_tokens", "cached_tokens")
_COUNTS = ("generated_tokens", "target_passes", "drafted", "accepted")


@dataclass
class Figures:
    """What only the route learns."""

    model: str | None = None
    first_token_seconds: float | None = None
    choices: int = 1  # for each prompt
    finished: dict[int, Chunk] = field(default_factory=dict)  # each answer's last
    unfinished: int = 0


def figures_of(scope: Scope) -> Figures:
    figures: Figures = scope.setdefault(_KEY, Figures())
    return figures


def log_request(scope: Scope, route: str, status: int, seconds: float) -> None:
    if not logger.isEnabledFor(logging.INFO) or not logger.handlers:
        return
    figures, method = figures_of(scope), scope["method"] if scope["method"] in HTTPMethod.__members__ else "other"
    line: dict[str, Any] = {"time": datetime.now(UTC).isoformat(timespec="milliseconds"), "method": method}
    line |= {"route": route, "status": status, "seconds": seconds, "model": figures.model}
    line |= {"first_token_seconds": figures.first_token_seconds, "unfinished": figures.unfinished or None}
    by_index = {index: last.stats for index, last in figures.finished.items() if last.stats}
    if answers := by_index.values():
        prompts = {index // figures.choices: stats for index, stats in reversed(by_index.items())}.values()
        line |= {name: sum(getattr(stats, name) for stats in prompts) for name in _PROMPT_COUNTS}
        line |= {name: sum(getattr(stats, name) for stats in answers) for name in _COUNTS}
        decoding = sum(stats.decode_seconds for stats in answers)
        line["tokens_per_second"] = (line["generated_tokens"] - len(answers)) / decoding if decoding else None
        line["finish_reason"] = ",".join(sorted({str(last.finish_reason) for last in figures.finished.values()}))
    known = {name: value for name, value in line.items() if value is not None}
    logger.info(json.dumps({name: round(value, 3) if type(value) is float else value for name, value in known.items()}))
