"""Drafters that offer a run of tokens at once: lookup, a prediction, or a user's own."""

import warnings
from collections.abc import Iterable, Sequence
from itertools import islice, takewhile
from typing import NamedTuple, Protocol, runtime_checkable

from forecheck import checks
from forecheck.drafting.tree import Origin


class Continuation(NamedTuple):
    tokens: Iterable[int]
    match: int  # how many of the text's last tokens led to it


class Source(Protocol):
    """It serves one request, so `tokens` only ever grows."""

    origin: Origin

    def continuation(self, tokens: Sequence[int], limit: int) -> Continuation: ...


@runtime_checkable
class Drafter(Protocol):
    """A source of guesses of your own. Pass one as `drafter=`. It affects the speed, not the text."""

    def propose(self, tokens: Sequence[int], limit: int) -> Iterable[int]:
        """Up to `limit` ids that may follow `tokens`, which are the prompt and the answer so far."""


class UserSource:
    """Shields a request from a user's drafter: whatever that does wrong, the pass is a plain one."""

    origin: Origin = "drafter"

    def __init__(self, drafter: Drafter, vocab_size: int) -> None:
        self._drafter: Drafter | None = drafter
        self._vocab_size = vocab_size

    def continuation(self, tokens: Sequence[int], limit: int) -> Continuation:
        try:
            proposed = islice(self._drafter.propose(tuple(tokens), limit), limit) if self._drafter else ()
            return Continuation([int(token) for token in takewhile(self._is_token, proposed)], 0)
        except Exception as error:
            self._drafter = None
            warnings.warn(f"The drafter raised {error!r}, so this answer goes on without it.", stacklevel=2)
            return Continuation((), 0)

    def _is_token(self, token: object) -> bool:
        return checks.is_integer(token) and 0 <= token < self._vocab_size
