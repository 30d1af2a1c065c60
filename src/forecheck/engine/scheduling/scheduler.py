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

from forecheck.engine.decoding import loop
from forecheck.engine.decoding.request import Request
from forecheck.engine.forking import fork_guard
from forecheck.engine.loading.models import Models
from forecheck.engine.results import EngineStatus
from forecheck.engine.scheduling.admission import Admission
from forecheck.engine.scheduling.handles import RequestHandle
from forecheck.engine.scheduling.worker import Worker
from forecheck.errors import CacheMemoryError, ForecheckError

# While others are decoding, the token budget for prefill is this many times smaller.
_BUDGET_DIVISOR = 4
_EXIT_SECONDS = 30

_schedulers: weakref.WeakSet["Scheduler"] = weakref.WeakSet()


class Scheduler:
    """Any thread may call the public methods. The rest, and all the backends' work, is the worker's alone."""

    def __init__(self, models: Models) -> None:
        self._models = models
        self._admission = Admission(models)
        self._worker = Worker()
        self._tasks: deque[Callable[[], object]] = deque()
        self._handles: list[RequestHandle] = []  # in order of arrival
        self._passes = 0
        self._is_closed = False
        self._unsafe_forks = fork_guard.unsafe_forks
        self._publish()
        _schedulers.add(self)

    @contextmanager
    def serving(self, handles: Sequence[RequestHandle]) -> Iterator[None]:
        """Leaving the block cancels whatever is unfinished. That does not wait for the pass in hand."""
        for handle in handles:
            handle.request.metrics.queued_at = time.perf_counter()
        try:
            self._send(partial(self._handles.extend, handles))
            yield
        finally:
            for handle in handles:
                handle.is_cancelled = True
            if not all(handle.is_over for handle in handles) and self._unsafe_forks == fork_guard.unsafe_forks:
                self.wake()

    def check_process(self) -> None:
        if self._unsafe_forks != fork_guard.unsafe_forks:
            raise ForecheckError(
                "This process was forked in the middle of an engine's work, which took too long to wait for. "
                "Make a new Engine here, or start the process with 'spawn'."
            )

    def wake(self) -> None:
        self.check_process()
        self._worker.wake(self._work)

    def clear_cache(self) -> None:
        self._call(self._clear)

    def close(self) -> None:
        """Ends every request, and returns once the models are freed."""
        self._call(self._close)

    def leave(self) -> None:
        """Stops all work, since a library may abort if Python exits while a thread is inside it."""
        if self._worker.thread and self._handles:
            self._call(self._handles.clear, _EXIT_SECONDS)

    def forked(self) -> None:
        """In a child. Requests that run ahead of their readers were for threads and event loops that it lacks."""
        self._tasks.append(partial(_cancel_those_that_lead, self._handles))

    def _send(self, task: Callable[[], object]) -> None:
        if threading.current_thread() is self._worker.thread:
            raise ForecheckError("A drafter cannot call the engine that it drafts for, which is waiting for it.")
        self._tasks.append(task)
        self.wake()

    def _call(self, task: Callable[[], object], timeout: float | None = None) -> None:
        done = threading.Event()
        self._send(task)
        self._send(done.set)
        done.wait(timeout)

    def _work(self) -> None:
        while True:
            try:
                with fork_guard.busy():
                    while self._tasks:
                        self._tasks.popleft()()
                    if self._is_closed:
                        return self._turn_away()
                    self._sweep()
                    if not any(handle.wants_pass for handle in self._handles):
                        return None
                    self._turn()
            except BaseException as error:  # Whatever it is, readers must not wait for ever.
                for handle in self._handles:
                    handle.request.error = error

    def _sweep(self) -> None:
        """Ends the requests that are over, and hands the others' chunks to their readers."""
        for handle in list(self._handles):
            if handle.is_cancelled or handle.request.error or handle.request.answer.finish_reason:
                self._end(handle)
            elif handle.request.chunks:
                handle.hand_over(is_over=False)

    def _end(self, handle: RequestHandle) -> None:
        self._handles.remove(handle)
        try:
            self._admission.release(handle.request)
            handle.request.planner.finish(handle.request.output_tokens())
            self._publish()
        except BaseException as error:
            handle.request.error = error
        handle.hand_over(is_over=True)

    def _turn(self) -> None:
        admission, spec = self._admission, self._models.target.kv_cache.spec
        candidates = [handle.request for handle in self._handles if handle.may_run()]
        is_settled = len(candidates) == 1 and candidates == admission.running  # The oldest always runs.
        for request in () if is_settled else admission.choose(candidates):
            self._admit(request)
        admission.make_room()
        if not is_settled:
            self._publish()
        requests, rows = [request for request in admission.running if not request.error], spec.prefill_rows
        if not all(request.is_prefilling for request in requests):
            rows = max(1, rows // _BUDGET_DIVISOR)
        # Short prompts need not wait for a long one, nor can they starve it.
        if self._passes % 2:
            requests.sort(key=lambda request: request.num_uncomputed_tokens)
        self._passes += 1
        for group in [requests] if self._models.supports_batching else [[request] for request in requests]:
            self._step(group, rows)
        for kv_cache in self._models.kv_caches:
            kv_cache.collect_snapshots()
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
            for kv_cache in self._models.kv_caches if lacks_memory else ():
                kv_cache.clear()
            for request in requests:
                self._admission.release(request, will_resume=True)
                if self._admit(request):
                    self._step([request], prefill_rows, is_retry=True)

    def _admit(self, request: Request) -> bool:
        try:
            self._admission.admit(request)
        except BaseException as error:
            request.error = error
        return request in self._admission.running and not request.error

    def _clear(self) -> None:
        if self._is_closed:
            return
        self._sweep()
        if self._models.answers:
            self._models.answers.clear()
        for kv_cache in self._models.kv_caches:
            kv_cache.clear()
            if kv_cache.disk:
                kv_cache.disk.clear()
        self._models.client_stats.clear()
        self._publish()

    def _close(self) -> None:
        if self._is_closed:
            return
        for handle in self._handles:
            handle.request.error = closed_error()
        self._sweep()
        self._is_closed = True
        for kv_cache in self._models.kv_caches:
            kv_cache.clear()
            if kv_cache.disk:
                kv_cache.disk.flush()  # What waits to be written holds pages of the cache.
        self._publish()
        for backend in {kv_cache.backend for kv_cache in self._models.kv_caches}:
            backend.close()
        del self._models, self._admission

    def _turn_away(self) -> None:
        """Streams that were made before the engine closed, and first read after."""
        while self._handles:
            handle = self._handles.pop()
            handle.request.error = closed_error()
            handle.hand_over(is_over=True)

    def _publish(self) -> None:
        admission = self._admission
        self.status = EngineStatus(
            running=len(admission.running),
            waiting=len(self._handles) - len(admission.running),
            passes=self._passes,
            preemptions=admission.preemptions,
            cache_bytes=admission.cache_bytes(),
            cache_budget_bytes=self._models.cache_budget,
            cached_texts=len(self._models.target.kv_cache.idle),
        )


def closed_error() -> ForecheckError:
    return ForecheckError("This engine is closed. Make a new one.")


def _cancel_those_that_lead(handles: list[RequestHandle]) -> None:
    for handle in handles:
        if handle.lead:
            handle.request.error = ForecheckError("This request belongs to the process that this one was forked from.")


def _all_forked() -> None:
    for scheduler in list(_schedulers):
        scheduler.forked()


os.register_at_fork(after_in_child=_all_forked)


@atexit.register
def _leave_all() -> None:
    for scheduler in list(_schedulers):
        scheduler.leave()
