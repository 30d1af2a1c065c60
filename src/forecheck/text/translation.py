"""Carries text between a target and a draft whose tokenizers differ. No step looks at more than a few tokens."""

from bisect import bisect
from collections.abc import Sequence
from functools import lru_cache
from itertools import takewhile
from operator import eq

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from forecheck.text.fragments import FragmentTokenizer

Tokens = tuple[int, ...]

# How many of a text's last tokens may still merge differently when more text follows.
_OPEN_DRAFT_TOKENS = 2
OPEN_TARGET_TOKENS = 3


class Translator:
    def __init__(self, target: Tokenizer, target_size: int, draft: Tokenizer, draft_size: int) -> None:
        self.target, self.draft = FragmentTokenizer(target, target_size), FragmentTokenizer(draft, draft_size)
        self._draft_tokenizer = draft
        vocabulary = {spelling: token for spelling, token in draft.get_vocab().items() if token < draft_size}
        self._spellings = sorted(vocabulary)
        self._sorted_tokens = np.array([vocabulary[spelling] for spelling in self._spellings], np.intp)
        self.to_target = lru_cache(None)(self._to_target)

    def draft_bytes(self, token: int) -> bytes:
        """The bytes that the draft reads for a target token. A special token that it lacks becomes a line break."""
        spelling = self.target.specials.get(token)
        is_foreign = spelling and self._draft_tokenizer.token_to_id(spelling) is None
        return b"\n" if is_foreign else self.target.bytes_of(token)

    def extend(self, text: Tokens, token: int) -> Tokens:
        """Re-encodes the end of `text`, which is in draft tokens, with the target's `token` appended."""
        closed, open_ = self.split_stable(text)
        return closed + self.draft.encode(self.draft.decode(open_) + self.draft_bytes(token))

    def split_stable(self, text: Tokens) -> tuple[Tokens, Tokens]:
        """Splits draft tokens into a stable start and a tail that may change, with any unfinished character."""
        endings = (self.draft.decode(text[: len(text) - count][-4:]) for count in range(3))
        extra = next((count for count, data in enumerate(endings) if not _is_cut(data)), 3)
        return text[: -_OPEN_DRAFT_TOKENS - extra], text[-_OPEN_DRAFT_TOKENS - extra :]

    def longer_tokens(self, token: int) -> NDArray[np.intp]:
        """The draft tokens whose spelling extends that of the draft's `token`."""
        if not (spelling := self._draft_tokenizer.id_to_token(token)):
            return self._sorted_tokens[:0]
        return self._sorted_tokens[bisect(self._spellings, spelling) : bisect(self._spellings, spelling + "\U0010ffff")]

    def retokenise_tail(self, text: Sequence[int], piece: bytes) -> tuple[int, int | None]:
        """Appends `piece` to the target's `text`. Returns how many last tokens change, and the first new token."""
        recent = tuple(text[-OPEN_TARGET_TOKENS:])
        if piece[:1] == b" " and piece[1:2].strip():  # A word begins.
            recent = ()
        # Drop context that the tokenizer would have split otherwise, since it predicts nothing about the next merge.
        while recent and self.target.encode(self.target.decode(recent)) != recent:
            recent = recent[1:]
        tokens = self.target.encode(self.target.decode(recent) + piece)
        kept = sum(takewhile(bool, map(eq, recent, tokens)))
        return len(recent) - kept, tokens[kept] if kept < len(tokens) else None

    def _to_target(self, token: int) -> int | None:
        """The first target token of a draft token's bytes. None for a special token that the target lacks."""
        tokens = self.target.encode(self.draft.bytes_of(token))
        return None if not tokens or (token in self.draft.specials and len(tokens) > 1) else tokens[0]


def _is_cut(data: bytes) -> bool:
    return data.decode(errors="replace").endswith("\ufffd")
