"""Which requests hold caches, within the memory budget."""

import time
from collections.abc import Iterable

from forecheck.backends.cached_text import CachedText, shared_length
from forecheck.engine.caches import HEADROOM, Caches
from forecheck.engine.loading import Models
from forecheck.engine.request import Request

MOST_RUNNING = 32
# A request waits for one that is reading this many more of its tokens than the cache has.
_WORTH_WAITING = 16


class Seating:
    """The oldest requests run. One that loses its seat leaves its text in the cache, as if it had ended.

    So it resumes as any request starts, and rereads only what had to be evicted meanwhile.
    """

    def __init__(self, models: Models) -> None:
        self._models = models
        self.running: list[Request] = []
        self.preemptions = 0

    def choose(self, candidates: Iterable[Request]) -> list[Request]:
        """Who is to run, of candidates in order of arrival. The first always does."""
        chosen: list[Request] = []
        room = self._models.cache_budget
        for request in candidates:
            room -= (len(request.tokens) + HEADROOM) * sum(caches.bytes_per_token for caches, _ in self._loans(request))
            if chosen and (room < 0 or len(chosen) == MOST_RUNNING):
                break
            chosen.append(request)
        for request in [request for request in self.running if request not in chosen]:
            self.preemptions += 1
            self.unseat(request)
        return chosen

    def seat(self, request: Request) -> None:
        """Leaves it waiting if another is about to read the same prefix."""
        if request in self.running or self._has_twin(request):
            return
        now, model = time.perf_counter(), request.planner.model
        self.running.append(request)
        self._models.target.check_out(request.cache, request.reusable())
        if model and self._models.draft:
            self._models.draft.check_out(model.cache, model.text()[:-1])
        request.tally.start(len(request.cache.tokens), now)

    def unseat(self, request: Request) -> None:
        if request in self.running:
            self.running.remove(request)
        for caches, cache in self._loans(request):
            caches.check_in(cache)

    def make_room(self) -> None:
        """Evicts idle texts, the least recently used first, until the running requests can grow."""
        growth = sum(
            (len(request.tokens) - len(cache.tokens) + HEADROOM) * caches.bytes_per_token
            for request in self.running
            for caches, cache in self._loans(request)
        )
        models = self._models
        while any(caches.idle for caches in models.caches) and self.cache_bytes() + growth > models.cache_budget:
            for caches in models.caches:
                caches.evict()

    def cache_bytes(self) -> int:
        return sum(backend.cache_bytes() for backend in {caches.backend for caches in self._models.caches})

    def _loans(self, request: Request) -> list[tuple[Caches, CachedText]]:
        model, draft = request.planner.model, self._models.draft
        return [(self._models.target, request.cache), *([(draft, model.cache)] if model and draft else [])]

    def _has_twin(self, request: Request) -> bool:
        tokens = request.reusable()
        coming = max((shared_length(other.tokens, tokens) for other in self.running if other.is_prefilling), default=0)
        return coming >= _WORTH_WAITING and coming >= self._models.target.cached_length(tokens) + _WORTH_WAITING
