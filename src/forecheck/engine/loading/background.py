"""Loads a draft model's weights on a thread of its own, so that the target can begin to answer without them."""

import logging
import threading
from collections.abc import Callable

from forecheck.engine.forking import fork_guard
from forecheck.errors import ModelError

_log = logging.getLogger("forecheck")


class BackgroundLoad:
    """A draft that fails is dropped from later requests. One that is under way only gets useless guesses from it."""

    def __init__(self, fill: Callable[[], None]) -> None:
        self.is_done, self.has_failed = threading.Event(), False
        has_begun = threading.Event()
        threading.Thread(target=self._run, args=(fill, has_begun), name="forecheck-loader", daemon=True).start()
        has_begun.wait()  # From then on a fork waits for the load, which no thread of the child would finish.

    def _run(self, fill: Callable[[], None], has_begun: threading.Event) -> None:
        with fork_guard.busy():
            try:
                has_begun.set()
                fill()
            except (ModelError, MemoryError) as error:
                self.has_failed = True
                _log.warning("Drafting by lookup alone. %s", error)
            finally:
                self.is_done.set()
