"""The thread that runs an engine's passes. Ctrl-C reaches only the main thread, so it never interrupts a pass."""

import os
import threading
import weakref
from collections.abc import Callable
from queue import SimpleQueue

_Inbox = SimpleQueue[Callable[[], None] | None]


class Worker:
    """An idle worker holds no reference to its engine, so an unused engine is freed, and the thread then ends."""

    def __init__(self) -> None:
        # By process id, because a forked child has no threads.
        self._threads: dict[int, tuple[threading.Thread, _Inbox]] = {}

    def wake(self, work: Callable[[], None]) -> None:
        """Ensures that a call of `work` starts after this call. `work` must be the same function every time."""
        _, inbox = self._threads.get(os.getpid()) or self._start()
        if inbox.empty():
            inbox.put(work)

    @property
    def thread(self) -> threading.Thread | None:
        started = self._threads.get(os.getpid())
        return started[0] if started else None

    def _start(self) -> tuple[threading.Thread, _Inbox]:
        inbox: _Inbox = SimpleQueue()
        weakref.finalize(self, inbox.put, None).atexit = False
        thread = threading.Thread(target=_serve, args=[inbox], name="forecheck", daemon=True)
        thread.start()
        # If two callers race, one thread stays unused.
        return self._threads.setdefault(os.getpid(), (thread, inbox))


def _serve(inbox: _Inbox) -> None:
    while work := inbox.get():
        work()
        del work
