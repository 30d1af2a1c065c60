"""The part of a large vocabulary for which a draft head computes logits, in blocks of consecutive ids.

A fixed list of frequent tokens would suit only English. This list follows what the target has lately found plausible
in one request, so it serves any language, and reveals nothing of another request.
"""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from forecheck._core import LISTED_BLOCK
from forecheck.backends.protocol import Logits

_VOCABULARY_SHARE = 0.25
_MIN_TOKENS = 16384
_TOKEN_DECAY = 0.98
# A token that is unlikely now may well come soon, so probabilities are raised to this power.
_FLATTENING_POWER = 0.25
# Tokenizers number the frequent tokens first. About this many leading blocks score as high as the text's own blocks.
_FREQUENT_BLOCKS = 32


def listed_tokens(vocab_size: int) -> int:
    return min(vocab_size, max(_MIN_TOKENS, round(_VOCABULARY_SHARE * vocab_size)))


class Shortlist:
    def __init__(self, vocab_size: int) -> None:
        self._block_starts = np.arange(0, vocab_size, LISTED_BLOCK)  # [blocks], as are the scores
        self._num_listed = math.ceil(listed_tokens(vocab_size) / LISTED_BLOCK)
        self._base_scores = (_FREQUENT_BLOCKS / np.arange(1, self._block_starts.size + 1, dtype=np.float32)) ** 2
        self._recent_scores = np.zeros_like(self._base_scores)
        self._num_seen_tokens = 0
        self._flags: NDArray[np.uint8] | None = None

    def update(self, logits: Logits, rows: Sequence[int]) -> None:
        """Raises the blocks that the target found plausible in the accepted `rows` of `logits` [rows, vocabulary]."""
        for row in rows:
            best = np.maximum.reduceat(logits[row], self._block_starts)
            self._recent_scores = _TOKEN_DECAY * self._recent_scores + np.exp(_FLATTENING_POWER * (best - best.max()))
        self._flags = None

    def flags(self, tokens: Sequence[int]) -> NDArray[np.uint8]:
        """A flag for each block of the vocabulary: whether to compute its logits after the request's `tokens`."""
        if self._flags is None:
            seen = np.array(tokens[self._num_seen_tokens :], np.intp) // LISTED_BLOCK
            self._base_scores[seen] = np.maximum(self._base_scores[seen], 1)
            self._num_seen_tokens, self._flags = len(tokens), np.zeros(self._block_starts.size, np.uint8)
            scores = self._base_scores + self._recent_scores
            self._flags[np.argpartition(scores, -self._num_listed)[-self._num_listed :]] = 1
        return self._flags
