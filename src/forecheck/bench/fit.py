"""Whether tokens were drawn from their own distributions, when every position has a different one."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray


class Pick(NamedTuple):
    probabilities: NDArray[np.float64]  # [candidates], likeliest first
    favoured: NDArray[np.bool_]  # [candidates]: by the drafter, whatever was drawn here
    written: int  # which candidate


def fit_p_value(picks: Sequence[Pick], seed: int) -> float:
    """Three tests in one, each keen on a different fault."""
    p_values = [
        _uniform_ranks(picks, seed),
        # A rule that likes likely tokens too well writes text that is too unsurprising.
        _expected_sum(picks, [np.log(pick.probabilities) for pick in picks]),
        # A rule that trusts the drafter too well writes too many of the tokens that it favours.
        _expected_sum(picks, [pick.favoured.astype(np.float64) for pick in picks]),
    ]
    return min(1.0, len(p_values) * min(p_values))


def _uniform_ranks(picks: Sequence[Pick], seed: int) -> float:
    """A pick's rank, spread at random over its own probability, is uniform (Kolmogorov-Smirnov)."""
    random, count = np.random.default_rng(abs(seed)), len(picks)
    ranks = [chances[:index].sum() + random.random() * chances[index] for chances, _, index in picks]
    distance = np.abs(np.sort(ranks) - (np.arange(count) + 0.5) / count).max() + 0.5 / count
    return 2 * math.exp(-2 * count * distance**2)


def _expected_sum(picks: Sequence[Pick], scores: Sequence[NDArray[np.float64]]) -> float:
    """A z-test that the picks' scores add up to what their distributions expect."""
    # Starting the variance at 1 keeps one rare pick in otherwise certain text from looking like proof.
    excess, variance = 0.0, 1.0
    for (chances, _, index), score in zip(picks, scores, strict=True):
        deviations = score - (chances * score).sum()
        excess += deviations[index]
        variance += (chances * deviations**2).sum()
    return math.erfc(abs(excess) / math.sqrt(2 * variance))
