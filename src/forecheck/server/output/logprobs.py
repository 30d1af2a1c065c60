"""Limits a request's logprobs, stores them compactly, and formats them for each API."""

import functools
import sys
from array import array
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from forecheck import Chunk, Engine, TokenLogprob
from forecheck.server import limits
from forecheck.server.errors import ApiError
from forecheck.server.parsing.body import Json

# JSON has no infinity, and this is what OpenAI writes for a very unlikely token.
_MIN_LOGPROB = -9999.0


def apply_logprob_limit(options: Json, defaults: Json, answers: int, context: int, echoed: int = 0) -> Json:
    """The options, with an open-ended `max_tokens` capped to fit `limits.LOGPROBS`. A larger explicit one is refused.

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
    """Refuses a request for too many logprobs. Each token has its own, and `top` alternatives."""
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


def pack_logprobs(chunk: Chunk) -> Chunk:
    """The chunk with its top logprobs packed, as the server holds it until the reply is written."""
    if not chunk.logprob:
        return chunk
    prompt_logprobs = chunk.prompt_logprobs and list(map(_pack_top, chunk.prompt_logprobs))
    return replace(chunk, logprob=_pack_top(chunk.logprob), prompt_logprobs=prompt_logprobs)


def _pack_top(chosen: TokenLogprob) -> TokenLogprob:
    top: Any = chosen.top and _PackedTop(chosen.top)
    return TokenLogprob(chosen.token_id, chosen.logprob, top)


@dataclass(slots=True)
class _TopEntry:
    """One of a token's top logprobs. It serialises as a JSON object, in a quarter of a dictionary's memory."""

    token: str
    logprob: float
    bytes: tuple[int, ...]


class TokenFormatter:
    def __init__(self, engine: Engine) -> None:
        self.bytes = functools.cache(engine.token_bytes)
        self._text_and_bytes = functools.cache(lambda token: _text_and_bytes(engine.token_bytes(token)))

    def text(self, token: int) -> str:
        return self._text_and_bytes(token)[0]

    def entries(self, chunks: Iterable[Chunk]) -> list[Json]:
        """The logprob entries of OpenAI's chat and responses routes, and of Ollama's."""
        return [self._with_top(chunk.logprob) for chunk in chunks if chunk.logprob]

    def entries_with_ids(self, chunks: Iterable[Chunk]) -> Iterator[Json]:
        """The entries for llama-server's `n_probs`, made lazily to save memory."""

        def entry(token: int, logprob: float) -> Json:
            text, data = self._text_and_bytes(token)
            return {"id": token, "token": text, "bytes": data, "logprob": max(_MIN_LOGPROB, logprob)}

        for chosen in filter(None, (chunk.logprob for chunk in chunks)):
            yield entry(chosen.token_id, chosen.logprob) | {"top_logprobs": [entry(*pair) for pair in chosen.top]}

    def columns(self, tokens: list[int], logprobs: list[TokenLogprob | None], offsets: list[int]) -> Json:
        """The `logprobs` object of `/v1/completions`, as lazy columns. A prompt's first token has no logprob."""
        return {
            "tokens": map(self.text, tokens),
            "token_logprobs": (chosen and max(_MIN_LOGPROB, chosen.logprob) for chosen in logprobs),
            "top_logprobs": (chosen and self._top_by_text(chosen) for chosen in logprobs),
            "text_offset": iter(offsets),
        }

    def _with_top(self, chosen: TokenLogprob) -> Json:
        first, *top = (self._entry(*pair) for pair in [(chosen.token_id, chosen.logprob), *chosen.top])
        return {"token": first.token, "logprob": first.logprob, "bytes": first.bytes, "top_logprobs": top}

    def _entry(self, token: int, logprob: float) -> _TopEntry:
        text, data = self._text_and_bytes(token)
        return _TopEntry(text, max(_MIN_LOGPROB, logprob), data)

    def _top_by_text(self, chosen: TokenLogprob) -> dict[str, float]:
        best: dict[str, float] = {}
        for token, logprob in [*chosen.top, (chosen.token_id, chosen.logprob)]:
            best.setdefault(self.text(token), max(_MIN_LOGPROB, logprob))
        return best


def _text_and_bytes(data: bytes) -> tuple[str, tuple[int, ...]]:
    """A token's text and bytes. Invalid UTF-8 is written in escapes, so that no two such tokens look alike."""
    try:
        return data.decode(), tuple(data)
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data), tuple(data)
