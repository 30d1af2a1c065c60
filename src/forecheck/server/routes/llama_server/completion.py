"""`/completion` and `/infill`."""

from collections.abc import Iterator, Mapping
from typing import Annotated, Any

from pydantic import Field

from forecheck import Chunk, Infill
from forecheck.server import limits
from forecheck.server.body import Json
from forecheck.server.exchange import Exchange, Stream, event
from forecheck.server.fields import Choices, Fields, Integer, Many, Shape, TopCount, UnlessEmpty, first_given
from forecheck.server.routes.llama_server.lines import within_lines
from forecheck.server.routes.llama_server.results import Results
from forecheck.server.routes.openai.completions import listed_prompts
from forecheck.server.served import Served


class Common(Fields):
    n_cmpl: Choices | None = None
    n: Choices = 1
    n_indent: Annotated[Integer, Field(ge=0, le=10_000)] = 0
    t_max_predict_ms: float = 0
    response_fields: Annotated[Many[str], Field(max_length=limits.FIELDS)] = []
    n_probs: TopCount = 0
    logprobs: Annotated[TopCount | None, UnlessEmpty] = None

    @property
    def choices(self) -> int:
        return self.n_cmpl or self.n

    def token_limit(self) -> int | None:
        return first_given(self.n_predict, super().token_limit())

    def options(self) -> Json:
        return super().options() | {"logprobs": self.n_probs or self.logprobs}


class Request(Common):
    prompt: Any


class File(Shape):
    text: str
    filename: str = "tmp"


class InfillRequest(Common):
    input_prefix: str
    input_suffix: str
    input_extra: Many[File] = []
    prompt: str = ""  # the line up to the cursor


class _Native(Exchange):
    id_prefix = ""

    def __init__(self, served: Served, request: Common, prompts: list[Any]) -> None:
        # With a limit of 0, an editor only warms the cache.
        self._request, is_silent = request, request.token_limit() == 0
        options = request.options() | ({"max_tokens": 1} if is_silent else {})
        super().__init__(served, prompts, options, request.choices, request.stream)
        self._results = Results(served, is_silent)

    def open_streams(self, cache_salt: str) -> list[Stream]:
        request, streams = self._request, super().open_streams(cache_salt)
        bounds = request.n_indent, max(0, request.t_max_predict_ms) / 1000
        return (
            [within_lines(each, *bounds, request.accept == "threshold") for each in streams] if any(bounds) else streams
        )

    def whole(self, answers: Mapping[int, list[Chunk]]) -> Json | list[Json]:
        results = [self._chosen(self._results.whole(index, answers[index])) for index in range(self.size)]
        return results if self.size > 1 else results[0]

    def advance(self, index: int, chunks: list[Chunk]) -> Iterator[bytes]:
        yield event(self._results.part(index, chunks))
        if chunks[-1].finish_reason:
            yield event(self._chosen(self._results.ending(index, chunks[-1])))

    def _chosen(self, result: Json) -> Json:
        paths = self._request.response_fields
        return {path: value for path in paths if (value := _at(result, path)) is not None} if paths else result


def _at(value: Any, path: str) -> Any:
    for step in path.split("/"):
        value = value.get(step) if isinstance(value, dict) else None
    return value


class Completion(_Native):
    def __init__(self, served: Served, body: Json) -> None:
        request = Request.check(body)
        super().__init__(served, request, listed_prompts(request.prompt, request.choices))


class Infilling(_Native):
    def __init__(self, served: Served, body: Json) -> None:
        request = InfillRequest.check(body)
        files = [(file.filename, file.text) for file in request.input_extra]
        super().__init__(served, request, [Infill(request.input_prefix + request.prompt, request.input_suffix, files)])
