"""Proposers that grow a tree step by step, with one pass of their own model for all the requests at each step."""

import math
import time
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self

from forecheck.backends.costs import CostModel, CostTable
from forecheck.drafting.budget import DEAR_PRICE, RowBudget
from forecheck.drafting.draft_token import DraftToken, Origin
from forecheck.drafting.proposers.base import Proposer, TargetOutput
from forecheck.drafting.tree import DraftTree
from forecheck.sampling.rules import Proposal
from forecheck.sampling.sampler import SamplingInput

# How many places of one tree a step reads.
_PLACES = 6
# A further place must be expected to gain this share of the price of a row of the target.
_PLACE_SHARE = 0.2
# A step is worth more than the guesses that it finds, since it opens the way to the next step. That does not hold for
# several requests, each of which counts on the same few cheap rows.
_FIRST_OPTIMISM, _LATER_OPTIMISM = 1.5, 1.25
# Catching up must pay for itself within this many passes, or before the answer's limit.
_HORIZON = 64
# A model is this far behind in most passes, so that much catching up is no investment.
_USUAL_LAG = 2


class Step(NamedTuple):
    """What one request would have the model read next."""

    places: list[DraftToken]
    gain: float  # the tokens that it is expected to find, beyond the price of their rows


def expected_gain(reach: float, outlook: Sequence[tuple[float, float]], price: float) -> float:
    """The tokens beyond their rows' price that a place may give, if it is reached with this probability."""
    return sum([weight * (reach * chance - price) for chance, weight in outlook if reach * chance > price])


