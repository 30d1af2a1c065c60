"""What a pass costs on this machine, learnt from the passes that run anyway.

Time counts in readings of the weights that one row needs. A pass has two parts:

- The products follow a roofline: bound by memory up to a knee, and proportional to the rows past it. More rows bring
  in more experts, ever more slowly, so with experts the bound from memory is concave.
- Attention reads each sequence's cache once, and works through it again for each row.
"""

import math
import time
from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from forecheck.backends.cache_spec import CacheSpec
from forecheck.backends.protocol import Row
from forecheck.models.layers import Experts

MAX_ROWS = 48

# The candidates for each unknown. The last knees are a GPU's.
_KNEES = np.geomspace(0.5, 2048, 49)
_BENDS = (1, 1.5, 2, 3, 5)  # how sharp the knee is
_SPREADS = (0.55, 0.7, 0.85, 1)  # n rows choose experts as n^spread independent ones would; Granite 3.1's is 0.7
_ROW_ATTENTION = np.array([0.02, 0.06, 0.15, 0.3, 0.6, 1.5], np.float32)  # a row's work, in readings of the cache
_NOISE = 0.1  # of one timing, relative
_MEMORY = 0.99
_INSTANT = 1e-9  # seconds; a pass is taken to be this quick until one has been timed
_MOST_UNFITTED = 7


class _Curve(NamedTuple):
    """The candidates' mean, in seconds. Attention's are for a cache as large as the weights."""

    products: list[float]  # by rows
    reading: float
    each_row: float


class CostModel:
    """Each candidate follows the machine's changing speed with a level of its own, and is trusted by how well it
    foresaw the timings. So a few sizes of pass tell the cost of all: the prefill gives the slope, and the first
    small pass the floor."""

    def __init__(self, spec: CacheSpec, row_bytes: float, experts: Experts | None = None) -> None:
        """One row reads `row_bytes` of weights."""
        self.spec = spec
        self._row_bytes, self._experts = row_bytes, experts
        grids = np.meshgrid(_KNEES, _BENDS, _SPREADS if experts else [1])
        self._knees, self._bends, self._spreads = (grid.ravel() for grid in grids)  # [shapes]
        prior = 0.5 * np.log(self._knees / 8) ** 2 + 0.5 * np.log(_ROW_ATTENTION / 0.25)[:, None] ** 2
        self._prior_misfit = prior.astype(np.float32)  # [row attentions, shapes], as are the levels
        self._shapes = np.empty((0, self._knees.size), np.float32)
        self.forget()

    def forget(self) -> None:
        self._levels: NDArray[np.float32] | None = None  # log seconds
        self._misfit = np.zeros_like(self._prior_misfit)
        self._unfitted: list[tuple[Sequence[Row], float]] = []
        self._fitted = 0
        self._curves: dict[int, _Curve] = {}  # by their most rows

    def record(self, rows: Sequence[Row], started: float) -> None:
        """Comes after a pass and the reading of its logits, since a GPU is still at work when `run` returns."""
        self._unfitted.append((rows, time.perf_counter() - started))
        # A pass leaves NumPy's code and arrays out of every cache, so several timings cost little more than one.
        if len(self._unfitted) > min(self._fitted // 2, _MOST_UNFITTED):
            for each, seconds in self._unfitted:
                sequences = (list(own) for _, own in groupby(each, lambda row: row.sequence))
                self.observe([(len(own), own[0].parent or 0) for own in sequences], seconds)
            self._unfitted.clear()

    def observe(self, sequences: Sequence[tuple[int, int]], seconds: float) -> None:
        """Takes the time of a pass, in which each sequence had so many rows, after a context of such a length."""
        caches = [(rows, self._cache_share(context)) for rows, context in sequences]
        attention = sum(share for _, share in caches) + _ROW_ATTENTION * sum(rows * share for rows, share in caches)
        products = self._products(sum(rows for rows, _ in caches))[-1]
        levels = math.log(max(seconds, _INSTANT)) - np.log(products + attention[:, None])
        self._fitted, self._curves = self._fitted + 1, {}
        if self._levels is None:
            self._levels = levels
            return
        surprise = levels - self._levels
        # Heavy tails, so that one interrupted pass overturns nothing.
        self._misfit = _MEMORY * self._misfit + 2 * np.log1p((surprise / _NOISE) ** 2 / 3)
        # An interruption only ever makes a pass slower, so good news is believed sooner.
        self._levels += 0.3 * np.minimum(surprise, 0.5)

    def seconds(self, most: int = MAX_ROWS, contexts: Sequence[int] = (0,)) -> list[float]:
        """The expected time of a pass of 0 to `most` rows, spread over sequences of these lengths."""
        if self._levels is None:
            return [_INSTANT] * (most + 1)
        if (size := max(most, MAX_ROWS)) not in self._curves:
            self._curves[size] = self._curve(self._levels, size)
        (products, reading, each_row), count = self._curves[size], len(contexts)
        share = sum(map(self._cache_share, contexts)) / count
        return [
            products[rows] + share * (reading * (rows if rows < count else count) + each_row * rows)
            for rows in range(most + 1)
        ]

    def _curve(self, levels: NDArray[np.float32], most: int) -> _Curve:
        misfit = self._misfit + self._prior_misfit
        trust = np.exp(np.maximum(misfit.min() - misfit, -30))  # Denormal numbers would be slow.
        weights = np.exp(levels) * trust / trust.sum()
        # Not a matrix product, which would wake BLAS's threads to fight ours for the cores.
        products = np.einsum("rc,c", self._products(most), weights.sum(0), dtype=np.float64)
        by_attention = weights.sum(1, np.float64)
        return _Curve(products.tolist(), float(by_attention.sum()), float((by_attention * _ROW_ATTENTION).sum()))

    def _cache_share(self, context: int) -> float:
        return self.spec.read_bytes(context) / self._row_bytes

    def _products(self, most: int) -> NDArray[np.float32]:
        """[0 to `most` rows, shapes]"""
        if most >= len(self._shapes):
            rows, memory = np.arange(1 << most.bit_length())[:, None], 1.0
            if self._experts:
                total, active, share = self._experts
                distinct = total * (1 - (1 - active / total) ** (rows**self._spreads))
                memory = 1 - share + share * distinct / active
            shapes = (memory**self._bends + (rows / self._knees) ** self._bends) ** (1 / self._bends)
            self._shapes = shapes.astype(np.float32)
        return self._shapes[: most + 1]
