"""Runs the requests' proposers, whatever their kinds, and decides which guesses are checked."""

import functools
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeVar

from forecheck.drafting.budget import RowBudget
from forecheck.drafting.chances import Chances, Counts
from forecheck.drafting.guess import Guess
from forecheck.drafting.ledger import Account, Ledger
from forecheck.drafting.proposers.base import Proposer, Reading
from forecheck.drafting.tree import MOST_GUESSES, DraftTree, FixedChain
from forecheck.drafting.tree_constraint import TreeConstraint

_MOST_SALTS = 256

_Part = TypeVar("_Part")


class Experience:
    """What a client's requests have taught the planner. It tells of their text, so no other client may gain by it."""

    def __init__(self) -> None:
        self.counts, self.account = Counts(), Account()


class Experiences:
    """One for each `cache_salt`. Past the limit, that of the least recently used salt is dropped."""

    def __init__(self) -> None:
        self.for_salt = functools.lru_cache(_MOST_SALTS)(lambda salt: Experience())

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
        experience: Experience,
    ) -> None:
        self.proposers = proposers
        self.chain_length = chain_length  # None to tune itself
        self.reads_target = any(proposer.reads_target for proposer in proposers)
        self.ledger = Ledger(experience.account)
        self._constraint = constraint
        self._branches = branches
        self._chances = Chances(experience.counts)

    def new_tree(self, root: Guess, depth: int) -> DraftTree:
        if self.chain_length is None:
            return DraftTree(root, min(depth, MOST_GUESSES), self._constraint, self._chances, self._branches)
        least_match = max((proposer.rival_match for proposer in self.proposers), default=0)
        return FixedChain(root, min(depth, self.chain_length), self._constraint, least_match)

    def commit(self, tree: DraftTree, accepted: Sequence[Guess], last_token: int) -> None:
        tree.learn(accepted, last_token)
        for proposer in self.proposers:
            proposer.commit(tree.root, accepted, last_token)


def read(readings: Mapping[Planner, Reading]) -> None:
    for kind, own in _by_kind(readings.items()):
        kind.read(own)


def propose(trees: Mapping[Planner, DraftTree], budget: RowBudget) -> list[list[Guess]]:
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
