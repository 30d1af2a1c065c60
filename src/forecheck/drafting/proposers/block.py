"""Drafting with a head that predicts a whole block of positions in one pass, as DFlash and DSpark do."""

import math
from collections.abc import Mapping, Sequence
from typing import Self

from forecheck.backends.protocol import Logits, Row
from forecheck.drafting.draft_token import DraftToken
from forecheck.drafting.proposers.head import HeadProposer
from forecheck.drafting.proposers.stepping import DraftStep, expected_gain
from forecheck.models.heads.head import BIAS_STAGE, DRAFT_STAGE


class BlockProposer(HeadProposer):
    """Pays for a block as one step. Its logits then expand any proposer's node, at almost no further cost."""

    @classmethod
    def expand(cls, batch: Mapping[Self, Sequence[DraftToken]]) -> None:
        rows = [row for proposer in batch for row in proposer._block_rows()]
        logits = cls._run(DRAFT_STAGE, rows, {proposer: proposer._depth_limit for proposer in batch})
        for proposer in batch:
            proposer._grow(logits[proposer])

    def max_draft_depth(self) -> int:
        return self._loaded.head.num_draft_tokens

    def _is_runnable(self, node: DraftToken) -> bool:
        return not self.is_expanded(node)

    def _next_step(self, price: float) -> DraftStep | None:
        if self.is_expanded(self._tree.root) or not super()._next_step(price):
            return None
        if self._tree.is_fixed:
            return DraftStep([self._tree.root], math.inf)
        # By depth: the probability that no other proposer has the right token.
        missing = [1.0] * (self._tree.max_depth + 1)
        for node in self._tree.nodes:
            missing[node.depth] -= node.path_prob
        accept_prob = self._tree.acceptance.top_choice_prob()
        path_probs = [accept_prob ** (depth - 1) * missing[depth] for depth in range(1, self._depth_limit + 1)]
        return DraftStep([self._tree.root], sum(expected_gain(prob, self._forecast, price) for prob in path_probs))

    def _block_rows(self) -> list[Row]:
        """The head's input rows. The block is always whole, as in training, since each row attends to later ones."""
        head = self._loaded.head
        rows = self._cache.rows(
            [self._tree.root.token if token is None else token for token in head.block_inputs], False
        )
        first = len(rows) - head.num_draft_tokens
        return [row._replace(wants_logits=first <= index < first + self._depth_limit) for index, row in enumerate(rows)]

    def _grow(self, block_logits: Logits) -> None:
        """Expands the tree from the block's logits [depth, vocabulary], for as long as that pays."""
        nodes = self._tree.nodes[:1]
        while nodes:
            logits = block_logits[[node.depth for node in nodes]]
            if self._loaded.head.has_bias:
                rows = [Row(node.token, self._cache.sequence, None, True) for node in nodes]
                logits += self._run(BIAS_STAGE, rows, {self: len(rows)})[self]
            for node, proposal in zip(nodes, self._proposals(logits, nodes), strict=True):
                self._slots[node] = 0
                self.add_children(node, proposal)
            step = super()._next_step(self._budget.next_price())
            nodes = step.nodes if step and step.gain > self._budget.min_price else []
