"""Turns tokens into text as they arrive."""

from collections.abc import Sequence

from tokenizers import Tokenizer

_INCOMPLETE = "\ufffd"
# Enough tokens to hold a whole character, however it is split.
_CONTEXT_TOKENS = 4


class Detokenizer:
    """A token's text can depend on its neighbours: on a leading space, or on a character split in bytes.

    So new tokens are decoded behind the ones before them, and an unfinished character waits for its
    last byte. If the answer ends first, that fragment is dropped.
    """

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int]) -> None:
        self._tokenizer = tokenizer
        self._restart(self._whole_characters(prompt))

    def push(self, token: int) -> str:
        """The text that this token completes. Special tokens have none."""
        self._window.append(token)
        decoded = self._decode(self._window)
        complete = decoded.rstrip(_INCOMPLETE)
        fresh = complete[self._sent :]
        self._sent += len(fresh)
        if fresh and complete == decoded:
            self._restart(self._window[self._context_length :])
        return fresh

    def _restart(self, context: Sequence[int]) -> None:
        self._window = list(context)
        self._context_length = len(context)
        self._sent = len(self._decode(self._window).rstrip(_INCOMPLETE))

    def _whole_characters(self, prompt: Sequence[int]) -> Sequence[int]:
        """The prompt's last tokens, from the start of a character."""
        tails = [prompt[-length:] for length in range(1, _CONTEXT_TOKENS + 1)]
        return next((tail for tail in tails if not self._decode(tail).startswith(_INCOMPLETE)), tails[-1])

    def _decode(self, tokens: Sequence[int]) -> str:
        return str(self._tokenizer.decode(list(tokens), skip_special_tokens=True))
