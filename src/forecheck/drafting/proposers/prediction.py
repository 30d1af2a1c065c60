"""Drafting from a prediction: text that the caller expects the answer to resemble."""

import math
from array import array
from collections.abc import Mapping, Sequence
from typing import Self

import numpy as np

from forecheck.drafting.budget import RowBudget
from forecheck.drafting.draft_token import DraftToken, Origin
from forecheck.drafting.proposers.base import Proposer, copy_accept_prob
from forecheck.drafting.tree import DraftTree

_NGRAM_LENGTHS = (1, 3)
# How many occurrences of an n-gram are tried on each side of the anchor.
_NEIGHBOURS = 16
_MAX_MATCH = 32
# A match this long is taken to be no coincidence, and moves the anchor.
_ANCHOR_MATCH = 4


class PredictionProposer(Proposer):
    """Follows the answer through the predicted tokens, and finds its position again after an edit.

    Code repeats itself, so the longest match alone would often jump to a lookalike. So a position also scores for
    being near the anchor, where the two texts last surely agreed, and more for being ahead of it than behind.
    """

    origin: Origin = "prediction"
    propose_order = 0

    def __init__(self, prompt_length: int, predicted: "array[int]") -> None:
        """`predicted` is never modified, so requests may share it."""
        self._predicted = predicted
        self._prompt_length = prompt_length
        self._anchor = 0  # an index into the predicted tokens
        self._num_seen_tokens = prompt_length

    @classmethod
    def propose(cls, trees: Mapping[Self, DraftTree], budget: RowBudget) -> None:
        for prediction, tree in trees.items():
            index, match_length = prediction._align(tree.tokens)
            chain = prediction._predicted[index : index + tree.max_depth]
            tree.add_chain(chain, match_length, prediction)
            tree.credit(chain, cls.origin)

    def accept_prior(self, node: DraftToken) -> float:
        # The caller's word counts as one more matched token. A draft model has not seen this text, so cannot lower it.
        copy_prob = copy_accept_prob((node.match_length or 0) + 1)
        return copy_prob if node.confidence is None else max(copy_prob, node.confidence)

    def _align(self, tokens: Sequence[int]) -> tuple[int, int]:
        """The index in the prediction that the answer has reached, and the length of the match there."""
        predicted = self._predicted
        for token in tokens[self._num_seen_tokens :]:
            if self._anchor == len(predicted) or token != predicted[self._anchor]:
                break
            self._anchor += 1
        self._num_seen_tokens = len(tokens)

        recent = tokens[max(self._prompt_length, len(tokens) - _MAX_MATCH) :]
        matches = {self._anchor: self._match_length(recent, self._anchor)}
        if matches[self._anchor] < len(recent):
            matches |= {index: self._match_length(recent, index) for index in self._candidates(recent)}
        index = max(matches, key=lambda index: matches[index] - self._distance_penalty(index))
        if matches[index] >= _ANCHOR_MATCH:
            self._anchor = index
        return index, matches[index]

    def _candidates(self, recent: Sequence[int]) -> set[int]:
        """The indexes near the anchor that follow an occurrence of the answer's last token, or of its last few."""
        predicted, indexes = np.asarray(self._predicted), set[int]()
        ends = np.flatnonzero(predicted == recent[-1]) + 1
        for length in _NGRAM_LENGTHS:
            for back in range(2, min(length, len(recent)) + 1):
                ends = ends[(ends >= back) & (predicted.take(ends - back, mode="clip") == recent[-back])]
            middle = ends.searchsorted(self._anchor, side="right")
            indexes.update(ends[max(0, middle - _NEIGHBOURS) : middle + _NEIGHBOURS].tolist())
        return indexes

    def _match_length(self, recent: Sequence[int], index: int) -> int:
        """How many of the answer's `recent` tokens equal the predicted ones before `index`."""
        limit = min(len(recent), index)
        return next((n for n in range(limit) if recent[-1 - n] != self._predicted[index - 1 - n]), limit)

    def _distance_penalty(self, index: int) -> float:
        """The penalty for the distance from the anchor, in matched tokens."""
        distance = index - self._anchor
        return 0.15 * math.log2(1 + abs(distance)) + (0.5 if distance < 0 else 0)
