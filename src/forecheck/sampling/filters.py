"""Top-k, top-p and min-p. The temperature comes before them as in transformers, or after them as in llama.cpp."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from forecheck import _core
from forecheck.sampling.settings import SamplingParams

# A token this far below the best cannot win whatever its noise, which spans less than 41.
_HOPELESS = 42.0
# Dividing by it cannot overflow, and it is too small to alter a pick.
_LOWEST_TEMPERATURE = 1e-200


class Candidates(NamedTuple):
    """The tokens that may be picked. Each one's probability is proportional to `exp(score)`."""

    ids: NDArray[np.intp]  # ascending
    scores: NDArray[np.float64]  # at most 0

    def probabilities(self) -> NDArray[np.float64]:
        weights: NDArray[np.float64] = np.exp(self.scores)
        weights /= weights.sum()
        return weights

    def probabilities_of(self, ids: NDArray[np.intp]) -> NDArray[np.float64]:
        """Zero for an id that is no candidate."""
        places = np.minimum(self.ids.searchsorted(ids), self.ids.size - 1)
        return np.where(self.ids[places] == ids, self.probabilities()[places], 0.0)


def within(scores: NDArray[np.float32], temperature: float, max_gap: float) -> Candidates:
    """The tokens whose score, over a positive temperature, is at most `max_gap` below the best."""
    return Candidates(*_core.candidates(scores, temperature, max_gap))


def filtered(
    scores: NDArray[np.float32],
    sampling: SamplingParams,
    max_gap: float = _HOPELESS,
    key: int | None = None,
    margin: float = 0,
) -> Candidates:
    """The distribution that `sampling` makes of one row's scores [vocabulary].

    With the `key` of a stream of noise, only the tokens that come within `margin` of winning under it.
    """
    if sampling.temperature == 0:
        return Candidates(np.array([scores.argmax()]), np.zeros(1))
    limits = min(sampling.top_k, scores.size), sampling.top_p, sampling.min_p
    if not sampling.filters_untempered:
        return Candidates(*_core.candidates(scores, sampling.temperature, max_gap, *limits, key, margin))
    # A temperature above 1 brings tokens from further down within `max_gap`.
    ids, untempered = _core.candidates(scores, 1, max_gap * max(sampling.temperature, 1), *limits)
    tempered = untempered / max(sampling.temperature, _LOWEST_TEMPERATURE)
    kept = tempered >= -max_gap
    if key is not None:
        noisy = tempered + _core.gumbel(key, ids)
        kept &= noisy >= noisy[kept].max() - margin
    return Candidates(ids[kept], tempered[kept])
