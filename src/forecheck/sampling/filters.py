"""Temperature, then top-k, top-p and min-p: the order of transformers."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from forecheck import _core
from forecheck.sampling.settings import Sampling

# A token this far below the best cannot win whatever its noise, which spans less than 41.
_HOPELESS = 42.0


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
    sampling: Sampling,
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
    return Candidates(*_core.candidates(scores, sampling.temperature, max_gap, *limits, key, margin))
