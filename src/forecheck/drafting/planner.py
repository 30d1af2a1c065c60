"""What the loop asks of whoever decides which of a request's guesses to check."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from forecheck.drafting.market import Market, Pace
from forecheck.drafting.model import ModelDrafter
from forecheck.drafting.tree import Guess
from forecheck.sampling.rules import Proposal


class Bid(NamedTuple):
    """What a planner would have the draft model read next."""

    places: list[Guess]
    hopes: list[float] | None  # the reaches that it may find there, or None to read them at any price
    arrears: int = 0  # its share of the rows that it takes to catch up with the text

    @property
    def rows(self) -> int:
        return len(self.places) + self.arrears


class Planner(Protocol):
    """For each pass: `begin`, then `bid` and `graft` for each step of the draft model, `choose`, and `learn`."""

    model: ModelDrafter | None
    pace: Pace
    follows_prices: bool

    def begin(self, tokens: Sequence[int], root: Guess, depth: int, market: Market) -> None:
        """Starts a tree of at most `depth` below `root`, and shows it to the market."""

    def bid(self) -> Bid | None: ...

    def settle(self, bid: Bid, has_won: bool) -> list[Guess]:
        """The places to read in this step, if any."""

    def graft(self, place: Guess, proposal: Proposal | None) -> None:
        """Takes what the draft model expects at a place."""

    def choose(self, winners: Sequence[Guess]) -> list[Guess]:
        """The guesses to check, parents first. `winners` are those of any request that are worth a row."""

    def learn(self, root: Guess, accepted: Sequence[Guess], last_token: int) -> None:
        """The target wrote the `accepted` guesses, and then `last_token`."""
