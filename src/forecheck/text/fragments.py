"""Tokenises a few bytes from the middle of a text. They may begin or end inside a character."""

import contextlib
from functools import lru_cache

from tokenizers import Tokenizer

from forecheck.text.token_bytes import TokenBytes

# Some tokenizers put a space before any text. This prefix absorbs that space, and merges with nothing after it.
_ANCHOR = b"\x01"
_MAX_TOKEN_BYTES = 48  # in bytes: how far the longest-match fallback looks
_CACHE_SIZE = 1 << 13


class FragmentTokenizer:
    def __init__(self, tokenizer: Tokenizer, vocab_size: int) -> None:
        """`vocab_size` is the model's, which may be less than the tokenizer's. No higher id is ever returned."""
        self._tokenizer, self._vocab_size = tokenizer, vocab_size
        self._bytes = TokenBytes(tokenizer)
        self.specials = self._bytes.specials
        self.bytes_of = lru_cache(None)(self._bytes.of)
        self.encode = lru_cache(_CACHE_SIZE)(self._encode)
        self._anchor = b"" if self.decode(self._tokenise(b"a")) == b"a" else _ANCHOR
        self._anchor_length = len(self._tokenise(self._anchor))

    def decode(self, tokens: tuple[int, ...]) -> bytes:
        return b"".join(map(self.bytes_of, tokens))

    def _encode(self, data: bytes) -> tuple[int, ...]:
        """Uses the tokenizer if the bytes are UTF-8 and survive a round trip, and greedy longest match otherwise."""
        with contextlib.suppress(UnicodeDecodeError):
            tokens = self._tokenise(self._anchor + data)[self._anchor_length :]
            if self.decode(tokens) == data and all(token < self._vocab_size for token in tokens):
                return tokens
        matched, start = [], 0
        while start < len(data):
            for end in range(min(len(data), start + _MAX_TOKEN_BYTES), start, -1):
                if (token := self._bytes.find(data[start:end])) is not None and token < self._vocab_size:
                    matched.append(token)
                    break
            start = end  # A byte that has no token is left out.
        return tuple(matched)

    def _tokenise(self, data: bytes) -> tuple[int, ...]:
        return tuple(self._tokenizer.encode(data.decode(), add_special_tokens=False).ids)
