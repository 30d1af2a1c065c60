"""Loads a draft model's weights on a thread of its own, so that the target can begin to answer without them."""

import logging
import threading
from collections.abc import Callable

from forecheck.backends.runner import BackgroundLoad
from forecheck.engine.forking import fork_guard
from forecheck.errors import ModelError

_log = logging.getLogger("forecheck")


def load_in_background(fill: Callable[[], None]) -> BackgroundLoad:
    """A draft that fails is dropped from later requests. One that is under way only gets useless guesses from it."""
    load, has_begun = BackgroundLoad(), threading.Event()

    @fork_guard.busy()
    def run() -> None:
        try:
            has_begun.set()
            fill()
        except (ModelError, MemoryError) as error:
            load.has_failed = True
            _log.warning("Drafting by lookup alone. %s", error)
        finally:
            load.is_done.set()

    threading.Thread(target=run, name="forecheck-loader", daemon=True).start()
    has_begun.wait()  # From then on a fork waits for the load, which no thread of the child would finish.
    return load
