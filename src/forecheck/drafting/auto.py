"""Speculation that tunes itself.

Time is priced in tokens, at the rate that the request has lately been writing them. A guess is
worth its chance of being reached. So a row, or a step of the draft model, is bought when it is
worth more than its price, which maximises tokens per second.
"""

import time
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise

import numpy as np

from forecheck.drafting.chances import Chances
from forecheck.drafting.costs import MAX_ROWS, CostCurve
from forecheck.drafting.model import ModelDrafter
from forecheck.drafting.sources import Source
from forecheck.drafting.tree import Guess
from forecheck.sampling.filters import values_at
from forecheck.sampling.rules import Proposal
from forecheck.sampling.sampler import CHOICES

# Even where the kernels give a row for nothing, Python does not.
_LOWEST_PRICE = 0.03
# How many places a step of the draft model reads.
_PLACES = 6
# A step is worth more than the guesses that it finds, since it opens the way to the next step.
_OPTIMISM = 1.2
# A drafter that does not pay still gets this share of the time, to show when it would again.
_PROBING_SHARE = 0.01
# A model must first read the text that it missed, and gets up to this share for that.
_READING_SHARE = 0.025


class AutoPlanner:
    def __init__(
        self, target_costs: CostCurve, takes_trees: bool, model: ModelDrafter | None, sources: Sequence[Source]
    ) -> None:
        self._takes_trees = takes_trees
        self._target_costs = target_costs
        self._model = model
        self._sources = sources
        self._chances = Chances()
        # Recent tokens and time, the latter in passes of one row so that changes in the machine's speed cancel.
        self._recent_tokens, self._recent_time = 4.0, 2.0
        self._planned_time = 0.0
        self._last_accepted = 0
        self._predicted: Iterable[int] = ()
        self._rate = 0.0  # tokens per second
        self._prices: list[float] = []  # of the first guess's row, the second's, and so on
        self._idle_seconds = 0.0  # since the model or the user's drafter last ran
        self._reading_budget = 0.0  # seconds
        self._drafter_seconds, self._drafter_worth = 0.0, 1.0  # of a recent call to the user's drafter

    def read_prompt(self, tokens: Sequence[int]) -> None:
        if self._model:
            self._model.read_prompt(tokens)

    def plan(self, tokens: Sequence[int], root: Guess, depth: int) -> list[Guess]:
        seconds = self._target_costs.seconds()  # by rows
        self._rate = max(1.0, self._recent_tokens / self._recent_time) / seconds[1]
        self._prices = [max(_LOWEST_PRICE, self._rate * (more - less)) for less, more in pairwise(seconds[1:])]
        self._idle_seconds += seconds[1]
        self._reading_budget += _READING_SHARE * seconds[1]
        tree, depth, drafting = [root], min(depth, len(self._prices)), 0.0  # parents come before children
        for source in self._sources if depth else ():
            if source.origin == "drafter":
                drafting += self._consult_if_it_pays(source, tokens, tree, depth)
            else:
                self._consult(source, tokens, tree, depth)
        if self._model and depth:
            drafting += self._run_model(self._model, tokens, tree, min(depth, self._model.deepest(tokens)))
        root.credit(self._predicted, "prediction")
        chosen = self._choose(tree)
        self._planned_time = (seconds[min(len(chosen) + 1, MAX_ROWS)] + drafting) / seconds[1]
        return chosen

    def learn(self, root: Guess, accepted: Sequence[Guess], last_token: int) -> None:
        written = [*(guess.token for guess in accepted), last_token]
        for parent, token in zip([root, *accepted], written, strict=True):
            self._chances.learn(parent, token)
        self._last_accepted = len(accepted)
        self._recent_tokens = 0.85 * self._recent_tokens + len(written)
        self._recent_time = 0.85 * self._recent_time + self._planned_time
        if self._model:
            self._model.keep(accepted)

    def _consult(self, source: Source, tokens: Sequence[int], tree: list[Guess], depth: int) -> None:
        offer, tip = source.continuation(tokens, depth), tree[0]
        if source.origin == "prediction":
            self._predicted = offer.tokens
        for match, token in enumerate(offer.tokens, offer.match):
            if token not in tip.children:
                tree.append(tip.child(token, source.origin))
            parent, tip = tip, tip.children[token]
            tip.match = max(match, tip.match or 0)
            self._chances.rate_children(parent)
            tip.reach = parent.reach * tip.chance
            if tip.reach < _LOWEST_PRICE:
                break
        self._update_reaches(tree)

    def _consult_if_it_pays(self, source: Source, tokens: Sequence[int], tree: list[Guess], depth: int) -> float:
        """A user's drafter may take any time. Returns the seconds that it took."""
        if self._drafter_worth < self._rate * self._drafter_seconds and not self._may_probe(self._drafter_seconds):
            return 0.0
        before, started = self._surplus(tree), time.perf_counter()
        self._consult(source, tokens, tree, min(depth, 4 + 2 * self._last_accepted))
        self._drafter_seconds, self._idle_seconds = time.perf_counter() - started, 0.0
        self._drafter_worth += 0.25 * (self._surplus(tree) - before - self._drafter_worth)
        return self._drafter_seconds

    def _may_probe(self, seconds: float) -> bool:
        return seconds <= _PROBING_SHARE * self._idle_seconds

    def _run_model(self, model: ModelDrafter, tokens: Sequence[int], tree: list[Guess], depth: int) -> float:
        """Grows the tree by a level at a time, while that pays. Returns the seconds that it should take."""
        seconds, spent = model.costs.seconds(), 0.0
        while True:
            places, hopes = self._promising_places(model, tree, depth)
            if self._surplus(tree, hopes) - self._surplus(tree) <= self._rate * seconds[min(len(places), MAX_ROWS)]:
                reading = model.unread(tokens) * (seconds[-1] - seconds[1]) / MAX_ROWS
                if model.has_read(tree[0]) or not self._may_probe(seconds[1]) or reading > self._reading_budget:
                    return spent
                self._reading_budget -= reading
                places = tree[:1]
            self._idle_seconds = 0.0
            spent += seconds[min(len(places), MAX_ROWS)]
            for place, proposal in zip(places, model.expand(tokens, places), strict=True):
                if proposal:
                    self._graft(place, proposal, tree)
                else:
                    self._chances.learn_model(False, False)
            self._update_reaches(tree)

    def _promising_places(self, model: ModelDrafter, tree: list[Guess], depth: int) -> tuple[list[Guess], list[float]]:
        """The guesses that the model should read next, and the reaches that it may find below them."""
        unexplained = {
            guess: guess.reach * (1 - sum(child.chance for child in guess.children.values()))
            for guess in tree
            if guess.depth < depth and not model.has_read(guess)
        }
        chances = self._chances
        shares = [chances.trust * hits for hits in (min(_OPTIMISM * chances.first_hits, 0.9), 0.8 * chances.other_hits)]
        shares = shares if self._takes_trees else shares[:1]
        reaches = sorted((guess.reach for guess in tree[1:]), reverse=True)
        price = self._prices[min(self._affordable(reaches), len(self._prices) - 1)]
        best = sorted(unexplained, key=unexplained.__getitem__, reverse=True)[: _PLACES if model.takes_trees else 1]
        best = best[:1] + [guess for guess in best[1:] if unexplained[guess] * max(shares) > price]
        # The model can read a guess only after its ancestors.
        needed = {step for guess in best for step in (*guess.path, guess)}
        places = [guess for guess in unexplained if guess in needed]
        return places, [unexplained[guess] * share for guess in places for share in shares]

    def _graft(self, place: Guess, proposal: Proposal, tree: list[Guess]) -> None:
        ids, confidences, draw = proposal
        choices = [draw.token] if draw else ids[np.argsort(-confidences, kind="stable")[:CHOICES]].tolist()
        tree.extend([place.child(token, "model") for token in choices if token not in place.children])
        beliefs = values_at(ids, confidences, np.array(list(place.children))).tolist()
        for child, confidence in zip(place.children.values(), beliefs, strict=True):
            child.confidence, child.is_choice = confidence, child.token in choices
        self._chances.rate_children(place)

    def _affordable(self, reaches: Sequence[float]) -> int:
        """How many of these, in falling order, are worth a row. Prices never fall, so they are the first."""
        return sum(reach > price for reach, price in zip(reaches, self._prices, strict=False))

    def _surplus(self, tree: list[Guess], hopes: Sequence[float] = ()) -> float:
        """The tokens expected of the best rows, less their price."""
        reaches = sorted([*(guess.reach for guess in tree[1:]), *hopes], reverse=True)
        return sum(reach - price for reach, price in zip(reaches, self._prices, strict=False) if reach > price)

    def _choose(self, tree: list[Guess]) -> list[Guess]:
        ranked = sorted(tree[1:], key=lambda guess: -guess.reach)
        wanted = ranked[: self._affordable([guess.reach for guess in ranked])]
        # The rejection rule is exact only if no draw can escape its judgement.
        wanted += [guess for guess in ranked if guess.draw]
        return list(_likeliest_first(tree[0], {step for guess in wanted for step in guess.branch()}))

    def _update_reaches(self, tree: list[Guess]) -> None:
        """If the target takes only chains, a guess that has a likelier sibling is out of reach."""
        for guess in tree[1:]:
            parent = guess.parent
            counts = self._takes_trees or guess is max(parent.children.values(), key=lambda child: child.chance)
            guess.reach = parent.reach * guess.chance if counts else 0.0


def _likeliest_first(parent: Guess, chosen: set[Guess]) -> Iterator[Guess]:
    """Depth first, so that the likeliest branch is cached where it will stay."""
    for child in sorted(filter(chosen.__contains__, parent.children.values()), key=lambda child: -child.chance):
        yield child
        yield from _likeliest_first(child, chosen)
