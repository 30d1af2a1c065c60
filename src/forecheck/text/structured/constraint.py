"""What a grammar allows at each place in a tree of guesses."""

import re
from collections.abc import Callable, Collection, Sequence
from typing import TYPE_CHECKING, TypeVar

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from llguidance import LLMatcher

Found = TypeVar("Found")

# llguidance works through all of a forced text for each of its tokens, inside the pass that others share.
MAX_FORCED_BYTES = 100_000


class Constraint:
    """Serves one request. A `path` is the guesses that follow the recorded tokens.

    One matcher walks the tree, and rolls back only as far as two paths differ. Nothing may follow a place
    where it fails, which matters only if the answer gets there.
    """

    def __init__(
        self, matcher: "LLMatcher", restart: Callable[[], "LLMatcher"], vocab_size: int, end_tokens: Collection[int]
    ) -> None:
        self._matcher = matcher
        self._restart = restart
        self._vocab_size = vocab_size
        self._end_tokens = [token for token in end_tokens if 0 <= token < vocab_size]
        self._answer: list[int] = []
        self._consumed: list[int] = []  # by the matcher
        self._agreed = 0  # how many of those are known to be the answer's
        self._masks: dict[tuple[int, ...], NDArray[np.bool_]] = {}  # the draft model and the target ask alike
        self._failed: list[list[int]] = []  # paths, since a failure may take long to repeat
        self.failure: str | None = None  # why the matcher last failed

    def record(self, token: int) -> None:
        self._answer.append(token)
        self._masks.clear()
        self._failed.clear()

    def allowed(self, path: Sequence[int]) -> NDArray[np.bool_]:
        """Which tokens may come next [vocabulary]."""
        if (key := tuple(path)) not in self._masks:
            mask = self._ask(path, self._mask)
            self._masks[key] = np.zeros(self._vocab_size, np.bool_) if mask is None else mask
        return self._masks[key]

    def admits(self, path: Sequence[int], token: int) -> bool:
        """Much cheaper than `allowed`. Where a token is forced, it admits other spellings of the same text too."""
        if token in self._end_tokens:
            return bool(self._ask(path, lambda: self._matcher.is_accepting()))
        return bool(self._ask(path, lambda: self._matcher.validate_tokens([token])))

    def forced(self, path: Sequence[int]) -> list[int] | None:
        """The run of tokens that must come next, which may be empty. None if nothing can."""
        return self._ask(path, lambda: None if self._matcher.is_stopped() else self._matcher.compute_ff_tokens())

    def is_complete(self, path: Sequence[int]) -> bool:
        """Whether the text is whole, and nothing could be added to it."""
        if not self._ask(path, lambda: self._matcher.is_accepting()):
            return False
        # The matcher may learn only from a mask that it is done. Usually an end token then follows.
        return self._matcher.is_stopped() or not (self._end_tokens or self.allowed(path).any() or self._failed)

    def _mask(self) -> NDArray[np.bool_]:
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        mask = np.unpackbits(bits, count=self._vocab_size, bitorder="little").view(np.bool_)
        mask[self._end_tokens] = self._matcher.is_accepting()
        return mask

    def _ask(self, path: Sequence[int], question: Callable[[], Found]) -> Found | None:
        path = list(path)
        if any(token in self._end_tokens for token in path) or any(path[: len(bad)] == bad for bad in self._failed):
            return None
        if self._matcher.is_error():  # It never recovers.
            self._matcher, self._consumed, self._agreed = self._restart(), [], 0
        is_reached = self._go_to(path)
        if is_reached and len(self._matcher.compute_ff_bytes()) > MAX_FORCED_BYTES:
            self.failure = f"it dictates more than {MAX_FORCED_BYTES:,} bytes in a row."
        else:
            found = question() if is_reached else None
            if not self._matcher.is_error():
                return found
            self.failure = reason(self._matcher.get_error())
        self._failed.append(path)
        return None

    def _go_to(self, path: Sequence[int]) -> bool:
        wanted, held = [*self._answer[self._agreed :], *path], self._consumed[self._agreed :]
        shared = next((i for i, (a, b) in enumerate(zip(wanted, held, strict=False)) if a != b), None)
        shared = min(len(wanted), len(held)) if shared is None else shared
        if shared < len(held):
            self._matcher.rollback(len(held) - shared)
        taken = self._matcher.try_consume_tokens(wanted[shared:]) if shared < len(wanted) else 0
        self._consumed[self._agreed + shared :] = wanted[shared : shared + taken]
        self._agreed = min(len(self._answer), len(self._consumed))
        return shared + taken == len(wanted)


def reason(error: str) -> str:
    """One of llguidance's messages, without its place in a grammar that the user never saw."""
    lines = error.partition("<non-verbose/>")[0].splitlines()
    told = " ".join(line.strip() for line in lines if not re.match(r"\s*(\d+ )?\||[\s^]*$", line))
    told = re.sub(r"^at \d+\(\d+\): |failed to compile JSON schema: |\. Enable 'coerce_one_of.*", "", told).rstrip(".")
    if told == "NoExtensionBias":
        return "no token can continue the text."
    return (told if len(told) <= 300 else f"{told[:150]}...{told[-150:]}") + "."
