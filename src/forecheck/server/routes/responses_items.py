"""The three kinds of item in a response's output, and the events that build each."""

from abc import ABC, abstractmethod
from collections.abc import Iterator

from forecheck.server.body import Json
from forecheck.server.exchange import new_id

Events = Iterator[tuple[str, Json]]  # each a type and its fields


class Item(ABC):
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

    def _about(self, **fields: object) -> Json:
        return {"item_id": self.id, "output_index": self._position, **fields}


class Call(Item):
    id_prefix = "fc_"

    def __init__(self, position: int, name: str) -> None:
        super().__init__(position)
        self._name, self._call_id = name, new_id("call_")

    def fields(self) -> Json:
        call = {"call_id": self._call_id, "name": self._name, "arguments": self.text}
        return {"type": "function_call", "id": self.id, "status": self.status, **call}

    def add(self, text: str, logprobs: list[Json]) -> Events:
        self.text += text
        yield "response.function_call_arguments.delta", self._about(delta=text)

    def close(self, status: str) -> Events:
        yield "response.function_call_arguments.done", self._about(name=self._name, arguments=self.text)
        yield from super().close(status)


class Prose(Item):
    """An item with one content part."""

    part_type: str

    def part(self) -> Json:
        return {"type": self.part_type, "text": self.text}

    def open(self) -> Events:
        yield "response.output_item.added", {"output_index": self._position, "item": self.fields() | {"content": []}}
        yield "response.content_part.added", self._about(content_index=0, part=self.part())

    def add(self, text: str, logprobs: list[Json]) -> Events:
        self.text += text
        yield f"response.{self.part_type}.delta", self._about(content_index=0, delta=text, logprobs=logprobs)

    def close(self, status: str) -> Events:
        part = self.part()
        done = self._about(content_index=0, text=self.text, logprobs=part.get("logprobs", []))
        yield f"response.{self.part_type}.done", done
        yield "response.content_part.done", self._about(content_index=0, part=part)
        yield from super().close(status)


class Thought(Prose):
    id_prefix = "rs_"
    part_type = "reasoning_text"

    def fields(self) -> Json:
        return {"type": "reasoning", "id": self.id, "status": self.status, "summary": [], "content": [self.part()]}


class Message(Prose):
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
