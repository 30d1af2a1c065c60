"""The accept rules.

A rule only ever says which token comes next. A guess stands if it is that token, so the loop is
the same under every rule, and for any tree of guesses.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from forecheck import _core
from forecheck.sampling.filters import Candidates, filtered, within
from forecheck.sampling.noise import gumbel, stream_key
from forecheck.sampling.settings import SamplingParams

if TYPE_CHECKING:
    from torch import Tensor

Scores = NDArray[np.float32]  # [vocabulary]

# A draft ignores tokens this far below its best: they are hardly ever right, and there are many.
GREEDY_MAX_GAP = 8.0
SAMPLED_MAX_GAP = 12.0


class Draw(NamedTuple):
    """A guess that was sampled, with the distribution that it was really sampled from."""

    token: int
    distribution: "Candidates | Tensor"  # on a device, probabilities [vocabulary]


class Proposal(NamedTuple):
    """What a draft model expects next. From a device come only its best choices and the guesses already made."""

    ids: NDArray[np.intp]  # ascending
    confidences: NDArray[np.float64]  # shares of 1
    draw: Draw | None = None


class MatchRule:
    """The target's pick is the best of its filtered scores plus keyed noise, whatever was guessed."""

    def __init__(self, sampling: SamplingParams, seed: int) -> None:
        self.sampling = sampling
        self.seed = seed

    def choose(self, scores: Scores, position: int, guesses: Sequence[int], draw: Draw | None) -> int:
        """The token at `position`, given the target's scores and the guesses checked there, best first."""
        if self.sampling.temperature == 0:
            return int(scores.argmax())
        return int(filtered(scores, self.sampling, key=stream_key(self.seed, position)).ids[0])

    def propose(self, scores: Scores, position: int) -> Proposal:
        """What to guess at `position`, given a draft model's scores."""
        temperature = self.sampling.temperature
        if temperature == 0:
            candidates = within(scores, 1, GREEDY_MAX_GAP)
        else:
            # The target will add the same noise. What is left in doubt is the draft's own error,
            # which has the scale of the logits, as it does for a greedy guess.
            key, margin = stream_key(self.seed, position), GREEDY_MAX_GAP / temperature
            ids, tempered = filtered(scores, self.sampling, SAMPLED_MAX_GAP, key, margin)
            noisy = tempered + gumbel(self.seed, position, ids)
            candidates = Candidates(ids, (noisy - noisy.max()) * temperature)
        return Proposal(candidates.ids, _core.softmax(candidates.scores))


class RejectionRule:
    """Speculative sampling (Leviathan et al., arXiv 2211.17192, section 2.3).

    It is exact so long as every draw is judged whenever its parent is accepted, so a planner must
    check each guess that has a draw. A copied guess needs no case of its own: as a point mass, it
    stands exactly when a sample of what remains lands on it.
    """

    def __init__(self, sampling: SamplingParams, seed: int) -> None:
        self.sampling = sampling
        # Not keyed by position: a discarded draw steers later plans, and so must not come up again.
        self.random = np.random.default_rng([abs(seed), seed < 0])

    def choose(self, scores: Scores, position: int, guesses: Sequence[int], draw: Draw | None) -> int:
        candidates = filtered(scores, self.sampling)
        ids, target = candidates.ids, candidates.probabilities()
        if draw is None:
            return self._sample(ids, target)
        assert isinstance(draw.distribution, Candidates)
        draft, drawn = draw.distribution.probabilities_of(ids), ids == draw.token
        if self.random.random() * draft[drawn].sum() < target[drawn].sum():
            return draw.token
        residual = np.maximum(target - draft, 0)
        # Nothing is left only if the two differ by rounding alone.
        return self._sample(ids, residual if residual.any() else target)

    def propose(self, scores: Scores, position: int) -> Proposal:
        candidates = filtered(scores, self.sampling, SAMPLED_MAX_GAP)
        probabilities = candidates.probabilities()
        return Proposal(candidates.ids, probabilities, Draw(self._sample(candidates.ids, probabilities), candidates))

    def _sample(self, ids: NDArray[np.intp], weights: NDArray[np.float64]) -> int:
        totals = np.cumsum(weights)
        return int(ids[(totals / totals[-1]).searchsorted(self.random.random(), side="right")])


class ThresholdRule(MatchRule):
    """Lossy: a guess also stands if the target finds it at least `threshold` times as likely as its best."""

    def __init__(self, sampling: SamplingParams, seed: int, threshold: float) -> None:
        super().__init__(sampling, seed)
        self.threshold = threshold

    def choose(self, scores: Scores, position: int, guesses: Sequence[int], draw: Draw | None) -> int:
        pick = super().choose(scores, position, guesses, draw)
        if not guesses or pick in guesses:
            return pick
        # Greedy decoding has no distribution of its own, so it is judged by the model's.
        floor = np.log(self.threshold)
        ids, tempered = filtered(scores, self.sampling) if self.sampling.temperature else within(scores, 1, -floor)
        close = ids[tempered >= floor]
        return next((guess for guess in guesses if guess in close), pick)


Rule = MatchRule | RejectionRule
