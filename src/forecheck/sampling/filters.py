"""Temperature, then top-k, top-p and min-p: the order of transformers."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from forecheck.sampling.settings import Sampling

# A token this far below the best cannot win whatever its noise, which spans less than 41.
_HOPELESS = 42.0


class Candidates(NamedTuple):
    """The tokens that may be picked. Each one's probability is proportional to `exp(score)`."""

    ids: NDArray[np.intp]  # ascending
    scores: NDArray[np.float64]  # the best is 0

    def where(self, kept: NDArray[np.bool_] | NDArray[np.intp]) -> "Candidates":
        return Candidates(self.ids[kept], self.scores[kept])

    def probabilities(self) -> NDArray[np.float64]:
        weights: NDArray[np.float64] = np.exp(self.scores)
        weights /= weights.sum()
        return weights

    def probabilities_of(self, ids: NDArray[np.intp]) -> NDArray[np.float64]:
        """Zero for an id that is no candidate."""
        return values_at(self.ids, self.probabilities(), ids)


def values_at(ids: NDArray[np.intp], values: NDArray[np.float64], wanted: NDArray[np.intp]) -> NDArray[np.float64]:
    """Reads a sparse vector, given as ascending `ids` and their `values`."""
    places = np.minimum(ids.searchsorted(wanted), ids.size - 1)
    return np.where(ids[places] == wanted, values[places], 0.0)


def within(scores: NDArray[np.float32], temperature: float, reach: float) -> Candidates:
    """The tokens whose score, over a positive temperature, is at most `reach` below the best."""
    best = scores.max()
    ids = np.flatnonzero(scores >= np.nextafter(best - np.float32(reach * temperature), np.float32(-np.inf)))
    # The temperature's floor prevents an overflow, and is too small to alter a pick.
    return Candidates(ids, (scores[ids].astype(np.float64) - float(best)) / max(temperature, 1e-200))


def filtered(scores: NDArray[np.float32], sampling: Sampling, reach: float = _HOPELESS) -> Candidates:
    """The distribution that `sampling` makes of one row's scores [vocabulary]."""
    if sampling.temperature == 0:
        return Candidates(np.array([scores.argmax()]), np.zeros(1))
    candidates = within(scores, sampling.temperature, reach)
    if 0 < sampling.top_k < candidates.ids.size:
        last = np.partition(candidates.scores, -sampling.top_k)[-sampling.top_k]
        candidates = candidates.where(candidates.scores >= last)
    if sampling.top_p < 1:
        candidates = _nucleus(candidates, sampling.top_p)
    if sampling.min_p > 0:
        candidates = candidates.where(candidates.scores >= np.log(sampling.min_p))
    return candidates


def _nucleus(candidates: Candidates, top_p: float) -> Candidates:
    """The fewest best tokens whose probabilities reach `top_p`."""
    probabilities = candidates.probabilities()
    # Tokens below this floor have less than 1 - top_p between them, so they need no sorting.
    likely = np.flatnonzero(probabilities >= (1 - top_p) / probabilities.size * 0.999)
    ranked = likely[np.argsort(-probabilities[likely], kind="stable")]
    count = int(np.cumsum(probabilities[ranked]).searchsorted(top_p)) + 1
    return candidates.where(np.sort(ranked[:count]))
