"""Reads logits that lie in the CPU's memory: row by row, and only the rows that are asked for."""

import math
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from forecheck.backends.protocol import Logits, Output
from forecheck.sampling.logprobs import token_logprob
from forecheck.sampling.penalties import Penalties
from forecheck.sampling.rules import Proposal, Rule
from forecheck.sampling.sampler import Question, Verdict


class HostSampler:
    def __init__(self, penalties: Penalties, rule: Rule, logprobs: int | None) -> None:
        self._penalties = penalties
        self._rule = rule
        self._logprobs = logprobs

    def judge(self, logits: Output, questions: Sequence[Question]) -> Callable[[int], Verdict | None]:
        rows = np.asarray(logits)
        return lambda row: self._verdict(rows[row], questions[row])

    def propose(self, logits: Output, questions: Sequence[Question]) -> Iterable[Proposal | None]:
        return map(self._proposal, np.asarray(logits), questions)

    def fetch(self, logits: Output) -> Logits:
        return np.asarray(logits)

    def _verdict(self, logits: Logits, question: Question) -> Verdict | None:
        scores = self._penalties.apply(logits, question.path)
        if not _is_sound(scores):
            return None
        token = self._rule.choose(scores, question.position, question.guesses, question.draw)
        return Verdict(token, None if self._logprobs is None else token_logprob(logits, token, self._logprobs))

    def _proposal(self, logits: Logits, question: Question) -> Proposal | None:
        scores = self._penalties.apply(_resized(logits, self._penalties.vocab_size), question.path)
        return self._rule.propose(scores, question.position) if _is_sound(scores) else None


def _is_sound(scores: Logits) -> bool:
    """`argmax` finds a NaN as `max` does, and sooner."""
    return math.isfinite(scores[scores.argmax()])


def _resized(logits: Logits, size: int) -> Logits:
    if logits.size >= size:
        return logits[:size]
    return np.concatenate([logits, np.full(size - logits.size, -np.inf, np.float32)])
