"""What the rows of one pass cost, and which guesses can afford them.

Time is priced in tokens, at the rate that all the requests have lately been writing them. A guess is worth its path
probability. So a row, or a step of the draft model, is bought when it is worth more than its price, which
maximises tokens per second. More requests raise the rate and take the cheap rows, so less is drafted.
"""

from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate
from operator import attrgetter, sub

from forecheck.backends.costs import CostTable
from forecheck.drafting.draft_token import DraftToken
from forecheck.drafting.ledger import Ledger
from forecheck.drafting.tree import LOWEST_PRICE, MOST_GUESSES, DraftTree

_MOST_GUESSES_IN_ALL = 128
# Few of a draft model's guesses are worth more than this.
DEAR_PRICE = 0.7
_ROWS_AHEAD = 4
_CLIMBED_ROWS = 6
# A source that does not pay is still tried now and then, to show when it would again. That takes at most this share of
# the time, and leaves this many plain steps in the ledger for guesses that do pay.
_PROBING_SHARE, _RESERVE = 0.02, 1.0
_STAKE = 0.5  # the share of a balance that one step may risk, so that one wrong tree does not end the speculation

_worth = attrgetter("path_probability")


def select_rows(path_probabilities: Iterable[float], prices: Sequence[float]) -> tuple[int, float]:
    """How many of the likeliest guesses to check, and the tokens that they give beyond the `prices` of their rows.

    Prices may fall, so a row that does not pay may lead to others that do.
    """
    gains = list(accumulate(map(sub, sorted(path_probabilities, reverse=True), prices), initial=0.0))
    return gains.index(best := max(gains)), best


class RowBudget:
    def __init__(self, table: CostTable, certain_rows: int, ledgers: Mapping[DraftTree, Ledger]) -> None:
        """`certain_rows` counts the trees' roots and any prefill."""
        self._table, self._certain_rows, count = table, certain_rows, len(ledgers)
        self._ledgers = ledgers
        self.is_shared = certain_rows > 1
        self.seconds_each = table.seconds(count) / count  # a request's share of a plain step
        self.rate = sum(ledger.speedup for ledger in ledgers.values()) / (count * self.seconds_each)  # tokens a second
        self._seconds = [table.seconds(certain_rows)]  # by the number of guesses, as far as has been asked
        # Small sizes are tried in order. A tile's last row is the best buy, and cannot be told from its neighbours.
        untimed = (rows for rows in range(certain_rows + 1, _CLIMBED_ROWS + 1) if not table.has_timed(rows))
        self._most = next(untimed, certain_rows + _MOST_GUESSES_IN_ALL) - certain_rows
        self._prices: list[float] = []  # of the first guess's row, the second's, and so on
        # Savings are counted against a plain step, so now and then one must be timed.
        stake = 0 if certain_rows == count and table.is_due(count) else _STAKE * self.seconds_each
        self._funds = {tree: stake * ledger.balance for tree, ledger in ledgers.items()}
        self._spent = dict.fromkeys(ledgers, 0.0)
        floor = max(LOWEST_PRICE, self._mean_price(0) / 2)
        for tree in ledgers:
            tree.min_path_probability = floor

    def funds(self, tree: DraftTree) -> float:
        """The seconds that a request may still risk in this step."""
        return self._funds[tree] - self._spent[tree]

    def can_afford(self, tree: DraftTree, guesses: int, drafting_seconds: float = 0.0) -> bool:
        if guesses > min(self._most, MOST_GUESSES):
            return False
        self._price_up_to(guesses)
        return drafting_seconds + max(0, self._seconds[guesses] - self._seconds[0]) < self.funds(tree)

    def may_probe(self, tree: DraftTree, seconds: float, idle_seconds: float) -> bool:
        spare = (self._ledgers[tree].balance - _RESERVE) * self.seconds_each
        return self.funds(tree) > 0 and seconds <= min(_PROBING_SHARE * idle_seconds, spare)

    def spend(self, tree: DraftTree, seconds: float) -> None:
        self._spent[tree] += seconds

    def selected(self) -> tuple[list[DraftToken], float]:
        """The guesses that are worth a row, best first, and the tokens that they give beyond their price."""
        ranked: list[DraftToken] = []
        for tree in self._funds:
            own = sorted([each for each in tree.guesses[1:] if _worth(each) > LOWEST_PRICE], key=_worth, reverse=True)
            while own and not self.can_afford(tree, len(own)):
                own.pop()
            ranked += own
        ranked = sorted(ranked, key=_worth, reverse=True)[: self._most]
        self._price_up_to(len(ranked))
        count, gain = select_rows(map(_worth, ranked), self._prices)
        return ranked[:count], gain

    def next_price(self) -> float:
        """What a new guess must be worth, to get a further row or to take that of another guess."""
        selected, _ = self.selected()
        return min([self._mean_price(len(selected)), *map(_worth, selected[-1:])])

    def settle(self, outcomes: Mapping[DraftTree, tuple[int, int]]) -> None:
        """Enters each request's checked guesses and new tokens in its ledger, once the table has the step's time."""
        rows, seconds = sum(guesses for guesses, _ in outcomes.values()), self._table.seconds
        each_row = max(0, seconds(self._certain_rows + rows) - seconds(self._certain_rows)) / max(rows, 1)
        seconds_each = seconds(len(outcomes)) / len(outcomes)
        for tree, (guesses, tokens) in outcomes.items():
            if tokens and not tree.is_fixed:  # A fixed chain is the user's choice, and not the planner's.
                self._ledgers[tree].record(tokens, 1 + (self._spent[tree] + each_row * guesses) / seconds_each)

    def _mean_price(self, taken: int) -> float:
        """The lowest for a few more rows, since the first may be the step of a staircase."""
        self._price_up_to(taken + _ROWS_AHEAD)
        totals = accumulate(self._prices[taken : taken + _ROWS_AHEAD])
        return max(LOWEST_PRICE, min(total / count for count, total in enumerate(totals, 1)))

    def _price_up_to(self, guesses: int) -> None:
        while len(self._prices) < guesses:
            self._seconds.append(self._table.seconds(self._certain_rows + len(self._seconds)))
            self._prices.append(self.rate * (self._seconds[-1] - self._seconds[-2]))


def is_crowded(table: CostTable, requests: int) -> bool:
    """Whether so many requests leave no rows that a draft model could afford."""
    plain = table.seconds(requests)
    each_row = (table.seconds(requests + _ROWS_AHEAD) - plain) / _ROWS_AHEAD
    return requests > 1 and requests * each_row > DEAR_PRICE * plain
