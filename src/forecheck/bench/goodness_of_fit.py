"""A goodness-of-fit test for sampled tokens, where every position has its own distribution."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray


class SampledToken(NamedTuple):
    probabilities: NDArray[np.float64]  # [candidates], likeliest first
    favoured: NDArray[np.bool_]  # [candidates]: whether the drafter rates it higher than the target does
    chosen_index: int  # into the candidates


def goodness_of_fit_p_value(samples: Sequence[SampledToken], seed: int) -> float:
    """Combines three tests, each sensitive to a different bias, with a Bonferroni correction."""
    p_values = [
        _uniform_rank_p_value(samples, seed),
        # An accept rule that is biased towards likely tokens raises the sum of logprobs.
        _score_sum_p_value(samples, [np.log(sample.probabilities) for sample in samples]),
        # An accept rule that is biased towards the drafter raises the count of the drafter's favourites.
        _score_sum_p_value(samples, [sample.favoured.astype(np.float64) for sample in samples]),
    ]
    return min(1.0, len(p_values) * min(p_values))


def _uniform_rank_p_value(samples: Sequence[SampledToken], seed: int) -> float:
    """A Kolmogorov-Smirnov test that the samples' randomised cumulative probabilities are uniform."""
    random, count = np.random.default_rng(abs(seed)), len(samples)
    ranks = [probs[:index].sum() + random.random() * probs[index] for probs, _, index in samples]
    distance = np.abs(np.sort(ranks) - (np.arange(count) + 0.5) / count).max() + 0.5 / count
    return 2 * math.exp(-2 * count * distance**2)


def _score_sum_p_value(samples: Sequence[SampledToken], scores: Sequence[NDArray[np.float64]]) -> float:
    """A z-test that the samples' scores add up to what their distributions expect."""
    # Starting the variance at 1 keeps one rare token in otherwise certain text from looking like proof.
    excess, variance = 0.0, 1.0
    for (probabilities, _, index), score in zip(samples, scores, strict=True):
        deviations = score - (probabilities * score).sum()
        excess += deviations[index]
        variance += (probabilities * deviations**2).sum()
    return math.erfc(abs(excess) / math.sqrt(2 * variance))
