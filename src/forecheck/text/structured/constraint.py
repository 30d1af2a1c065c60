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


class _Cursor:
    """A matcher, and the tokens that it has consumed."""

    def __init__(self, matcher: "LLMatcher") -> None:
        self.matcher = matcher
        self._consumed: list[int] = []
        self._agreed = 0  # how many of those are known to be the answer's

    def go_to(self, answer: list[int], path: Sequence[int]) -> bool:
        """Whether the grammar allows the text. It rolls back only as far as that differs from the last."""
        wanted, held = [*answer[self._agreed :], *path], self._consumed[self._agreed :]
        shared = next((i for i, (a, b) in enumerate(zip(wanted, held, strict=False)) if a != b), None)
        shared = min(len(wanted), len(held)) if shared is None else shared
        if shared < len(held):
            self.matcher.rollback(len(held) - shared)
        taken = self.matcher.try_consume_tokens(wanted[shared:]) if shared < len(wanted) else 0
        self._consumed[self._agreed + shared :] = wanted[shared : shared + taken]
        self._agreed = min(len(answer), len(self._consumed))
        return shared + taken == len(wanted)


class Constraint:
    """Serves one request. A `path` is the guesses that follow the recorded tokens.

    llguidance keeps its last mask across a rollback, and may give it again in another branch. So masks come from a
    matcher that follows the answer, and from copies of it that only go forward. A copy takes time in proportion to
    the answer, so the other questions, which are many, go to a matcher that rolls back.

    The grammar admits every valid spelling, so it dictates few tokens. The `usual` matcher admits only the spelling
    that models mostly write, and while the answer keeps to that, the tokens that it dictates are the guesses.

    Nothing may follow a place where the grammar fails, which matters only if the answer gets there.
    """

    def __init__(
        self,
        matcher: "LLMatcher",
        restart: Callable[[], "LLMatcher"],
        vocab_size: int,
        end_tokens: Collection[int],
        option: str,
        usual: "LLMatcher | None" = None,
    ) -> None:
        self.option = option  # that the grammar comes from
        self._restart = restart
        self._vocab_size = vocab_size
        self._end_tokens = [token for token in end_tokens if 0 <= token < vocab_size]
        self._answer: list[int] = []
        self._masks: dict[tuple[int, ...], NDArray[np.bool_]] = {}  # the draft model and the target ask alike
        self._failed: list[list[int]] = []  # paths, since a failure may take long to repeat
        self.failure: str | None = None  # why the grammar last failed
        self._branch: tuple[list[int], LLMatcher] | None = None  # the latest copy of the trunk, with its path
        self._usual = usual and _Cursor(usual)
        self._start(matcher)

    def copy(self) -> "Constraint":
        """For another answer under the same grammar. This one must have recorded nothing."""
        matcher, usual = self._trunk.matcher.deep_copy(), self._usual.matcher.deep_copy() if self._usual else None
        return Constraint(matcher, self._restart, self._vocab_size, self._end_tokens, self.option, usual)

    def record(self, token: int) -> None:
        self._answer.append(token)
        self._branch = None
        self._masks.clear()
        self._failed.clear()

    def allowed(self, path: Sequence[int]) -> NDArray[np.bool_]:
        """Which tokens may come next [vocabulary]."""
        if (key := tuple(path)) not in self._masks:
            mask = self._ask(path, self._mask, self._advance)
            self._masks[key] = np.zeros(self._vocab_size, np.bool_) if mask is None else mask
        return self._masks[key]

    def admits(self, path: Sequence[int], token: int) -> bool:
        """Much cheaper than `allowed`. Where a token is forced, it admits other spellings of the same text too."""
        if token in self._end_tokens:
            return bool(self._ask(path, lambda matcher: matcher.is_accepting(), self._walk))
        return bool(self._ask(path, lambda matcher: matcher.validate_tokens([token]), self._walk))

    def forced(self, path: Sequence[int]) -> list[int] | None:
        """The run of tokens that must come next in the usual spelling, which may be empty. None if nothing can."""
        if usual := self._usual:
            is_usual = usual.go_to(self._answer, path) and not usual.matcher.is_stopped()
            if is_usual and len(usual.matcher.compute_ff_bytes()) <= MAX_FORCED_BYTES:
                return usual.matcher.compute_ff_tokens()
            if not path:  # The answer itself has left the usual spelling.
                self._usual = None
        return self._ask(
            path, lambda matcher: None if matcher.is_stopped() else matcher.compute_ff_tokens(), self._walk
        )

    def is_complete(self, path: Sequence[int]) -> bool:
        """Whether the text is whole, and nothing could be added to it."""
        if not self._ask(path, lambda matcher: matcher.is_accepting(), self._walk):
            return False
        # The matcher may learn only from a mask that it is done. Usually an end token then follows.
        return self._walker.matcher.is_stopped() or not (
            self._end_tokens or self.allowed(path).any() or self._has_failed(list(path))
        )

    def _start(self, matcher: "LLMatcher") -> None:
        self._trunk, self._walker = _Cursor(matcher), _Cursor(matcher.deep_copy())
        self._branch = None

    def _walk(self, path: list[int]) -> tuple["LLMatcher", bool]:
        return self._walker.matcher, self._walker.go_to(self._answer, path)

    def _advance(self, path: list[int]) -> tuple["LLMatcher", bool]:
        """As `_walk`, with a matcher that has never rolled back."""
        if not (is_reached := self._trunk.go_to(self._answer, ())) or not path:
            return self._trunk.matcher, is_reached
        if self._branch and path[: len(self._branch[0])] == self._branch[0]:
            held, matcher = self._branch
        else:
            held, matcher = [], self._trunk.matcher.deep_copy()
        taken = len(held) + matcher.try_consume_tokens(path[len(held) :])
        self._branch = path[:taken], matcher
        return matcher, taken == len(path)

    def _mask(self, matcher: "LLMatcher") -> NDArray[np.bool_]:
        bits = np.frombuffer(matcher.compute_bitmask(), np.uint8)
        mask = np.unpackbits(bits, count=self._vocab_size, bitorder="little").view(np.bool_)
        mask[self._end_tokens] = matcher.is_accepting()
        return mask

    def _has_failed(self, path: list[int]) -> bool:
        return any(path[: len(bad)] == bad for bad in self._failed)

    def _ask(
        self,
        path: Sequence[int],
        question: Callable[["LLMatcher"], Found],
        go_to: Callable[[list[int]], tuple["LLMatcher", bool]],
    ) -> Found | None:
        """Copies share a lexer, whose limits other paths may have used up. So only a new matcher's failure counts."""
        path = list(path)
        if any(token in self._end_tokens for token in path) or self._has_failed(path):
            return None
        for is_new in (False, True):
            matcher, is_reached = go_to(path)
            if is_reached and len(matcher.compute_ff_bytes()) > MAX_FORCED_BYTES:
                self.failure = f"it dictates more than {MAX_FORCED_BYTES:,} bytes in a row."
                break
            found = question(matcher) if is_reached else None
            if not matcher.is_error() and (is_reached or is_new):
                return found
            if is_new:
                self.failure = reason(matcher.get_error())
            self._start(self._restart())  # A matcher never recovers.
        self._failed.append(path)
        return None


def reason(error: str) -> str:
    """One of llguidance's messages, without its place in a grammar that the user never saw."""
    lines = error.partition("<non-verbose/>")[0].splitlines()
    told = " ".join(line.strip() for line in lines if not re.match(r"\s*(\d+ )?\||[\s^]*$", line))
    told = re.sub(r"^at \d+\(\d+\): |failed to compile JSON schema: |\. Enable 'coerce_one_of.*", "", told).rstrip(".")
    if told == "NoExtensionBias":
        return "no token can continue the text."
    return (told if len(told) <= 300 else f"{told[:150]}...{told[-150:]}") + "."
