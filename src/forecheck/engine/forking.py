"""Makes a fork wait until no other thread is inside an engine.

A child has only the thread that forked. It would find the others' locks held for ever, and their caches half written.
"""

# These two take locks before a fork. Hooks run in reverse order, so ours waits while a drafter can still take them.
import concurrent.futures.thread  # noqa: F401
import logging  # noqa: F401
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

# A user's drafter may be waiting for the very thread that forks.
PATIENCE_SECONDS = 30.0


class ForkGuard:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._busy: dict[object, int] = {}  # the thread of each block that has been entered
        self._forks = 0  # that are waiting or under way
        self.unsafe_forks = 0  # how many of the forks that led to this process ran out of patience
        os.register_at_fork(before=self._drain, after_in_parent=self._resume, after_in_child=self._restart)

    @contextmanager
    def busy(self) -> Iterator[None]:
        """Other threads do not fork during this block. It may be nested."""
        block, thread = object(), threading.get_ident()
        try:
            with self._changed:
                self._changed.wait_for(lambda: not self._forks or thread in self._busy.values())
                self._busy[block] = thread
            yield
        finally:
            with self._changed:
                self._busy.pop(block, None)
                self._changed.notify_all()

    def _is_alone(self) -> bool:
        return set(self._busy.values()) <= {threading.get_ident()}

    def _drain(self) -> None:
        with self._changed:
            self._forks += 1
            self._changed.wait_for(self._is_alone, PATIENCE_SECONDS)

    def _resume(self) -> None:
        with self._changed:
            self._forks -= 1
            self._changed.notify_all()

    def _restart(self) -> None:
        self.unsafe_forks += not self._is_alone()
        self._changed, self._busy, self._forks = threading.Condition(), {}, 0


fork_guard = ForkGuard()
