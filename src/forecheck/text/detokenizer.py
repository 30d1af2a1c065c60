"""Turns tokens into text as they arrive."""

from collections.abc import Mapping, Sequence

from tokenizers import Tokenizer

_INCOMPLETE = "\ufffd"
# Enough tokens to hold a whole character, however it is split.
_CONTEXT_TOKENS = 4
# A run of bytes that are no text, or of tokens that all end inside a character, is cut back at this length.
_LONGEST_WINDOW = 32


class Detokenizer:
    """A token's text can depend on its neighbours: on a leading space, or on a character split in bytes.

    So new tokens are decoded behind the ones before them, and an unfinished character waits for its
    last byte. If the answer ends first, that fragment is dropped.

    The tokenizer's own `DecodeStream` repeats a prompt that ends inside a character, and takes quadratic time
    over a run of stray bytes.
    """

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int], tags: Mapping[int, str] | None = None) -> None:
        self._tokenizer = tokenizer
        self._tags = tags or {}
        self._sent = 0  # characters of the window
        self._withheld = 0  # replacement characters from before the window, which wait for text to follow them
        self._restart(prompt)

    @property
    def is_inside_character(self) -> bool:
        return self._decode(self._window).endswith(_INCOMPLETE)

    def push(self, token: int) -> str:
        """The text that this token completes. Special tokens have none, except for the `tags`."""
        if token in self._tags:
            return self._tags[token]
        self._window.append(token)
        decoded = self._decode(self._window)
        complete = decoded.rstrip(_INCOMPLETE)
        fresh = complete[self._sent :]
        self._sent += len(fresh)
        if fresh:
            fresh, self._withheld = _INCOMPLETE * self._withheld + fresh, 0
        if fresh and complete == decoded:
            self._restart(self._window)
        elif not self._decode([token, token]):  # Twice, since a first space may be stripped.
            self._window.pop()
        elif len(self._window) > _LONGEST_WINDOW:
            self._shorten(len(decoded))
        return fresh

    def _shorten(self, characters: int) -> None:
        """Drops the start of the window, which has `characters` in all. Only its last one can still change."""
        del self._window[:-_CONTEXT_TOKENS]
        sent = self._sent - (characters - len(self._decode(self._window)))
        self._sent, self._withheld = max(sent, 0), self._withheld + max(-sent, 0)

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
