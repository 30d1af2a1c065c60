"""The accept rules.

A rule only ever says which token comes next. A guess stands if it is that token, so the loop is
the same under every rule, and for any tree of guesses.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from forecheck.sampling.filters import Candidates, filtered, within
from forecheck.sampling.noise import gumbel
from forecheck.sampling.settings import Sampling

Scores = NDArray[np.float32]

# A draft ignores tokens this far below its best: they are hardly ever right, and there are many.
_DRAFT_REACH = 9.0


class Draw(NamedTuple):
    """A guess that was sampled, with the distribution that it was really sampled from."""

    token: int
    distribution: Candidates


class Proposal(NamedTuple):
    """What a draft model expects next."""

    ids: NDArray[np.intp]  # ascending
    confidences: NDArray[np.float64]  # they sum to 1
    draw: Draw | None = None


class Match:
    """The target's pick is the best of its filtered scores plus keyed noise, whatever was guessed."""

    def __init__(self, sampling: Sampling, seed: int) -> None:
        self._sampling = sampling
        self._seed = seed

    def choose(self, scores: Scores, position: int, guesses: Sequence[int], draw: Draw | None) -> int:
        """The token at `position`, given the target's scores [vocabulary] and the guesses checked there."""
        ids, tempered = filtered(scores, self._sampling)
        return int(ids[0] if ids.size == 1 else ids[np.argmax(tempered + gumbel(self._seed, position, ids))])

    def propose(self, scores: Scores, position: int) -> Proposal:
        """A draft model's view of `position`, given its scores [vocabulary]."""
        temperature = self._sampling.temperature
        if temperature == 0:
            candidates = within(scores, 1, _DRAFT_REACH)
        else:
            # The target will add the same noise. What is left in doubt is the draft's own error,
            # which has the scale of the logits, as it does for a greedy guess.
            ids, tempered = filtered(scores, self._sampling, _DRAFT_REACH + 3)
            noisy = tempered + gumbel(self._seed, position, ids)
            candidates = Candidates(ids, (noisy - noisy.max()) * temperature)
        return Proposal(candidates.ids, candidates.probabilities())
