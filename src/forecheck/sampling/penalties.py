"""Logit biases, and the penalties that depend on the tokens so far."""

import sys
from collections import deque
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from forecheck.sampling.settings import SamplingParams


class Penalties:
    """One request's logit biases and token counts. The repetition penalty counts the prompt, as in transformers.

    The other two count only the answer, as in OpenAI's API, unless `penalties_share_window` is set.
    """

    def __init__(self, sampling: SamplingParams, prompt: Sequence[int], vocab_size: int) -> None:
        self.vocab_size = vocab_size
        self.sampling = sampling
        self.biased_ids = np.array(list(sampling.logit_bias), np.intp)
        self.biases = np.array(list(sampling.logit_bias.values()), np.float32)
        self.banned_ids = self.biased_ids[np.isneginf(self.biases)]
        self.has_penalties = bool(
            sampling.repetition_penalty != 1 or sampling.frequency_penalty or sampling.presence_penalty
        )
        # A batch may queue thousands of requests, so only those with a penalty allocate vocabulary-sized arrays.
        if self.has_penalties:
            self._seen = np.zeros(vocab_size, np.bool_)
            self._seen[list(prompt)] = True
            self._counts = np.zeros(vocab_size, np.int32)
            if sampling.penalties_share_window:
                np.add.at(self._counts, list(prompt), 1)
            window = min(sampling.repetition_window, sys.maxsize)
            self._recent = deque(prompt[-window:] if window else (), window)

    def record(self, token: int) -> None:
        if self.has_penalties:
            self._seen[token] = True
            self._counts[token] += 1
            self._recent.append(token)

    def occurrences(self, path: Sequence[int]) -> tuple[NDArray[np.intp], NDArray[np.intp], NDArray[np.float32]]:
        """The ids in the text once the draft tokens `path` follow it, with each one's count and repetition factor."""
        path_ids, seen = np.array(path, np.intp), self._seen.copy()
        seen[path_ids] = True
        ids = np.flatnonzero(seen)
        factors = np.full(ids.size, self.sampling.repetition_penalty, np.float32)
        if window := self._recent.maxlen:
            recent = np.bincount(ids.searchsorted([*self._recent, *path][-window:]), minlength=ids.size)
            factors[recent == 0] = 1
            if self.sampling.penalties_share_window:
                return ids, recent, factors
        return ids, self._counts[ids] + np.bincount(ids.searchsorted(path_ids), minlength=ids.size), factors

    def apply(self, logits: NDArray[np.float32], path: Sequence[int] = ()) -> NDArray[np.float32]:
        """The scores [vocabulary] for the token that follows the recorded tokens and then the draft tokens `path`."""
        if not self.has_penalties and not self.biased_ids.size:
            return logits
        scores = logits.copy()
        scores[self.biased_ids] += self.biases
        if self.has_penalties:
            sampling, (ids, counts, penalty) = self.sampling, self.occurrences(path)
            chosen = scores[ids]
            chosen = np.where(chosen > 0, chosen / penalty, chosen * penalty)
            scores[ids] = chosen - sampling.frequency_penalty * counts - sampling.presence_penalty * (counts > 0)
        return scores
