"""What a route must say for the server to carry out one of its requests."""

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Callable, Iterable, Mapping, Sequence
from typing import Any, Literal

from fastapi.sse import format_sse_event
from pydantic_core import to_json

from forecheck import Chunk, ContextLengthError, Stats
from forecheck.server import limits
from forecheck.server.body import Json
from forecheck.server.errors import ApiError
from forecheck.server.logprobs import within_logprob_limit
from forecheck.server.served import Served
from forecheck.server.usage import Usage

Stream = AsyncGenerator[Chunk, None]
# What a request wants of its model.
Need = Literal["engine", "description", "unloading"]

# Not ": ping", which disturbs Continue's parser.
_KEEP_ALIVE = format_sse_event(comment="keep-alive")


def check_message_count(served: Served, messages: object) -> None:
    """The engine would refuse so many too, but checking their fields takes seconds."""
    if isinstance(messages, list) and len(messages) >= (context := served.context):
        raise ContextLengthError("There are too many messages.", len(messages), context, is_lower_bound=True)


class Exchange(ABC):
    """One request and its reply. It has `choices` answers to each prompt, numbered prompt by prompt.

    It is made in a worker thread, and raises there if the request is bad.
    """

    id_prefix: str
    stream_type = b"text/event-stream; charset=utf-8"

    def __init__(self, served: Served, prompts: Sequence[Any], options: Json, choices: int, streamed: bool) -> None:
        self.served, self.streamed = served, streamed
        self.size = len(prompts) * choices
        self.id, self.created = new_id(self.id_prefix), int(time.time())
        self._prompts, self.choices = prompts, choices
        self._options = within_logprob_limit(options, served.sampling_defaults, self.size, served.context)
        self._stats: dict[int, Stats] = {}
        limit = served.context * limits.PREDICTION_BYTES_PER_TOKEN
        if (size := len((options.get("prediction") or "").encode())) > limit:
            raise ApiError(f"The prediction has {size} bytes, and the limit is {limit}.", "prediction")

    def open_streams(self, cache_salt: str) -> list[Stream]:
        """Blocks while the engine checks and tokenises."""
        if not self._prompts:
            return []
        options = self.served.completed(self._prompts[0], self._options | {"cache_salt": cache_salt})
        return self.served.engine.astream_batch(self._prompts, self.choices, **options)

    def finish(self, index: int, stats: Stats) -> Usage | None:
        """Notes that an answer has ended. The last to do so gets the totals."""
        self._stats[index] = stats
        if len(self._stats) < self.size:
            return None
        return Usage([self._stats[i] for i in range(self.size)], self.choices)

    @property
    def is_heavy(self) -> bool:
        """Whether an event may take so long to write that it must not hold up the event loop."""
        return self._options.get("logprobs") is not None

    @abstractmethod
    def whole(self, answers: Mapping[int, list[Chunk]]) -> Json | list[Json]:
        """The reply, if it is not streamed."""

    def begin(self) -> Iterable[bytes]:
        return ()

    @abstractmethod
    def advance(self, index: int, chunks: list[Chunk]) -> Iterable[bytes]:
        """The events for some more tokens of one answer. After the last of all, those that end the stream too."""

    def keep_alive(self) -> bytes:
        """For a second in which there is nothing to send."""
        return _KEEP_ALIVE

    def fail(self, error: ApiError) -> Iterable[bytes]:
        return [event(error.body())]


class Report(Exchange):
    """A request that generates nothing, and is under the same limits as the others."""

    id_prefix = ""

    def __init__(self, report: Callable[[Served, Json], Json], served: Served, body: Json) -> None:
        super().__init__(served, [], {}, 1, streamed=False)
        self._reply = report(served, body)

    def whole(self, answers: Mapping[int, list[Chunk]]) -> Json:
        return self._reply

    def advance(self, index: int, chunks: list[Chunk]) -> Iterable[bytes]:
        return ()


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


def encode(value: object) -> bytes:
    return to_json(value, inf_nan_mode="null")


def event(fields: Json, name: str | None = None) -> bytes:
    return format_sse_event(data_str=_one_line(fields), event=name)


def json_line(fields: Json) -> bytes:
    return _one_line(fields).encode() + b"\n"


def _one_line(fields: Json) -> str:
    data = encode(fields).decode()
    # JSON allows these raw, but clients that use `str.splitlines` would end the line there.
    for separator in "\x85\u2028\u2029":
        data = data.replace(separator, f"\\u{ord(separator):04x}")
    return data
