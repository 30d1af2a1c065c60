"""N-gram indexes of an engine's earlier answers, of a fixed size, for lookup across requests."""

import functools
from array import array
from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

CAPACITY = 1 << 19  # tokens
_MIN_MATCH = 3
_MAX_MATCH = 32
_BUCKETS = 1 << 17
# One index for each request that can be running. Each takes up to 7 MB.
_MAX_SALTS = 32
# Only this many of the latest positions with the same hash are compared.
_MAX_CANDIDATES = 48
# More tokens than one pass can generate, and still only a tenth of a millisecond's work.
_TOKENS_PER_STEP = 256
_SEPARATOR = -1  # stands between two answers
_LOOKBACK = np.arange(1, _MAX_MATCH + 1)


class AnswerIndex:
    """A ring buffer of tokens with hash chains, as in zlib: each position links to the last with the same 3-gram.

    Positions count every token ever added, so a position's number shows whether it has been overwritten.
    """

    def __init__(self) -> None:
        self._ring = np.zeros(CAPACITY, np.int32)
        self._previous = np.zeros(CAPACITY, np.int64).data
        self._heads = np.zeros(_BUCKETS, np.int64).data
        self._end = self._indexed = 0

    def add(self, answer: Sequence[int]) -> None:
        """Copies an answer into the ring. `index_some` hashes it later, in steps, so that no pass is delayed."""
        tokens = np.append(np.frombuffer(array("i", answer[-CAPACITY // 2 :]), np.intc), _SEPARATOR)
        self._ring[np.arange(self._end, self._end + len(tokens)) % CAPACITY] = tokens
        self._end += len(tokens)

    def index_some(self) -> None:
        start = max(self._indexed, self._end - CAPACITY + _MIN_MATCH)
        if (end := min(self._end, start + _TOKENS_PER_STEP)) == start:
            return
        tokens = self._ring[np.arange(start - _MIN_MATCH, end) % CAPACITY].tolist()
        for position, key in zip(range(start, end), zip(tokens, tokens[1:], tokens[2:], strict=False), strict=False):
            bucket = hash(key) % _BUCKETS
            self._previous[position % CAPACITY], self._heads[bucket] = self._heads[bucket], position
        self._indexed = end

    def find(self, text: Sequence[int], hint: int) -> tuple[list[int], int]:
        """The positions that follow the longest matches of the text's suffix, latest first, and the match's length.

        `hint` is one more position to try, so that a long match is not lost among many short ones.
        """
        recent, oldest = text[-_MAX_MATCH:], max(0, self._end - CAPACITY)
        positions, position = list[int](), self._heads[hash(tuple(recent[-_MIN_MATCH:])) % _BUCKETS]
        while position > oldest and len(positions) < _MAX_CANDIDATES:
            positions.append(position)
            position = self._previous[position % CAPACITY]
        if oldest < hint < self._end and hint not in positions:
            positions.append(hint)
        if not positions:
            return [], 0
        before = self._ring[(np.array(positions)[:, None] - _LOOKBACK[: len(recent)]) % CAPACITY]  # [positions, recent]
        matches = np.logical_and.accumulate(before == recent[::-1], 1).sum(1).tolist()
        if (longest := max(matches)) < _MIN_MATCH:
            return [], 0
        return [position for position, match in zip(positions, matches, strict=True) if match == longest], longest

    def continuation(self, positions: Sequence[int], limit: int) -> Iterator[int]:
        """Yields the most common next token after `positions`, and goes on with the positions that had it."""
        runs = self._ring[(np.array(positions)[:, None] + np.arange(limit)) % CAPACITY].tolist()
        for depth in range(limit):
            if not (counts := Counter(run[depth] for run in runs if run[depth] != _SEPARATOR)):
                return
            ((token, _),) = counts.most_common(1)
            yield token
            runs = [run for run in runs if run[depth] == token]


class AnswerIndexes:
    """An index for each `cache_salt`. Beyond `_MAX_SALTS`, the least recently used index is dropped."""

    def __init__(self) -> None:
        self.for_salt = functools.lru_cache(_MAX_SALTS)(lambda salt: AnswerIndex())

    def clear(self) -> None:
        self.for_salt.cache_clear()
