"""Which requests hold caches, within the memory budget."""

import time
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from forecheck.backends.cached_text import PAGE_TOKENS, CachedText, shared_length
from forecheck.engine.caches import HEADROOM, Caches
from forecheck.engine.loading import Models
from forecheck.engine.request import Request

MOST_RUNNING = 32
# A request waits for one that is reading this many more of its tokens than the cache has.
_WORTH_WAITING = 16
# A prompt up to this length may use the room that a longer one ahead of it cannot.
_SHORT_PROMPT = 1024


class _Loan(NamedTuple):
    """A request's text in one model's cache."""

    caches: Caches
    cache: CachedText
    length: int  # once the model has read all that there is
    reusable: Callable[[], list[int]]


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
        room, counted, is_full = self._models.cache_budget, set[int](), False
        for request in candidates:
            is_long = request.tally.prompt_tokens > _SHORT_PROMPT
            if len(chosen) == MOST_RUNNING:
                break
            if is_long and is_full:
                continue
            need, pages = self._need(request, chosen, counted)
            if need <= room or not chosen:
                room -= need
                counted.update(pages)
                chosen.append(request)
            elif is_long:
                is_full = True
            else:
                break
        for request in [request for request in self.running if request not in chosen]:
            self.preemptions += 1
            self.unseat(request)
        return chosen

    def seat(self, request: Request) -> None:
        """Leaves it waiting if another is about to read the same prefix."""
        if request in self.running or self._awaited_prefix(request, self.running):
            return
        now = time.perf_counter()
        self.running.append(request)
        for loan in self._loans(request):
            loan.caches.check_out(loan.cache, loan.reusable())
        request.tally.start(len(request.cache.tokens), now)

    def unseat(self, request: Request) -> None:
        if request in self.running:
            self.running.remove(request)
        for loan in self._loans(request):
            loan.caches.check_in(loan.cache)

    def make_room(self) -> None:
        """Evicts idle texts, the least recently used first, until the running requests can grow."""
        growth = sum(
            (loan.length - len(loan.cache.tokens) + HEADROOM) * loan.caches.bytes_per_token
            for request in self.running
            for loan in self._loans(request)
        )
        models = self._models
        while any(caches.idle for caches in models.caches) and self.cache_bytes() + growth > models.cache_budget:
            for caches in models.caches:
                caches.evict()

    def cache_bytes(self) -> int:
        return sum(backend.cache_bytes() for backend in {caches.backend for caches in self._models.caches})

    def _need(self, request: Request, chosen: Sequence[Request], counted: set[int]) -> tuple[int, list[int]]:
        """The bytes that it takes beyond the `counted` pages of those `chosen` before it, and its own pages."""
        is_running, need, own = request in self.running, 0, []
        awaited = 0 if is_running else self._awaited_prefix(request, chosen)
        for caches, cache, length, reusable in self._loans(request):
            source, cached = (cache, len(cache.tokens)) if is_running else caches.longest_prefix(reusable())
            pages = source.pages()[: cached // PAGE_TOKENS] if source else []
            shared = max(len(counted.intersection(pages)), min(awaited, length) // PAGE_TOKENS)
            need += (length - shared * PAGE_TOKENS * self._models.shares_pages + HEADROOM) * caches.bytes_per_token
            own += pages
        return need, own

    def _loans(self, request: Request) -> list[_Loan]:
        loans = [_Loan(self._models.target, request.cache, len(request.tokens), request.reusable)]
        if (model := request.planner.model) and self._models.draft:
            loans.append(_Loan(self._models.draft, model.cache, model.length, model.reusable))
        return loans

    def _awaited_prefix(self, request: Request, others: Iterable[Request]) -> int:
        """The length of a prefix that one of the others is about to read, if that is worth waiting for."""
        tokens = request.reusable()
        coming = max((shared_length(other.tokens, tokens) for other in others if other.is_prefilling), default=0)
        if coming < _WORTH_WAITING or coming < self._models.target.longest_prefix(tokens)[1] + _WORTH_WAITING:
            return 0
        return coming
