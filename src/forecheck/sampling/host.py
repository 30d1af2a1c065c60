"""The sampler for logits in the CPU's memory. It is lazy, so rows off the accepted branch cost nothing."""

import math
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from forecheck.backends.protocol import Logits, PassLogits
from forecheck.sampling.logprobs import token_logprob
from forecheck.sampling.rules import Proposal
from forecheck.sampling.sampler import Sampler, SamplerOutput, SamplingInput


class HostSampler(Sampler):
    def verify(self, logits: PassLogits, row_inputs: Sequence[SamplingInput]) -> Callable[[int], SamplerOutput | None]:
        rows = np.asarray(logits)
        return lambda row: self._output(rows[row], row_inputs[row])

    def propose(self, logits: PassLogits, row_inputs: Sequence[SamplingInput]) -> Iterable[Proposal | None]:
        return map(self._proposal, np.asarray(logits), row_inputs)

    def fetch(self, logits: PassLogits) -> Logits:
        return np.asarray(logits)

    def _scores(self, logits: Logits, path: Sequence[int]) -> Logits:
        if self.grammar:
            logits = np.where(self.grammar.token_mask(path), logits, np.float32(-np.inf))
        return self.penalties.apply(logits, path)

    def _output(self, logits: Logits, row_input: SamplingInput) -> SamplerOutput | None:
        scores = self._scores(logits, row_input.path)
        if not has_finite_max(scores):
            return None
        token = self.rule.choose(scores, row_input.position, row_input.draft_tokens, row_input.draw)
        return SamplerOutput(
            token, None if self.num_logprobs is None else token_logprob(logits, token, self.num_logprobs)
        )

    def _proposal(self, logits: Logits, row_input: SamplingInput) -> Proposal | None:
        scores = self._scores(_resized(logits, self.penalties.vocab_size), row_input.path)
        return self.rule.propose(scores, row_input.position) if has_finite_max(scores) else None


def has_finite_max(scores: Logits) -> bool:
    """Whether the best score is finite and no score is NaN. `argmax` finds a NaN as `max` does, and is faster."""
    return math.isfinite(scores[scores.argmax()])


def _resized(logits: Logits, size: int) -> Logits:
    if logits.size >= size:
        return logits[:size]
    return np.concatenate([logits, np.full(size - logits.size, -np.inf, np.float32)])
