"""Spells tokens and their logprobs as OpenAI does."""

import functools
from collections.abc import Iterable

from forecheck import Chunk, Engine, TokenLogprob
from forecheck.server.body import Json

# JSON has no infinity, and this is what OpenAI writes for a very unlikely token.
_FLOOR = -9999.0


class Speller:
    def __init__(self, engine: Engine) -> None:
        self.bytes = functools.cache(engine.token_bytes)

    def text(self, token: int) -> str:
        """A part of a character is spelled in escapes, so that no two such tokens look alike."""
        try:
            return self.bytes(token).decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in self.bytes(token))

    def entries(self, chunks: Iterable[Chunk]) -> list[Json]:
        """For chat and responses."""
        return [
            self._entry(own.token_id, own.logprob) | {"top_logprobs": [self._entry(*pair) for pair in own.top]}
            for chunk in chunks
            if (own := chunk.logprob)
        ]

    def columns(self, tokens: list[int], logprobs: list[TokenLogprob | None], offsets: list[int]) -> Json:
        """For completions. A prompt's first token has no logprob."""
        return {
            "tokens": [self.text(token) for token in tokens],
            "token_logprobs": [own and max(_FLOOR, own.logprob) for own in logprobs],
            "top_logprobs": [own and self._best(own) for own in logprobs],
            "text_offset": offsets,
        }

    def _entry(self, token: int, logprob: float) -> Json:
        return {"token": self.text(token), "logprob": max(_FLOOR, logprob), "bytes": list(self.bytes(token))}

    def _best(self, own: TokenLogprob) -> dict[str, float]:
        best: dict[str, float] = {}
        for token, logprob in [*own.top, (own.token_id, own.logprob)]:
            best.setdefault(self.text(token), max(_FLOOR, logprob))
        return best
