"""Drafting from the answers to earlier requests, which may have been another client's."""

from collections.abc import Mapping, Sequence
from typing import Self

from forecheck.drafting.answer_index import AnswerIndex, AnswerIndexes
from forecheck.drafting.budget import RowBudget
from forecheck.drafting.draft_token import DraftToken, Origin
from forecheck.drafting.proposers.base import Proposer, TargetOutput, copy_chance
from forecheck.drafting.tree import DraftTree


class SharedLookupProposer(Proposer):
    origin: Origin = "lookup"
    rank = 2
    is_private = True

    def __init__(self, indexes: AnswerIndexes, cache_salt: str | None) -> None:
        self._indexes, self._cache_salt = indexes, cache_salt
        self._offset = 0  # from a place in the request to that of its last match in the index

    @property
    def _index(self) -> AnswerIndex:
        return self._indexes.for_salt(self._cache_salt)

    @classmethod
    def read(cls, readings: Mapping[Self, TargetOutput]) -> None:
        for index in {lookup._index for lookup in readings}:
            index.catch_up()

    @classmethod
    def propose(cls, trees: Mapping[Self, DraftTree], budget: RowBudget) -> None:
        for lookup, tree in trees.items():
            length = len(tree.tokens)
            places, match = lookup._index.find(tree.tokens, length + lookup._offset)
            if places:
                lookup._offset = places[0] - length
                tree.add_chain(lookup._index.continuation(places, tree.depth), match, lookup)

    def finish(self, output_tokens: Sequence[int]) -> None:
        self._index.add(output_tokens)

    def claim(self, guess: DraftToken) -> float:
        """A short match with another text means less than one with the request's own. No model has read that text."""
        copying = copy_chance(guess.match or 0, half_match=6)
        return copying if guess.confidence is None else max(copying, guess.confidence)
