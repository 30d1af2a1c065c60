"""Decides which draft tokens are worth a row in the target's next pass.

Time is priced in tokens, at the rate at which all the requests have lately been generating them. A draft token is worth
its path probability. Buying a row, or a step of the draft model, only when it is worth more than its price maximises
tokens per second. More requests raise the rate and use up the cheap rows, so less is drafted.
"""

from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate
from operator import attrgetter, sub

from forecheck.backends.costs import CostTable
from forecheck.drafting.draft_token import DraftToken
from forecheck.drafting.ledger import Ledger
from forecheck.drafting.tree import DraftTree

_MAX_BATCH_DRAFT_TOKENS = 128  # unless one tree may have more
# Few of a draft model's tokens are worth more than this, so the model does not run when a row's price is higher.
MAX_DRAFT_PRICE = 0.7
_LOOKAHEAD_ROWS = 4  # how many further rows are averaged to find the price of one
_MAX_EXPLORED_ROWS = 6  # passes of up to this many rows are timed in order of size, before any larger one
# A proposer that does not pay is still run now and then, as a probe, in case it would pay again. Probes take at most
# this share of the time, and leave this many plain steps in the ledger for draft tokens that do pay.
_PROBE_TIME_SHARE, _PROBE_RESERVE = 0.02, 1.0
_RISK_SHARE = 0.5  # the share of a balance that one step may risk, so that one bad tree does not end speculation

_path_prob = attrgetter("path_prob")


def select_rows(path_probs: Iterable[float], prices: Sequence[float]) -> tuple[int, float]:
    """How many of the likeliest draft tokens to verify, and their expected gain beyond the `prices` of their rows.

    A later row may be cheaper than an earlier one, so a row that does not pay may lead to others that do.
    """
    gains = list(accumulate(map(sub, sorted(path_probs, reverse=True), prices), initial=0.0))
    return gains.index(best := max(gains)), best


class RowBudget:
    """The prices of one pass's rows, and the time that each request in it may risk on speculation."""

    def __init__(self, table: CostTable, base_rows: int, ledgers: Mapping[DraftTree, Ledger]) -> None:
        """`base_rows` counts the rows that run anyway: the trees' roots, and any prefill."""
        self._table, self._base_rows, count = table, base_rows, len(ledgers)
        self._ledgers = ledgers
        self.is_batched = base_rows > 1
        self.plain_seconds = table.seconds(count) / count  # a request's share of a plain step
        self.tokens_per_second = sum(ledger.speedup for ledger in ledgers.values()) / (count * self.plain_seconds)
        self.min_price = min(tree.min_row_price for tree in ledgers)
        self._seconds = [table.seconds(base_rows)]  # of the pass by its number of draft tokens, filled on demand
        # The last row of a kernel's tile is the best buy, and interpolating between its neighbours would miss it.
        untimed = (rows for rows in range(base_rows + 1, _MAX_EXPLORED_ROWS + 1) if not table.has_timed(rows))
        most = max(_MAX_BATCH_DRAFT_TOKENS, *(tree.max_tokens for tree in ledgers))
        self._max_selected = next(untimed, base_rows + most) - base_rows
        self._prices: list[float] = []  # in tokens: of the first draft token's row, the second's, and so on
        # Savings are counted against a plain step, so now and then a step must risk nothing, and be timed.
        risk = 0 if base_rows == count and table.is_due(count) else _RISK_SHARE * self.plain_seconds
        self._risk_seconds = {tree: risk * ledger.balance for tree, ledger in ledgers.items()}
        self._spent = dict.fromkeys(ledgers, 0.0)
        min_path_prob = max(self.min_price, self._mean_price(0) / 2)
        for tree in ledgers:
            tree.min_path_prob = min_path_prob

    def remaining_seconds(self, tree: DraftTree) -> float:
        """The seconds that a request may still risk in this step."""
        return self._risk_seconds[tree] - self._spent[tree]

    def can_afford(self, tree: DraftTree, num_draft_tokens: int, draft_seconds: float = 0.0) -> bool:
        if num_draft_tokens > min(self._max_selected, tree.max_tokens):
            return False
        self._extend_prices(num_draft_tokens)
        row_seconds = max(0, self._seconds[num_draft_tokens] - self._seconds[0])
        return draft_seconds + row_seconds < self.remaining_seconds(tree)

    def may_probe(self, tree: DraftTree, seconds: float, idle_seconds: float) -> bool:
        spare = (self._ledgers[tree].balance - _PROBE_RESERVE) * self.plain_seconds
        return self.remaining_seconds(tree) > 0 and seconds <= min(_PROBE_TIME_SHARE * idle_seconds, spare)

    def spend(self, tree: DraftTree, seconds: float) -> None:
        self._spent[tree] += seconds

    def select(self) -> tuple[list[DraftToken], float]:
        """The draft tokens that are worth a row, best first, and their expected gain beyond the rows' price."""
        ranked: list[DraftToken] = []
        for tree in self._risk_seconds:
            nodes = sorted([n for n in tree.nodes[1:] if n.path_prob > self.min_price], key=_path_prob, reverse=True)
            while nodes and not self.can_afford(tree, len(nodes)):
                nodes.pop()
            ranked += nodes
        ranked = sorted(ranked, key=_path_prob, reverse=True)[: self._max_selected]
        self._extend_prices(len(ranked))
        count, gain = select_rows(map(_path_prob, ranked), self._prices)
        return ranked[:count], gain

    def next_price(self) -> float:
        """The path probability that a new draft token needs, to get a further row or to displace a selected token."""
        selected, _ = self.select()
        return min([self._mean_price(len(selected)), *map(_path_prob, selected[-1:])])

    def update_ledgers(self, outcomes: Mapping[DraftTree, tuple[int, int]]) -> None:
        """Books each request's (verified draft tokens, new tokens). Call it once the table has this step's time."""
        rows, seconds = sum(verified for verified, _ in outcomes.values()), self._table.seconds
        row_seconds = max(0, seconds(self._base_rows + rows) - seconds(self._base_rows)) / max(rows, 1)
        plain_seconds = seconds(len(outcomes)) / len(outcomes)
        for tree, (verified, tokens) in outcomes.items():
            if tokens and not tree.is_fixed:  # A fixed chain is the user's choice, so it is not booked.
                self._ledgers[tree].record(tokens, 1 + (self._spent[tree] + row_seconds * verified) / plain_seconds)

    def _mean_price(self, num_selected: int) -> float:
        """The lowest mean price of the next few rows, since the first alone may pay for a whole tile."""
        self._extend_prices(num_selected + _LOOKAHEAD_ROWS)
        totals = accumulate(self._prices[num_selected : num_selected + _LOOKAHEAD_ROWS])
        return max(self.min_price, min(total / count for count, total in enumerate(totals, 1)))

    def _extend_prices(self, num_draft_tokens: int) -> None:
        while len(self._prices) < num_draft_tokens:
            self._seconds.append(self._table.seconds(self._base_rows + len(self._seconds)))
            self._prices.append(self.tokens_per_second * (self._seconds[-1] - self._seconds[-2]))


def is_compute_bound(table: CostTable, requests: int) -> bool:
    """Whether this many requests make a further row too expensive for any token of a draft model."""
    plain = table.seconds(requests)
    row_seconds = (table.seconds(requests + _LOOKAHEAD_ROWS) - plain) / _LOOKAHEAD_ROWS
    return requests > 1 and requests * row_seconds > MAX_DRAFT_PRICE * plain
