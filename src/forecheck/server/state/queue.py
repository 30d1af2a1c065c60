"""Admission control: a request gets a 429 when too many answers are already running or waiting."""

from collections.abc import Iterator
from contextlib import contextmanager

from forecheck.server.errors import ApiError


class AnswerQueue:
    """Counts the answers in progress. Only the event loop uses it, so it has no lock."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.length = 0

    @contextmanager
    def reserve(self, count: int) -> Iterator[None]:
        """Holds `count` places for the `with` block. A request larger than the whole queue is admitted when alone."""
        if self.length and self.length + count > self.capacity:
            raise ApiError(
                f"The server is working on {self.length} answers, and its queue holds {self.capacity}. Try again.",
                status=429,
                code="queue_full",
                headers={"Retry-After": "1"},
            )
        self.length += count
        try:
            yield
        finally:
            self.length -= count
