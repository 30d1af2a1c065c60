"""Limits a request's logprobs, keeps them compactly, and spells them as OpenAI does."""

import functools
import sys
from array import array
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from forecheck import Chunk, Engine, TokenLogprob
from forecheck.server import limits
from forecheck.server.body import Json
from forecheck.server.errors import ApiError

# JSON has no infinity, and this is what OpenAI writes for a very unlikely token.
_FLOOR = -9999.0


def within_logprob_limit(options: Json, defaults: Json, answers: int, context: int, echoed: int = 0) -> Json:
    """The options, with a `max_tokens` that keeps the request within the limit. One that asks for more is refused.

    `echoed` counts the prompts' tokens whose logprobs are wanted too, once for each answer.
    """
    if (top := options.get("logprobs")) is None or not answers:
        return options
    asked = options.get("max_tokens")
    # Clients say -1 for no limit, which is `sys.maxsize` here.
    is_open_ended = asked is None or asked == sys.maxsize
    check_logprob_count(echoed + answers * (1 if is_open_ended else min(options["max_tokens"], context)), top)
    if not is_open_ended:
        return options
    longest = (limits.LOGPROBS // (top + 1) - echoed) // answers
    return options | {"max_tokens": min(longest, asked or defaults.get("max_tokens") or longest)}


def check_logprob_count(tokens: int, top: int) -> None:
    """Each token has its own logprob, and `top` others."""
    if (count := tokens * (top + 1)) > limits.LOGPROBS:
        raise ApiError(
            f"This request may take {count} logprobs, and the limit is {limits.LOGPROBS}. "
            "Ask for fewer tokens, answers or top logprobs.",
            "logprobs",
        )


class _PackedTop:
    """Stands in for `TokenLogprob.top`, in a tenth of the memory that a list of pairs takes."""

    __slots__ = ("_ids", "_logprobs")

    def __init__(self, top: list[tuple[int, float]]) -> None:
        ids, logprobs = zip(*top, strict=True)
        self._ids, self._logprobs = array("i", ids), array("d", logprobs)

    def __iter__(self) -> Iterator[tuple[int, float]]:
        return zip(self._ids, self._logprobs, strict=True)


def packed(chunk: Chunk) -> Chunk:
    """The chunk as the server keeps it until the reply is written."""
    if not chunk.logprob:
        return chunk
    prompt_logprobs = chunk.prompt_logprobs and list(map(_packed, chunk.prompt_logprobs))
    return replace(chunk, logprob=_packed(chunk.logprob), prompt_logprobs=prompt_logprobs)


def _packed(own: TokenLogprob) -> TokenLogprob:
    top: Any = own.top and _PackedTop(own.top)
    return TokenLogprob(own.token_id, own.logprob, top)


@dataclass(slots=True)
class _Entry:
    """It is written as a JSON object, and takes a quarter of a dictionary's memory."""

    token: str
    logprob: float
    bytes: tuple[int, ...]


class Speller:
    def __init__(self, engine: Engine) -> None:
        self.bytes = functools.cache(engine.token_bytes)
        self._spellings: dict[int, tuple[str, tuple[int, ...]]] = {}

    def text(self, token: int) -> str:
        return self._spelling(token)[0]

    def entries(self, chunks: Iterable[Chunk]) -> list[Json]:
        """For chat, responses and Ollama's routes."""
        return [self._with_top(chunk.logprob) for chunk in chunks if chunk.logprob]

    def entries_with_ids(self, chunks: Iterable[Chunk]) -> Iterator[Json]:
        """For llama-server's `n_probs`. They are spelled as they are written, one token's at a time."""

        def entry(token: int, logprob: float) -> Json:
            text, data = self._spelling(token)
            return {"id": token, "token": text, "bytes": data, "logprob": max(_FLOOR, logprob)}

        for own in filter(None, (chunk.logprob for chunk in chunks)):
            yield entry(own.token_id, own.logprob) | {"top_logprobs": [entry(*pair) for pair in own.top]}

    def columns(self, tokens: list[int], logprobs: list[TokenLogprob | None], offsets: list[int]) -> Json:
        """For completions. A prompt's first token has no logprob. The columns are spelled as they are written."""
        return {
            "tokens": map(self.text, tokens),
            "token_logprobs": (own and max(_FLOOR, own.logprob) for own in logprobs),
            "top_logprobs": (own and self._best(own) for own in logprobs),
            "text_offset": iter(offsets),
        }

    def _spelling(self, token: int) -> tuple[str, tuple[int, ...]]:
        """A part of a character is spelled in escapes, so that no two such tokens look alike."""
        if token not in self._spellings:
            data = self.bytes(token)
            try:
                text = data.decode()
            except UnicodeDecodeError:
                text = "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
            self._spellings[token] = text, tuple(data)
        return self._spellings[token]

    def _with_top(self, own: TokenLogprob) -> Json:
        chosen, *top = (self._entry(*pair) for pair in [(own.token_id, own.logprob), *own.top])
        return {"token": chosen.token, "logprob": chosen.logprob, "bytes": chosen.bytes, "top_logprobs": top}

    def _entry(self, token: int, logprob: float) -> _Entry:
        text, data = self._spelling(token)
        return _Entry(text, max(_FLOOR, logprob), data)

    def _best(self, own: TokenLogprob) -> dict[str, float]:
        best: dict[str, float] = {}
        for token, logprob in [*own.top, (own.token_id, own.logprob)]:
            best.setdefault(self.text(token), max(_FLOOR, logprob))
        return best
