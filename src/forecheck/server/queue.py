"""Turns requests away when too many answers are owed already."""

from collections.abc import Iterator
from contextlib import contextmanager

from forecheck.server.errors import ApiError

RETRY_SECONDS = 1


class Queue:
    """It belongs to the event loop, so it needs no lock."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.length = 0

    @contextmanager
    def places(self, count: int) -> Iterator[None]:
        """A request that is larger than the whole queue gets in when it is alone."""
        if self.length and self.length + count > self.capacity:
            raise ApiError(
                f"The server is working on {self.length} answers, and its queue holds {self.capacity}. Try again.",
                status=429,
                code="queue_full",
                headers={"Retry-After": str(RETRY_SECONDS)},
            )
        self.length += count
        try:
            yield
        finally:
            self.length -= count
