"""The kinds of item in a response's output, and the events that build each."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import ClassVar

from pydantic_core import from_json

from forecheck.files import without_lone_surrogates
from forecheck.server.output.encoding import new_id
from forecheck.server.parsing.body import Json
from forecheck.server.routes.responses.request import as_encrypted
from forecheck.server.routes.responses.tools import TOOL_SEARCH, Tool

Events = Iterator[tuple[str, Json]]  # each event's type and fields

_INPUT_PREFIX = '{"input": "'
# Matches the complete characters of a JSON string, stopping before an unfinished escape or surrogate pair.
_COMPLETE_CHARACTERS = re.compile(r'(?:[^"\\]|\\[^u]|\\u(?![dD][89abAB])....|\\u....\\u....)*')


class OutputItem(ABC):
    id_prefix: str

    def __init__(self, position: int) -> None:
        self.id, self.status, self.text = new_id(self.id_prefix), "in_progress", ""
        self._position = position

    @abstractmethod
    def fields(self) -> Json: ...

    @abstractmethod
    def add(self, text: str, logprobs: list[Json]) -> Events: ...

    def open(self) -> Events:
        yield "response.output_item.added", {"output_index": self._position, "item": self.fields()}

    def close(self, status: str) -> Events:
        self.status = status
        yield "response.output_item.done", {"output_index": self._position, "item": self.fields()}

    def _event(self, **fields: object) -> Json:
        return {"item_id": self.id, "output_index": self._position, **fields}


class CallItem(OutputItem):
    def __init__(self, position: int, tool: Tool) -> None:
        super().__init__(position)
        self._name, self._call_id = tool.name, new_id("call_")
        self._name_fields = {"name": tool.name} | ({"namespace": tool.namespace} if tool.namespace else {})

    def _head(self, kind: str) -> Json:
        return {"type": kind, "id": self.id, "status": self.status, "call_id": self._call_id}


class FunctionCall(CallItem):
    id_prefix = "fc_"

    def fields(self) -> Json:
        return self._head("function_call") | self._name_fields | {"arguments": self.text}

    def add(self, text: str, logprobs: list[Json]) -> Events:
        self.text += text
        yield "response.function_call_arguments.delta", self._event(delta=text)

    def close(self, status: str) -> Events:
        yield "response.function_call_arguments.done", self._event(name=self._name, arguments=self.text)
        yield from super().close(status)


class CustomCall(CallItem):
    """A custom tool's call. The model writes `{"input": "..."}`, and the item's text is that string, unescaped."""

    id_prefix = "ctc_"
    _arguments, _start = "", len(_INPUT_PREFIX)

    def fields(self) -> Json:
        return self._head("custom_tool_call") | self._name_fields | {"input": self.text}

    def add(self, text: str, logprobs: list[Json]) -> Events:
        self._arguments += text
        if (found := _COMPLETE_CHARACTERS.match(self._arguments, self._start)) and found[0]:
            self._start, delta = found.end(), from_json(without_lone_surrogates(f'"{found[0]}"'))
            self.text += delta
            yield "response.custom_tool_call_input.delta", self._event(delta=delta)

    def close(self, status: str) -> Events:
        yield "response.custom_tool_call_input.done", self._event(input=self.text)
        yield from super().close(status)


class SearchCall(CallItem):
    id_prefix = "tsc_"

    def fields(self) -> Json:
        arguments = from_json(self.text or "{}", allow_partial=True)
        return self._head("tool_search_call") | {"execution": "client", "arguments": arguments}

    def add(self, text: str, logprobs: list[Json]) -> Events:
        self.text += text
        yield from ()


CALL_ITEMS: dict[str, type[CallItem]] = {"function": FunctionCall, "custom": CustomCall, TOOL_SEARCH: SearchCall}


class TextItem(OutputItem):
    """An item with one content part."""

    part_type: str
    _empty_lists: ClassVar[Json] = {"content": []}

    def part(self) -> Json:
        return {"type": self.part_type, "text": self.text}

    def open(self) -> Events:
        yield "response.output_item.added", {"output_index": self._position, "item": self.fields() | self._empty_lists}
        yield "response.content_part.added", self._event(content_index=0, part=self.part())

    def add(self, text: str, logprobs: list[Json]) -> Events:
        self.text += text
        yield f"response.{self.part_type}.delta", self._event(content_index=0, delta=text, logprobs=logprobs)

    def close(self, status: str) -> Events:
        part = self.part()
        done = self._event(content_index=0, text=self.text, logprobs=part.get("logprobs", []))
        yield f"response.{self.part_type}.done", done
        yield "response.content_part.done", self._event(content_index=0, part=part)
        yield from super().close(status)


class ReasoningItem(TextItem):
    """The model's reasoning. Some clients show only a summary, so a requested summary repeats the whole text."""

    id_prefix = "rs_"
    part_type = "reasoning_text"
    _empty_lists: ClassVar[Json] = {"content": [], "summary": []}

    def __init__(self, position: int, has_summary: bool, has_encrypted: bool) -> None:
        super().__init__(position)
        self._has_summary, self._has_encrypted = has_summary, has_encrypted

    def fields(self) -> Json:
        fields = {"type": "reasoning", "id": self.id, "status": self.status, "content": [self.part()]}
        fields["summary"] = [self._summary()] if self._has_summary else []
        return fields | ({"encrypted_content": as_encrypted(self.text)} if self._has_encrypted else {})

    def open(self) -> Events:
        yield from super().open()
        yield from self._summary_event("part.added", part=self._summary())

    def add(self, text: str, logprobs: list[Json]) -> Events:
        yield from super().add(text, logprobs)
        yield from self._summary_event("text.delta", delta=text)

    def close(self, status: str) -> Events:
        yield from self._summary_event("text.done", text=self.text)
        yield from self._summary_event("part.done", part=self._summary())
        yield from super().close(status)

    def _summary(self) -> Json:
        return {"type": "summary_text", "text": self.text}

    def _summary_event(self, name: str, **fields: object) -> Events:
        if self._has_summary:
            yield f"response.reasoning_summary_{name}", self._event(summary_index=0, **fields)


class MessageItem(TextItem):
    id_prefix = "msg_"
    part_type = "output_text"

    def __init__(self, position: int) -> None:
        super().__init__(position)
        self._logprobs: list[Json] = []

    def fields(self) -> Json:
        return {"type": "message", "id": self.id, "status": self.status, "role": "assistant", "content": [self.part()]}

    def part(self) -> Json:
        return super().part() | {"annotations": [], "logprobs": list(self._logprobs)}

    def add(self, text: str, logprobs: list[Json]) -> Events:
        self._logprobs += logprobs
        return super().add(text, logprobs)
