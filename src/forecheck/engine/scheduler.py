"""Continuous batching: requests join and leave between passes, which one thread runs for them all."""

import atexit
import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from forecheck.drafting.costs import CostCurve
from forecheck.engine import loop
from forecheck.engine.forking import fork_guard
from forecheck.engine.loading import Models
from forecheck.engine.request import Request
from forecheck.engine.results import EngineStatus
from forecheck.engine.seating import Seating
from forecheck.engine.tickets import Ticket
from forecheck.engine.worker import Worker
from forecheck.errors import CacheMemoryError, ForecheckError

# While others are writing, prompts get a pass this many times smaller than usual.
_COURTESY = 4
_EXIT_SECONDS = 30

_schedulers: weakref.WeakSet["Scheduler"] = weakref.WeakSet()


class Scheduler:
    """Any thread may call the public methods. The rest, and all the backends' work, is the worker's alone."""

    def __init__(self, models: Models) -> None:
        self._models = models
        self._seating = Seating(models)
        self._worker = Worker()
        self._errands: deque[Callable[[], object]] = deque()
        self._tickets: list[Ticket] = []  # in order of arrival
        self._passes = 0
        self._tears = fork_guard.tears
        self._publish()
        _schedulers.add(self)

    @contextmanager
    def serving(self, tickets: Sequence[Ticket]) -> Iterator[None]:
        """Leaving the block cancels whatever is unfinished. That does not wait for the pass in hand."""
        for ticket in tickets:
            ticket.request.tally.queued_at = time.perf_counter()
        try:
            self._send(partial(self._tickets.extend, tickets))
            yield
        finally:
            for ticket in tickets:
                ticket.is_cancelled = True
            if not all(ticket.is_over for ticket in tickets) and self._tears == fork_guard.tears:
                self.wake()

    def check_process(self) -> None:
        if self._tears != fork_guard.tears:
            raise ForecheckError(
                "This process was forked in the middle of an engine's work, which took too long to wait for. "
                "Make a new Engine here, or start the process with 'spawn'."
            )

    def wake(self) -> None:
        self.check_process()
        self._worker.wake(self._work)

    def clear_cache(self) -> None:
        self._call(self._clear)

    def leave(self) -> None:
        """Stops all work, since a library may abort if Python exits while a thread is inside it."""
        if self._worker.thread and self._tickets:
            self._call(self._tickets.clear, _EXIT_SECONDS)

    def forked(self) -> None:
        """In a child. Requests that run ahead of their readers were for threads and event loops that it lacks."""
        self._errands.append(partial(_cancel_those_that_lead, self._tickets))

    def _send(self, errand: Callable[[], object]) -> None:
        if threading.current_thread() is self._worker.thread:
            raise ForecheckError("A drafter cannot call the engine that it drafts for, which is waiting for it.")
        self._errands.append(errand)
        self.wake()

    def _call(self, errand: Callable[[], object], timeout: float | None = None) -> None:
        done = threading.Event()
        self._send(errand)
        self._send(done.set)
        done.wait(timeout)

    def _work(self) -> None:
        while True:
            try:
                with fork_guard.busy():
                    while self._errands:
                        self._errands.popleft()()
                    self._sweep()
                    if not any(ticket.wants_pass for ticket in self._tickets):
                        return
                    self._turn()
            except BaseException as error:  # Whatever it is, readers must not wait for ever.
                for ticket in self._tickets:
                    ticket.request.error = error

    def _sweep(self) -> None:
        """Ends the requests that are over, and hands the others' chunks to their readers."""
        for ticket in list(self._tickets):
            if ticket.is_cancelled or ticket.request.error or ticket.request.answer.finish_reason:
                self._end(ticket)
            elif ticket.request.chunks:
                ticket.hand_over(is_over=False)

    def _end(self, ticket: Ticket) -> None:
        self._tickets.remove(ticket)
        try:
            self._seating.unseat(ticket.request)
            self._publish()
        except BaseException as error:
            ticket.request.error = error
        ticket.hand_over(is_over=True)

    def _turn(self) -> None:
        seating, target = self._seating, self._models.target
        for request in seating.choose(ticket.request for ticket in self._tickets if ticket.may_run()):
            self._seat(request)
        seating.make_room()
        self._publish()
        requests, rows = [request for request in seating.running if not request.error], target.prefill_rows
        if not all(request.is_prefilling for request in requests):
            rows = max(1, rows // _COURTESY)
        # Short prompts need not wait for a long one, nor can they starve it.
        if self._passes % 2:
            requests.sort(key=lambda request: request.unread)
        self._passes += 1
        for group in [requests] if self._models.shares_passes else [[request] for request in requests]:
            self._step(group, rows)
        self._publish()

    def _step(self, requests: list[Request], prefill_rows: int, is_retry: bool = False) -> None:
        """If a shared pass fails, each request tries alone, so that only the one at fault fails.

        If memory runs out within the budget, the idle texts go, and the pass gets another try.
        """
        try:
            loop.step(self._models.target, requests, prefill_rows)
        except BaseException as error:
            lacks_memory = isinstance(error, CacheMemoryError)
            if is_retry or (len(requests) == 1 and not lacks_memory):
                requests[0].error = error
                return
            for caches in self._models.caches if lacks_memory else ():
                caches.clear()
            for request in requests:
                self._seating.unseat(request)
                if self._seat(request):
                    self._step([request], prefill_rows, is_retry=True)

    def _seat(self, request: Request) -> bool:
        try:
            self._seating.seat(request)
        except BaseException as error:
            request.error = error
        return request in self._seating.running and not request.error

    def _clear(self) -> None:
        self._sweep()
        for caches in self._models.caches:
            caches.clear()
            # A request that is under way relies on the timings so far.
            if not self._tickets:
                caches.costs = CostCurve()
        self._publish()

    def _publish(self) -> None:
        seating = self._seating
        self.status = EngineStatus(
            running=len(seating.running),
            waiting=len(self._tickets) - len(seating.running),
            passes=self._passes,
            preemptions=seating.preemptions,
            cache_bytes=seating.cache_bytes(),
            cache_budget_bytes=self._models.cache_budget,
            cached_texts=len(self._models.target.idle),
        )


def _cancel_those_that_lead(tickets: list[Ticket]) -> None:
    for ticket in tickets:
        if ticket.lead:
            ticket.request.error = ForecheckError("This request belongs to the process that this one was forked from.")


def _all_forked() -> None:
    for scheduler in list(_schedulers):
        scheduler.forked()


os.register_at_fork(after_in_child=_all_forked)


@atexit.register
def _leave_all() -> None:
    for scheduler in list(_schedulers):
        scheduler.leave()
