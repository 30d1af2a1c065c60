"""The base of proposers that run a model. Each draft step is one pass of that model, batched over the requests.

To expand a node is to run the model on it, and add the model's best choices as its children.
"""

import math
import sys
import time
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self

from forecheck.backends.costs import CostModel, CostTable
from forecheck.backends.protocol import PassLogits
from forecheck.backends.runner import BackgroundLoad
from forecheck.backends.sequence_cache import SequenceCache
from forecheck.drafting.budget import MAX_DRAFT_PRICE, RowBudget
from forecheck.drafting.draft_token import DraftToken, Origin
from forecheck.drafting.proposers.base import Proposer, TargetOutput
from forecheck.drafting.tree import DraftTree
from forecheck.sampling.rules import Proposal
from forecheck.sampling.sampler import Sampler

# A draft step expands at most this many nodes of a tree, or this share of a large tree's limit.
_MAX_NODES_PER_STEP, _MAX_SHARE_PER_STEP = 6, 1 / 16
# Each node after the best must be expected to gain this share of the price of a row of the target.
_MIN_GAIN_SHARE = 0.2
# A draft step is worth more than the tokens that it finds, since it opens the way to the next step. That does not
# hold for several requests, each of which counts on the same few cheap rows.
_FIRST_OPTIMISM, _LATER_OPTIMISM = 1.5, 1.25
# Prefilling a backlog must pay for itself within this many passes, or before the answer's limit.
_PAYBACK_PASSES = 64
# A draft model is this many tokens behind in most passes, so that lag is a running cost, and is not amortised.
_USUAL_LAG = 2


class DraftStep(NamedTuple):
    """The nodes that one request would have the model expand next."""

    nodes: list[DraftToken]
    gain: float  # the tokens that their children are expected to add, beyond the price of their rows


def expected_gain(path_prob: float, forecast: Sequence[tuple[float, float]], price: float) -> float:
    """The tokens that a node's children may add beyond their rows' price, if the node is reached with `path_prob`."""
    return sum([weight * (path_prob * prob - price) for prob, weight in forecast if path_prob * prob > price])


