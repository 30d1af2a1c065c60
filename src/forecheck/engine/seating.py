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


class _Wait(NamedTuple):
    leader: Request
    length: int  # of the prefix that it is about to read


class Seating:
    """The oldest requests run. One that loses its seat leaves its text in the cache, as if it had ended.

    So it resumes as any request starts, and rereads only what had to be evicted meanwhile.
    """

    def __init__(self, models: Models) -> None:
        self._models = models
        self.running: list[Request] = []
        self.preemptions = 0
        self._waits: dict[Request, _Wait] = {}  # of those who were chosen, and wait for another's prefill

    def choose(self, candidates: Iterable[Request]) -> list[Request]:
        """Who is to run, of candidates in order of arrival. The first always does."""
        chosen: list[Request] = []
        room, counted, is_full = self._models.cache_budget, set[int](), False
        earlier_waits, self._waits = self._waits, {}
        for request in candidates:
            is_long = request.tally.prompt_tokens > _SHORT_PROMPT
            if len(chosen) == MOST_RUNNING:
                break
            if is_long and is_full:
                continue
            if request not in self.running and (wait := self._wait(request, chosen, earlier_waits.get(request))):
                self._waits[request] = wait
            need, pages = self._need(request, counted)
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
        if request in self.running or request in self._waits:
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

    def _need(self, request: Request, counted: set[int]) -> tuple[int, list[int]]:
        """The bytes that it takes beyond the `counted` pages of those chosen before it, and its own pages."""
        need, own = 0, []
        for caches, cache, length, reusable in self._loans(request):
            if wait := self._waits.get(request):
                shared = min(wait.length, length) // PAGE_TOKENS
            else:
                source, cached = (cache, length) if request in self.running else caches.longest_prefix(reusable())
                pages = source.pages()[: cached // PAGE_TOKENS] if source else []
                shared = len(counted.intersection(pages))
                own += pages
            need += (length - shared * PAGE_TOKENS * self._models.shares_pages + HEADROOM) * caches.bytes_per_token
        return need, own

    def _loans(self, request: Request) -> list[_Loan]:
        loans = [_Loan(self._models.target, request.cache, len(request.tokens), request.reusable)]
        if (model := request.planner.model) and self._models.draft:
            loans.append(_Loan(self._models.draft, model.cache, model.length, model.reusable))
        return loans

    def _wait(self, request: Request, chosen: Sequence[Request], earlier: _Wait | None) -> _Wait | None:
        """Comparing long prompts is slow, so the `earlier` answer stands for as long as its leader is on the way."""
        leaders = [
            other
            for other in dict.fromkeys([*chosen, *self.running])
            if other.is_prefilling and other not in self._waits
        ]
        if (
            earlier
            and earlier.leader in leaders
            and earlier.length >= len(earlier.leader.cache.tokens) + _WORTH_WAITING
        ):
            return earlier
        tokens = request.reusable()
        waits = (_Wait(other, shared_length(other.tokens, tokens)) for other in leaders)
        if not (wait := max(waits, key=lambda wait: wait.length, default=None)) or wait.length < _WORTH_WAITING:
            return None
        return wait if wait.length >= self._models.target.longest_prefix(tokens)[1] + _WORTH_WAITING else None