class SteppingProposer(Proposer):
    """It decides where to read, and whether that pays. A subclass does the reading."""

    origin: Origin = "model"
    rank = 3
    min_ngram_match = 2  # A prediction with less has lost its place.
    lookahead = 0  # how far past its end a fixed chain must be read
    _tree: DraftTree  # of the pass in hand

    def __init__(self, end: int, costs: CostModel, supports_trees: bool) -> None:
        self.costs = costs
        self._end = end  # the most tokens that the request's prompt and answer can have
        self._supports_trees = supports_trees
        self._outlook: list[tuple[float, float]] = []
        self._depth = 0  # how far it may take the tree
        self._idle_seconds = 0.0  # since the model last ran

    @classmethod
    @abstractmethod
    def expand(cls, places: Mapping[Self, Sequence[DraftToken]]) -> None:
        """Reads the places in one pass, and calls `add_children` for each. Parents come before children."""

    @abstractmethod
    def has_read(self, guess: DraftToken) -> bool: ...

    @abstractmethod
    def deepest(self) -> int:
        """How far ahead it can guess."""

    def num_computed_tokens(self) -> int:
        return 0

    def catch_up(self, count: int) -> None:
        """Prefills up to `count` uncomputed tokens. A head has no cache of its own, so it is never behind."""

    @classmethod
    def read(cls, readings: Mapping[Self, TargetOutput]) -> None:
        for proposer, reading in readings.items():
            if count := min(reading.draft_prefill_budget, proposer.num_uncomputed_tokens()):
                proposer._timed_catch_up(count)

    @classmethod
    def propose(cls, trees: Mapping[Self, DraftTree], budget: RowBudget) -> None:
        for proposer, tree in trees.items():
            proposer._begin(tree, budget)
        costs, contexts, is_repeat = next(iter(trees)).costs, [len(tree.tokens) for tree in trees.values()], False
        while places := cls._places_to_read(list(trees), budget, table := costs.table(contexts, is_repeat)):
            rows = {proposer: len(own) + proposer._behind() for proposer, own in places.items()}
            total, started, is_repeat = sum(rows.values()), time.perf_counter(), True
            cls.expand(places)
            seconds = table.record(total, time.perf_counter() - started)
            for proposer, own in rows.items():
                budget.spend(proposer._tree, seconds * own / total)

    def add_children(self, place: DraftToken, proposal: Proposal | None) -> None:
        """Takes what the model expects after a place, which is None if its output is not finite."""
        if not proposal:
            self._tree.acceptance.count_first_choice(False)
        elif place.depth < self._tree.depth:
            self._tree.add_choices(place, proposal, self)

    def _sampling_inputs(self, places: Sequence[DraftToken]) -> list[SamplingInput]:
        return [guess.sampling_input(len(self._tree.tokens), guess.children.values()) for guess in places]

    def _begin(self, tree: DraftTree, budget: RowBudget) -> None:
        self._tree, self._depth = tree, min(tree.depth, self.deepest())
        if tree.is_fixed:  # Another source may have taken it.
            self._depth = 0 if len(tree.guesses) > tree.forced + 1 else self._depth + self.lookahead
        else:
            self._outlook = tree.acceptance.outlook(tree.branches)
        self._idle_seconds += budget.seconds_each

    def _is_open(self, guess: DraftToken) -> bool:
        return guess.depth < self._depth and not self._tree.constraint.is_last(guess) and not self.has_read(guess)

    def _next_step(self, price: float) -> Step | None:
        """`price` is that of a row for a new guess."""
        tree = self._tree
        if tree.is_fixed:
            places = [guess for guess in tree.guesses if not self.has_read(guess)]
            return Step(places, math.inf) if self._is_open(tree.guesses[-1]) else None
        gains = {}
        for guess in tree.guesses if price <= DEAR_PRICE else ():
            if guess.path_probability > price and self._is_open(guess):
                unexplained = 1 - sum(child.accept_prob for child in guess.children.values())
                gains[guess] = expected_gain(guess.path_probability * unexplained, self._outlook, price)
        if not gains:
            return None
        best = sorted(gains, key=gains.__getitem__, reverse=True)[: _PLACES if self._supports_trees else 1]
        best = best[:1] + [guess for guess in best[1:] if gains[guess] > _PLACE_SHARE * price]
        # The model can read a guess only after its ancestors.
        needed = {step for guess in best for step in (*guess.path, guess)}
        places = [guess for guess in gains if guess in needed]
        return Step(places, sum(gains[guess] for guess in places))

    @classmethod
    def _places_to_read(
        cls, proposers: list[Self], budget: RowBudget, table: CostTable
    ) -> dict[Self, list[DraftToken]]:
        """Each request must pay for its own rows, and together they must pay for the step."""
        price = budget.next_price()
        steps = {proposer: step for proposer in proposers if (step := proposer._next_step(price))}
        surpluses = {proposer: proposer._surplus(step, len(steps), budget, table) for proposer, step in steps.items()}
        surpluses = {proposer: surplus for proposer, surplus in surpluses.items() if surplus > 0}
        is_bought = bool(surpluses) and sum(surpluses.values()) > budget.rate * table.seconds(len(surpluses))
        return {
            proposer: places
            for proposer, step in steps.items()
            if (places := proposer._take(step, is_bought and proposer in surpluses, budget, table))
        }

    def _surplus(self, step: Step, sharers: int, budget: RowBudget, table: CostTable) -> float:
        """A step's gain beyond the price of its further rows in the model, or 0 if the ledger cannot cover it."""
        if self._tree.is_fixed:
            return step.gain
        rows, behind, first_row = len(step.places), self._behind(), table.seconds(1)
        if behind > _USUAL_LAG and self._tree.acceptance.is_poor():  # Only a probe may catch up then.
            return 0.0
        drafting = table.seconds(rows + behind) - first_row + first_row / sharers
        if not budget.can_afford(self._tree, step.places[0].depth + 1, drafting):
            return 0.0
        passes_left = min((self._end - len(self._tree.tokens) + 1) // 2, _HORIZON)
        rows += min(behind, _USUAL_LAG) + behind // passes_left
        optimism = (_LATER_OPTIMISM if step.places[0].depth else _FIRST_OPTIMISM) if sharers == 1 else 1
        return optimism * step.gain - budget.rate * (table.seconds(rows) - first_row)

    def _take(self, step: Step, is_bought: bool, budget: RowBudget, table: CostTable) -> list[DraftToken]:
        """The places to read: those of a step that is bought, or the root as a probe, or no more in this pass."""
        tree = self._tree
        if tree.is_fixed:
            return step.places
        if is_bought and budget.is_shared and self.num_uncomputed_tokens() > (chunk := self.costs.spec.prefill_rows):
            budget.spend(tree, self._timed_catch_up(chunk))  # All at once would stall the other requests.
        elif is_bought or self._may_probe(budget, table):
            self._idle_seconds = 0.0
            return step.places if is_bought else [tree.root]
        self._depth = 0
        return []

    def _may_probe(self, budget: RowBudget, table: CostTable) -> bool:
        tree = self._tree
        # A poor record is tested at the start of each request, and for as long as the model is then right.
        idle_seconds = math.inf if tree.acceptance.was_right and tree.acceptance.is_poor() else self._idle_seconds
        return not self.has_read(tree.root) and budget.may_probe(tree, table.seconds(1 + self._behind()), idle_seconds)

    def _behind(self) -> int:
        """The tokens that it must read before a tree's root."""
        return max(0, self.num_uncomputed_tokens() - 1)

    def _timed_catch_up(self, count: int) -> float:
        """Returns the seconds that it takes."""
        table, started = self.costs.table([self.num_computed_tokens()]), time.perf_counter()
        self.catch_up(count)
        return table.record(count, time.perf_counter() - started)
