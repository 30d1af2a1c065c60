"""Admission and preemption: which requests hold a KV cache, within its budget."""

import time
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from forecheck.backends.cached_text import PAGE_TOKENS, CachedText, shared_length
from forecheck.engine.decoding.request import Request
from forecheck.engine.kv_cache import HEADROOM, KVCacheManager
from forecheck.engine.loading.models import Models

MOST_RUNNING = 32
# A request waits for one that is reading this many more of its tokens than the cache has.
_WORTH_WAITING = 16
# A prompt up to this length may use the room that a longer one ahead of it cannot.
_SHORT_PROMPT = 1024


class _Allocation(NamedTuple):
    """A request's text in one model's cache."""

    kv_cache: KVCacheManager
    cache: CachedText
    length: int  # once the model has read all that there is
    reusable: Callable[[], list[int]]


class _Wait(NamedTuple):
    leader: Request
    length: int  # of the prefix that it is about to read


class Admission:
    """The oldest requests run. One that is preempted leaves its text in the prefix cache, as if it had ended.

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
            self.release(request)
        return chosen

    def admit(self, request: Request) -> None:
        """Leaves it waiting if another is about to read the same prefix."""
        if request in self.running or request in self._waits:
            return
        now = time.perf_counter()
        self.running.append(request)
        for allocation in self._allocations(request):
            allocation.kv_cache.check_out(allocation.cache, allocation.reusable())
        request.tally.start(len(request.cache.tokens), now)

    def release(self, request: Request) -> None:
        if request in self.running:
            self.running.remove(request)
        for allocation in self._allocations(request):
            allocation.kv_cache.check_in(allocation.cache)

    def make_room(self) -> None:
        """Evicts idle texts, the least recently used first, until the running requests can grow."""
        growth = sum(
            (allocation.length - len(allocation.cache.tokens) + HEADROOM) * allocation.kv_cache.bytes_per_token
            for request in self.running
            for allocation in self._allocations(request)
        )
        models = self._models
        while any(kv_cache.idle for kv_cache in models.kv_caches) and self.cache_bytes() + growth > models.cache_budget:
            for kv_cache in models.kv_caches:
                kv_cache.evict()

    def cache_bytes(self) -> int:
        return sum(backend.cache_bytes() for backend in {kv_cache.backend for kv_cache in self._models.kv_caches})

    def _need(self, request: Request, counted: set[int]) -> tuple[int, list[int]]:
        """The bytes that it takes beyond the `counted` pages of those chosen before it, and its own pages."""
        need, own = 0, []
        for kv_cache, cache, length, reusable in self._allocations(request):
            if wait := self._waits.get(request):
                shared = min(wait.length, length) // PAGE_TOKENS
            else:
                source, cached = (cache, length) if request in self.running else kv_cache.longest_prefix(reusable())
                pages = source.pages()[: cached // PAGE_TOKENS] if source else []
                shared = len(counted.intersection(pages))
                own += pages
            need += (length - shared * PAGE_TOKENS * self._models.shares_pages + HEADROOM) * kv_cache.bytes_per_token
        return need, own

    def _allocations(self, request: Request) -> list[_Allocation]:
        allocations = [_Allocation(self._models.target, request.cache, len(request.tokens), request.reusable)]
        if (model := request.planner.model) and self._models.draft:
            allocations.append(_Allocation(self._models.draft, model.cache, model.length, model.reusable))
        return allocations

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
