"""`/v1/messages` and `/v1/messages/count_tokens`."""

from collections.abc import Iterator, Mapping

from pydantic_core import from_json

from forecheck import Chunk
from forecheck.server.body import Json
from forecheck.server.errors import ApiError
from forecheck.server.exchange import Exchange, check_message_count, event, new_id
from forecheck.server.routes.anthropic.request import Request
from forecheck.server.runs import Run, runs_of
from forecheck.server.served import Served
from forecheck.server.usage import Usage

# Clients insist on one, and send it back. Nothing here checks it.
_SIGNATURE = "forecheck"
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}
_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 404: "not_found_error"}
_ERROR_TYPES |= {413: "request_too_large", 429: "rate_limit_error", 500: "api_error", 503: "overloaded_error"}


def error_body(error: ApiError) -> Json:
    message = str(error)
    if overflow := error.overflow:  # Claude Code shortens its conversation on these words.
        message = f"prompt is too long: {overflow.prompt_tokens} tokens > {overflow.context - 1} maximum"
    return {
        "type": "error",
        "error": {"type": _ERROR_TYPES.get(error.status, "invalid_request_error"), "message": message},
    }


def count_tokens(served: Served, body: Json) -> Json:
    messages, options = _checked(served, body).prompt()
    return {"input_tokens": len(served.encode(messages, **options))}


def _checked(served: Served, body: Json) -> Request:
    check_message_count(served, body.get("messages"))
    return Request.check(body)


class Messages(Exchange):
    id_prefix = "msg_"

    def __init__(self, served: Served, body: Json) -> None:
        self._request = request = _checked(served, body)
        messages, options = request.prompt()
        super().__init__(served, [messages], options, 1, request.stream)
        self._blocks: list[Run] = []  # the first run of each
        self._has_begun = False

    def whole(self, answers: Mapping[int, list[Chunk]]) -> Json:
        self._blocks, last = self._runs(answers[0]), answers[0][-1]
        content = [_block(run, is_whole=True) for run in self._blocks]
        return self._message(last) | {"content": content} | self._ending(last) | self._totals(last)

    def advance(self, index: int, chunks: list[Chunk]) -> Iterator[bytes]:
        return (event({"type": kind, **fields}, kind) for kind, fields in self._events(chunks))

    def keep_alive(self) -> bytes:
        return event({"type": "ping"}, "ping") if self._has_begun else super().keep_alive()

    def fail(self, error: ApiError) -> list[bytes]:
        return [event(error_body(error), "error")]

    def _events(self, chunks: list[Chunk]) -> Iterator[tuple[str, Json]]:
        if not self._has_begun:  # Only the first token tells how much of the prompt was cached.
            self._has_begun = True
            yield "message_start", {"message": self._message(chunks[0])}
        for run in self._runs(chunks):
            if not self._blocks or not run.continues(self._blocks[-1]):
                yield from self._close()
                self._blocks.append(run)
                yield "content_block_start", {"index": len(self._blocks) - 1, "content_block": _block(run)}
            if run.text:
                kind, key = _DELTAS[run.kind or "text"]
                yield "content_block_delta", {"index": len(self._blocks) - 1, "delta": {"type": kind, key: run.text}}
        if (last := chunks[-1]).finish_reason:
            yield from self._close()
            yield "message_delta", {"delta": self._ending(last), **self._totals(last)}
            yield "message_stop", {}

    def _runs(self, chunks: list[Chunk]) -> list[Run]:
        """Some models think though they are told not to. A client that has not asked reads the first block as text."""
        kinds = ("reasoning", "text", "call") if self._request.thinks else ("text", "call")
        return [run for run in runs_of(chunks) if run.kind in kinds]

    def _close(self) -> Iterator[tuple[str, Json]]:
        if not self._blocks:
            return
        index = len(self._blocks) - 1
        if self._blocks[index].kind == "reasoning":
            yield "content_block_delta", {"index": index, "delta": {"type": "signature_delta", "signature": _SIGNATURE}}
        yield "content_block_stop", {"index": index}

    def _message(self, chunk: Chunk) -> Json:
        head = {"id": self.id, "type": "message", "role": "assistant", "model": self.served.name, "content": []}
        return head | {"stop_reason": None, "stop_sequence": None, "usage": _usage(chunk, 1)}

    def _ending(self, last: Chunk) -> Json:
        assert last.stats
        if last.finish_reason == "length":
            is_asked = last.stats.generated_tokens == self._request.token_limit()
            reason = "max_tokens" if is_asked else "model_context_window_exceeded"
        elif any(block.kind == "call" for block in self._blocks):
            reason = "tool_use"
        else:
            reason = "stop_sequence" if last.stop_reason else "end_turn"
        return {"stop_reason": reason, "stop_sequence": last.stop_reason}

    def _totals(self, last: Chunk) -> Json:
        assert last.stats
        usage = Usage([last.stats], 1)
        return {"usage": _usage(last, usage.generated), **usage.extras()}


def _usage(chunk: Chunk, generated: int) -> Json:
    """Here the input leaves out what was cached."""
    cache = {"cache_read_input_tokens": chunk.cached_tokens, "cache_creation_input_tokens": 0}
    return {"input_tokens": chunk.prompt_tokens - chunk.cached_tokens, "output_tokens": generated, **cache}


def _block(run: Run, is_whole: bool = False) -> Json:
    text = run.text if is_whole else ""
    if run.kind == "call":
        arguments = from_json(text or "{}", allow_partial=True)
        return {"type": "tool_use", "id": new_id("toolu_"), "name": run.name, "input": arguments}
    if run.kind == "reasoning":
        return {"type": "thinking", "thinking": text, "signature": _SIGNATURE * is_whole}
    return {"type": "text", "text": text}
