"""What a step costs on this machine, in tables of the time that passed while it ran anyway.

No curve is assumed, since kernels work in tiles and experts are read whole, which makes the costs a staircase.
"""

from bisect import bisect_left
from collections import defaultdict, deque
from collections.abc import Iterable
from functools import partial
from statistics import median_low

from forecheck.backends.cache_spec import CacheSpec

MAX_ROWS = 48

_TIMINGS = 9  # kept for each size
_LIFETIME = 512  # of a timing, in steps
# Where nothing has been timed, the fixed part of a step is taken to cost as much as this many rows.
_FIXED_ROWS = 7
_DOUBT = 1.25  # how far above what was expected the first timing of a size is believed
_LEVEL_GAIN = 0.3  # how much of a surprise is put down to the speed of the machine
_INSTANT = 1e-9  # seconds; a step is taken to be this quick until one has been timed


class Slowdown:
    """How slowly the machine runs just now. All of an engine's tables share it, so that an idle one stays right."""

    def __init__(self) -> None:
        self.level = 1.0
        self.last_timed: object = None


class CostTable:
    """Seconds by rows: the median of each size's last timings, relative to the machine's pace.

    A size's first entry is a little more than was expected of it. So good news is believed at once, and bad news,
    which may be an interruption, the second time. Timings expire, so that a size that looked dear gets another try.
    """

    def __init__(self, pace: Slowdown) -> None:
        self._pace = pace
        self._steps, self._last_surprise = 0, 1.0
        self._timings: dict[int, deque[tuple[int, float]]] = {}  # by size: the step, and its time over the level
        self._medians: dict[int, float] = {}
        self._sizes: list[int] = []
        self._costs: list[float] = []  # of the sizes, over the level

    def seconds(self, rows: int) -> float:
        sizes, costs = self._sizes, self._costs
        if not sizes:
            return _INSTANT
        above = bisect_left(sizes, rows)
        if not above:
            return self._pace.level * costs[0] * (rows + _FIXED_ROWS) / (sizes[0] + _FIXED_ROWS)
        size, cost = sizes[above - 1], costs[above - 1]
        slope = cost / (size + _FIXED_ROWS)
        if above == len(sizes):
            slope = min(slope, max(0, cost - costs[0]) / (size - sizes[0])) if above > 1 else slope
            return self._pace.level * (cost + slope * (rows - size))
        # The next size up gets the benefit of the doubt, or else a flat stretch would never be found.
        gap = sizes[above] - size
        first = min(slope, (costs[above] - cost) / gap)
        share = (rows - size - 1) / (gap - 1) if rows < sizes[above] else 1
        return self._pace.level * (cost + first + share * (costs[above] - cost - first))

    def has_timed(self, rows: int) -> bool:
        return _size(rows) in self._timings

    def is_due(self, rows: int) -> bool:
        """Whether this size should be timed again. The more timings it has, the longer they serve."""
        timings = self._timings.get(_size(rows))
        return not timings or self._steps - timings[-1][0] > (4 * len(timings)) ** 2

    def record(self, rows: int, seconds: float) -> float:
        """Returns the seconds, less what seems to have been an interruption."""
        size, surprise = _size(rows), max(seconds, _INSTANT) / self.seconds(rows)
        expected = self.seconds(size) / self._pace.level
        believed = seconds * min(1, 2 * max(1, self._last_surprise) / surprise)
        self._steps, self._last_surprise = self._steps + 1, surprise
        if size not in self._timings:
            self._timings[size] = deque([(self._steps, _DOUBT * expected)] if self._timings else [], _TIMINGS)
        timings = self._timings[size]
        is_known = len(timings) > 2
        if is_known:
            self._pace.level *= min(max(surprise, 0.5), 1.5) ** _LEVEL_GAIN
        # A run of one size tells only of the machine's speed, and nothing of how that size compares with the others.
        if not is_known or timings is not self._pace.last_timed:
            timings.append((self._steps, expected * surprise))
        else:
            timings[-1] = self._steps, timings[-1][1]
        self._pace.last_timed = timings
        self._update(size)
        return believed

    def _update(self, timed: int) -> None:
        """The largest size does not expire, since only a prefill may tell what many rows cost."""
        for size, timings in list(self._timings.items()):
            if is_old := timings[0][0] < self._steps - _LIFETIME and size < self._sizes[-1]:
                timings.popleft()
            if not timings:
                del self._timings[size], self._medians[size]
            elif is_old or size == timed:
                self._medians[size] = median_low([cost for _, cost in timings])
        self._sizes = sorted(self._medians)
        self._costs = [self._medians[size] for size in self._sizes]


class CostModel:
    """One model's tables. Attention makes rows dearer in a long context, so each band of contexts has its own."""

    def __init__(self, spec: CacheSpec, row_bytes: float, pace: Slowdown) -> None:
        """One row reads `row_bytes` of weights."""
        self.spec = spec
        self._row_bytes = row_bytes
        self._tables: defaultdict[tuple[int, bool], CostTable] = defaultdict(partial(CostTable, pace))

    def table(self, contexts: Iterable[int], is_repeat: bool = False) -> CostTable:
        """For sequences of these lengths. A draft's step that follows another finds the CPU's caches warm."""
        quarters = 4 * sum(map(self.spec.read_bytes, contexts)) / self._row_bytes
        return self._tables[int(1 + quarters).bit_length(), is_repeat]


def _size(rows: int) -> int:
    """Up to 16 rows each count has its entry, and from there four in each doubling do."""
    spare_bits = rows.bit_length() - 3 if rows > 16 else 0
    return rows >> spare_bits << spare_bits
