"""Speculation of a fixed length."""

from collections.abc import Iterable, Sequence

from forecheck.drafting.budget import RowBudget, Throughput
from forecheck.drafting.model import ModelDrafter
from forecheck.drafting.planner import DraftStep
from forecheck.drafting.sources import Source
from forecheck.drafting.tree import Guess, Origin
from forecheck.drafting.tree_constraint import TreeConstraint
from forecheck.sampling.rules import Proposal

# A prediction that matches fewer tokens than this has lost its place, and gives way to the model.
_TRUSTED_MATCH = 2


class ChainPlanner:
    """Checks one chain of `length` guesses in every pass, from one drafter. It heeds neither the clock nor the load.

    Tokens that a grammar forces are part of the chain. Without any drafter it is plain decoding.
    """

    follows_prices = False

    def __init__(
        self, length: int, model: ModelDrafter | None, sources: Sequence[Source], tree_constraint: TreeConstraint
    ) -> None:
        self.model = model
        self.throughput = Throughput()
        self._length = length
        self._sources = sources
        self._tree_constraint = tree_constraint
        self._chain: list[Guess] = []  # with its root
        self._depth = 0  # how far it may grow
        self._model_depth = 0  # how far the model is to take it
        self._predicted: Iterable[int] = ()

    def begin(self, tokens: Sequence[int], root: Guess, depth: int, budget: RowBudget) -> None:
        self._depth = length = min(self._length, depth)
        offers = {source.origin: source.continuation(tokens, length) for source in self._sources}
        self._predicted = offers["prediction"].tokens if "prediction" in offers else ()
        self._chain = chain = [root, *self._tree_constraint.add_forced(root, length)]
        budget.trees.append(chain)
        bare = len(chain)
        for origin, offer in sorted(offers.items(), key=lambda item: -item[1].match):
            if len(chain) == bare and (self.model is None or offer.match >= _TRUSTED_MATCH):
                self._follow(offer.tokens, origin)
        self._model_depth = min(length, self.model.deepest()) if self.model and len(chain) == bare else 0

    def draft_step(self) -> DraftStep | None:
        model, tip = self.model, self._chain[-1]
        if not model or tip.depth >= self._model_depth or self._tree_constraint.is_last(tip):
            return None
        return DraftStep([guess for guess in self._chain if not model.has_read(guess)], None)

    def places_to_read(self, draft_step: DraftStep, is_selected: bool) -> list[Guess]:
        return draft_step.places

    def graft(self, place: Guess, proposal: Proposal | None) -> None:
        if place.grammar_state == "forced":
            return
        if place.favourite is None:
            self._model_depth = 0
        else:
            self._extend(place.favourite, "model")

    def choose(self, selected: Sequence[Guess]) -> list[Guess]:
        self._chain[0].credit(self._predicted, "prediction")
        return self._chain[1:]

    def learn(self, root: Guess, accepted: Sequence[Guess], last_token: int) -> None:
        if self.model:
            self.model.keep(accepted)

    def _follow(self, tokens: Iterable[int], origin: Origin) -> None:
        """Takes the tokens for as long as the grammar agrees."""
        for depth, token in enumerate(tokens, 1):
            if depth == len(self._chain) and self._tree_constraint.admits(self._chain[-1], token):
                self._extend(token, origin)
            elif depth == len(self._chain) or self._chain[depth].token != token:
                return

    def _extend(self, token: int, origin: Origin) -> None:
        guess = self._chain[-1].child(token, origin)
        self._chain += [guess, *self._tree_constraint.add_forced(guess, self._depth)]
