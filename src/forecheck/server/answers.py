"""Runs the answers of one request side by side, and gathers their tokens."""

import asyncio
import contextlib
import time
from collections import defaultdict
from collections.abc import Sequence
from typing import Self

from forecheck import Chunk
from forecheck.server.exchange import Stream
from forecheck.server.logprobs import packed
from forecheck.server.metrics import Metrics
from forecheck.server.request_log import Figures

# Half of what the engine runs, so that one request cannot keep every other waiting. The rest of a batch join later.
AT_ONCE = 16


class Answers:
    """Leaving the `async with` block stops whatever still runs."""

    def __init__(self, streams: Sequence[Stream], metrics: Metrics, arrival: float, figures: Figures) -> None:
        self._streams, self._metrics, self._arrival, self._figures = streams, metrics, arrival, figures
        self._unstarted = iter(enumerate(streams))
        self._unfinished = len(streams)
        self._ready: defaultdict[int, list[Chunk]] = defaultdict(list)
        self._error: Exception | None = None
        self._has_news = asyncio.Event()

    async def __aenter__(self) -> Self:
        self._readers = [asyncio.create_task(self._read()) for _ in self._streams[:AT_ONCE]]
        return self

    async def __aexit__(self, *exception: object) -> None:
        for reader in self._readers:
            reader.cancel()
        self._ready.clear()  # A cancelled reader's traceback would keep the chunks until the next garbage collection.
        self._figures.unfinished = self._unfinished
        self._metrics.answers_dropped(self._unfinished, "error" if self._error else "cancelled")
        await asyncio.gather(*self._readers, return_exceptions=True)

    @property
    def are_over(self) -> bool:
        return not self._unfinished and not self._ready

    async def take(self, timeout: float) -> dict[int, list[Chunk]]:
        """All that has been written since the last call, by answer. It is empty if nothing came in time."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                await self._has_news.wait()
        if self._error and not self._ready:
            raise self._error
        if not self._error:
            self._has_news.clear()
        ready, self._ready = self._ready, defaultdict(list)
        return ready

    async def take_all(self) -> dict[int, list[Chunk]]:
        if self._readers:
            await asyncio.wait(self._readers, return_when=asyncio.FIRST_EXCEPTION)
        if self._error:
            raise self._error
        return self._ready

    async def _read(self) -> None:
        try:
            for index, stream in self._unstarted:
                async with contextlib.aclosing(stream):
                    await self._follow(index, stream)
        except Exception as error:
            self._error = error
            self._has_news.set()
            raise

    async def _follow(self, index: int, stream: Stream) -> None:
        is_first = True
        async for written in stream:
            chunk = packed(written)
            if is_first:
                is_first = False
                self._metrics.first_token_seconds.observe(waited := time.perf_counter() - self._arrival)
                self._figures.first_token_seconds = self._figures.first_token_seconds or waited
            if chunk.stats and chunk.finish_reason:
                self._unfinished -= 1
                self._figures.finished[index] = chunk
                self._metrics.answer_finished(chunk.stats, chunk.finish_reason)
            self._ready[index].append(chunk)
            self._has_news.set()
