"""Logit biases, and the penalties that depend on the tokens so far."""

import sys
from collections import deque
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from forecheck.sampling.settings import SamplingParams


class Penalties:
    """The repetition penalty counts the prompt too, as in transformers. The other two count only
    the answer, as in OpenAI's API, unless the model's settings give them the repetition penalty's window."""

    def __init__(self, sampling: SamplingParams, prompt: Sequence[int], vocab_size: int) -> None:
        self.vocab_size = vocab_size
        self.sampling = sampling
        self.biased = np.array(list(sampling.logit_bias), np.intp)
        self.biases = np.array(list(sampling.logit_bias.values()), np.float32)
        self.banned = self.biased[np.isneginf(self.biases)]
        self.penalises = bool(
            sampling.repetition_penalty != 1 or sampling.frequency_penalty or sampling.presence_penalty
        )
        # A batch holds thousands of requests at once, so only those that need these pay for them.
        if self.penalises:
            self._seen = np.zeros(vocab_size, np.bool_)
            self._seen[list(prompt)] = True
            self._counts = np.zeros(vocab_size, np.int32)
            if sampling.penalties_share_window:
                np.add.at(self._counts, list(prompt), 1)
            window = min(sampling.repetition_window, sys.maxsize)
            self._recent = deque(prompt[-window:] if window else (), window)

    def record(self, token: int) -> None:
        if self.penalises:
            self._seen[token] = True
            self._counts[token] += 1
            self._recent.append(token)

    def uses(self, guessed: Sequence[int]) -> tuple[NDArray[np.intp], NDArray[np.intp], NDArray[np.float32]]:
        """The ids in the text once `guessed` follows it, how many uses of each count, and each one's penalty."""
        path, seen = np.array(guessed, np.intp), self._seen.copy()
        seen[path] = True
        ids = np.flatnonzero(seen)
        factors = np.full(ids.size, self.sampling.repetition_penalty, np.float32)
        if window := self._recent.maxlen:
            recent = np.bincount(ids.searchsorted([*self._recent, *guessed][-window:]), minlength=ids.size)
            factors[recent == 0] = 1
            if self.sampling.penalties_share_window:
                return ids, recent, factors
        return ids, self._counts[ids] + np.bincount(ids.searchsorted(path), minlength=ids.size), factors

    def apply(self, logits: NDArray[np.float32], guessed: Sequence[int] = ()) -> NDArray[np.float32]:
        """Scores [vocabulary] for the token after the recorded ones and then `guessed`."""
        if not self.penalises and not self.biased.size:
            return logits
        scores = logits.copy()
        scores[self.biased] += self.biases
        if self.penalises:
            sampling, (ids, counts, penalty) = self.sampling, self.uses(guessed)
            chosen = scores[ids]
            chosen = np.where(chosen > 0, chosen / penalty, chosen * penalty)
            scores[ids] = chosen - sampling.frequency_penalty * counts - sampling.presence_penalty * (counts > 0)
        return scores
