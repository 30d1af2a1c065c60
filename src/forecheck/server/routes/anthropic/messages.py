"""`/v1/messages` and `/v1/messages/count_tokens`."""

from collections.abc import Iterator, Mapping

from pydantic_core import from_json

from forecheck import Chunk
from forecheck.server.errors import ApiError
from forecheck.server.output.encoding import new_id, sse_event
from forecheck.server.output.segments import Segment, segments_of
from forecheck.server.output.usage import Usage
from forecheck.server.parsing.body import Json
from forecheck.server.routes.anthropic.request import MessagesRequest
from forecheck.server.routes.handler import RouteHandler
from forecheck.server.state.served_model import ServedModel

# Clients insist that a thinking block has a signature, and send it back. Nothing here checks it.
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


def count_tokens(served: ServedModel, body: Json) -> Json:
    messages, options = MessagesRequest.parse(body).prompt_and_options()
    return {"input_tokens": len(served.encode(messages, **options))}


class MessagesHandler(RouteHandler):
    id_prefix = "msg_"

    def __init__(self, served: ServedModel, body: Json) -> None:
        self._request = request = MessagesRequest.parse(body)
        messages, options = request.prompt_and_options()
        super().__init__(served, [messages], options, 1, request.stream)
        self._blocks: list[Segment] = []  # the first segment of each content block
        self._has_begun = False

    def full_reply(self, answers: Mapping[int, list[Chunk]]) -> Json:
        self._blocks, last = self._segments(answers[0]), answers[0][-1]
        content = [_content_block(segment, is_whole=True) for segment in self._blocks]
        return self._message(last) | {"content": content} | self._stop_fields(last) | self._usage_fields(last)

    def chunk_events(self, index: int, chunks: list[Chunk]) -> Iterator[bytes]:
        return (sse_event({"type": kind, **fields}, kind) for kind, fields in self._events(chunks))

    def keep_alive(self) -> bytes:
        return sse_event({"type": "ping"}, "ping") if self._has_begun else super().keep_alive()

    def error_events(self, error: ApiError) -> list[bytes]:
        return [sse_event(error_body(error), "error")]

    def _events(self, chunks: list[Chunk]) -> Iterator[tuple[str, Json]]:
        if not self._has_begun:  # Only the first token tells how much of the prompt was cached.
            self._has_begun = True
            yield "message_start", {"message": self._message(chunks[0])}
        for segment in self._segments(chunks):
            if not self._blocks or not segment.continues(self._blocks[-1]):
                yield from self._close_block()
                self._blocks.append(segment)
                yield "content_block_start", {"index": len(self._blocks) - 1, "content_block": _content_block(segment)}
            if segment.text:
                kind, key = _DELTAS[segment.kind or "text"]
                yield self._delta({"type": kind, key: segment.text})
        if (last := chunks[-1]).finish_reason:
            yield from self._close_block()
            yield "message_delta", {"delta": self._stop_fields(last), **self._usage_fields(last)}
            yield "message_stop", {}

    def _segments(self, chunks: list[Chunk]) -> list[Segment]:
        """The segments to send. Unrequested reasoning is dropped, as clients would read the first block as text."""
        kinds = ("reasoning", "text", "call") if self._request.thinking.is_on else ("text", "call")
        return [segment for segment in segments_of(chunks) if segment.kind in kinds]

    def _delta(self, delta: Json) -> tuple[str, Json]:
        return "content_block_delta", {"index": len(self._blocks) - 1, "delta": delta}

    def _close_block(self) -> Iterator[tuple[str, Json]]:
        if self._blocks:
            if self._blocks[-1].kind == "reasoning":
                yield self._delta({"type": "signature_delta", "signature": _SIGNATURE})
            yield "content_block_stop", {"index": len(self._blocks) - 1}

    def _message(self, chunk: Chunk) -> Json:
        head = {"id": self.id, "type": "message", "role": "assistant", "model": self.served.name, "content": []}
        return head | {"stop_reason": None, "stop_sequence": None, "usage": _usage(chunk, 1)}

    def _stop_fields(self, last: Chunk) -> Json:
        assert last.stats
        if last.finish_reason == "length":
            is_asked = last.stats.generated_tokens == self._request.token_limit()
            reason = "max_tokens" if is_asked else "model_context_window_exceeded"
        elif any(block.kind == "call" for block in self._blocks):
            reason = "tool_use"
        else:
            reason = "stop_sequence" if last.stop_reason else "end_turn"
        return {"stop_reason": reason, "stop_sequence": last.stop_reason}

    def _usage_fields(self, last: Chunk) -> Json:
        assert last.stats
        usage = Usage([last.stats], 1)
        return {"usage": _usage(last, usage.generated), **usage.extra_fields()}


def _usage(chunk: Chunk, generated: int) -> Json:
    """Anthropic's `usage`, whose `input_tokens` leaves out the cached tokens."""
    cache = {"cache_read_input_tokens": chunk.cached_tokens, "cache_creation_input_tokens": 0}
    return {"input_tokens": chunk.prompt_tokens - chunk.cached_tokens, "output_tokens": generated, **cache}


def _content_block(segment: Segment, is_whole: bool = False) -> Json:
    text = segment.text if is_whole else ""
    if segment.kind == "call":
        arguments = from_json(text or "{}", allow_partial=True)
        return {"type": "tool_use", "id": new_id("toolu_"), "name": segment.name, "input": arguments}
    if segment.kind == "reasoning":
        return {"type": "thinking", "thinking": text, "signature": _SIGNATURE * is_whole}
    return {"type": "text", "text": text}
