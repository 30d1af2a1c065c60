"""The reply format that chat completions and completions share: a list of choices, and usage."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from fastapi.sse import format_sse_event

from forecheck import Chunk
from forecheck.server.output.encoding import sse_event
from forecheck.server.parsing.body import Json
from forecheck.server.parsing.fields import GenerationRequest
from forecheck.server.routes.handler import RouteHandler
from forecheck.server.state.served_model import ServedModel


class ChoicesHandler(RouteHandler):
    reply_object: str
    chunk_object: str
    sends_done = True

    def __init__(
        self, served: ServedModel, fields: GenerationRequest, prompts: list[Any], options: Json, n: int
    ) -> None:
        super().__init__(served, prompts, options, n, fields.stream)
        self._sends_usage = fields.stream_options.include_usage
        self._sends_running_usage = fields.stream_options.continuous_usage_stats
        self._generated = [0] * self.num_answers
        kind = self.chunk_object if self.streamed else self.reply_object
        self._head: Json = {"id": self.id, "object": kind, "created": self.created, "model": served.name}
        if self._sends_usage:
            self._head["usage"] = None

    @abstractmethod
    def choice(self, index: int, chunks: list[Chunk]) -> Json:
        """A whole answer as an entry of `choices`."""

    def deltas(self, index: int, chunks: list[Chunk]) -> Iterable[Json]:
        """A part of an answer, as the choices of one or more events."""
        return [self.choice(index, chunks)]

    def full_reply(self, answers: Mapping[int, list[Chunk]]) -> Json | list[Json]:
        return self.reply(answers)

    def reply(self, answers: Mapping[int, list[Chunk]]) -> Json:
        reply = self._head | {"choices": [self.choice(index, answers[index]) for index in range(self.num_answers)]}
        for index, chunks in answers.items():
            if (stats := chunks[-1].stats) and (usage := self.finish(index, stats)):
                reply |= {"usage": usage.counts(), **usage.extra_fields()}
        return reply

    def event_with(self, choice: Json) -> Json:
        return self._head | {"choices": [choice]}

    def events(self, index: int, chunks: list[Chunk]) -> list[Json]:
        return list(map(self.event_with, self.deltas(index, chunks)))

    def chunk_events(self, index: int, chunks: list[Chunk]) -> Iterator[bytes]:
        events = self.events(index, chunks)
        if self._sends_running_usage:
            counts = self._running_usage(index, chunks)
            events = [each | {"usage": counts} for each in events]
        usage = self.finish(index, stats) if (stats := chunks[-1].stats) else None
        if usage:
            events[-1] |= usage.extra_fields()
            if self._sends_usage:
                events.append({**self._head, "choices": [], "usage": usage.counts(), **usage.extra_fields()})
        yield from map(sse_event, events)
        if usage and self.sends_done:
            yield format_sse_event(data_str="[DONE]")

    def _running_usage(self, index: int, chunks: list[Chunk]) -> Json:
        """The usage so far of this answer alone, as in vLLM's `continuous_usage_stats`."""
        self._generated[index] += len(chunks)
        prompt, generated = chunks[0].prompt_tokens, self._generated[index]
        return {"prompt_tokens": prompt, "completion_tokens": generated, "total_tokens": prompt + generated}
