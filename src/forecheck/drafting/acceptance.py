"""Estimates how likely a draft token is to be accepted: its proposer's prior, corrected by counting outcomes."""

import math
from bisect import bisect
from collections import defaultdict, deque
from collections.abc import Hashable
from dataclasses import dataclass

from forecheck.drafting.draft_token import DraftToken

# Outcomes are counted in bins of the prior. Bins narrow towards 1, where a small error makes a long chain look safe.
_PRIOR_BIN_EDGES = (0.2, 0.4, 0.6, 0.8, 0.88, 0.92, 0.96)
_PRIOR_WEIGHT = 6  # how many outcomes it takes to outweigh a prior
_NOISE_VARIANCE = 0.3  # of one trial's outcome: a surplus within this variance is put down to noise
# A client's counts decay with each outcome. A request's decay with each token, so that a bad patch is forgiven.
_CLIENT_DECAY, _REQUEST_DECAY = 0.995, 0.93
# The draft model's choices are also counted regardless of confidence, to tell whether the model is worth running.
_TOP_CHOICE, _TOP_CHOICE_PRIOR = "top choice", 0.6
_OTHER_CHOICE, _OTHER_CHOICE_PRIOR = "other choice", 0.1
_NUM_RECENT_PROBS = 16
_POOR_ACCEPT_PROB = 0.4
_MAX_PROB = 0.995


@dataclass(slots=True)
class _Outcomes:
    trials: float = 0.0
    surplus: float = 0.0  # acceptances beyond those that the priors predicted
    position: int = 0  # the answer's length at the last trial

    def add(self, surplus: float, decay: float) -> None:
        self.trials, self.surplus = decay * self.trials + 1, decay * self.surplus + surplus


class AcceptanceCounts(defaultdict[Hashable, _Outcomes]):
    """Outcomes by kind of draft token. There are few kinds, and no kind holds a token id."""

    def __init__(self) -> None:
        super().__init__(_Outcomes)
        self.recent_probs = deque([0.3, 0.6, 0.9], _NUM_RECENT_PROBS)  # of the draft model's top choices


class AcceptanceEstimator:
    """Estimates for one request from its client's counts, unless its own recent ones differ by more than noise."""

    def __init__(self, client: AcceptanceCounts) -> None:
        self._client, self._request = client, AcceptanceCounts()
        self._position = 0
        self.last_accepted = True  # whether the draft model's latest top choice here was accepted

    def top_choice_prob(self) -> float:
        """The probability that the draft model's top choice is accepted, at a node that it has not expanded yet.

        One standard error is added, since a model that is never run cannot mend an unlucky record.
        """
        prob = self._calibrated(_TOP_CHOICE, _TOP_CHOICE_PRIOR)
        variance = prob * (1 - prob) / (self._client[_TOP_CHOICE].trials + _PRIOR_WEIGHT)
        return min(prob + math.sqrt(variance), _MAX_PROB)

    def forecast(self, can_branch: bool) -> list[tuple[float, float]]:
        """The accept probabilities that the children of an unexpanded node may turn out to have, each with a weight.

        The spread is that of recent top choices. It matters because only the likelier children will get a row.
        """
        recent = self._client.recent_probs
        means = [self.top_choice_prob(), self._calibrated(_OTHER_CHOICE, _OTHER_CHOICE_PRIOR)][: 1 + can_branch]
        scale, weight = len(recent) / sum(recent), 1 / len(recent)
        return [(min(mean * scale * prob, 1), weight) for mean in means for prob in recent]

    def has_poor_record(self) -> bool:
        """Whether the draft model's top choice is seldom accepted."""
        return self.top_choice_prob() < _POOR_ACCEPT_PROB

    def accept_probs(self, parent: DraftToken) -> list[float]:
        """The accept probability of each child of `parent`. At most one is accepted, so the sum stays below 1."""
        is_forced = parent.grammar_state == "forced"
        probs = [1.0 if is_forced else self._calibrated(*_kind_and_prior(node)) for node in parent.children.values()]
        return [prob * (_MAX_PROB / total) for prob in probs] if (total := sum(probs)) > _MAX_PROB else probs

    def learn(self, parent: DraftToken, token: int) -> None:
        """Counts that the target chose `token` after `parent`. That settles every child, even those with no row."""
        self._position += 1
        if parent.grammar_state == "forced":  # A forced token says nothing about a proposer.
            return
        for child in parent.children.values():
            self._count(*_kind_and_prior(child), child.token == token)
        if parent.top_choice is not None:
            self.count_top_choice(parent.top_choice == token)
            self._client.recent_probs.append(parent.children[parent.top_choice].accept_prob)
            other = None if parent.top_choice == token else parent.children.get(token)
            self._count(_OTHER_CHOICE, _OTHER_CHOICE_PRIOR, other is not None and other.origin == "model")

    def count_top_choice(self, was_accepted: bool) -> None:
        self.last_accepted = was_accepted
        self._count(_TOP_CHOICE, _TOP_CHOICE_PRIOR, was_accepted)

    def _count(self, kind: Hashable, prior: float, was_accepted: bool) -> None:
        request = self._request[kind]
        request.add(was_accepted - prior, _REQUEST_DECAY ** (self._position - request.position))
        request.position = self._position
        self._client[kind].add(was_accepted - prior, _CLIENT_DECAY)

    def _calibrated(self, kind: Hashable, prior: float) -> float:
        client, request = self._client[kind], self._request[kind]
        client_bias = client.surplus / (client.trials + _PRIOR_WEIGHT)
        decay = _REQUEST_DECAY ** (self._position - request.position)
        trials, deviation = decay * request.trials, decay * (request.surplus - client_bias * request.trials)
        prob = prior + client_bias
        if deviation**2 > _NOISE_VARIANCE * trials:  # James-Stein shrinkage towards the client's estimate
            prob += (deviation - _NOISE_VARIANCE * trials / deviation) / (trials + 2)
        return min(max(prob, 1 - _MAX_PROB), _MAX_PROB)


def _kind_and_prior(node: DraftToken) -> tuple[Hashable, float]:
    """The kind under which a draft token's outcome is counted, and its proposer's prior for it."""
    assert node.source
    prior = node.source.accept_prior(node)
    is_top_choice = None if node.confidence is None else node.token == node.parent.top_choice
    return (type(node.source), is_top_choice, node.parent.draw is None, bisect(_PRIOR_BIN_EDGES, prior)), prior
