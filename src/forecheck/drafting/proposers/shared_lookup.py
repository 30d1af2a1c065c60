"""N-gram lookup in the answers to earlier requests, which may have been another client's."""

from collections.abc import Mapping, Sequence
from typing import Self

from forecheck.drafting.answer_index import AnswerIndex, AnswerIndexes
from forecheck.drafting.budget import RowBudget
from forecheck.drafting.draft_token import DraftToken, Origin
from forecheck.drafting.proposers.base import Proposer, TargetOutput, copy_accept_prob
from forecheck.drafting.tree import DraftTree


class SharedLookupProposer(Proposer):
    origin: Origin = "lookup"
    propose_order = 2
    is_private = True

    def __init__(self, indexes: AnswerIndexes, cache_salt: str | None) -> None:
        self._indexes, self._cache_salt = indexes, cache_salt
        self._offset = 0  # from a position in the request to the matching position in the index, at the last match

    @property
    def _index(self) -> AnswerIndex:
        return self._indexes.for_salt(self._cache_salt)

    @classmethod
    def observe(cls, outputs: Mapping[Self, TargetOutput]) -> None:
        for index in {lookup._index for lookup in outputs}:
            index.index_some()

    @classmethod
    def propose(cls, trees: Mapping[Self, DraftTree], budget: RowBudget) -> None:
        for lookup, tree in trees.items():
            length = len(tree.tokens)
            positions, match_length = lookup._index.find(tree.tokens, length + lookup._offset)
            if positions:
                lookup._offset = positions[0] - length
                tree.add_chain(lookup._index.continuation(positions, tree.max_depth), match_length, lookup)

    def finish(self, output_tokens: Sequence[int]) -> None:
        self._index.add(output_tokens)

    def accept_prior(self, node: DraftToken) -> float:
        """A short match means less here than in the request's own text. A draft model has not seen this text."""
        copy_prob = copy_accept_prob(node.match_length or 0, half_length=6)
        return copy_prob if node.confidence is None else max(copy_prob, node.confidence)
