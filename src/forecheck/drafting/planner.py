"""What the loop asks of whoever decides which guesses to check."""

from collections.abc import Sequence
from typing import Protocol

from forecheck.drafting.tree import Guess


class Planner(Protocol):
    def read_prompt(self, tokens: Sequence[int]) -> None:
        """Does the drafters' share of the prefill."""

    def plan(self, tokens: Sequence[int], root: Guess, depth: int) -> list[Guess]:
        """Grows a tree of at most `depth` below `root`. Returns the guesses to check, parents first."""

    def learn(self, root: Guess, accepted: Sequence[Guess], last_token: int) -> None:
        """The target wrote the `accepted` guesses, and then `last_token`."""
