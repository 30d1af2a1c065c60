"""Speculation of a fixed length."""

from collections.abc import Sequence

from forecheck.drafting.model import ModelDrafter
from forecheck.drafting.tree import Guess


class ChainPlanner:
    """Checks one chain of `length` guesses in every pass. A length of 0 is plain decoding."""

    def __init__(self, length: int, model: ModelDrafter | None) -> None:
        self._length = length
        self._model = model

    def read_prompt(self, tokens: Sequence[int]) -> None:
        if self._model:
            self._model.read_prompt(tokens)

    def plan(self, tokens: Sequence[int], root: Guess, depth: int) -> list[Guess]:
        tip = root
        while self._model and tip.depth < min(self._length, depth):
            (proposal,) = self._model.expand(tokens, [tip])
            if proposal is None:
                break
            tip = tip.child(int(proposal.ids[proposal.confidences.argmax()]), "model")
        return [*tip.path, tip][1:]

    def learn(self, root: Guess, accepted: Sequence[Guess], last_token: int) -> None:
        if self._model:
            self._model.keep(accepted)
