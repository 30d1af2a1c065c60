"""Carries out one request, from its body to its last byte, for as long as its client is there."""

import asyncio
import contextlib
import time
import traceback
from collections.abc import Callable, Collection, Iterator, Mapping
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import partial

from starlette.requests import ClientDisconnect, Request
from starlette.types import Message, Receive, Scope, Send

from forecheck import Chunk, machine
from forecheck.server import limits
from forecheck.server.answers import Answers
from forecheck.server.blocks import BLOCK_BYTES, json_pieces, next_block
from forecheck.server.body import Json, parse_body, read_body
from forecheck.server.clients import Client
from forecheck.server.crowded import refuse_crowded
from forecheck.server.errors import explain
from forecheck.server.exchange import Exchange, Need, Stream
from forecheck.server.metrics import Metrics
from forecheck.server.models import Models
from forecheck.server.queue import Queue
from forecheck.server.request_log import Figures, figures_of
from forecheck.server.served import Served

# A body of this size takes up to a tenth of a second to prepare.
LARGE_BODY_BYTES = 1 << 16
KEEP_ALIVE_SECONDS = 1.0
_STREAM_HEADERS = [(b"cache-control", b"no-cache"), (b"x-accel-buffering", b"no")]


@dataclass(frozen=True)
class Generating:
    """The ASGI application of a route that has a body."""

    client: Client
    exchange_type: Callable[[Served, Json], Exchange]
    only_counts: bool  # whether the route takes a prompt that does not fit the context
    need: Callable[[Json], Need]
    models: Models
    queue: Queue
    metrics: Metrics
    # It has one thread, so that large requests take neither all the cores and memory nor the threads of small ones.
    large_bodies: Executor

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        arrival, sent_bytes = time.perf_counter(), 0

        async def send_in_time(message: Message) -> None:
            nonlocal sent_bytes
            sent_bytes += len(message.get("body", b""))
            try:
                async with asyncio.timeout(limits.STALL_SECONDS):
                    await send(message)
            except (TimeoutError, OSError):
                raise ClientDisconnect from None

        with contextlib.suppress(ClientDisconnect):
            body = await read_body(Request(scope, receive))
            work = asyncio.create_task(self._answer(body, send_in_time, arrival, figures_of(scope)))
            # Nothing is sent while a request waits or is prefilled, so only this shows that the client has left.
            departure = asyncio.create_task(_departure(receive))
            try:
                await asyncio.wait([work, departure], return_when=asyncio.FIRST_COMPLETED)
            finally:
                departure.cancel()
                work.cancel()
                await asyncio.wait([work])
                # A client that left may have had a long answer waiting for it.
                if len(body) + sent_bytes > BLOCK_BYTES or work.cancelled():
                    asyncio.get_running_loop().run_in_executor(None, machine.trim_heap)
            if not work.cancelled():
                work.result()

    async def _answer(self, body: bytes, send: Send, arrival: float, figures: Figures) -> None:
        fields: list[str] = []
        executor = self.large_bodies if len(body) > LARGE_BODY_BYTES else None
        in_thread = partial(asyncio.get_running_loop().run_in_executor, executor)
        try:
            async with contextlib.AsyncExitStack() as stack:
                with self.queue.places(1):
                    served, need = self.models.all[0], "description"
                    if self.models.are_several:
                        served, need = await in_thread(partial(self._choose, body))
                    figures.model = served.name
                    if need == "engine":
                        await stack.enter_async_context(self.models.loaded(served))
                    exchange, streams = await in_thread(partial(self._prepare, served, body, fields))
                if need == "unloading":
                    await self.models.unload_if_idle(served)
                figures.choices = exchange.choices
                stack.enter_context(self.queue.places(exchange.size))
                answers = await stack.enter_async_context(Answers(streams, self.metrics, arrival, figures))
                if exchange.streamed:
                    reply = [_body(await _stream(exchange, answers, send, fields))]
                else:
                    reply = await _whole(exchange, answers, send)
        except ClientDisconnect:
            raise
        except Exception as error:
            # Its frames hold the parsed body in a cycle, which would stay until the next garbage collection.
            traceback.clear_frames(error.__traceback__)
            raise explain(error, fields) from None
        # The client may send its next request as soon as it has these bytes, so the places are given up first.
        for message in reply:
            await send(message)

    def _choose(self, body: bytes) -> tuple[Served, Need]:
        """The body is parsed again later, since it takes far less memory as bytes while its model loads."""
        parsed = parse_body(body)
        return self.models.named(parsed.get("model") or parsed.get("name")), self.need(parsed)

    def _prepare(self, served: Served, body: bytes, fields: list[str]) -> tuple[Exchange, list[Stream]]:
        """Notes the body's `fields` as soon as they are known, for an error to name one."""
        parsed = parse_body(body)
        fields += parsed
        refuse_crowded(served, parsed, self.only_counts)
        exchange = self.exchange_type(served, parsed)
        return exchange, exchange.open_streams(self.client.cache_salt(parsed.get("cache_salt")))


async def _departure(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


def _body(data: bytes, has_more: bool = False) -> Message:
    return {"type": "http.response.body", "body": data, "more_body": has_more}


async def _whole(exchange: Exchange, answers: Answers, send: Send) -> list[Message]:
    """Sends a large reply block by block, and returns the last messages unsent. A small one has a content length."""
    chunks = await answers.take_all()
    pieces = _whole_pieces(exchange, chunks)
    headers = [(b"content-type", b"application/json")]
    start = {"type": "http.response.start", "status": 200, "headers": headers}
    if len(block := await asyncio.to_thread(next_block, pieces)) < BLOCK_BYTES:
        headers.append((b"content-length", b"%d" % len(block)))
        return [start, _body(block)]
    await send(start)
    return [_body(await _send_full_blocks(block, pieces, send))]


def _whole_pieces(exchange: Exchange, chunks: Mapping[int, list[Chunk]]) -> Iterator[bytes]:
    """As a generator, it builds the reply in the thread that takes the first piece."""
    yield from json_pieces(exchange.whole(chunks))


async def _send_full_blocks(block: bytes, pieces: Iterator[bytes], send: Send) -> bytes:
    """Sends `block` and those that follow it, and returns the last, which is not full, unsent."""
    while len(block) >= BLOCK_BYTES:
        await send(_body(block, has_more=True))
        block = await asyncio.to_thread(next_block, pieces)
    return block


async def _stream(exchange: Exchange, answers: Answers, send: Send, fields: Collection[str]) -> bytes:
    """Sends whatever is ready as one write, and returns the last of them unsent."""
    headers = [(b"content-type", exchange.stream_type), *_STREAM_HEADERS]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    events, sent_at = b"".join(exchange.begin()), time.perf_counter()
    while not answers.are_over:
        # Tokens may come that release nothing, as inside a call that is sent whole.
        if events or time.perf_counter() - sent_at >= 0.9 * KEEP_ALIVE_SECONDS:
            await send(_body(events or exchange.keep_alive(), has_more=True))
            sent_at = time.perf_counter()
        try:
            pieces = _events(exchange, await answers.take(KEEP_ALIVE_SECONDS))
            block = await asyncio.to_thread(next_block, pieces) if exchange.is_heavy else next_block(pieces)
            events = await _send_full_blocks(block, pieces, send)
        except ClientDisconnect:
            raise
        except Exception as error:
            return b"".join(exchange.fail(explain(error, fields)))
    return events


def _events(exchange: Exchange, ready: Mapping[int, list[Chunk]]) -> Iterator[bytes]:
    return (event for index, chunks in ready.items() for event in exchange.advance(index, chunks))
