"""`/v1/chat/completions`."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal, cast, get_args

from pydantic import Field, ValidatorFunctionWrapHandler, WrapValidator

from forecheck import Chunk, Result
from forecheck.server.body import Json
from forecheck.server.chat_fields import ChatFields
from forecheck.server.exchange import check_message_count, new_id
from forecheck.server.fields import Choices, Format, Many, Said, text_of
from forecheck.server.routes.openai.choices import ChoicesExchange
from forecheck.server.runs import Run, runs_of
from forecheck.server.served import Served

Role = Literal["system", "developer", "user", "assistant", "tool"]
_ROLES = get_args(Role)


class Message(Said):
    role: Role
    name: str | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    reasoning: Any = None
    thinking: Any = None
    tool_calls: Many[Json] | None = None
    tool_call_id: str | None = None

    def for_engine(self) -> Json:
        given = {name: value for name, value in self if value and name != "thoughts"}
        if self.thoughts:
            return given | {"content": [*self.thoughts, {"type": "text", "text": text_of(self.content)}]}
        return given if self.content is None else given | {"content": text_of(self.content)}


def _for_engine(given: object, validate: ValidatorFunctionWrapHandler) -> object:
    """A role and some text are already what the engine takes, and validating them takes twenty times as long."""
    match given:
        case {"role": role, "content": str(), **others} if role in _ROLES and not others:
            return given
    return validate(given).for_engine()


class Request(ChatFields):
    messages: Annotated[Many[Annotated[Message, WrapValidator(_for_engine)]], Field(min_length=1)]
    n: Choices = 1
    logprobs: bool = False
    response_format: Format | None = None
    show_speculation: bool = False

    def options(self) -> Json:
        return {
            **super().options(),
            **self.tool_options(self.tools, self.tool_choice),
            "logprobs": self.top_count(self.logprobs),
            **self.schema_options(self.response_format),
        }


def read_chat(served: Served, body: Json) -> tuple[Request, list[Json]]:
    check_message_count(served, body.get("messages"))
    request = Request.check(body)
    return request, cast("list[Json]", request.messages)


class Chat(ChoicesExchange):
    id_prefix = "chatcmpl-"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, served: Served, body: Json) -> None:
        request, messages = read_chat(served, body)
        super().__init__(served, request, [messages], request.options(), request.n)
        self._shows_speculation, self._shows_thoughts = request.show_speculation, request.shows_thoughts
        self._has_begun = False
        self._callers: set[int] = set()

    def choice(self, index: int, chunks: list[Chunk]) -> Json:
        result = Result.from_chunks(chunks)
        message: Json = {"role": "assistant", "content": result.text, "refusal": None}
        if result.reasoning and self._shows_thoughts:
            message["reasoning_content"] = result.reasoning
        if result.tool_calls:
            self._callers.add(index)
            message["content"] = result.text or None
            message["tool_calls"] = [_call(call.name, call.arguments) for call in result.tool_calls]
        reason = self._reason(index, result.finish_reason)
        return {"index": index, "message": message, "logprobs": None, "finish_reason": reason, **self._notes(chunks)}

    def deltas(self, index: int, chunks: list[Chunk]) -> Iterator[Json]:
        # Roles wait for the first token, which load testers time. OpenAI's client needs them in order of choice.
        if not self._has_begun:
            self._has_begun = True
            yield from (_choice(each, {"role": "assistant", "content": ""}) for each in range(self.size))
        for run in runs_of(chunks):
            if run.kind == "call":
                self._callers.add(index)
            is_hidden = run.kind == "reasoning" and not self._shows_thoughts
            if (notes := self._notes(run.chunks)) or (run.kind and not is_hidden):
                yield _choice(index, {} if is_hidden else _delta(run)) | notes
        if reason := chunks[-1].finish_reason:
            yield _choice(index, {}) | {"finish_reason": self._reason(index, reason)}

    def _reason(self, index: int, reason: str) -> str:
        return "tool_calls" if reason == "stop" and index in self._callers else reason

    def _notes(self, chunks: list[Chunk]) -> Json:
        """What was asked for about each token."""
        notes: Json = {}
        if any(chunk.logprob for chunk in chunks):
            # They are spelled as they are written, one token's at a time.
            entries = (entry for chunk in chunks for entry in self.served.speller.entries([chunk]))
            notes["logprobs"] = {"content": entries, "refusal": None}
        if self._shows_speculation:
            notes["speculation"] = [
                {"text": chunk.text, "origin": chunk.origin, "discarded": self._discarded(chunk)} for chunk in chunks
            ]
        return notes

    def _discarded(self, chunk: Chunk) -> str:
        return b"".join(map(self.served.speller.bytes, chunk.discarded)).decode(errors="replace")


def _choice(index: int, delta: Json) -> Json:
    return {"index": index, "delta": delta, "logprobs": None, "finish_reason": None}


def _call(name: str, arguments: str) -> Json:
    return {"id": new_id("call_"), "type": "function", "function": {"name": name, "arguments": arguments}}


def _delta(run: Run) -> Json:
    if run.kind != "call":
        return {"reasoning_content" if run.kind == "reasoning" else "content": run.text}
    call = {"function": {"arguments": run.text}} if run.name is None else _call(run.name, run.text)
    return {"tool_calls": [{"index": run.call, **call}]}
