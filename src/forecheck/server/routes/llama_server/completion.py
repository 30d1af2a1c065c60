"""`/completion` and `/infill`."""

from collections.abc import Iterator, Mapping
from typing import Annotated, Any

from pydantic import Field

from forecheck import Chunk, Infill
from forecheck.server import limits
from forecheck.server.body import Json
from forecheck.server.exchange import Exchange, Stream, event
from forecheck.server.fields import Choices, Fields, Integer, Many, Shape
from forecheck.server.routes.llama_server.lines import within_lines
from forecheck.server.routes.openai.completions import listed_prompts
from forecheck.server.served import Served
from forecheck.server.usage import Usage


class Common(Fields):
    n_cmpl: Choices = 1
    n_indent: Annotated[Integer, Field(ge=0, le=10_000)] = 0
    t_max_predict_ms: float = 0
    response_fields: Annotated[Many[str], Field(max_length=limits.FIELDS)] = []
    samplers: Many[str] = []  # Editors always send it. The order of the filters here is fixed.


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
        self._request, self._is_silent = request, request.token_limit() == 0
        options = request.options() | ({"max_tokens": 1} if self._is_silent else {})
        super().__init__(served, prompts, options, request.n_cmpl, request.stream)
        self._counts = [0] * self.size

    def open_streams(self, cache_salt: str) -> list[Stream]:
        request, streams = self._request, super().open_streams(cache_salt)
        bounds = request.n_indent, max(0, request.t_max_predict_ms) / 1000
        return (
            [within_lines(each, *bounds, request.accept == "threshold") for each in streams] if any(bounds) else streams
        )

    def whole(self, answers: Mapping[int, list[Chunk]]) -> Json | list[Json]:
        results = [
            self._last(index, answers[index][-1], self._part(index, answers[index])) for index in range(self.size)
        ]
        return results if self.size > 1 else results[0]

    def advance(self, index: int, chunks: list[Chunk]) -> Iterator[bytes]:
        yield event(self._part(index, chunks))
        if chunks[-1].finish_reason:
            yield event(self._last(index, chunks[-1], self._part(index, chunks[-1:], is_repeat=True)))

    def _part(self, index: int, chunks: list[Chunk], is_repeat: bool = False) -> Json:
        written = [] if self._is_silent or is_repeat else chunks
        self._counts[index] += len(written)
        return {
            "index": index,
            "content": "".join(chunk.text for chunk in written),
            "tokens": [chunk.token_id for chunk in written],
            "stop": False,
            "tokens_predicted": self._counts[index],
            "tokens_evaluated": chunks[0].prompt_tokens,
        }

    def _last(self, index: int, last: Chunk, part: Json) -> Json:
        assert last.stats
        kind = "limit" if last.finish_reason == "length" or self._is_silent else "word" if last.stop_reason else "eos"
        result = part | Usage([last.stats], 1).extras()
        result |= {"stop": True, "model": self.served.name, "stop_type": kind, "stopping_word": last.stop_reason or ""}
        result |= {"truncated": False, "tokens_cached": last.prompt_tokens + self._counts[index]}
        result["generation_settings"] = {"n_ctx": self.served.engine.info.context}
        paths = self._request.response_fields
        return {path: value for path in paths if (value := _at(result, path)) is not None} if paths else result


def _at(value: Any, path: str) -> Any:
    for step in path.split("/"):
        value = value.get(step) if isinstance(value, dict) else None
    return value


class Completion(_Native):
    def __init__(self, served: Served, body: Json) -> None:
        request = Request.check(body)
        super().__init__(served, request, listed_prompts(request.prompt, request.n_cmpl))


class Infilling(_Native):
    def __init__(self, served: Served, body: Json) -> None:
        request = InfillRequest.check(body)
        files = [(file.filename, file.text) for file in request.input_extra]
        super().__init__(served, request, [Infill(request.input_prefix + request.prompt, request.input_suffix, files)])
