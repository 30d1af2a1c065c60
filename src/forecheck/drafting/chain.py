"""Speculation of a fixed length."""

from collections.abc import Sequence

from forecheck.drafting.model import ModelDrafter
from forecheck.drafting.sources import Source
from forecheck.drafting.tree import Guess

# A prediction that matches fewer tokens than this has lost its place, and gives way to the model.
_TRUSTED_MATCH = 2


class ChainPlanner:
    """Checks one chain of `length` guesses in every pass, from one drafter. It never reads the clock.

    Without any drafter it is plain decoding.
    """

    def __init__(self, length: int, model: ModelDrafter | None, sources: Sequence[Source]) -> None:
        self._length = length
        self._model = model
        self._sources = sources

    def read_prompt(self, tokens: Sequence[int]) -> None:
        if self._model:
            self._model.read_prompt(tokens)

    def plan(self, tokens: Sequence[int], root: Guess, depth: int) -> list[Guess]:
        length = min(self._length, depth)
        offers = {source.origin: source.continuation(tokens, length) for source in self._sources}
        tip = root
        for origin, offer in sorted(offers.items(), key=lambda item: -item[1].match):
            if tip is root and (self._model is None or offer.match >= _TRUSTED_MATCH):
                for token in offer.tokens:
                    tip = tip.child(token, origin)
        chain = self._model_chain(self._model, tokens, root, length) if self._model and tip is root else tip.branch()
        if "prediction" in offers:
            root.credit(offers["prediction"].tokens, "prediction")
        return chain

    def learn(self, root: Guess, accepted: Sequence[Guess], last_token: int) -> None:
        if self._model:
            self._model.keep(accepted)

    @staticmethod
    def _model_chain(model: ModelDrafter, tokens: Sequence[int], tip: Guess, length: int) -> list[Guess]:
        length = min(length, model.deepest(tokens))
        while tip.depth < length and model.expand(tokens, [tip])[0]:
            assert tip.favourite is not None
            tip = tip.child(tip.favourite, "model")
        return tip.branch()
