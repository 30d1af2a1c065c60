"""How likely a guess is to be right, calibrated on the request in hand."""

import math
from collections import defaultdict
from dataclasses import dataclass

from forecheck.drafting.tree import Guess

# Guesses that share a calibration: their origin, whether a long match backs them, and the draft
# model's view ("unseen", "favourite" or "other").
_Kind = tuple[str, bool, str]

_LONG_MATCH = 4
_CEILING = 0.995
# How often a useless draft is right, and how often a draft turns useful or useless, per token.
_LUCKY_HITS = 0.03
_SWITCHING = 0.01
# How fast a bad patch is forgotten while the draft model rests, per token.
_FORGIVING = 0.2


@dataclass(slots=True)
class _Correction:
    """What this request has taught us to add to the log-odds of one kind of guess."""

    shift: float = 0.0
    variance: float = 0.25
    drift: float = 0.0  # the recent errors' mean

    def update(self, chance: float, was_right: bool) -> None:
        """One step of a Kalman filter. Errors that all lean one way mean that the text has changed."""
        error = was_right - chance
        self.drift += 0.3 * (error - self.drift)
        self.variance = 1 / (1 / self.variance + chance * (1 - chance))
        self.variance = min(self.variance + 0.005 + 4 * self.drift**4, 2.0)
        self.shift += self.variance * error


class Chances:
    def __init__(self) -> None:
        self._corrections: defaultdict[_Kind, _Correction] = defaultdict(_Correction)
        # How often the draft model's first choice is right, and how often another that it offered.
        self.first_hits, self.other_hits = 0.7, 0.15
        self._memory = 8.0
        # The chance that the draft model is of any use on the text at hand. Those rates suppose that it is.
        self.trust = 0.9
        self._hits, self._tries = 1.0, 1.0  # its recent record

    def rate_children(self, parent: Guess) -> None:
        """Sets the children's chances. At most one of them is right, so together they stay below 1."""
        children = parent.children.values()
        chances = [self._chance(child) for child in children]
        scale = _CEILING / max(sum(chances), _CEILING)
        for child, chance in zip(children, chances, strict=True):
            child.chance = chance * scale

    def learn(self, parent: Guess, token: int) -> None:
        """`token` followed `parent`. That settles every child, the unchecked ones too."""
        if parent.grammar_state == "forced":  # Being right there says nothing of a drafter.
            return
        for child in parent.children.values():
            self._corrections[_kind(child)].update(self._chance(child), child.token == token)
        if parent.favourite is not None:
            is_choice = token in parent.children and parent.children[token].is_choice
            self.learn_model(parent.favourite == token, is_choice and parent.favourite != token)
        elif not parent.depth:
            # Where rows are dear, two misses end the drafting, and with it any evidence to the contrary.
            self.trust += _FORGIVING * max(0.0, self._hits / self._tries - self.trust)

    def learn_model(self, first_was_right: bool, other_was_right: bool) -> None:
        """A hidden Markov model, so that three misses in a row stop the drafting, and two hits resume it."""
        if_useful, if_useless = min(max(self.first_hits + self.other_hits, 0.3), 0.9), _LUCKY_HITS
        if not (first_was_right or other_was_right):
            if_useful, if_useless = 1 - if_useful, 1 - if_useless
        trust = self.trust * if_useful / (self.trust * if_useful + (1 - self.trust) * if_useless)
        self._hits, self._tries = 0.9 * self._hits + (first_was_right or other_was_right), 0.9 * self._tries + 1
        self._memory = min(self._memory + 1, 24)
        self.first_hits += trust * (first_was_right - self.first_hits) / self._memory
        self.other_hits += trust * (other_was_right - self.other_hits) / self._memory
        self.trust = trust + _SWITCHING * (1 - 2 * trust)

    def _chance(self, guess: Guess) -> float:
        if guess.parent.grammar_state == "forced":
            return 1.0
        log_odds = _prior_log_odds(guess) + self._corrections[_kind(guess)].shift
        return (0.5 + 0.5 * math.tanh(log_odds / 2)) * (self.trust if guess.origin == "model" else 1)


def _kind(guess: Guess) -> _Kind:
    view = "unseen" if guess.confidence is None else "favourite" if guess.token == guess.parent.favourite else "other"
    return guess.origin, (guess.match or 0) >= _LONG_MATCH, view


def _prior_log_odds(guess: Guess) -> float:
    """They need only be a fair start. Those of lookup and the model are rounded logistic fits to SmolLM2."""
    if guess.origin == "drafter":
        return 1.0
    # Someone vouched for a prediction, which is worth a token of match.
    log_match = math.log(min((guess.match or 0) + (guess.origin != "lookup"), 32))
    copying = -1.6 + 1.6 * log_match
    if guess.confidence is None:
        return copying
    confidence = min(max(guess.confidence, 1e-3), 1 - 1e-3)
    belief = math.log(confidence / (1 - confidence))
    if guess.origin == "prediction":
        return copying + 1 + 0.5 * belief
    if guess.parent.draw and guess.parent.draw.token == guess.token:
        return 1.2 + 0.4 * belief
    # The model has read all that lookup has, so a match adds little to its view.
    return 0.2 + belief + 0.2 * log_match
