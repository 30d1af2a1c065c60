"""Reads a request to `/v1/responses` as chat messages and options."""

import base64
import contextlib
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from forecheck.server import limits
from forecheck.server.body import Json
from forecheck.server.chat_fields import ChatFields
from forecheck.server.errors import ApiError
from forecheck.server.fields import Content, Format, Limit, Many, Said, Shape, text_of, without_media
from forecheck.server.routes.responses.built_in import as_function_items
from forecheck.server.routes.responses.tools import INPUT, SEARCH, Tools, function_name
from forecheck.server.store import Store
from forecheck.server.turns import Turns

_REQUIRED = {
    "message": ("role", "content"),
    "reasoning": (),
    "function_call": ("call_id", "name", "arguments"),
    "custom_tool_call": ("call_id", "name", "input"),
    "tool_search_call": ("arguments",),
    "function_call_output": ("call_id", "output"),
    "custom_tool_call_output": ("call_id", "output"),
    "tool_search_output": (),
    "additional_tools": (),
}
# A client that stores nothing sends a thought back only in `encrypted_content`. Ours is no secret from it.
_THOUGHT_MARK = "forecheck:"
_FORGOTTEN = "It was not stored, or has been forgotten. Send the whole conversation as input."


def as_encrypted(thought: str) -> str:
    return _THOUGHT_MARK + base64.b64encode(thought.encode()).decode()


class Item(Said):
    type: str = "message"
    role: Literal["system", "developer", "user", "assistant"] | None = None
    summary: Content | None = None
    encrypted_content: str | None = None
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: str | Json | None = None
    input: str | None = None
    output: Annotated[Content, BeforeValidator(without_media)] | None = None
    tools: Many[Json] = []

    @model_validator(mode="after")
    def _is_complete(self) -> Self:
        if self.type not in _REQUIRED:
            raise ValueError(f"its type must be one of {', '.join(_REQUIRED)}, not {self.type!r:.80}")
        if missing := [name for name in _REQUIRED[self.type] if getattr(self, name) is None]:
            raise ValueError(f"a {self.type} needs {' and '.join(missing)}")
        return self

    def thought(self) -> str:
        text = text_of(self.content)
        if not text and (self.encrypted_content or "").startswith(_THOUGHT_MARK):
            with contextlib.suppress(ValueError):
                text = base64.b64decode((self.encrypted_content or "").removeprefix(_THOUGHT_MARK)).decode()
        return text or text_of(self.summary)


class Text(Shape):
    format: Format | None = None
    verbosity: str = "medium"  # A hint, which a local model has no way to take.


class Request(ChatFields):
    input: Annotated[Many[Item], Field(min_length=1)]
    instructions: str | None = None
    max_output_tokens: Limit = None
    text: Text = Text()
    include: Many[str] = Field(default_factory=list)
    metadata: Json = Field(default_factory=dict)
    store: bool = True
    previous_response_id: Any = None
    context_management: Any = None  # Compaction only saves tokens.

    def token_limit(self) -> int | None:
        return self.max_output_tokens or super().token_limit()

    def all_tools(self) -> Tools:
        return Tools(self.tools, (tool for item in self.input for tool in item.tools))

    def options_with(self, tools: Tools) -> Json:
        return {
            **self.options(),
            **self.tool_options(*tools.options(self.tool_choice)),
            **self.schema_options(self.text.format),
            "logprobs": self.top_count("message.output_text.logprobs" in self.include),
        }

    def messages(self) -> list[Json]:
        turns = Turns()
        if self.instructions:
            turns.say("system", self.instructions)
        for item in self.input:
            call_id, name = item.call_id or "", str(function_name(item.name or SEARCH, item.namespace))
            if item.type == "message":
                turns.say(item.role or "", text_of(item.content), item.thoughts)
            elif item.type == "reasoning":
                turns.think(item.thought())
            elif item.type.endswith("_call"):
                turns.call(call_id, name, {INPUT: item.input} if item.arguments is None else item.arguments)
            elif item.type == "tool_search_output":
                turns.result(call_id, f"Now available: {', '.join(Tools([], item.tools).by_name) or 'nothing new'}.")
            elif item.type != "additional_tools":
                turns.result(call_id, text_of(item.output))
        return turns.messages


def whole_input(body: Json, store: Store) -> object:
    """The request's items, with those that it only names. Anything malformed is left for `Request` to refuse."""
    given, previous = body.get("input"), body.get("previous_response_id")
    items = [{"role": "user", "content": given}] if isinstance(given, str) else [] if previous and not given else given
    if not isinstance(items, list):
        return items
    keys = [str(item["id"]) if _is_reference(item) else "" for item in items]
    if (size := store.size_of(str(previous)) + sum(map(store.size_of, keys))) > limits.BODY_BYTES:
        message = f"The stored items add up to {size} bytes, and the limit is {limits.BODY_BYTES >> 20} MiB."
        raise ApiError(message, "input", status=413, code="request_too_large")
    whole = []
    if previous:
        if not str(previous).startswith("resp_") or (stored := store.get(str(previous))) is None:
            message = f"Previous response with id {previous!r:.80} not found. {_FORGOTTEN}"
            raise ApiError(message, "previous_response_id", code="previous_response_not_found")
        whole += stored["input"] + stored["response"]["output"]
    for item, key in zip(items, keys, strict=True):
        if key and (key.startswith("resp_") or (item := store.get(key)) is None):
            raise ApiError(f"Item with id {key!r:.80} not found. {_FORGOTTEN}", "input", status=404, code="not_found")
        whole += as_function_items(item)
    return whole


def _is_reference(item: object) -> bool:
    """Its type may be left out."""
    if not isinstance(item, dict) or not item.get("id"):
        return False
    return item.get("type") == "item_reference" or (item.get("type") is None and "role" not in item)
