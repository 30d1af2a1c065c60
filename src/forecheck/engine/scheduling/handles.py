"""Carries a request's chunks from the scheduler's thread to its reader.

Each field has one writer, and nothing takes a lock, since the garbage collector may close a stream at any point.
"""

import math
from collections import deque
from collections.abc import Callable

from forecheck.engine.decoding.request import Request
from forecheck.engine.results import Chunk

# Backpressure: a request that is this many chunks ahead of its reader pauses until the reader has caught up.
MAX_UNREAD_CHUNKS = 256


class RequestHandle:
    def __init__(self, request: Request, read_ahead: float, notify: Callable[[], object]) -> None:
        """The request causes passes until it is `read_ahead` chunks ahead of its reader. `notify` wakes the reader."""
        self.request, self.read_ahead, self._notify = request, read_ahead, notify
        self.chunks: deque[Chunk] = deque()
        # Written by the reader:
        self.num_requested = 0  # chunks that the reader has taken or is waiting for
        self.is_cancelled = False
        # Written by the scheduler:
        self.is_finished = False
        self._num_delivered = 0
        self._is_paused = False

    @property
    def wants_pass(self) -> bool:
        return self._num_delivered < self.num_requested + self.read_ahead and self.may_run()

    def may_run(self) -> bool:
        """Whether the request may join a pass. Calling this also pauses or resumes it, by its unread chunks."""
        unread = self._num_delivered - self.num_requested
        self._is_paused = unread >= (0 if self._is_paused else max(MAX_UNREAD_CHUNKS, self.read_ahead))
        return not self._is_paused

    def deliver(self, is_finished: bool) -> None:
        new_chunks, self.request.chunks = self.request.chunks, []
        self._num_delivered += len(new_chunks)
        self.chunks.extend(new_chunks)
        self.is_finished = is_finished
        # A reader that waits for the whole answer need not be woken before the end.
        if is_finished or (new_chunks and math.isfinite(self.read_ahead)):
            try:
                self._notify()
            except RuntimeError:  # The reader's event loop has closed.
                self.is_cancelled = True

    def is_ready(self) -> bool:
        """Whether `take` may be called."""
        return self.is_finished or bool(self.chunks)

    def take(self) -> Chunk | None:
        """The next chunk, or None after the last."""
        if self.chunks:
            return self.chunks.popleft()
        if self.request.error:
            raise self.request.error
        return None
