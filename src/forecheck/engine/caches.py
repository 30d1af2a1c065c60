"""A loaded model, which lends caches to requests."""

from collections.abc import Iterator
from contextlib import contextmanager

from forecheck.backends.cached_text import PREFILL_ROWS, CachedText
from forecheck.backends.protocol import Backend
from forecheck.drafting.costs import CostCurve


class Caches:
    """Keeps the cache of the request that ended last, for the next one to reuse.

    Requests that overlap get one each, so a stream left open blocks nothing.
    """

    def __init__(self, backend: Backend, takes_trees: bool, prefill_rows: int = PREFILL_ROWS) -> None:
        self.backend = backend
        self.takes_trees = takes_trees  # If not, each branch of one costs a pass.
        self.prefill_rows = prefill_rows
        self.costs = CostCurve()
        self._idle: list[CachedText] = []

    @contextmanager
    def borrow(self) -> Iterator[CachedText]:
        cache = self._take() or CachedText(self.backend, self.prefill_rows)
        try:
            yield cache
        finally:
            self.clear()
            self._idle.append(cache)

    def clear(self) -> None:
        while cache := self._take():
            cache.clear()

    def _take(self) -> CachedText | None:
        # One atomic step and no lock, since the garbage collector may close a stream at any point.
        try:
            return self._idle.pop()
        except IndexError:
            return None
