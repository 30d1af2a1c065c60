"""Bounded indexes of an engine's earlier answers."""

import functools
from array import array
from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

CAPACITY = 1 << 19  # tokens
SHORTEST_MATCH = 3
LONGEST_MATCH = 32
_BUCKETS = 1 << 17
# As many as there can be running requests. Each index takes up to 7 MB.
_MOST_SALTS = 32
# Of the places that share a key, the latest so many are compared.
_CANDIDATES = 48
# More than a pass can write, and still only a tenth of a millisecond's work.
_INDEXED_AT_ONCE = 256
_GAP = -1  # between answers
_BACKWARDS = np.arange(1, LONGEST_MATCH + 1)


class AnswerIndex:
    """A ring of tokens, in which each place links to the one before it that has the same last three, as in zlib.

    A place counts all the tokens that were ever added before it, so an overwritten one is known by its number.
    """

    def __init__(self) -> None:
        self._ring = np.zeros(CAPACITY, np.int32)
        self._earlier = np.zeros(CAPACITY, np.int64).data
        self._latest = np.zeros(_BUCKETS, np.int64).data
        self._end = self._indexed = 0

    def add(self, answer: Sequence[int]) -> None:
        """Only copies it. `catch_up` indexes it bit by bit."""
        tokens = np.append(np.frombuffer(array("i", answer[-CAPACITY // 2 :]), np.intc), _GAP)
        self._ring[np.arange(self._end, self._end + len(tokens)) % CAPACITY] = tokens
        self._end += len(tokens)

    def catch_up(self) -> None:
        start = max(self._indexed, self._end - CAPACITY + SHORTEST_MATCH)
        if (end := min(self._end, start + _INDEXED_AT_ONCE)) == start:
            return
        tokens = self._ring[np.arange(start - SHORTEST_MATCH, end) % CAPACITY].tolist()
        for place, key in zip(range(start, end), zip(tokens, tokens[1:], tokens[2:], strict=False), strict=False):
            bucket = hash(key) % _BUCKETS
            self._earlier[place % CAPACITY], self._latest[bucket] = self._latest[bucket], place
        self._indexed = end

    def find(self, text: Sequence[int], hint: int) -> tuple[list[int], int]:
        """The places that follow the longest copies of the text's end, the latest first, and that length.

        The `hint` is one more place to try, so that a long match is not lost among many short ones.
        """
        recent, oldest = text[-LONGEST_MATCH:], max(0, self._end - CAPACITY)
        places, place = list[int](), self._latest[hash(tuple(recent[-SHORTEST_MATCH:])) % _BUCKETS]
        while place > oldest and len(places) < _CANDIDATES:
            places.append(place)
            place = self._earlier[place % CAPACITY]
        if oldest < hint < self._end and hint not in places:
            places.append(hint)
        if not places:
            return [], 0
        before = self._ring[(np.array(places)[:, None] - _BACKWARDS[: len(recent)]) % CAPACITY]  # [places, recent]
        matches = np.logical_and.accumulate(before == recent[::-1], 1).sum(1).tolist()
        if (longest := max(matches)) < SHORTEST_MATCH:
            return [], 0
        return [place for place, match in zip(places, matches, strict=True) if match == longest], longest

    def continuation(self, places: Sequence[int], limit: int) -> Iterator[int]:
        """Token by token, what most of the places that agree so far go on with."""
        runs = self._ring[(np.array(places)[:, None] + np.arange(limit)) % CAPACITY].tolist()
        for depth in range(limit):
            if not (counts := Counter(run[depth] for run in runs if run[depth] != _GAP)):
                return
            ((token, _),) = counts.most_common(1)
            yield token
            runs = [run for run in runs if run[depth] == token]


class AnswerIndexes:
    """An index for each `cache_salt`. Past the limit, that of the least recently used salt is dropped."""

    def __init__(self) -> None:
        self.for_salt = functools.lru_cache(_MOST_SALTS)(lambda salt: AnswerIndex())

    def clear(self) -> None:
        self.for_salt.cache_clear()
