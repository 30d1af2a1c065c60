"""Loads a request's model on demand, and unloads models that have been idle for long or whose memory is needed."""

import asyncio
import logging
import math
import time
from collections import Counter, deque
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import TypeVar

from forecheck import ForecheckError, machine
from forecheck.server.errors import ApiError, without_paths
from forecheck.server.state.catalog import Catalog
from forecheck.server.state.served_model import ServedModel

_Result = TypeVar("_Result")
_log = logging.getLogger("forecheck.server.models")


@dataclass
class _Resident:
    """The state of a model while it is loaded."""

    keep_alive: float  # seconds
    in_flight: int = 0
    idle_since: float = 0.0  # by `time.time`
    timer: asyncio.TimerHandle | None = None


class ModelPool:
    """The loaded models. Only the event loop uses the pool, so it has no lock. Loads and unloads share one thread."""

    def __init__(self, catalog: Catalog) -> None:
        self.catalog = catalog
        # The least recently used comes first.
        self._residents = {served: _Resident(served.keep_alive) for served in catalog.known if served.loaded}
        self._unloaded_counters = Counter[str]()  # the final counters of unloaded engines
        self._waiting: deque[tuple[ServedModel, object]] = deque()  # requests whose model is not ready, oldest first
        self._draining: ServedModel | None = None  # takes no new request, so that it can be unloaded once idle
        self._changed = asyncio.Event()
        self._thread = ThreadPoolExecutor(1)
        # Opening new models takes seconds, which must not hold up the threads that prepare requests.
        self._listing_thread, self._finding_threads = ThreadPoolExecutor(1), ThreadPoolExecutor(2)
        self._open_questions = 0  # those that these threads are answering

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Starts the clocks of the models that are loaded, and has the others described before a client asks."""
        for served in self.in_memory():
            self._restart_clock(served)
        describing = asyncio.create_task(self._describe_while_idle())
        try:
            yield
        finally:
            describing.cancel()

    def in_memory(self) -> list[ServedModel]:
        return list(self._residents)

    def expires_at(self, served: ServedModel) -> float:
        """When a loaded model will be unloaded, unless another request comes. For a busy one, the earliest time."""
        resident = self._residents[served]
        return (time.time() if resident.in_flight else resident.idle_since) + resident.keep_alive

    def totals(self) -> Counter[str]:
        """Each field of `EngineStatus`, summed over the engines. Any thread may ask."""
        statuses = (Counter(vars(engine.status)) for each in self.in_memory() if (engine := each.loaded))
        return sum(statuses, self._unloaded_counters.copy())

    async def listed(self) -> Sequence[ServedModel]:
        return await self._ask_catalog(self._listing_thread, self.catalog.listed)

    async def find(self, name: object) -> ServedModel:
        quick = self.catalog.find_quickly(name)
        return quick or await self._ask_catalog(self._finding_threads, lambda: self.catalog.find(name))

    @asynccontextmanager
    async def loaded(self, served: ServedModel, keep_alive: float | None = None) -> AsyncIterator[None]:
        """Loads the model if needed, and holds it for the block. As at Ollama, `keep_alive` lasts until the next."""
        if not self._is_ready(served):
            await self._wait_for(served)
        resident = self._residents[served]
        resident.in_flight += 1
        self._set_keep_alive(served, keep_alive)
        try:
            yield
        finally:
            resident.in_flight -= 1
            self._residents[served] = self._residents.pop(served)
            self._restart_clock(served)
            self._notify()

    async def stop(self, served: ServedModel) -> None:
        """Unloads the model now if it is idle, and otherwise once its requests have ended."""
        if served in self._residents:
            self._set_keep_alive(served, 0)
            if served not in self._residents:
                await self._in_thread(lambda: None)  # The engine is closed by then.
        elif self._is_awaited(served):
            async with self.loaded(served, keep_alive=0):
                pass

    def drop_outdated(self) -> None:
        """Unloads, as soon as they are idle, the models whose files the catalog has found deleted or replaced."""
        for served in self._residents.keys() - set(self.catalog.known):
            self._restart_clock(served)

    async def _ask_catalog(self, threads: ThreadPoolExecutor, question: Callable[[], _Result]) -> _Result:
        self._open_questions += 1
        try:
            return await asyncio.get_running_loop().run_in_executor(threads, question)
        finally:
            self._open_questions -= 1
            self.drop_outdated()
            self._notify()

    async def _describe_while_idle(self) -> None:
        """Building a tokenizer holds the GIL, and would make a request that runs beside it ten times slower."""
        while await self._ask_catalog(self._listing_thread, self.catalog.describe_next):
            while self._open_questions or self._waiting or any(each.in_flight for each in self._residents.values()):
                await self._changed.wait()

    def _set_keep_alive(self, served: ServedModel, seconds: float | None) -> None:
        if seconds is not None and served.can_unload:
            self._residents[served].keep_alive = seconds
        self._restart_clock(served)

    def _restart_clock(self, served: ServedModel) -> None:
        """Counts the model's idle time from now, unless a request uses it or waits for it."""
        resident = self._residents[served]
        if resident.timer:
            resident.timer.cancel()
        resident.idle_since = time.time()
        if resident.in_flight or self._is_awaited(served):
            return
        if not resident.keep_alive or served not in self.catalog.known:
            self._unload(served)
        elif resident.keep_alive < math.inf:
            resident.timer = asyncio.get_running_loop().call_later(resident.keep_alive, self._unload, served)

    def _unload(self, served: ServedModel) -> None:
        """Takes an idle model out of service at once. Its engine is closed before any later load begins."""
        if timer := self._residents.pop(served).timer:
            timer.cancel()
        engine = served.detach()
        self._unloaded_counters.update(passes=engine.status.passes, preemptions=engine.status.preemptions)
        self._thread.submit(engine.close)
        _log.info("Unloaded %s", served.name)

    def _is_awaited(self, served: ServedModel) -> bool:
        return any(wanted is served for wanted, _ in self._waiting)

    def _is_ready(self, served: ServedModel) -> bool:
        return served in self._residents and served is not self._draining

    async def _wait_for(self, served: ServedModel) -> None:
        """Waits until the model is loaded. The first request in line loads its model, for all that wait for it."""
        self._waiting.append(ticket := (served, object()))
        try:
            while not self._is_ready(served):
                await (self._load(served) if self._waiting[0] is ticket else self._changed.wait())
        finally:
            self._waiting.remove(ticket)
            if served in self._residents:  # The client may have left. If not, its request stops the clock first.
                asyncio.get_running_loop().call_soon(self._admit, served)
            self._notify()

    async def _load(self, served: ServedModel) -> None:
        loop = asyncio.get_running_loop()

        def load() -> None:
            served.load()
            loop.call_soon_threadsafe(self._admit, served)  # This runs even if the client has left.

        try:
            await self._make_room(served)
            await self._in_thread(load)
        except ForecheckError as cause:
            _log.warning("Cannot load %s: %s", served.name, cause)
            reason = without_paths(str(cause).replace(served.source, served.name), served.name)
            raise ApiError(
                f"Cannot load {served.name}: {reason}", "model", status=503, code="model_not_loaded"
            ) from None

    def _admit(self, served: ServedModel) -> None:
        if served.loaded:
            self._residents.setdefault(served, _Resident(served.keep_alive))
            self._restart_clock(served)
            self._notify()

    async def _make_room(self, served: ServedModel) -> None:
        def lacks_room() -> bool:
            """Runs behind any load that a disconnected client started, perhaps of this very model."""
            has_others = any(each.loaded for each in {*self.catalog.known, *self.in_memory()})
            # Alone, the engine knows best whether it fits with a shorter context.
            return has_others and not served.loaded and self._spare_memory() < served.memory_bytes()

        try:
            while await self._in_thread(lacks_room):
                if residents := self._residents:
                    self._draining = victim = min(residents, key=lambda each: residents[each].in_flight > 0)
                    if residents[victim].in_flight:
                        await self._changed.wait()
                    else:
                        self._unload(victim)
        finally:
            self._draining = None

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
