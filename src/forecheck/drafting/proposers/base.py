"""The interface of every source of draft tokens. Each step calls `propose`, `observe`, `extend` and `commit`."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import ClassVar, NamedTuple, Self

from forecheck.backends.kv_cache import Allocation
from forecheck.backends.protocol import PassLogits
from forecheck.drafting.budget import RowBudget
from forecheck.drafting.draft_token import DraftToken, Origin
from forecheck.drafting.tree import DraftTree

_MAX_COPY_PROB = 0.95


class TargetOutput(NamedTuple):
    """One request's part of a pass of the target that has just run."""

    logits: PassLogits  # [rows, vocabulary] of the tree, by `DraftToken.row`; empty in mid-prefill
    draft_prefill_budget: int  # how many tokens a draft model may prefill now


class Proposer(ABC):
    """An instance serves one request. The class methods take all the requests of a pass, to batch a model's work."""

    origin: Origin
    is_private = False
    propose_order: ClassVar[int] = 1  # The lowest goes first, and the first to propose a token gets the credit.
    min_ngram_match: ClassVar[int] = 0  # the shortest match for which a fixed chain prefers a copy to this proposer
    uses_target_state = False  # whether it drafts from the target's cached state at the root's parent

    @classmethod  # noqa: B027
    def observe(cls, outputs: Mapping[Self, TargetOutput]) -> None:
        """Called after each pass of the target, before any token is accepted."""

    @classmethod
    @abstractmethod
    def propose(cls, trees: Mapping[Self, DraftTree], budget: RowBudget) -> None:
        """Adds draft tokens to the trees. The time that this takes is paid from `budget`, unless a tree `is_fixed`."""

    def extend(self, new_tokens: Sequence[int]) -> None:  # noqa: B027
        """Receives each step's new tokens, before `commit`, for a proposer that keeps its own copy of the text."""

    def commit(self, accepted: Sequence[DraftToken]) -> None:  # noqa: B027
        """Called once the target has accepted a branch, which may be empty. No model runs, so it is not batched."""

    def finish(self, output_tokens: Sequence[int]) -> None:  # noqa: B027
        """Called when the request has ended."""

    def num_uncomputed_tokens(self) -> int:
        """How many of the request's tokens the proposer's KV cache lacks."""
        return 0

    def allocation(self) -> Allocation | None:
        """The proposer's KV cache, if it has one, for the scheduler to budget and to fill from the prefix cache."""
        return None

    def accept_prior(self, node: DraftToken) -> float:
        """A rough accept probability. A draft model has seen all that lookup has, so its confidence wins."""
        if node.confidence is None:
            return copy_accept_prob(node.match_length or 0)
        # The rejection rule accepts a draw unless the target likes it less than the draft model does.
        is_drawn = node.parent.draw and node.parent.top_choice == node.token
        return (1 + node.confidence) / 2 if is_drawn else node.confidence


def copy_accept_prob(match_length: int, half_length: float = 3.5) -> float:
    """The probability that a copy goes on after a match of this length. At `half_length` it is half the maximum."""
    return _MAX_COPY_PROB * match_length**2 / (match_length**2 + half_length**2)
