"""Drafting with a head that guesses a whole block in one pass."""

import math
from collections.abc import Mapping, Sequence
from typing import Self

from forecheck.backends.protocol import Logits, Row
from forecheck.drafting.budget import RowBudget
from forecheck.drafting.draft_token import DraftToken
from forecheck.drafting.proposers.head import HeadProposer
from forecheck.drafting.proposers.stepping import Step, expected_gain
from forecheck.drafting.tree import LOWEST_PRICE, DraftTree
from forecheck.models.heads.head import BIAS_STAGE, DRAFT_STAGE


class BlockProposer(HeadProposer):
    """A block is bought as one row. The tree then grows from it for next to nothing, below any guess of any source."""

    _budget: RowBudget  # of the pass in hand

    @classmethod
    def expand(cls, places: Mapping[Self, Sequence[DraftToken]]) -> None:
        blocks = [proposer._block() for proposer in places]
        logits = cls._run(
            DRAFT_STAGE, [row for block in blocks for row in block], {each: each._depth for each in places}
        )
        for proposer in places:
            proposer._grow(logits[proposer])

    def deepest(self) -> int:
        return self._loaded.head.guesses

    def _begin(self, tree: DraftTree, budget: RowBudget) -> None:
        super()._begin(tree, budget)
        self._budget = budget

    def _is_ready(self, guess: DraftToken) -> bool:
        return not self.has_read(guess)

    def _next_step(self, price: float) -> Step | None:
        if self.has_read(self._tree.root) or not super()._next_step(price):
            return None
        if self._tree.is_fixed:
            return Step([self._tree.root], math.inf)
        # By depth: the chance that no other source has the right guess.
        missing = [1.0] * (self._tree.depth + 1)
        for guess in self._tree.guesses:
            missing[guess.depth] -= guess.path_probability
        hit = self._tree.acceptance.first_choice()
        reached = [hit ** (depth - 1) * missing[depth] for depth in range(1, self._depth + 1)]
        return Step([self._tree.root], sum(expected_gain(each, self._outlook, price) for each in reached))

    def _block(self) -> list[Row]:
        """It is always whole, as in training, since each row sees the later ones."""
        head = self._loaded.head
        rows = self._cache.rows([self._tree.root.token if token is None else token for token in head.block], False)
        first = len(rows) - head.guesses
        return [row._replace(wants_logits=first <= index < first + self._depth) for index, row in enumerate(rows)]

    def _grow(self, by_depth: Logits) -> None:
        """`by_depth` is [depth, vocabulary]."""
        places = self._tree.guesses[:1]
        while places:
            logits = by_depth[[guess.depth for guess in places]]
            if self._loaded.head.has_bias:
                rows = [Row(guess.token, self._cache.sequence, None, True) for guess in places]
                logits += self._run(BIAS_STAGE, rows, {self: len(rows)})[self]
            for guess, proposal in zip(places, self._proposals(logits, places), strict=True):
                self._slots[guess] = 0
                self.add_children(guess, proposal)
            step = super()._next_step(self._budget.next_price())
            places = step.places if step and step.gain > LOWEST_PRICE else []
