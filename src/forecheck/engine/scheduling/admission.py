"""Admission and preemption: which requests hold a KV cache, within its budget."""

import math
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from forecheck.backends.boundaries import shared_length
from forecheck.backends.cache_spec import PAGE_TOKENS
from forecheck.backends.kv_cache import Allocation
from forecheck.engine.decoding.request import Request
from forecheck.engine.loading.models import Models

MAX_RUNNING = 32
# A request waits for one that is reading this many more of its tokens than the cache has.
_WORTH_WAITING = 16
# A prompt up to this length may use the room that a longer one ahead of it cannot.
_SHORT_PROMPT = 1024

# The numbers of some pages, by the window of their group of layers.
_Pages = defaultdict[int | None, set[int]]


class _Wait(NamedTuple):
    leader: Request
    length: int  # of the prefix that it is about to read

    def is_ahead(self) -> bool:
        return self.length >= len(self.leader.cache.tokens) + _WORTH_WAITING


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
        room, counted, is_full = self._models.cache_budget, _Pages(set), False
        earlier_waits, self._waits = self._waits, {}
        for request in candidates:
            is_long = request.metrics.prompt_tokens > _SHORT_PROMPT
            if len(chosen) == MAX_RUNNING:
                break
            if is_long and is_full:
                continue
            if request not in self.running and (wait := self._wait(request, chosen, earlier_waits.get(request))):
                self._waits[request] = wait
            need, pages = self._need(request, counted)
            if need <= room or not chosen:
                room -= need
                for window, numbers in pages.items():
                    counted[window] |= numbers
                chosen.append(request)
            elif is_long:
                is_full = True
            else:
                break
        for request in [request for request in self.running if request not in chosen]:
            self.preemptions += 1
            self.release(request, will_resume=True)
        return chosen

    def admit(self, request: Request) -> None:
        """Leaves it waiting if another is about to read the same prefix."""
        if request in self.running or request in self._waits:
            return
        now = time.perf_counter()
        self.running.append(request)
        restored = [
            kv_cache.check_out(cache, reusable()) for kv_cache, cache, _, reusable in self._allocations(request)
        ]
        request.metrics.start(restored[0], now)

    def release(self, request: Request, will_resume: bool = False) -> None:
        if request in self.running:
            self.running.remove(request)
        self._waits.pop(request, None)
        for allocation in self._allocations(request):
            allocation.kv_cache.check_in(allocation.cache, will_resume)

    def make_room(self) -> None:
        """Evicts idle texts until the running requests can grow. Both models' dead branches go before the rest."""
        models = self._models
        if not any(kv_cache.idle for kv_cache in models.kv_caches):
            return
        growth = sum(
            kv_cache.spec.size(length) - kv_cache.spec.size(len(cache.tokens)) + kv_cache.spec.headroom
            for request in self.running
            for kv_cache, cache, length, _ in self._allocations(request)
        )
        while any(kv_cache.idle for kv_cache in models.kv_caches) and self.cache_bytes() + growth > models.cache_budget:
            for kv_cache in [each for each in models.kv_caches if each.dead_branches] or models.kv_caches:
                kv_cache.evict()

    def cache_bytes(self) -> int:
        return sum(backend.cache_bytes() for backend in {kv_cache.backend for kv_cache in self._models.kv_caches})

    def _need(self, request: Request, counted: _Pages) -> tuple[int, _Pages]:
        """The bytes that it takes beyond the `counted` pages of those chosen before it, and its own pages."""
        need, own, wait = 0, _Pages(set), self._waits.get(request)
        for kv_cache, cache, length, reusable in self._allocations(request):
            spec, source, cached = kv_cache.spec, cache, min(wait.length, length) if wait else length
            if not wait and request not in self.running:
                found, cached, _ = kv_cache.longest_prefix(cache, reusable())
                source = found or cache
            need += spec.size(length) + spec.headroom
            for group in spec.groups if self._models.supports_page_sharing else ():
                first, end = math.ceil((length - spec.held(group, length)) / PAGE_TOKENS), cached // PAGE_TOKENS
                pages = source.pages()[first:end]
                shared = max(0, end - first) if wait else len(counted[group.window].intersection(pages))
                need -= shared * PAGE_TOKENS * group.bytes_per_token
                own[group.window].update(pages)
        return need, own

    def _allocations(self, request: Request) -> list[Allocation]:
        drafts = filter(None, (proposer.allocation() for proposer in request.planner.proposers))
        return [Allocation(self._models.target.kv_cache, request.cache, len(request.tokens), request.reusable), *drafts]

    def _wait(self, request: Request, chosen: Sequence[Request], earlier: _Wait | None) -> _Wait | None:
        """Comparing long prompts is slow, so the `earlier` answer stands for as long as its leader is on the way."""
        leaders = [
            other
            for other in dict.fromkeys([*chosen, *self.running])
            if other.is_prefilling and other not in self._waits
        ]
        if earlier and earlier.leader in leaders and earlier.is_ahead():
            return earlier
        tokens = request.reusable()
        waits = (
            _Wait(other, shared_length(other.tokens, other.cache.permitted(request.cache, tokens))) for other in leaders
        )
        if not (wait := max(filter(_Wait.is_ahead, waits), key=lambda wait: wait.length, default=None)):
            return None
        cached = self._models.target.kv_cache.longest_prefix(request.cache, tokens).length
        return wait if wait.length >= cached + _WORTH_WAITING else None
