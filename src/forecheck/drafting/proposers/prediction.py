"""Drafting from text that the answer is expected to resemble."""

import math
from array import array
from collections.abc import Mapping, Sequence
from typing import Self

import numpy as np

from forecheck.drafting.budget import RowBudget
from forecheck.drafting.draft_token import DraftToken, Origin
from forecheck.drafting.proposers.base import Proposer, copy_chance
from forecheck.drafting.tree import DraftTree

_KEY_LENGTHS = (1, 3)
# How many occurrences of a key are tried, on each side of the last sure place.
_NEIGHBOURS = 16
_LONGEST_MATCH = 32
# A match this long is taken for the right place, and not for a coincidence.
_SURE_MATCH = 4


class PredictionProposer(Proposer):
    """Follows the answer through the expected tokens, and finds its place again after an edit.

    Code repeats itself, so the longest match alone would often jump to a lookalike. Nearness to
    the last sure place counts too, and ahead of it more than behind.
    """

    origin: Origin = "prediction"
    rank = 0

    def __init__(self, prompt_length: int, expected: "array[int]") -> None:
        """`expected` is only read, so answers may share it."""
        self._expected = expected
        self._prompt_length = prompt_length
        self._sure = 0  # a place in the expected tokens
        self._followed = prompt_length  # how many tokens of the request have been seen

    @classmethod
    def propose(cls, trees: Mapping[Self, DraftTree], budget: RowBudget) -> None:
        for prediction, tree in trees.items():
            place, match = prediction._find_place(tree.tokens)
            run = prediction._expected[place : place + tree.depth]
            tree.add_chain(run, match, prediction)
            tree.credit(run, cls.origin)

    def claim(self, guess: DraftToken) -> float:
        # Someone vouched for it, which is worth a token of match. No model has read that text.
        copying = copy_chance((guess.match or 0) + 1)
        return copying if guess.confidence is None else max(copying, guess.confidence)

    def _find_place(self, tokens: Sequence[int]) -> tuple[int, int]:
        """Where the answer is in the expected tokens, and the length of the match."""
        expected = self._expected
        for token in tokens[self._followed :]:
            if self._sure == len(expected) or token != expected[self._sure]:
                break
            self._sure += 1
        self._followed = len(tokens)

        recent = tokens[max(self._prompt_length, len(tokens) - _LONGEST_MATCH) :]
        matches = {self._sure: self._match(recent, self._sure)}
        if matches[self._sure] < len(recent):
            matches |= {place: self._match(recent, place) for place in self._candidates(recent)}
        place = max(matches, key=lambda place: matches[place] - self._remoteness(place))
        if matches[place] >= _SURE_MATCH:
            self._sure = place
        return place, matches[place]

    def _candidates(self, recent: Sequence[int]) -> set[int]:
        """Where the last token, and the last few, end in the expected text."""
        expected, places = np.asarray(self._expected), set[int]()
        ends = np.flatnonzero(expected == recent[-1]) + 1
        for length in _KEY_LENGTHS:
            for back in range(2, min(length, len(recent)) + 1):
                ends = ends[(ends >= back) & (expected.take(ends - back, mode="clip") == recent[-back])]
            middle = ends.searchsorted(self._sure, side="right")
            places.update(ends[max(0, middle - _NEIGHBOURS) : middle + _NEIGHBOURS].tolist())
        return places

    def _match(self, recent: Sequence[int], place: int) -> int:
        """How many of the recent tokens agree with those before `place`."""
        limit = min(len(recent), place)
        return next((n for n in range(limit) if recent[-1 - n] != self._expected[place - 1 - n]), limit)

    def _remoteness(self, place: int) -> float:
        """In tokens of match that it takes to outweigh the distance."""
        distance = place - self._sure
        return 0.15 * math.log2(1 + abs(distance)) + (0.5 if distance < 0 else 0)
