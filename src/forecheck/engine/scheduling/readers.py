"""The three ways to wait for a request: chunk by chunk, on an event loop, and for whole answers.

A stream opens its request when it is first read, so that one which waits to be read takes no memory.
"""

import math
from collections.abc import AsyncGenerator, Callable, Generator, Sequence
from functools import partial
from queue import SimpleQueue

from forecheck.engine.decoding.request import Request
from forecheck.engine.results import Chunk, Result
from forecheck.engine.scheduling.handles import MOST_UNREAD, RequestHandle
from forecheck.engine.scheduling.scheduler import Scheduler


def read_chunks(scheduler: Scheduler, open_request: Callable[[], Request]) -> Generator[Chunk, None, None]:
    """It asks for a pass only when its reader waits, and otherwise rides along in those of other requests."""
    news: SimpleQueue[None] = SimpleQueue()
    handle = RequestHandle(open_request(), 0, lambda: news.put(None))
    with scheduler.serving([handle]):
        while True:
            handle.asked += 1
            while not handle.is_ready():
                scheduler.wake()
                news.get()
            if not (chunk := handle.take()):
                return
            yield chunk


async def read_chunks_async(scheduler: Scheduler, open_request: Callable[[], Request]) -> AsyncGenerator[Chunk, None]:
    """It runs ahead of its reader, so that the event loop's work overlaps the passes."""
    import asyncio  # Whoever gets here has paid for this import, and the commands need not.

    event_loop, news = asyncio.get_running_loop(), asyncio.Event()
    handle = RequestHandle(open_request(), MOST_UNREAD, lambda: event_loop.call_soon_threadsafe(news.set))
    with scheduler.serving([handle]):
        while True:
            handle.asked += 1
            while not handle.is_ready():
                scheduler.wake()
                await news.wait()
                news.clear()
            if not (chunk := handle.take()):
                return
            yield chunk


def read_results(scheduler: Scheduler, requests: Sequence[Request]) -> list[Result]:
    """The first request to fail cancels the rest, whose answers nobody would get."""
    ended: SimpleQueue[Request] = SimpleQueue()
    handles = [RequestHandle(request, math.inf, partial(ended.put, request)) for request in requests]
    with scheduler.serving(handles):
        for _ in handles:
            if error := ended.get().error:
                raise error
        return [Result.from_chunks(iter(handle.take, None)) for handle in handles]
