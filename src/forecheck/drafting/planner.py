"""What the loop asks of whoever decides which of a request's guesses to check."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from forecheck.drafting.budget import RowBudget, Throughput
from forecheck.drafting.model import ModelDrafter
from forecheck.drafting.tree import Guess
from forecheck.sampling.rules import Proposal


class DraftStep(NamedTuple):
    """What a planner would have the draft model read next."""

    places: list[Guess]
    expected: list[float] | None  # the path probabilities that it may find, or None to read at any price
    catch_up_rows: int = 0  # its share of the rows that it takes to catch up with the text

    @property
    def rows(self) -> int:
        return len(self.places) + self.catch_up_rows


class Planner(Protocol):
    """For each pass: `begin`, `draft_step` and `graft` for each step of the draft model, `choose`, and `learn`."""

    model: ModelDrafter | None
    throughput: Throughput
    follows_prices: bool

    def begin(self, tokens: Sequence[int], root: Guess, depth: int, budget: RowBudget) -> None:
        """Starts a tree of at most `depth` below `root`, and enters it in the budget."""

    def draft_step(self) -> DraftStep | None: ...

    def places_to_read(self, draft_step: DraftStep, is_selected: bool) -> list[Guess]:
        """The places to read in this step, if any."""

    def graft(self, place: Guess, proposal: Proposal | None) -> None:
        """Takes what the draft model expects at a place."""

    def choose(self, selected: Sequence[Guess]) -> list[Guess]:
        """The guesses to check, parents first. `selected` are those of any request that are worth a row."""

    def learn(self, root: Guess, accepted: Sequence[Guess], last_token: int) -> None:
        """The target wrote the `accepted` guesses, and then `last_token`."""
