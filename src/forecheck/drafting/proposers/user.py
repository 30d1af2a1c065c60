"""The public `Drafter` protocol, and the proposer that adapts a user's drafter to the planner."""

import time
import warnings
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice, takewhile
from typing import Protocol, Self, runtime_checkable

from forecheck import checks
from forecheck.drafting.budget import RowBudget
from forecheck.drafting.draft_token import DraftToken, Origin
from forecheck.drafting.proposers.base import Proposer
from forecheck.drafting.tree import DraftTree


@runtime_checkable
class Drafter(Protocol):
    """Your own source of draft tokens. Pass one as `drafter=`. It affects the speed, not the text."""

    def propose(self, tokens: Sequence[int], limit: int) -> Iterable[int]:
        """Up to `limit` ids that may follow `tokens`, which are the prompt and the answer so far."""


class UserProposer(Proposer):
    """Shields a request from a user's drafter, which may raise, return anything, and take any time."""

    origin: Origin = "drafter"

    def __init__(self, drafter: Drafter, vocab_size: int) -> None:
        self._drafter: Drafter | None = drafter
        self._vocab_size = vocab_size
        self._last_accepted = 0
        self._idle_seconds = 0.0  # since the drafter last ran
        self._seconds, self._gain = 0.0, 1.0  # of a recent call; the gain is in tokens
        self._last_seconds = 0.0

    @classmethod
    def propose(cls, trees: Mapping[Self, DraftTree], budget: RowBudget) -> None:
        for user, tree in trees.items():
            if tree.is_fixed:
                tree.add_chain(user._call_drafter(tree.tokens, tree.max_depth), 0, user)
            else:
                user._propose_if_it_pays(tree, budget)

    def commit(self, accepted: Sequence[DraftToken]) -> None:
        self._last_accepted = len(accepted)

    def accept_prior(self, node: DraftToken) -> float:
        return 0.7

    def _propose_if_it_pays(self, tree: DraftTree, budget: RowBudget) -> None:
        self._idle_seconds += budget.plain_seconds
        pays = self._gain >= budget.tokens_per_second * self._seconds and budget.remaining_seconds(tree) > 0
        if not (pays or budget.may_probe(tree, self._seconds, self._idle_seconds)):
            return
        (_, gain_before), started = budget.select(), time.perf_counter()
        limit = min(tree.max_depth, tree.num_forced + 4 + 2 * self._last_accepted)
        tree.add_chain(self._call_drafter(tree.tokens, limit), 0, self)
        # As in a `CostTable`, a slow call is believed only the second time. The first may have loaded something.
        seconds = time.perf_counter() - started
        self._seconds, self._last_seconds, self._idle_seconds = min(seconds, self._last_seconds), seconds, 0.0
        self._gain += 0.25 * (budget.select()[1] - gain_before - self._gain)
        budget.spend(tree, self._seconds)

    def _call_drafter(self, tokens: Sequence[int], limit: int) -> list[int]:
        try:
            proposed = islice(self._drafter.propose(tuple(tokens), limit), limit) if self._drafter else ()
            return [int(token) for token in takewhile(self._is_token, proposed)]
        except Exception as error:
            self._drafter = None
            warnings.warn(f"The drafter raised {error!r}, so this answer goes on without it.", stacklevel=2)
            return []

    def _is_token(self, token: object) -> bool:
        return checks.is_integer(token) and 0 <= token < self._vocab_size
