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
from forecheck.server.served import Served

_Result = TypeVar("_Result")
_log = logging.getLogger("forecheck.server.models")


class Models:
    """It belongs to the event loop, so it needs no lock. Loading and unloading take turns on one thread."""

    def __init__(self, models: Sequence[Served]) -> None:
        self.all = list(models)
        self._past = Counter[str]()  # the counts of engines that have been unloaded
        self._by_use = self.all[::-1]  # the least recently used first
        self._in_flight = Counter[Served]()
        self._waiting: deque[object] = deque()  # the requests whose model is not ready, in order of arrival
        self._leaving: Served | None = None  # which takes no new request, so that it will come to rest
        self._changed = asyncio.Event()
        self._thread = ThreadPoolExecutor(1)

    @property
    def are_several(self) -> bool:
        return len(self.all) > 1

    def totals(self) -> Counter[str]:
        """The sums of the engines' `EngineStatus`."""
        return sum((Counter(vars(engine.status)) for each in self.all if (engine := each.loaded)), self._past.copy())

    def named(self, name: object) -> Served:
        """A name only chooses among the models that the server was given. With none, the first is meant."""
        if not self.are_several or name in (None, ""):
            return self.all[0]
        for served in self.all:
            if served.is_called(name):
                return served
        raise self.unknown(name)

    def unknown(self, name: object) -> ApiError:
        message = f"There is no model {name!r:.100}. This server has {', '.join(repr(s.name) for s in self.all)}."
        return ApiError(message, "model", status=404, code="model_not_found")

    @asynccontextmanager
    async def loaded(self, served: Served) -> AsyncIterator[None]:
        """The model stays loaded for as long as the block lasts."""
        if not self._is_ready(served):
            await self._wait_for(served)
        self._in_flight[served] += 1
        try:
            yield
        finally:
            self._in_flight[served] -= 1
            self._by_use.append(self._by_use.pop(self._by_use.index(served)))
            self._notify()

    async def unload_if_idle(self, served: Served) -> None:
        if self.are_several and served.loaded and not self._in_flight[served]:
            engine = served.detach()
            self._past.update(passes=engine.status.passes, preemptions=engine.status.preemptions)
            await self._in_thread(engine.close)
            _log.info("Unloaded %s", served.name)

    def _is_ready(self, served: Served) -> bool:
        return bool(served.loaded) and served is not self._leaving

    async def _wait_for(self, served: Served) -> None:
        """The first in line does the loading. All who wait for that model then go on together."""
        self._waiting.append(ticket := object())
        try:
            while not self._is_ready(served):
                await (self._load(served) if self._waiting[0] is ticket else self._changed.wait())
        finally:
            self._waiting.remove(ticket)
            self._notify()

    async def _make_room(self, served: Served) -> None:
        try:
            # The check waits for any load that a client has left behind, which may be of this very model.
            while await self._in_thread(self._room) < served.memory_bytes and not served.loaded:
                if not (others := [each for each in self._by_use if each.loaded]):
                    return  # The engine knows best whether it fits with a shorter context.
                self._leaving = leaving = min(others, key=lambda each: self._in_flight[each] > 0)
                await (self._changed.wait() if self._in_flight[leaving] else self.unload_if_idle(leaving))
        finally:
            self._leaving = None

    async def _load(self, served: Served) -> None:
        await self._make_room(served)
        try:
            await self._in_thread(served.load)
        except ForecheckError as cause:
            _log.warning("Cannot load %s: %s", served.name, cause)
            message = f"Cannot load {served.name}: {_without_paths(str(cause), served)}"
            raise ApiError(message, "model", status=503, code="model_not_loaded") from None

    def _room(self) -> int:
        """The free memory, less what the loaded models' caches may still take."""
        totals = self.totals()
        return machine.available_memory() - max(0, totals["cache_budget_bytes"] - totals["cache_bytes"])

    async def _in_thread(self, work: Callable[[], _Result]) -> _Result:
        """It goes on if the client leaves."""
        return await asyncio.shield(asyncio.get_running_loop().run_in_executor(self._thread, work))

    def _notify(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()


def _without_paths(message: str, served: Served) -> str:
    """A failure to load, as a client may read it. The log has it whole."""
    message = message.replace(served.source, served.name)
    return "the server's log says why." if os.sep in message.replace(served.name, "") else message
