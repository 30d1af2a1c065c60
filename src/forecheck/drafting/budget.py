"""What the rows of one pass cost, and which guesses can afford them.

Time is priced in tokens, at the rate that all the requests have lately been writing them. A guess is worth its path
probability. So a row, or a step of the draft model, is bought when it is worth more than its price, which
maximises tokens per second. More requests raise the rate and take the cheap rows, so less is drafted.
"""

from collections.abc import Sequence
from itertools import pairwise

from forecheck.drafting.costs import MAX_ROWS, CostCurve
from forecheck.drafting.tree import Guess

# Even where the kernels give a row for nothing, Python does not.
LOWEST_PRICE = 0.03
# A lone row has a path of its own, about this much quicker. No smooth curve shows that step.
_LONE_ROW_SAVING = 0.1
MOST_GUESSES = MAX_ROWS - 1  # for one request
_MOST_GUESSES_IN_ALL = 128
# Few of a draft model's guesses are worth more than this.
DEAR_PRICE = 0.7


class Throughput:
    """A request's recent tokens and time. Time counts in passes of one row, so that the machine's speed cancels."""

    def __init__(self) -> None:
        self._tokens, self._time = 4.0, 0.0
        self._supposed_passes = 2.0  # that those first tokens took, at whatever the load is

    def record(self, tokens: int, time: float) -> None:
        self._tokens = 0.85 * self._tokens + tokens
        self._time = 0.85 * self._time + time
        self._supposed_passes *= 0.85

    def rate(self, plain_time: float) -> float:
        return self._tokens / (self._time + self._supposed_passes * plain_time)


class RowBudget:
    def __init__(self, costs: CostCurve, throughputs: Sequence[Throughput], certain_rows: int) -> None:
        """`throughputs` has one for each request that may guess. `certain_rows` counts their roots and any prefill."""
        self._writers = writers = len(throughputs)
        self._seconds = seconds = costs.seconds(certain_rows + min(writers * MOST_GUESSES, _MOST_GUESSES_IN_ALL))
        self.seconds_each = seconds[writers] / writers  # a request's share of a plain pass
        recent = sum(throughput.rate(seconds[writers] / seconds[1]) for throughput in throughputs) / seconds[1]
        self.rate = max(1 / self.seconds_each, recent)  # tokens per second
        # Of the first guess's row, the second's, and so on. They never fall.
        self._prices = [max(LOWEST_PRICE, self.rate * (more - less)) for less, more in pairwise(seconds[certain_rows:])]
        self.is_shared = certain_rows > 1
        self.trees: list[list[Guess]] = []  # each with its root first, and parents before children
        self.drafting_seconds = 0.0

    def net_gain(self, expected: Sequence[float] = ()) -> float:
        """The tokens that the best rows give, less their price, with new guesses of the `expected` probabilities."""
        worths = sorted([*(guess.path_probability for tree in self.trees for guess in tree[1:]), *expected])[::-1]
        return sum(worth - price for worth, price in zip(worths, self._prices, strict=False) if worth > price)

    def selected(self) -> list[Guess]:
        """The guesses that are worth a row, best first."""
        ranked = sorted((guess for tree in self.trees for guess in tree[1:]), key=lambda guess: -guess.path_probability)
        gains = {
            guess: guess.path_probability - price
            for guess, price in zip(ranked, self._prices, strict=False)
            if guess.path_probability > price
        }
        return list(gains) if self.is_shared or sum(gains.values()) >= _LONE_ROW_SAVING else []

    def next_price(self) -> float:
        return self._prices[min(len(self.selected()), len(self._prices) - 1)]

    def planned_time(self, guesses: int) -> float:
        """In passes of one row. A prefill is left out: it has to be paid for whatever is guessed."""
        rows = min(self._writers + guesses, len(self._seconds) - 1)
        return (self._seconds[rows] + self.drafting_seconds) / self._seconds[1]


def is_crowded(costs: CostCurve, requests: int) -> bool:
    """Whether this many requests leave no rows that a draft model could afford."""
    if requests < 2:
        return False
    plain, one_more = costs.seconds(requests + 1)[-2:]
    return requests * (one_more - plain) > DEAR_PRICE * plain
