"""Turns tokens into text as they arrive."""

from collections.abc import Mapping, Sequence

from tokenizers import Tokenizer

_INCOMPLETE = "\ufffd"
# Enough tokens to hold a whole character, however it is split.
_CONTEXT_TOKENS = 4


class Detokenizer:
    """A token's text can depend on its neighbours: on a leading space, or on a character split in bytes.

    So new tokens are decoded behind the ones before them, and an unfinished character waits for its
    last byte. If the answer ends first, that fragment is dropped.
    """

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int], tags: Mapping[int, str] | None = None) -> None:
        self._tokenizer = tokenizer
        self._tags = tags or {}
        self._restart(prompt)

    def push(self, token: int) -> str:
        """The text that this token completes. Special tokens have none, except for the `tags`."""
        if token in self._tags:
            return self._tags[token]
        self._window.append(token)
        decoded = self._decode(self._window)
        complete = decoded.rstrip(_INCOMPLETE)
        fresh = complete[self._sent :]
        self._sent += len(fresh)
        if fresh and complete == decoded:
            self._restart(self._window)
        return fresh

    def _restart(self, tokens: Sequence[int]) -> None:
        """Keeps as context the fewest last tokens that do not begin inside a character."""
        for length in range(1, _CONTEXT_TOKENS + 1):
            self._window = list(tokens[-length:])
            decoded = self._decode(self._window)
            if not decoded.startswith(_INCOMPLETE):
                break
        self._sent = len(decoded.rstrip(_INCOMPLETE))

    def _decode(self, tokens: Sequence[int]) -> str:
        return str(self._tokenizer.decode(list(tokens), skip_special_tokens=True))
