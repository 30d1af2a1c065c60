"""Speculation of a fixed length."""

from collections.abc import Iterable, Sequence

from forecheck.drafting.market import Market, Pace
from forecheck.drafting.model import ModelDrafter
from forecheck.drafting.planner import Bid
from forecheck.drafting.sources import Source
from forecheck.drafting.tree import Guess
from forecheck.sampling.rules import Proposal

# A prediction that matches fewer tokens than this has lost its place, and gives way to the model.
_TRUSTED_MATCH = 2


class ChainPlanner:
    """Checks one chain of `length` guesses in every pass, from one drafter. It heeds neither the clock nor the load.

    Without any drafter it is plain decoding.
    """

    follows_prices = False

    def __init__(self, length: int, model: ModelDrafter | None, sources: Sequence[Source]) -> None:
        self.model = model
        self.pace = Pace()
        self._length = length
        self._sources = sources
        self._chain: list[Guess] = []  # with its root
        self._model_depth = 0  # how far the model is to take it
        self._predicted: Iterable[int] = ()

    def begin(self, tokens: Sequence[int], root: Guess, depth: int, market: Market) -> None:
        length = min(self._length, depth)
        offers = {source.origin: source.continuation(tokens, length) for source in self._sources}
        self._predicted = offers["prediction"].tokens if "prediction" in offers else ()
        self._chain = chain = [root]
        market.trees.append(chain)
        for origin, offer in sorted(offers.items(), key=lambda item: -item[1].match):
            if len(chain) == 1 and (self.model is None or offer.match >= _TRUSTED_MATCH):
                for token in offer.tokens:
                    chain.append(chain[-1].child(token, origin))
        self._model_depth = min(length, self.model.deepest()) if self.model and len(chain) == 1 else 0

    def bid(self) -> Bid | None:
        return Bid(self._chain[-1:], None) if self._chain[-1].depth < self._model_depth else None

    def settle(self, bid: Bid, has_won: bool) -> list[Guess]:
        return bid.places

    def graft(self, place: Guess, proposal: Proposal | None) -> None:
        if place.favourite is None:
            self._model_depth = 0
        else:
            self._chain.append(place.child(place.favourite, "model"))

    def choose(self, winners: Sequence[Guess]) -> list[Guess]:
        self._chain[0].credit(self._predicted, "prediction")
        return self._chain[1:]

    def learn(self, root: Guess, accepted: Sequence[Guess], last_token: int) -> None:
        if self.model:
            self.model.keep(accepted)
