"""`/completion` and `/infill`."""

from collections.abc import Iterator, Mapping
from typing import Annotated, Any

from pydantic import Field

from forecheck import Chunk, Infill
from forecheck.server import limits
from forecheck.server.output.encoding import sse_event
from forecheck.server.parsing.body import Json
from forecheck.server.parsing.fields import GenerationRequest, first_given
from forecheck.server.parsing.types import EmptyAsNone, Integer, JsonModel, ListOf, NumChoices, NumLogprobs
from forecheck.server.routes.handler import RouteHandler, Stream
from forecheck.server.routes.llama_server.line_limits import stop_at_line
from forecheck.server.routes.llama_server.results import ResultBuilder
from forecheck.server.routes.openai.completions import parse_prompts
from forecheck.server.state.served_model import ServedModel


class NativeRequest(GenerationRequest):
    n_cmpl: NumChoices | None = None
    n: NumChoices = 1
    n_indent: Annotated[Integer, Field(ge=0, le=10_000)] = 0
    t_max_predict_ms: float = 0
    response_fields: Annotated[ListOf[str], Field(max_length=limits.FIELDS)] = []
    n_probs: NumLogprobs = 0
    logprobs: Annotated[NumLogprobs | None, EmptyAsNone] = None

    def token_limit(self) -> int | None:
        return first_given(self.n_predict, super().token_limit())

    def options(self) -> Json:
        return super().options() | {"logprobs": self.n_probs or self.logprobs}


class CompletionRequest(NativeRequest):
    prompt: Any


class ExtraFile(JsonModel):
    text: str
    filename: str = "tmp"


class InfillRequest(NativeRequest):
    input_prefix: str
    input_suffix: str
    input_extra: ListOf[ExtraFile] = []
    prompt: str = ""  # the line up to the cursor


class _NativeHandler(RouteHandler):
    def __init__(self, served: ServedModel, request: NativeRequest, prompts: list[Any]) -> None:
        # Editors send a limit of 0 tokens to warm the cache.
        self._request, is_prefill_only = request, request.token_limit() == 0
        options = request.options() | ({"max_tokens": 1} if is_prefill_only else {})
        super().__init__(served, prompts, options, request.n_cmpl or request.n, request.stream)
        self._results = ResultBuilder(served, is_prefill_only)

    def open_streams(self, cache_salt: str) -> list[Stream]:
        request, streams = self._request, super().open_streams(cache_salt)
        bounds = request.n_indent, max(0, request.t_max_predict_ms) / 1000
        is_lossy = request.accept == "threshold"
        return [stop_at_line(each, *bounds, is_lossy) for each in streams] if any(bounds) else streams

    def full_reply(self, answers: Mapping[int, list[Chunk]]) -> Json | list[Json]:
        results = [self._select_fields(self._results.complete(i, answers[i])) for i in range(self.num_answers)]
        return results if self.num_answers > 1 else results[0]

    def chunk_events(self, index: int, chunks: list[Chunk]) -> Iterator[bytes]:
        yield sse_event(self._results.partial(index, chunks))
        if chunks[-1].finish_reason:
            yield sse_event(self._select_fields(self._results.final(index, chunks[-1])))

    def _select_fields(self, result: Json) -> Json:
        paths = self._request.response_fields
        return {path: value for path in paths if (value := _value_at(result, path)) is not None} if paths else result


def _value_at(value: Any, path: str) -> Any:
    for step in path.split("/"):
        value = value.get(step) if isinstance(value, dict) else None
    return value


class CompletionHandler(_NativeHandler):
    def __init__(self, served: ServedModel, body: Json) -> None:
        request = CompletionRequest.parse(body)
        super().__init__(served, request, parse_prompts(request.prompt, request.n_cmpl or request.n))


class InfillHandler(_NativeHandler):
    def __init__(self, served: ServedModel, body: Json) -> None:
        request = InfillRequest.parse(body)
        files = [(file.filename, file.text) for file in request.input_extra]
        super().__init__(served, request, [Infill(request.input_prefix + request.prompt, request.input_suffix, files)])
