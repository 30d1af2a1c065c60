"""The cost model: tables of a step's seconds by its number of rows, filled by timing the steps that run anyway.

No curve is assumed, since kernels work in tiles and experts are read whole, which makes the costs a staircase.
"""

import copy
from bisect import bisect_left
from collections import defaultdict, deque
from collections.abc import Iterable
from functools import partial
from statistics import median_low
from typing import Self

from forecheck.backends.cache_spec import CacheSpec

_TIMINGS_PER_SIZE = 9
_TIMING_LIFETIME_STEPS = 512
# Where nothing has been timed, a step's fixed overhead is assumed to cost as much as this many rows.
_OVERHEAD_ROWS = 7
_PRIOR_MARGIN = 1.25  # A new size starts with one made-up timing: its estimate times this.
_SLOWDOWN_GAIN = 0.3  # the share of a prediction error that is attributed to a change in the machine's speed
_MIN_SECONDS = 1e-9  # also the estimate for any step until one has been timed


class Slowdown:
    """How slowly the machine runs just now. An engine's tables all share one, so that an idle table stays accurate."""

    def __init__(self) -> None:
        self.factor = 1.0
        self.last_timed: object = None  # the timings of the size, in any table, that was recorded last


class CostTable:
    """A step's seconds by its rows: the median of each size's last timings, scaled by the machine's slowdown.

    A size starts with a prior a little above its estimate. So a fast timing counts at once, and a slow one, which may
    be an interruption, only the second time. Timings expire, so that a size that looked slow gets another try.
    """

    def __init__(self, slowdown: Slowdown) -> None:
        self._slowdown = slowdown
        self._steps, self._last_error_ratio = 0, 1.0
        self._timings: dict[int, deque[tuple[int, float]]] = {}  # by size: (step, seconds / slowdown)
        self._medians: dict[int, float] = {}
        self._sizes: list[int] = []
        self._costs: list[float] = []  # the medians in the order of `_sizes`

    def seconds(self, rows: int) -> float:
        sizes, costs = self._sizes, self._costs
        if not sizes:
            return _MIN_SECONDS
        above = bisect_left(sizes, rows)
        if not above:
            return self._slowdown.factor * costs[0] * (rows + _OVERHEAD_ROWS) / (sizes[0] + _OVERHEAD_ROWS)
        size, cost = sizes[above - 1], costs[above - 1]
        slope = cost / (size + _OVERHEAD_ROWS)
        if above == len(sizes):
            slope = min(slope, max(0, cost - costs[0]) / (size - sizes[0])) if above > 1 else slope
            return self._slowdown.factor * (cost + slope * (rows - size))
        # The interpolation is optimistic about one more row, or else a flat stretch would never be explored.
        gap = sizes[above] - size
        first_row = min(slope, (costs[above] - cost) / gap)
        share = (rows - size - 1) / (gap - 1) if rows < sizes[above] else 1
        return self._slowdown.factor * (cost + first_row + share * (costs[above] - cost - first_row))

    @property
    def is_empty(self) -> bool:
        return not self._sizes

    def has_timed(self, rows: int) -> bool:
        return _bucket(rows) in self._timings

    def is_due(self, rows: int) -> bool:
        """Whether this size should be timed again. The interval grows with the number of timings that it has."""
        timings = self._timings.get(_bucket(rows))
        return not timings or self._steps - timings[-1][0] > (4 * len(timings)) ** 2

    def record(self, rows: int, seconds: float) -> float:
        """Adds a timing. Returns the seconds, capped if the step seems to have been interrupted."""
        size, error_ratio = _bucket(rows), max(seconds, _MIN_SECONDS) / self.seconds(rows)
        expected = self.seconds(size) / self._slowdown.factor
        capped = seconds * min(1, 2 * max(1, self._last_error_ratio) / error_ratio)
        self._steps, self._last_error_ratio = self._steps + 1, error_ratio
        if size not in self._timings:
            prior = [(self._steps, _PRIOR_MARGIN * expected)] if self._timings else []
            self._timings[size] = deque(prior, _TIMINGS_PER_SIZE)
        timings = self._timings[size]
        is_known = len(timings) > 2
        if is_known:
            self._slowdown.factor *= min(max(error_ratio, 0.5), 1.5) ** _SLOWDOWN_GAIN
        # Repeats of one size show only the machine's speed, and not how that size compares with the others.
        if not is_known or timings is not self._slowdown.last_timed:
            timings.append((self._steps, expected * error_ratio))
        else:
            timings[-1] = self._steps, timings[-1][1]
        self._slowdown.last_timed = timings
        self._update(size)
        return capped

    def _update(self, timed_size: int) -> None:
        """Expires old timings and renews the medians. The largest size never expires: only a prefill may reach it."""
        for size, timings in list(self._timings.items()):
            if is_old := timings[0][0] < self._steps - _TIMING_LIFETIME_STEPS and size < self._sizes[-1]:
                timings.popleft()
            if not timings:
                del self._timings[size], self._medians[size]
            elif is_old or size == timed_size:
                self._medians[size] = median_low([cost for _, cost in timings])
        self._sizes = sorted(self._medians)
        self._costs = [self._medians[size] for size in self._sizes]


class CostModel:
    """One model's cost tables. Attention makes rows slower in a long context, so each band of lengths has a table."""

    def __init__(self, spec: CacheSpec, row_bytes: float, slowdown: Slowdown) -> None:
        """`row_bytes` is the size of the weights that one row reads."""
        self.spec = spec
        self._row_bytes = row_bytes
        self._tables: defaultdict[tuple[int, bool], CostTable] = defaultdict(partial(CostTable, slowdown))

    def new_untimed(self) -> Self:
        """A cost model for the same weights, with empty tables."""
        other = copy.copy(self)
        other._tables = defaultdict(self._tables.default_factory)
        return other

    def table(self, contexts: Iterable[int], is_repeat: bool = False) -> CostTable:
        """The table for sequences of these lengths. A repeated draft step has its own, as the CPU's caches are warm."""
        cache_reads = 4 * sum(map(self.spec.read_bytes, contexts)) / self._row_bytes  # in quarters of the weights' size
        return self._tables[int(1 + cache_reads).bit_length(), is_repeat]


def _bucket(rows: int) -> int:
    """Rounds down to a size that the table tracks: every count up to 16 rows, and then four in each doubling."""
    spare_bits = rows.bit_length() - 3 if rows > 16 else 0
    return rows >> spare_bits << spare_bits
