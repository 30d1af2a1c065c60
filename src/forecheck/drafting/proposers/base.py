"""The interface of every source of guesses: read what the target has read, propose, commit."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import ClassVar, NamedTuple, Self

from forecheck.backends.kv_cache import Allocation
from forecheck.backends.protocol import PassLogits
from forecheck.drafting.budget import RowBudget
from forecheck.drafting.draft_token import DraftToken, Origin
from forecheck.drafting.tree import DraftTree

_SUREST_COPY = 0.95


class TargetOutput(NamedTuple):
    """A request's part in a pass of the target that has just run."""

    logits: PassLogits  # [rows, vocabulary] of the tree, by `row`; in the middle of a prompt, none
    draft_prefill_budget: int  # how many of its uncomputed tokens a model may read now


class Proposer(ABC):
    """An instance serves one request. The class methods serve all those of a pass, so that they can share a model's."""

    origin: Origin
    is_private = False
    rank: ClassVar[int] = 1  # The lowest proposes first, and the first to guess a token gets the credit.
    min_ngram_match: ClassVar[int] = 0  # the shortest match for which a fixed chain takes a copied run instead of this
    uses_target_state = False  # whether it guesses from what the target's cache has of the root's parent

    @classmethod  # noqa: B027
    def read(cls, readings: Mapping[Self, TargetOutput]) -> None:
        """Follows each pass of the target, before anything is accepted."""

    @classmethod
    @abstractmethod
    def propose(cls, trees: Mapping[Self, DraftTree], budget: RowBudget) -> None:
        """Adds guesses to the trees. Time that this takes is bought from the budget, unless a tree `is_fixed`."""

    def extend(self, new_tokens: Sequence[int]) -> None:  # noqa: B027
        """Receives each step's new tokens, before `commit`, for a proposer that keeps a text of its own."""

    def commit(self, root: DraftToken, accepted: Sequence[DraftToken], last_token: int) -> None:  # noqa: B027
        """The target wrote the `accepted` guesses, and then `last_token`. No model runs, so this is not batched."""

    def finish(self, output_tokens: Sequence[int]) -> None:  # noqa: B027
        """The request is over."""

    def num_uncomputed_tokens(self) -> int:
        """The tokens that its own cache lacks."""
        return 0

    def allocation(self) -> Allocation | None:
        """Its own cache, for admission to count and fill."""
        return None

    def claim(self, guess: DraftToken) -> float:
        """It need only be a fair start. A model has read all that lookup has, so its view wins."""
        if guess.confidence is None:
            return copy_chance(guess.match or 0)
        # A sampled guess stands unless the target likes it less than the draft does.
        return (
            (1 + guess.confidence) / 2
            if guess.parent.draw and guess.parent.favourite == guess.token
            else guess.confidence
        )


def copy_chance(match: int, half_match: float = 3.5) -> float:
    """The chance that a copy goes on after `match` tokens. It is half of its highest at `half_match`."""
    return _SUREST_COPY * match**2 / (match**2 + half_match**2)
