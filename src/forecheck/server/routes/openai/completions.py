"""`/v1/completions`."""

import codecs
import dataclasses
from collections.abc import Iterable, Iterator
from typing import Annotated, Any

from forecheck import Chunk, Infill, Stats, TokenLogprob
from forecheck.server import limits
from forecheck.server.body import Json
from forecheck.server.errors import ApiError
from forecheck.server.fields import Choices, Fields, Format, TopCount, UnlessEmpty
from forecheck.server.logprobs import check_logprob_count, within_logprob_limit
from forecheck.server.routes.openai.choices import ChoicesExchange
from forecheck.server.served import Served
from forecheck.server.usage import Usage


def listed_prompts(given: Any, choices: int) -> list[Any]:
    is_batch = isinstance(given, list) and given and isinstance(given[0], str | list)
    prompts = given if is_batch else [given]
    if len(prompts) * choices > limits.ANSWERS:
        message = f"{len(prompts)} prompts with n={choices} make more than the limit of {limits.ANSWERS} answers."
        raise ApiError(message, "prompt")
    for prompt in prompts:
        if not (isinstance(prompt, str) or (isinstance(prompt, list) and set(map(type, prompt)) <= {int})):
            raise ApiError("prompt must be a string, a list of token ids, or a list of either.", "prompt")
    return list(prompts)


class Request(Fields):
    prompt: Any
    n: Choices = 1
    echo: bool = False
    suffix: Annotated[str | None, UnlessEmpty] = None
    logprobs: TopCount | None = None
    n_probs: TopCount = 0
    response_format: Format | None = None

    @property
    def top_count(self) -> int | None:
        return self.n_probs or self.logprobs

    def prompts(self) -> list[Any]:
        prompts = listed_prompts(self.prompt, self.n)
        if not self.suffix:
            return prompts
        if self.echo or not all(isinstance(prompt, str) for prompt in prompts):
            raise ApiError("suffix needs a prompt that is text, and cannot go with echo.", "suffix")
        return [Infill(prompt, self.suffix) for prompt in prompts]

    def options(self) -> Json:
        options = super().options() | {
            "logprobs": self.top_count,
            "prompt_logprobs": self.top_count if self.echo else None,
            **self.schema_options(self.response_format),
        }
        # The pass that reads the prompt gives a token anyway, which is then left out.
        return options | {"max_tokens": 1} if self.token_limit() == 0 else options


class Offsets:
    """Counts the characters before each token, though a token may end inside one."""

    def __init__(self, start: int) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._next = start

    def of(self, spellings: Iterable[bytes]) -> Iterator[int]:
        for spelling in spellings:
            yield self._next
            self._next += len(self._decoder.decode(spelling))


class Completions(ChoicesExchange):
    id_prefix = "cmpl-"
    whole_object = chunk_object = "text_completion"
    default_max_tokens: int | None = 16  # OpenAI's, on this route only

    def __init__(self, served: Served, body: Json) -> None:
        self._request = request = Request.check(body)
        self._given = request.prompts()
        self._echoed: list[list[int]] = []  # each prompt's tokens, if their logprobs are wanted
        if request.echo and request.top_count is not None:
            self._echoed = [served.engine.encode(prompt, must_fit=True) for prompt in self._given]
        options, echoed = request.options(), sum(map(len, self._echoed)) * request.n
        if request.token_limit() == 0:
            check_logprob_count(echoed, request.top_count or 0)
        else:
            defaults = {"max_tokens": self.default_max_tokens} | served.sampling_defaults
            options = within_logprob_limit(options, defaults, len(self._given) * request.n, served.context, echoed)
            if options["max_tokens"] is None:
                options["max_tokens"] = defaults["max_tokens"]
        super().__init__(served, request, self._echoed or self._given, options, request.n)
        self._is_silent = request.token_limit() == 0
        self._offsets: dict[int, Offsets] = {}  # of the answers that have begun

    def choice(self, index: int, chunks: list[Chunk]) -> Json:
        request, speller = self._request, self.served.speller
        text, tokens, offsets = "", list[int](), list[int]()
        logprobs: list[TokenLogprob | None] = []
        if index not in self._offsets:
            prompt = self._prompt_text(index // request.n)
            self._offsets[index] = Offsets(len(prompt))
            text = prompt if request.echo else ""
            if self._echoed:
                tokens = list(self._echoed[index // request.n])
                logprobs, offsets = [None, *(chunks[0].prompt_logprobs or ())], self._prompt_offsets(prompt, tokens)
        written = [] if self._is_silent else chunks
        columns = None
        if request.top_count is not None:
            tokens += [chunk.token_id for chunk in written]
            logprobs += [chunk.logprob for chunk in written]
            offsets += self._offsets[index].of(speller.bytes(chunk.token_id) for chunk in written)
            columns = speller.columns(tokens, logprobs, offsets)
            if request.n_probs:  # llama-server's clients read these.
                columns["content"] = speller.entries_with_ids(written)
        text += "".join(chunk.text for chunk in written)
        reason = "length" if self._is_silent else chunks[-1].finish_reason
        return {"index": index, "text": text, "logprobs": columns, "finish_reason": reason}

    def deltas(self, index: int, chunks: list[Chunk]) -> list[Json]:
        return [self.choice(index, chunks)]

    def finish(self, index: int, stats: Stats) -> Usage | None:
        return super().finish(index, dataclasses.replace(stats, generated_tokens=0) if self._is_silent else stats)

    def _prompt_text(self, number: int) -> str:
        """That of token ids is worked out only if the reply needs it."""
        if isinstance(given := self._given[number], str | Infill):
            return given if isinstance(given, str) else given.prefix
        return self.served.engine.decode(given) if self.is_heavy else ""

    def _prompt_offsets(self, text: str, tokens: list[int]) -> list[int]:
        """Counted back from the end, since the tokenizer may put a start token or a space before the text."""
        *offsets, end = Offsets(0).of([*map(self.served.speller.bytes, tokens), b""])
        return [max(0, offset - end + len(text)) for offset in offsets]

    @property
    def is_heavy(self) -> bool:
        return self._request.echo or super().is_heavy
