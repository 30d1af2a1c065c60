"""Drafting with a head, which finds all that it needs in the target's cache."""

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
from forecheck.sampling.rules import Proposal
from forecheck.sampling.sampler import Sampler


class LoadedHead(NamedTuple):
    head: Head
    backend: NativeBackend  # the target's
    costs: CostModel
    has_shortlist: bool


class HeadProposer(SteppingProposer):
    """For a head that guesses token by token, each from the state that it made for the one before."""

    uses_target_state = True

    def __init__(self, end: int, loaded: LoadedHead, cache: SequenceCache, sampler: Sampler) -> None:
        """`cache` is the request's text in the target."""
        super().__init__(end, loaded.costs, supports_trees=True)
        self._loaded = loaded
        self._cache = cache
        self._sampler = sampler
        # A batch holds thousands of requests at once, so one has a list only from its first token to its end.
        self._shortlist: Shortlist | None = None
        self._slots: dict[DraftToken, int] = {}
        self._checked: Logits | None = None  # the target's logits, until they are committed

    @classmethod
    def read(cls, readings: Mapping[Self, TargetOutput]) -> None:
        for proposer, reading in readings.items():
            if proposer._loaded.has_shortlist and len(reading.logits):
                proposer._shortlist = proposer._shortlist or Shortlist(reading.logits.shape[1])
                proposer._checked = np.asarray(reading.logits)

    @classmethod
    def expand(cls, places: Mapping[Self, Sequence[DraftToken]]) -> None:
        # A row starts from its parent's result, so tokens that a grammar forces take a pass each.
        while ready := {
            proposer: own for proposer in places if (own := list(filter(proposer._is_ready, places[proposer])))
        }:
            rows = [proposer._row(guess) for proposer, own in ready.items() for guess in own]
            logits = cls._run(DRAFT_STAGE, rows, {proposer: len(own) for proposer, own in ready.items()})
            proposals = {proposer: proposer._proposals(logits[proposer], own) for proposer, own in ready.items()}
            for proposer, own in ready.items():
                for guess, proposal in zip(own, proposals[proposer], strict=True):
                    proposer.add_children(guess, proposal)

    def commit(self, root: DraftToken, accepted: Sequence[DraftToken], last_token: int) -> None:
        self._update_shortlist([guess.row or 0 for guess in (root, *accepted)])

    def finish(self, output_tokens: Sequence[int]) -> None:
        self._shortlist = self._checked = None

    def has_read(self, guess: DraftToken) -> bool:
        return guess in self._slots

    def deepest(self) -> int:
        return self._end

    @classmethod
    def _run(cls, stage: int, rows: Sequence[Row], wanted: Mapping[Self, int]) -> dict[Self, Logits]:
        """The logits of each one's `wanted` rows."""
        counts = list(wanted.values())
        flags = [each._shortlist.flags(each._tree.tokens) for each in wanted if each._shortlist]
        shortlists = np.repeat(flags, counts, axis=0) if flags else None
        logits = next(iter(wanted))._loaded.backend.run_head(stage, rows, shortlists)
        return dict(zip(wanted, np.split(logits, np.cumsum(counts)[:-1]), strict=True))

    def _begin(self, tree: DraftTree, budget: RowBudget) -> None:
        super()._begin(tree, budget)
        self._slots = {}
        self._update_shortlist([0])  # The prompt's pass has no commit.

    def _update_shortlist(self, rows: list[int]) -> None:
        if self._shortlist and self._checked is not None:
            self._shortlist.update(self._checked, rows)
        self._checked = None

    def _is_open(self, guess: DraftToken) -> bool:
        return super()._is_open(guess) and (self._tree.is_fixed or self._is_ready(guess))

    def _is_ready(self, guess: DraftToken) -> bool:
        return not self.has_read(guess) and (not guess.depth or self.has_read(guess.parent))

    def _row(self, guess: DraftToken) -> Row:
        self._slots[guess] = len(self._cache.tokens) + len(self._slots)
        if not guess.depth:
            return self._cache.rows([guess.token], wants_logits=True)[0]
        return Row(guess.token, self._cache.sequence, self._slots[guess.parent], True)

    def _proposals(self, logits: Logits, places: Sequence[DraftToken]) -> list[Proposal | None]:
        return list(self._sampler.propose(logits, self._sampling_inputs(places)))
