"""Carries a request's chunks from the scheduler's thread to its reader.

Each field has one writer, and nothing takes a lock, since the garbage collector may close a stream at any point.
"""

import math
from collections import deque
from collections.abc import Callable

from forecheck.engine.decoding.request import Request
from forecheck.engine.results import Chunk

# A request that is this many chunks ahead of its reader gives way until the reader has caught up.
MOST_UNREAD = 256


class RequestHandle:
    def __init__(self, request: Request, lead: float, notify: Callable[[], object]) -> None:
        """Passes run for its sake until it is `lead` chunks ahead. `notify` is called when there is news."""
        self.request = request
        self.lead = lead
        self._notify = notify
        self.chunks: deque[Chunk] = deque()
        # The reader's:
        self.asked = 0
        self.is_cancelled = False
        # The scheduler's:
        self.is_over = False
        self._written = 0
        self._is_paused = False

    @property
    def wants_pass(self) -> bool:
        return self._written < self.asked + self.lead and self.may_run()

    def may_run(self) -> bool:
        unread = self._written - self.asked
        self._is_paused = unread >= (0 if self._is_paused else max(MOST_UNREAD, self.lead))
        return not self._is_paused

    def hand_over(self, is_over: bool) -> None:
        fresh, self.request.chunks = self.request.chunks, []
        self._written += len(fresh)
        self.chunks.extend(fresh)
        self.is_over = is_over
        # Whoever reads only at the end need not be woken before it.
        if is_over or (fresh and math.isfinite(self.lead)):
            try:
                self._notify()
            except RuntimeError:  # Its event loop has closed.
                self.is_cancelled = True

    def is_ready(self) -> bool:
        """Whether `take` has an answer."""
        return self.is_over or bool(self.chunks)

    def take(self) -> Chunk | None:
        """The next chunk, or None after the last."""
        if self.chunks:
            return self.chunks.popleft()
        if self.request.error:
            raise self.request.error
        return None
