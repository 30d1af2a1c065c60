"""Finds a request's model, loads it on demand, and unloads idle ones when memory is short."""

import asyncio
import logging
import os
from collections import Counter, deque
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from typing import TypeVar

from forecheck import ForecheckError, machine
from forecheck.server.errors import ApiError
from forecheck.server.state.served_model import ServedModel

_Result = TypeVar("_Result")
_log = logging.getLogger("forecheck.server.models")


class ModelPool:
    """The server's models. Only the event loop uses the pool, so it has no lock. Loads and unloads share one thread."""

    def __init__(self, models: Sequence[ServedModel]) -> None:
        self.all = list(models)
        self._unloaded_counters = Counter[str]()  # the final counters of unloaded engines
        self._lru = self.all[::-1]  # the least recently used first
        self._in_flight = Counter[ServedModel]()
        self._waiting: deque[object] = deque()  # the requests whose model is not ready, in order of arrival
        self._draining: ServedModel | None = None  # takes no new request, so that it can be unloaded once idle
        self._changed = asyncio.Event()
        self._thread = ThreadPoolExecutor(1)

    @property
    def has_several(self) -> bool:
        return len(self.all) > 1

    def totals(self) -> Counter[str]:
        """Each field of `EngineStatus`, summed over the engines."""
        statuses = (Counter(vars(engine.status)) for each in self.all if (engine := each.loaded))
        return sum(statuses, self._unloaded_counters.copy())

    def find(self, name: object) -> ServedModel:
        """The model that a request names, or the first if it names none. A lone model answers to any name."""
        if not self.has_several or name in (None, ""):
            return self.all[0]
        for served in self.all:
            if served.has_name(name):
                return served
        raise self.not_found_error(name)

    def not_found_error(self, name: object) -> ApiError:
        message = f"There is no model {name!r:.100}. This server has {', '.join(repr(s.name) for s in self.all)}."
        return ApiError(message, "model", status=404, code="model_not_found")

    @asynccontextmanager
    async def loaded(self, served: ServedModel) -> AsyncIterator[None]:
        """Loads the model if needed, and keeps it loaded until the `async with` block ends."""
        if not self._is_ready(served):
            await self._wait_for(served)
        self._in_flight[served] += 1
        try:
            yield
        finally:
            self._in_flight[served] -= 1
            self._lru.append(self._lru.pop(self._lru.index(served)))
            self._notify()

    async def unload_if_idle(self, served: ServedModel) -> None:
        if self.has_several and served.loaded and not self._in_flight[served]:
            engine = served.detach()
            self._unloaded_counters.update(passes=engine.status.passes, preemptions=engine.status.preemptions)
            await self._in_thread(engine.close)
            _log.info("Unloaded %s", served.name)

    def _is_ready(self, served: ServedModel) -> bool:
        return bool(served.loaded) and served is not self._draining

    async def _wait_for(self, served: ServedModel) -> None:
        """Waits until the model is loaded. The first request in line loads its model, for all that wait for it."""
        self._waiting.append(ticket := object())
        try:
            while not self._is_ready(served):
                await (self._load(served) if self._waiting[0] is ticket else self._changed.wait())
        finally:
            self._waiting.remove(ticket)
            self._notify()

    async def _make_room(self, served: ServedModel) -> None:
        try:
            # The check queues behind any load that a disconnected client started, perhaps of this very model.
            while await self._in_thread(self._spare_memory) < served.memory_bytes and not served.loaded:
                if not (others := [each for each in self._lru if each.loaded]):
                    return  # The engine knows best whether it fits with a shorter context.
                self._draining = victim = min(others, key=lambda each: self._in_flight[each] > 0)
                await (self._changed.wait() if self._in_flight[victim] else self.unload_if_idle(victim))
        finally:
            self._draining = None

    async def _load(self, served: ServedModel) -> None:
        await self._make_room(served)
        try:
            await self._in_thread(served.load)
        except ForecheckError as cause:
            _log.warning("Cannot load %s: %s", served.name, cause)
            message = f"Cannot load {served.name}: {_without_paths(str(cause), served)}"
            raise ApiError(message, "model", status=503, code="model_not_loaded") from None

    def _spare_memory(self) -> int:
        """The free memory, less what the loaded models' caches may still take."""
        totals = self.totals()
        return machine.available_memory() - max(0, totals["cache_budget_bytes"] - totals["cache_bytes"])

    async def _in_thread(self, work: Callable[[], _Result]) -> _Result:
        """Runs `work` on the loading thread, to its end even if the client disconnects."""
        return await asyncio.shield(asyncio.get_running_loop().run_in_executor(self._thread, work))

    def _notify(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()


def _without_paths(message: str, served: ServedModel) -> str:
    """A load error's message for the client, which must not learn the server's paths. The log has the full text."""
    message = message.replace(served.source, served.name)
    return "the server's log says why." if os.sep in message.replace(served.name, "") else message
