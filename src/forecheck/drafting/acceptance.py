"""How likely a guess is to be right: what its source claims, corrected by counting how such claims turned out."""

import math
from bisect import bisect
from collections import defaultdict, deque
from collections.abc import Hashable
from dataclasses import dataclass

from forecheck.drafting.draft_token import DraftToken

# Of claimed chance. They narrow towards 1, where a small error makes a long chain look safe.
_BAND_EDGES = (0.2, 0.4, 0.6, 0.8, 0.88, 0.92, 0.96)
_CLAIM_WEIGHT = 6  # how many outcomes it takes to outweigh a source's claim
_LUCK = 0.3  # the square of the surplus that is put down to luck, for each try
# A client's counts fade with each outcome. A request's fade with each token, so that it forgives a bad patch.
_CLIENT_FADING, _REQUEST_FADING = 0.995, 0.93
# The draft model's choices are also counted whatever their confidence, to tell whether it is worth running.
_FIRST_CHOICES, _FIRST_CLAIM = "first choices", 0.6
_OTHER_CHOICES, _OTHER_CLAIM = "other choices", 0.1
_SPREAD = 16
_POOR = 0.4  # a chance for a first choice
_CEILING = 0.995


@dataclass(slots=True)
class _Count:
    tries: float = 0.0
    surplus: float = 0.0  # the hits beyond those that were claimed
    position: int = 0  # in the answer, of the last try

    def add(self, surplus: float, fading: float) -> None:
        self.tries, self.surplus = fading * self.tries + 1, fading * self.surplus + surplus


class AcceptanceCounts(defaultdict[Hashable, _Count]):
    """By kind of guess. There are few kinds, and none names a token."""

    def __init__(self) -> None:
        super().__init__(_Count)
        self.first_chances = deque([0.3, 0.6, 0.9], _SPREAD)  # those of the draft model's latest first choices


class AcceptanceEstimator:
    """One request's. It goes by its client's counts, except where its own recent ones differ by more than luck."""

    def __init__(self, client: AcceptanceCounts) -> None:
        self._client, self._own = client, AcceptanceCounts()
        self._position = 0
        self.was_right = True  # the draft model's last first choice in this request, if it has made one

    def first_choice(self) -> float:
        """The chance that the draft model's first choice will be right, at a place that it has yet to read.

        It gets the benefit of the doubt, since a model that is not run cannot mend a record that was bad luck.
        """
        chance = self._corrected(_FIRST_CHOICES, _FIRST_CLAIM)
        variance = chance * (1 - chance) / (self._client[_FIRST_CHOICES].tries + _CLAIM_WEIGHT)
        return min(chance + math.sqrt(variance), _CEILING)

    def outlook(self, branches: bool) -> list[tuple[float, float]]:
        """The chances that the draft model's choices may turn out to have at a new place, each with its probability.

        They vary as they have lately, which matters since a row is bought only once the chance is known.
        """
        latest = self._client.first_chances
        hits = [self.first_choice(), self._corrected(_OTHER_CHOICES, _OTHER_CLAIM)][: 1 + branches]
        scale, weight = len(latest) / sum(latest), 1 / len(latest)
        return [(min(hit * scale * chance, 1), weight) for hit in hits for chance in latest]

    def is_poor(self) -> bool:
        """Whether the draft model is seldom right."""
        return self.first_choice() < _POOR

    def accept_probs(self, parent: DraftToken) -> list[float]:
        """One for each child of `parent`. At most one child is right, so their sum stays below 1."""
        is_forced = parent.grammar_state == "forced"
        probs = [1.0 if is_forced else self._corrected(*_claim(child)) for child in parent.children.values()]
        return [prob * (_CEILING / total) for prob in probs] if (total := sum(probs)) > _CEILING else probs

    def learn(self, parent: DraftToken, token: int) -> None:
        """`token` followed `parent`. That settles every child, the unchecked ones too."""
        self._position += 1
        if parent.grammar_state == "forced":  # Being right there says nothing of a drafter.
            return
        for child in parent.children.values():
            self._count(*_claim(child), child.token == token)
        if parent.favourite is not None:
            self.count_first_choice(parent.favourite == token)
            self._client.first_chances.append(parent.children[parent.favourite].accept_prob)
            other = None if parent.favourite == token else parent.children.get(token)
            self._count(_OTHER_CHOICES, _OTHER_CLAIM, other is not None and other.origin == "model")

    def count_first_choice(self, was_right: bool) -> None:
        self.was_right = was_right
        self._count(_FIRST_CHOICES, _FIRST_CLAIM, was_right)

    def _count(self, kind: Hashable, claim: float, was_right: bool) -> None:
        own = self._own[kind]
        own.add(was_right - claim, _REQUEST_FADING ** (self._position - own.position))
        own.position = self._position
        self._client[kind].add(was_right - claim, _CLIENT_FADING)

    def _corrected(self, kind: Hashable, claim: float) -> float:
        client, own = self._client[kind], self._own[kind]
        usual = client.surplus / (client.tries + _CLAIM_WEIGHT)
        fading = _REQUEST_FADING ** (self._position - own.position)
        tries, unusual = fading * own.tries, fading * (own.surplus - usual * own.tries)
        chance = claim + usual
        if unusual**2 > _LUCK * tries:  # James and Stein's shrinkage
            chance += (unusual - _LUCK * tries / unusual) / (tries + 2)
        return min(max(chance, 1 - _CEILING), _CEILING)


def _claim(guess: DraftToken) -> tuple[Hashable, float]:
    """A guess's kind, and the chance that its source claims for it."""
    assert guess.source
    claim = guess.source.claim(guess)
    is_favourite = None if guess.confidence is None else guess.token == guess.parent.favourite
    return (type(guess.source), is_favourite, guess.parent.draw is None, bisect(_BAND_EDGES, claim)), claim
