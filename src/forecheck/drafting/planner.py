"""Runs the requests' proposers, whatever their kinds, and decides which guesses are checked."""

import functools
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeVar

from forecheck.drafting.acceptance import AcceptanceCounts, AcceptanceEstimator
from forecheck.drafting.budget import RowBudget
from forecheck.drafting.draft_token import DraftToken
from forecheck.drafting.ledger import Account, Ledger
from forecheck.drafting.proposers.base import Proposer, TargetOutput
from forecheck.drafting.tree import MOST_GUESSES, DraftTree, FixedChain
from forecheck.drafting.tree_constraint import TreeConstraint

_MOST_SALTS = 256

_Part = TypeVar("_Part")


class ClientStats:
    """What a client's requests have taught the planner. It tells of their text, so no other client may gain by it."""

    def __init__(self) -> None:
        self.counts, self.account = AcceptanceCounts(), Account()


class ClientStatsBySalt:
    """One for each `cache_salt`. Past the limit, that of the least recently used salt is dropped."""

    def __init__(self) -> None:
        self.for_salt = functools.lru_cache(_MOST_SALTS)(lambda salt: ClientStats())

    def clear(self) -> None:
        self.for_salt.cache_clear()


class Planner:
    """One request's proposers, and what it has learnt of them. With a `chain_length` of 0 it is plain decoding."""

    def __init__(
        self,
        proposers: Sequence[Proposer],
        constraint: TreeConstraint,
        chain_length: int | None,
        branches: bool,
        experience: ClientStats,
    ) -> None:
        self.proposers = proposers
        self.chain_length = chain_length  # None to tune itself
        self.uses_target_state = any(proposer.uses_target_state for proposer in proposers)
        self.ledger = Ledger(experience.account)
        self._constraint = constraint
        self._branches = branches
        self._acceptance = AcceptanceEstimator(experience.counts)

    def new_tree(self, tokens: Sequence[int], root: DraftToken, depth: int) -> DraftTree:
        if self.chain_length is None:
            return DraftTree(tokens, root, min(depth, MOST_GUESSES), self._constraint, self._acceptance, self._branches)
        least_match = max((proposer.min_ngram_match for proposer in self.proposers), default=0)
        return FixedChain(tokens, root, min(depth, self.chain_length), self._constraint, least_match)

    def extend(self, new_tokens: Sequence[int]) -> None:
        for proposer in self.proposers:
            proposer.extend(new_tokens)

    def commit(self, tree: DraftTree, accepted: Sequence[DraftToken], last_token: int) -> None:
        tree.learn(accepted, last_token)
        for proposer in self.proposers:
            proposer.commit(tree.root, accepted, last_token)

    def finish(self, output_tokens: Sequence[int]) -> None:
        for proposer in self.proposers:
            proposer.finish(output_tokens)


def read(readings: Mapping[Planner, TargetOutput]) -> None:
    for kind, own in _by_kind(readings.items()):
        kind.read(own)


def propose(trees: Mapping[Planner, DraftTree], budget: RowBudget) -> list[list[DraftToken]]:
    """The guesses to check in each tree."""
    for kind, own in _by_kind((planner, tree) for planner, tree in trees.items() if tree.depth):
        kind.propose(own, budget)
    selected, _ = budget.selected()
    return [tree.finish(selected) for tree in trees.values()]


def _by_kind(parts: Iterable[tuple[Planner, _Part]]) -> list[tuple[type[Proposer], dict[Proposer, _Part]]]:
    kinds: defaultdict[type[Proposer], dict[Proposer, _Part]] = defaultdict(dict)
    for planner, part in parts:
        for proposer in planner.proposers:
            kinds[type(proposer)][proposer] = part
    return sorted(kinds.items(), key=lambda item: item[0].rank)
