"""Runs every request's proposers through one interface, and returns the draft tokens that the target is to verify."""

import functools
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

from forecheck.drafting.acceptance import AcceptanceCounts, AcceptanceEstimator
from forecheck.drafting.budget import RowBudget
from forecheck.drafting.draft_token import DraftToken
from forecheck.drafting.ledger import Account, Ledger
from forecheck.drafting.proposers.base import Proposer, TargetOutput
from forecheck.drafting.tree import DraftTree, FixedChain
from forecheck.drafting.tree_constraint import TreeConstraint

_MAX_SALTS = 256

_Value = TypeVar("_Value")


class ClientStats:
    """What the planner has learnt from one client. It shows how predictable their text is, so it is not shared."""

    def __init__(self) -> None:
        self.counts, self.account = AcceptanceCounts(), Account()


class ClientStatsBySalt:
    """The stats of each `cache_salt`. Beyond `_MAX_SALTS`, the least recently used are dropped."""

    def __init__(self) -> None:
        self.for_salt = functools.lru_cache(_MAX_SALTS)(lambda salt: ClientStats())

    def clear(self) -> None:
        self.for_salt.cache_clear()


@dataclass(eq=False)
class Planner:
    """One request's proposers, acceptance estimates and ledger. A `chain_length` of 0 means plain decoding."""

    proposers: Sequence[Proposer]
    constraint: TreeConstraint
    chain_length: int | None  # None for `speculation="auto"`
    can_branch: bool
    client_stats: ClientStats

    def __post_init__(self) -> None:
        self.uses_target_state = any(proposer.uses_target_state for proposer in self.proposers)
        self.ledger = Ledger(self.client_stats.account)
        self._acceptance = AcceptanceEstimator(self.client_stats.counts)

    def new_tree(self, tokens: Sequence[int], root: DraftToken, max_depth: int, max_tokens: int) -> DraftTree:
        if self.chain_length is None:
            max_depth = min(max_depth, max_tokens)
            return DraftTree(tokens, root, max_depth, self.constraint, self._acceptance, self.can_branch, max_tokens)
        min_match = max((proposer.min_ngram_match for proposer in self.proposers), default=0)
        return FixedChain(tokens, root, min(max_depth, self.chain_length), self.constraint, min_match)

    def extend(self, new_tokens: Sequence[int]) -> None:
        for proposer in self.proposers:
            proposer.extend(new_tokens)

    def commit(self, tree: DraftTree, accepted: Sequence[DraftToken], last_token: int) -> None:
        tree.learn(accepted, last_token)
        for proposer in self.proposers:
            proposer.commit(accepted)

    def finish(self, output_tokens: Sequence[int]) -> None:
        for proposer in self.proposers:
            proposer.finish(output_tokens)


def observe(outputs: Mapping[Planner, TargetOutput]) -> None:
    """Shows each request's proposers its part of the target's pass."""
    for proposer_class, batch in _by_class(outputs.items()):
        proposer_class.observe(batch)


def propose(trees: Mapping[Planner, DraftTree], budget: RowBudget) -> list[list[DraftToken]]:
    """Grows the trees, and returns the draft tokens to verify in each."""
    for proposer_class, batch in _by_class((planner, tree) for planner, tree in trees.items() if tree.max_depth):
        proposer_class.propose(batch, budget)
    selected, _ = budget.select()
    return [tree.finalize(selected) for tree in trees.values()]


def _by_class(pairs: Iterable[tuple[Planner, _Value]]) -> list[tuple[type[Proposer], dict[Proposer, _Value]]]:
    """Groups the requests' proposers by class, in `propose_order`, so that each class can batch its work."""
    groups: defaultdict[type[Proposer], dict[Proposer, _Value]] = defaultdict(dict)
    for planner, value in pairs:
        for proposer in planner.proposers:
            groups[type(proposer)][proposer] = value
    return sorted(groups.items(), key=lambda item: item[0].propose_order)
