"""Turns tokens into text as they arrive."""

from collections.abc import Mapping, Sequence

from tokenizers import Tokenizer

_INCOMPLETE = "\ufffd"
# Enough tokens to hold a whole character, however it is split.
_CONTEXT_TOKENS = 4
# A run of invalid bytes, or of tokens that all end inside a character, is trimmed at this many tokens.
_MAX_WINDOW = 32


class Detokenizer:
    """Decodes each new token together with the tokens just before it, which are called the window.

    A token's text can depend on its neighbours: on a leading space, or on a character split into bytes. An
    unfinished character waits for its last byte, and is dropped if the answer ends first.

    The tokenizer's own `DecodeStream` repeats a prompt that ends inside a character, and takes quadratic time
    over a run of stray bytes.
    """

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int], tags: Mapping[int, str] | None = None) -> None:
        self._tokenizer = tokenizer
        self._tags = tags or {}
        self._num_sent = 0  # how many characters of the window have been returned
        self._num_withheld = 0  # replacement characters from before the window, which wait for text to follow them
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
        new_text = complete[self._num_sent :]
        self._num_sent += len(new_text)
        if new_text:
            new_text, self._num_withheld = _INCOMPLETE * self._num_withheld + new_text, 0
        if new_text and complete == decoded:
            self._restart(self._window)
        elif not self._decode([token, token]):  # Twice, since a first space may be stripped.
            self._window.pop()
        elif len(self._window) > _MAX_WINDOW:
            self._shorten(len(decoded))
        return new_text

    def _shorten(self, characters: int) -> None:
        """Drops the start of the window, whose text has `characters` in all. Only the last of them can change."""
        del self._window[:-_CONTEXT_TOKENS]
        sent = self._num_sent - (characters - len(self._decode(self._window)))
        self._num_sent, self._num_withheld = max(sent, 0), self._num_withheld + max(-sent, 0)

    def _restart(self, tokens: Sequence[int]) -> None:
        """Keeps as context the fewest last tokens that do not begin inside a character."""
        for length in range(1, _CONTEXT_TOKENS + 1):
            self._window = list(tokens[-length:])
            decoded = self._decode(self._window)
            if not decoded.startswith(_INCOMPLETE):
                break
        self._num_sent = len(decoded.rstrip(_INCOMPLETE))

    def _decode(self, tokens: Sequence[int]) -> str:
        return str(self._tokenizer.decode(list(tokens), skip_special_tokens=True))
