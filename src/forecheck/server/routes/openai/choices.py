"""The envelope that chat completions and completions share."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from fastapi.sse import format_sse_event

from forecheck import Chunk
from forecheck.server.body import Json
from forecheck.server.exchange import Exchange, event
from forecheck.server.fields import Fields
from forecheck.server.served import Served


class ChoicesExchange(Exchange):
    whole_object: str
    chunk_object: str
    sends_done = True

    def __init__(self, served: Served, fields: Fields, prompts: Sequence[Any], options: Json, choices: int) -> None:
        super().__init__(served, prompts, options, choices, fields.stream)
        self._sends_usage = fields.stream_options.include_usage
        self._counts_as_it_goes = fields.stream_options.continuous_usage_stats
        self._generated = [0] * self.size
        kind = self.chunk_object if self.streamed else self.whole_object
        self._head: Json = {"id": self.id, "object": kind, "created": self.created, "model": served.name}
        if self._sends_usage:
            self._head["usage"] = None

    @abstractmethod
    def choice(self, index: int, chunks: list[Chunk]) -> Json:
        """A whole answer."""

    @abstractmethod
    def deltas(self, index: int, chunks: list[Chunk]) -> Iterable[Json]:
        """A part of an answer, as the choices of one or more events."""

    def whole(self, answers: Mapping[int, list[Chunk]]) -> Json | list[Json]:
        return self.reply(answers)

    def reply(self, answers: Mapping[int, list[Chunk]]) -> Json:
        reply = self._head | {"choices": [self.choice(index, answers[index]) for index in range(self.size)]}
        for index, chunks in answers.items():
            if (stats := chunks[-1].stats) and (usage := self.finish(index, stats)):
                reply |= {"usage": usage.counts(), **usage.extras()}
        return reply

    def holding(self, choice: Json) -> Json:
        """An event with this one choice."""
        return self._head | {"choices": [choice]}

    def events(self, index: int, chunks: list[Chunk]) -> list[Json]:
        return list(map(self.holding, self.deltas(index, chunks)))

    def advance(self, index: int, chunks: list[Chunk]) -> Iterator[bytes]:
        events = self.events(index, chunks)
        if self._counts_as_it_goes:
            counts = self._running_counts(index, chunks)
            events = [each | {"usage": counts} for each in events]
        usage = self.finish(index, stats) if (stats := chunks[-1].stats) else None
        if usage:
            events[-1] |= usage.extras()
            if self._sends_usage:
                events.append({**self._head, "choices": [], "usage": usage.counts(), **usage.extras()})
        yield from map(event, events)
        if usage and self.sends_done:
            yield format_sse_event(data_str="[DONE]")

    def _running_counts(self, index: int, chunks: list[Chunk]) -> Json:
        """Of this answer alone, as at vLLM."""
        self._generated[index] += len(chunks)
        prompt, generated = chunks[0].prompt_tokens, self._generated[index]
        return {"prompt_tokens": prompt, "completion_tokens": generated, "total_tokens": prompt + generated}
