"""Drafting from the answers to earlier requests, which may have been another client's."""

from collections.abc import Mapping, Sequence
from typing import Self

from forecheck.drafting.answer_index import AnswerIndex, AnswerIndexes
from forecheck.drafting.budget import RowBudget
from forecheck.drafting.guess import Guess, Origin
from forecheck.drafting.proposers.base import Proposer, Reading, copy_chance
from forecheck.drafting.tree import DraftTree


class SharedLookup(Proposer):
    origin: Origin = "lookup"
    rank = 2
    is_private = True

    def __init__(self, tokens: Sequence[int], indexes: AnswerIndexes, cache_salt: str | None) -> None:
        self._tokens = tokens  # the request's, which grow in place
        self._prompt_length = len(tokens)
        self._indexes, self._cache_salt = indexes, cache_salt
        self._offset = 0  # from a place in the request to that of its last match in the index

    @property
    def _index(self) -> AnswerIndex:
        return self._indexes.for_salt(self._cache_salt)

    @classmethod
    def read(cls, readings: Mapping[Self, Reading]) -> None:
        for index in {lookup._index for lookup in readings}:
            index.catch_up()

    @classmethod
    def propose(cls, trees: Mapping[Self, DraftTree], budget: RowBudget) -> None:
        for lookup, tree in trees.items():
            length = len(lookup._tokens)
            places, match = lookup._index.find(lookup._tokens, length + lookup._offset)
            if places:
                lookup._offset = places[0] - length
                tree.add_chain(lookup._index.continuation(places, tree.depth), match, lookup)

    def finish(self) -> None:
        self._index.add(self._tokens[self._prompt_length :])

    def claim(self, guess: Guess) -> float:
        """A short match with another text means less than one with the request's own. No model has read that text."""
        copying = copy_chance(guess.match or 0, half_match=6)
        return copying if guess.confidence is None else max(copying, guess.confidence)
