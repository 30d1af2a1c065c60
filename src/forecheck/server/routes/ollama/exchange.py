"""`/api/chat` and `/api/generate`."""

import re
import time
from abc import abstractmethod
from collections.abc import Iterator, Mapping
from datetime import UTC, datetime
from typing import Any

from pydantic_core import from_json

from forecheck import Chunk
from forecheck.server.body import Json
from forecheck.server.errors import ApiError
from forecheck.server.exchange import Exchange, Need, check_message_count, encode, json_line, new_id
from forecheck.server.routes.ollama.request import ChatRequest, Common, GenerateRequest
from forecheck.server.runs import Run, runs_of
from forecheck.server.served import Served


def error_body(error: ApiError) -> Json:
    return {"error": str(error)}


def need(body: Json) -> Need:
    """`ollama stop` sends nothing to answer, and a `keep_alive` of 0."""
    is_empty = not any(body.get(name) for name in ("messages", "prompt", "suffix"))
    return "unloading" if is_empty and _is_zero(body.get("keep_alive")) else "engine"


def _is_zero(duration: object) -> bool:
    return bool(re.fullmatch(r"0[0.]*[a-z]*", str(duration)))


def now() -> str:
    return datetime.now(UTC).isoformat().replace("+00:00", "Z")


class _Lines(Exchange):
    """A stream is a line of JSON for each part. A request with nothing to answer asks only to load the model."""

    id_prefix = ""
    stream_type = b"application/x-ndjson"

    def __init__(self, served: Served, request: Common, prompts: list[Any], options: Json) -> None:
        super().__init__(served, prompts, options, 1, request.stream and bool(prompts))
        self._request, self._arrival = request, time.perf_counter()
        self._call: Run | None = None  # in progress, since a call is sent whole

    @abstractmethod
    def fields(self, text: str, thought: str, calls: list[Json], is_last: bool) -> Json: ...

    def whole(self, answers: Mapping[int, list[Chunk]]) -> Json:
        if answers:
            return self._part(answers[0])
        return self._part([]) | {
            "done": True,
            "done_reason": "unload" if _is_zero(self._request.keep_alive) else "load",
        }

    def advance(self, index: int, chunks: list[Chunk]) -> Iterator[bytes]:
        """Some clients read no text from the last line."""
        yield from map(json_line, self._parts(chunks))

    def keep_alive(self) -> bytes:
        return json_line(self._part([]))

    def fail(self, error: ApiError) -> list[bytes]:
        return [json_line(error_body(error))]

    def _parts(self, chunks: list[Chunk]) -> Iterator[Json]:
        text, thought, calls = self._read(chunks)
        if text or thought or calls or chunks[0].logprob:
            yield self._line(text, thought, calls, chunks)
        if chunks[-1].finish_reason:
            yield self._line("", "", [], [], chunks[-1])

    def _part(self, chunks: list[Chunk]) -> Json:
        return self._line(*self._read(chunks), chunks, chunks[-1] if chunks else None)

    def _read(self, chunks: list[Chunk]) -> tuple[str, str, list[Json]]:
        """A call that the limit cut short is left out, since a client would run it."""
        ended: list[Run | None] = []
        for run in runs_of(chunks):
            if run.kind == "call" and self._call and run.continues(self._call):
                self._call.text += run.text
            elif run.kind == "call":
                ended, self._call = [*ended, self._call], run
        if chunks and chunks[-1].finish_reason:
            ended.append(self._call)
        calls = [call for run in ended if run and (call := _whole_call(run))]
        return "".join(chunk.text for chunk in chunks), "".join(chunk.reasoning for chunk in chunks), calls

    def _line(self, text: str, thought: str, calls: list[Json], chunks: list[Chunk], last: Chunk | None = None) -> Json:
        line = {"model": self.served.name, "created_at": now(), **self.fields(text, thought, calls, bool(last))}
        if chunks and (entries := self.served.speller.entries(chunks)):
            line["logprobs"] = entries
        if not (last and last.stats):
            return line | {"done": False}
        stats, total = last.stats, time.perf_counter() - self._arrival
        seconds = {"total": total, "load": 0, "prompt_eval": stats.prefill_seconds, "eval": stats.decode_seconds}
        line |= {f"{name}_duration": max(1, round(value * 1e9)) for name, value in seconds.items()}
        line |= {"prompt_eval_count": stats.prompt_tokens, "eval_count": stats.generated_tokens}
        return line | {"done": True, "done_reason": last.finish_reason} | ({"lossy": True} if stats.lossy else {})


def _whole_call(run: Run) -> Json | None:
    try:
        function = {"index": run.call, "name": run.name, "arguments": from_json(run.text)}
    except ValueError:
        return None
    return {"id": new_id("call_"), "function": function}


class Chat(_Lines):
    def __init__(self, served: Served, body: Json) -> None:
        check_message_count(served, body.get("messages"))
        request = ChatRequest.check(body)
        messages, options = request.prompt_and_options() if request.messages else ([], {})
        super().__init__(served, request, [messages] if messages else [], options)

    def fields(self, text: str, thought: str, calls: list[Json], is_last: bool) -> Json:
        more = {name: value for name, value in [("thinking", thought), ("tool_calls", calls)] if value}
        return {"message": {"role": "assistant", "content": text, **more}}


class Generate(_Lines):
    def __init__(self, served: Served, body: Json) -> None:
        request = GenerateRequest.check(body)
        self._prompt = prompt = request.engine_prompt(served.model_info.chat_template is not None)
        prompts = [prompt] if request.prompt or request.suffix else []
        super().__init__(served, request, prompts, request.engine_options(isinstance(prompt, list)))
        self._said: list[str] = []

    def fields(self, text: str, thought: str, calls: list[Json], is_last: bool) -> Json:
        self._said.append(text)
        fields: Json = {"response": text, "thinking": thought} if thought else {"response": text}
        if is_last and isinstance(self._prompt, list):
            turns = [{"role": each["role"], "content": each["content"]} for each in self._prompt]
            fields["context"] = list(encode([*turns, {"role": "assistant", "content": "".join(self._said)}]))
        return fields