class SteppingProposer(Proposer):
    """Decides which nodes to expand, and whether that pays. A subclass runs the model."""

    origin: Origin = "model"
    propose_order = 3
    min_ngram_match = 2  # A prediction with a shorter match has lost its position.
    lookahead = 0  # how many tokens past its end a fixed chain must be expanded
    _tree: DraftTree  # of the current step
    _budget: RowBudget  # of the current step
    _loading: BackgroundLoad | None = None  # the `ModelRunner`'s

    def __init__(
        self, max_length: int, costs: CostModel, supports_trees: bool, cache: SequenceCache, sampler: Sampler
    ) -> None:
        self.costs, self._cache, self._sampler = costs, cache, sampler
        self._slots: dict[DraftToken, int] = {}  # where each expanded node is in the model's cache
        self._max_length = max_length  # of the prompt and the answer together
        self._supports_trees = supports_trees
        self._forecast: list[tuple[float, float]] = []
        self._depth_limit = 0  # how deep it may still grow the current tree
        self._idle_seconds = 0.0  # since the model last ran

    @classmethod
    @abstractmethod
    def expand(cls, batch: Mapping[Self, Sequence[DraftToken]]) -> None:
        """Runs the model on the nodes in one pass, and calls `add_children` for each. Parents come before children."""

    def is_expanded(self, node: DraftToken) -> bool:
        return node in self._slots

    def max_draft_depth(self) -> int:
        """How many tokens ahead the model can draft."""
        return sys.maxsize

    def prefill(self, count: int) -> None:
        """Prefills up to `count` uncomputed tokens. A head has no cache of its own, so it is never behind."""

    @classmethod
    def observe(cls, outputs: Mapping[Self, TargetOutput]) -> None:
        for proposer, output in outputs.items():
            backlog = proposer.num_uncomputed_tokens()
            # A short prompt can be caught up on later, so its first token does not wait for the model to load.
            if (count := min(output.draft_prefill_budget, backlog)) and not (count == backlog and proposer._is_loading):
                proposer._timed_prefill(count)

    @classmethod
    def propose(cls, trees: Mapping[Self, DraftTree], budget: RowBudget) -> None:
        for proposer, tree in trees.items():
            proposer._begin(tree, budget)
        costs, contexts, is_repeat = next(iter(trees)).costs, [len(tree.tokens) for tree in trees.values()], False
        while batch := cls._plan_step(list(trees), budget, table := costs.table(contexts, is_repeat)):
            rows = {proposer: len(nodes) + proposer._lag() for proposer, nodes in batch.items()}
            total, started, is_repeat = sum(rows.values()), time.perf_counter(), True
            cls.expand(batch)
            seconds = table.record(total, time.perf_counter() - started)
            for proposer, count in rows.items():
                budget.spend(proposer._tree, seconds * count / total)

    def add_children(self, node: DraftToken, proposal: Proposal | None) -> None:
        """Adds the model's choices below `node`. A `proposal` of None means that its logits were not finite."""
        if not proposal:
            self._tree.acceptance.count_top_choice(False)
        elif node.depth < self._tree.max_depth:
            self._tree.add_proposal(node, proposal, self)

    @property
    def _is_loading(self) -> bool:
        return self._loading is not None and not self._loading.is_done.is_set()

    def _wait_until_loaded(self) -> None:
        if self._loading:
            self._loading.is_done.wait()

    def _proposals(self, logits: PassLogits, nodes: Sequence[DraftToken]) -> list[Proposal | None]:
        row_inputs = [node.sampling_input(len(self._tree.tokens), node.children.values()) for node in nodes]
        return list(self._sampler.propose(logits, row_inputs))

    def _begin(self, tree: DraftTree, budget: RowBudget) -> None:
        self._tree, self._budget, self._depth_limit = tree, budget, min(tree.max_depth, self.max_draft_depth())
        if tree.is_fixed:  # An earlier proposer may have filled the chain.
            self._depth_limit = 0 if len(tree.nodes) > tree.num_forced + 1 else self._depth_limit + self.lookahead
        else:
            self._forecast = tree.acceptance.forecast(tree.can_branch)
            self._depth_limit = 0 if self._is_loading else self._depth_limit
        if self._depth_limit:
            self._wait_until_loaded()
        self._idle_seconds += budget.plain_seconds

    def _can_expand(self, node: DraftToken) -> bool:
        return node.depth < self._depth_limit and not self._tree.constraint.is_last(node) and not self.is_expanded(node)

    def _next_step(self, price: float) -> DraftStep | None:
        """The nodes that are most worth expanding, if a new draft token's row costs `price`."""
        tree = self._tree
        if tree.is_fixed:
            nodes = [node for node in tree.nodes if not self.is_expanded(node)]
            return DraftStep(nodes, math.inf) if self._can_expand(tree.nodes[-1]) else None
        gains = {}
        for node in tree.nodes if price <= MAX_DRAFT_PRICE else ():
            if node.path_prob > price and self._can_expand(node):
                uncovered = 1 - sum(child.accept_prob for child in node.children.values())
                gains[node] = expected_gain(node.path_prob * uncovered, self._forecast, price)
        if not gains:
            return None
        most = max(_MAX_NODES_PER_STEP, int(_MAX_SHARE_PER_STEP * tree.max_tokens)) if self._supports_trees else 1
        best = sorted(gains, key=gains.__getitem__, reverse=True)[:most]
        best = best[:1] + [node for node in best[1:] if gains[node] > _MIN_GAIN_SHARE * price]
        # The model can expand a node only after its ancestors.
        needed = {node for tip in best for node in (*tip.ancestors, tip)}
        nodes = [node for node in gains if node in needed]
        return DraftStep(nodes, sum(gains[node] for node in nodes))

    @classmethod
    def _plan_step(cls, proposers: list[Self], budget: RowBudget, table: CostTable) -> dict[Self, list[DraftToken]]:
        """The nodes of the next draft step. Each request must pay for its rows, and together they pay for the pass."""
        price = budget.next_price()
        steps = {proposer: step for proposer in proposers if (step := proposer._next_step(price))}
        gains = {proposer: proposer._net_gain(step, len(steps), budget, table) for proposer, step in steps.items()}
        gains = {proposer: gain for proposer, gain in gains.items() if gain > 0}
        pays = bool(gains) and sum(gains.values()) > budget.tokens_per_second * table.seconds(len(gains))
        return {
            proposer: nodes
            for proposer, step in steps.items()
            if (nodes := proposer._nodes_to_expand(step, pays and proposer in gains, budget, table))
        }

    def _net_gain(self, step: DraftStep, batch_size: int, budget: RowBudget, table: CostTable) -> float:
        """A step's gain beyond the price of its extra rows in the draft model, or 0 if the ledger cannot cover it."""
        if self._tree.is_fixed:
            return step.gain
        rows, lag, first_row = len(step.nodes), self._lag(), table.seconds(1)
        if lag > _USUAL_LAG and self._tree.acceptance.has_poor_record():  # Then only a probe may prefill the backlog.
            return 0.0
        draft_seconds = table.seconds(rows + lag) - first_row + first_row / batch_size
        if not budget.can_afford(self._tree, step.nodes[0].depth + 1, draft_seconds):
            return 0.0
        passes_left = min((self._max_length - len(self._tree.tokens) + 1) // 2, _PAYBACK_PASSES)
        rows += min(lag, _USUAL_LAG) + lag // passes_left
        optimism = (_LATER_OPTIMISM if step.nodes[0].depth else _FIRST_OPTIMISM) if batch_size == 1 else 1
        return optimism * step.gain - budget.tokens_per_second * (table.seconds(rows) - first_row)

    def _nodes_to_expand(self, step: DraftStep, pays: bool, budget: RowBudget, table: CostTable) -> list[DraftToken]:
        """The nodes to expand: those of a step that pays, or the root as a probe, or none until the next pass."""
        tree = self._tree
        if tree.is_fixed:
            return step.nodes
        if pays and budget.is_batched and self.num_uncomputed_tokens() > (chunk := self.costs.spec.prefill_rows):
            budget.spend(tree, self._timed_prefill(chunk))  # The whole backlog would stall the other requests.
        elif pays or self._may_probe(budget, table):
            self._idle_seconds = 0.0
            return step.nodes if pays else [tree.root]
        self._depth_limit = 0
        return []

    def _may_probe(self, budget: RowBudget, table: CostTable) -> bool:
        tree, acceptance = self._tree, self._tree.acceptance
        # A model with a poor record is probed at the start of each request, and for as long as it is then right.
        idle_seconds = math.inf if acceptance.last_accepted and acceptance.has_poor_record() else self._idle_seconds
        return not self.is_expanded(tree.root) and budget.may_probe(tree, table.seconds(1 + self._lag()), idle_seconds)

    def _lag(self) -> int:
        """How many tokens the model must compute before it reaches the tree's root."""
        return max(0, self.num_uncomputed_tokens() - 1)

    def _timed_prefill(self, count: int) -> float:
        """Prefills `count` tokens, and returns the seconds that it took."""
        self._wait_until_loaded()
        table, started = self.costs.table([len(self._cache.tokens)]), time.perf_counter()
        self.prefill(count)
        return table.record(count, time.perf_counter() - started)
