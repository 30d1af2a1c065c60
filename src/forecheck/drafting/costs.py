"""What a pass costs on this machine, learnt from the passes that run anyway."""

import functools
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from numpy.typing import NDArray

MAX_ROWS = 48

# Every curve is a roofline: flat while memory is the limit, and proportional to the rows past a
# knee, with a softer or sharper bend between. These are the candidates. The last knees are a GPU's.
_KNEES, _BENDS = (grid.ravel() for grid in np.meshgrid(np.geomspace(0.5, 2048, 49), [1, 1.5, 2, 3, 5]))
_PRIOR_MISFIT = 0.5 * np.log(_KNEES / 8) ** 2
_NOISE = 0.1  # of one timing, relative
_MEMORY = 0.99
_INSTANT = 1e-9  # seconds; a pass is taken to be this quick until one has been timed


@functools.lru_cache(256)
def _log_shapes(rows: int) -> NDArray[np.float64]:
    shapes: NDArray[np.float64] = np.log1p((rows / _KNEES) ** _BENDS) / _BENDS
    return shapes


@functools.cache
def _shapes(doublings: int) -> NDArray[np.float64]:
    """[2^doublings rows, candidates]"""
    return (1 + (np.arange(1 << doublings)[:, None] / _KNEES) ** _BENDS) ** (1 / _BENDS)


class CostCurve:
    """Each candidate shape follows the machine's changing speed with a level of its own, and is
    trusted by how well it foresaw the timings. So a few sizes of pass tell the cost of all: the
    prefill gives the slope, and the first small pass the floor."""

    def __init__(self) -> None:
        self._levels: NDArray[np.float64] | None = None  # [candidates], log seconds
        self._misfit = np.zeros(_KNEES.size)

    @contextmanager
    def timing(self, rows: int) -> Iterator[None]:
        """Goes around a pass and the reading of its logits, since a GPU is still at work when `run` returns."""
        started = time.perf_counter()
        yield
        self.observe(rows, time.perf_counter() - started)

    def observe(self, rows: int, seconds: float) -> None:
        levels = math.log(max(seconds, _INSTANT)) - _log_shapes(rows)
        if self._levels is None:
            self._levels = levels
            return
        surprise = levels - self._levels
        # Heavy tails, so that one interrupted pass overturns nothing.
        self._misfit = _MEMORY * self._misfit + 2 * np.log1p((surprise / _NOISE) ** 2 / 3)
        # An interruption only ever makes a pass slower, so good news is believed sooner.
        self._levels += 0.3 * np.minimum(surprise, 0.5)

    def seconds(self, most: int = MAX_ROWS) -> list[float]:
        """The expected time of a pass of 0 to `most` rows. It rises, and never more slowly."""
        if self._levels is None:
            return [_INSTANT] * (most + 1)
        misfit = self._misfit + _PRIOR_MISFIT
        trust = np.exp(misfit.min() - misfit)
        shapes = _shapes(most.bit_length())[: most + 1]
        # Not a matrix product, which would wake BLAS's threads to fight ours for the cores.
        seconds: list[float] = np.einsum("rc,c", shapes, np.exp(self._levels) * trust / trust.sum()).tolist()
        return seconds
