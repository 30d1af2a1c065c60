"""The part of a large vocabulary that a draft head scores.

A fixed list of frequent tokens would be English. This one follows what the target has lately found plausible in the
request at hand, so it serves any language, and tells nothing of another request.
"""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from forecheck._core import LISTED_BLOCK
from forecheck.backends.protocol import Logits

_SHARE = 0.25
_FEWEST_LISTED = 16384
_MEMORY = 0.98  # for each token
# A token that is unlikely now may well come soon, so probabilities count by this root.
_FLATTENING = 0.25
# Tokenizers number the frequent tokens first. About this many blocks rank with those of the text.
_FREQUENT_BLOCKS = 32


def listed_tokens(vocab_size: int) -> int:
    return min(vocab_size, max(_FEWEST_LISTED, round(_SHARE * vocab_size)))


class Shortlist:
    def __init__(self, vocab_size: int) -> None:
        self._starts = np.arange(0, vocab_size, LISTED_BLOCK)  # [blocks], as are the scores
        self._size = math.ceil(listed_tokens(vocab_size) / LISTED_BLOCK)
        self._lasting = (_FREQUENT_BLOCKS / np.arange(1, self._starts.size + 1, dtype=np.float32)) ** 2
        self._recent = np.zeros_like(self._lasting)
        self._counted = 0
        self._flags: NDArray[np.uint8] | None = None

    def update(self, logits: Logits, rows: Sequence[int]) -> None:
        """Takes the target's logits [rows, vocabulary], and the rows from which it wrote."""
        for row in rows:
            best = np.maximum.reduceat(logits[row], self._starts)
            self._recent = _MEMORY * self._recent + np.exp(_FLATTENING * (best - best.max()))
        self._flags = None

    def flags(self, tokens: Sequence[int]) -> NDArray[np.uint8]:
        """Which blocks of the vocabulary to score after the request's `tokens`."""
        if self._flags is None:
            seen = np.array(tokens[self._counted :], np.intp) // LISTED_BLOCK
            self._lasting[seen] = np.maximum(self._lasting[seen], 1)
            self._counted, self._flags = len(tokens), np.zeros(self._starts.size, np.uint8)
            self._flags[np.argpartition(self._lasting + self._recent, -self._size)[-self._size :]] = 1
        return self._flags
