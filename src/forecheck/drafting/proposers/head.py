"""Drafting with a head: a small network that reads the target's hidden states, and uses the target's KV cache."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self

import numpy as np

from forecheck.backends.costs import CostModel
from forecheck.backends.native import NativeBackend
from forecheck.backends.protocol import Logits, Row
from forecheck.backends.sequence_cache import SequenceCache
from forecheck.drafting.budget import RowBudget
from forecheck.drafting.draft_token import DraftToken
from forecheck.drafting.proposers.base import TargetOutput
from forecheck.drafting.proposers.stepping import SteppingProposer
from forecheck.drafting.shortlist import Shortlist
from forecheck.drafting.tree import DraftTree
from forecheck.models.heads.head import DRAFT_STAGE, Head
from forecheck.sampling.sampler import Sampler


class LoadedHead(NamedTuple):
    head: Head
    backend: NativeBackend  # the target's backend, whose graph holds the head
    costs: CostModel
    has_shortlist: bool


class HeadProposer(SteppingProposer):
    """Steps a head token by token, as for MTP and EAGLE. Each row starts from the hidden state of its parent."""

    uses_target_state = True

    def __init__(self, max_length: int, loaded: LoadedHead, cache: SequenceCache, sampler: Sampler) -> None:
        """`cache` is the request's sequence in the target's KV cache."""
        super().__init__(max_length, loaded.costs, supports_trees=True, cache=cache, sampler=sampler)
        self._loaded = loaded
        # A batch may queue thousands of requests, so a shortlist exists only from a request's first token to its end.
        self._shortlist: Shortlist | None = None
        self._target_logits: Logits | None = None  # from the last pass, until the accepted rows are known

    @classmethod
    def observe(cls, outputs: Mapping[Self, TargetOutput]) -> None:
        for proposer, output in outputs.items():
            if proposer._loaded.has_shortlist and len(output.logits):
                proposer._shortlist = proposer._shortlist or Shortlist(output.logits.shape[1])
                proposer._target_logits = np.asarray(output.logits)

    @classmethod
    def expand(cls, batch: Mapping[Self, Sequence[DraftToken]]) -> None:
        # A row needs its parent's hidden state, so tokens that a grammar forces take a pass each.
        while ready := {head: nodes for head in batch if (nodes := list(filter(head._is_runnable, batch[head])))}:
            rows = [proposer._row(node) for proposer, nodes in ready.items() for node in nodes]
            logits = cls._run(DRAFT_STAGE, rows, {proposer: len(nodes) for proposer, nodes in ready.items()})
            proposals = {proposer: proposer._proposals(logits[proposer], nodes) for proposer, nodes in ready.items()}
            for proposer, nodes in ready.items():
                for node, proposal in zip(nodes, proposals[proposer], strict=True):
                    proposer.add_children(node, proposal)

    def commit(self, accepted: Sequence[DraftToken]) -> None:
        self._update_shortlist([0, *(node.row or 0 for node in accepted)])  # The root has row 0.

    def finish(self, output_tokens: Sequence[int]) -> None:
        self._shortlist = self._target_logits = None

    @classmethod
    def _run(cls, stage: int, rows: Sequence[Row], num_rows: Mapping[Self, int]) -> dict[Self, Logits]:
        """Runs one stage of the head, and splits the logits among the proposers by their `num_rows`."""
        counts = list(num_rows.values())
        flags = [head._shortlist.flags(head._tree.tokens) for head in num_rows if head._shortlist]
        shortlists = np.repeat(flags, counts, axis=0) if flags else None
        logits = next(iter(num_rows))._loaded.backend.run_head(stage, rows, shortlists)
        return dict(zip(num_rows, np.split(logits, np.cumsum(counts)[:-1]), strict=True))

    def _begin(self, tree: DraftTree, budget: RowBudget) -> None:
        super()._begin(tree, budget)
        self._slots = {}
        self._update_shortlist([0])  # The last pass of a prefill has no commit.

    def _update_shortlist(self, rows: list[int]) -> None:
        if self._shortlist and self._target_logits is not None:
            self._shortlist.update(self._target_logits, rows)
        self._target_logits = None

    def _can_expand(self, node: DraftToken) -> bool:
        return super()._can_expand(node) and (self._tree.is_fixed or self._is_runnable(node))

    def _is_runnable(self, node: DraftToken) -> bool:
        return not self.is_expanded(node) and (not node.depth or self.is_expanded(node.parent))

    def _row(self, node: DraftToken) -> Row:
        self._slots[node] = len(self._cache.tokens) + len(self._slots)
        if not node.depth:
            return self._cache.rows([node.token], wants_logits=True)[0]
        return Row(node.token, self._cache.sequence, self._slots[node.parent], True)
