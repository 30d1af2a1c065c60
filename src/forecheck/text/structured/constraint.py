"""Tells which tokens a grammar allows at each node of a tree of draft tokens."""

import re
from collections.abc import Callable, Collection, Sequence
from typing import TYPE_CHECKING, TypeVar

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from llguidance import LLMatcher

Reply = TypeVar("Reply")

# llguidance rescans all of a forced text for each of its tokens, and so delays every request in the batch.
MAX_FORCED_BYTES = 100_000


class _Cursor:
    """A matcher, and the tokens that it has consumed."""

    def __init__(self, matcher: "LLMatcher") -> None:
        self.matcher = matcher
        self._consumed: list[int] = []
        self._num_confirmed = 0  # how many of the consumed tokens are known to be the answer's

    def go_to(self, answer: list[int], path: Sequence[int]) -> bool:
        """Moves to `answer` plus `path`, rolling back as little as it can. False if the grammar refuses them."""
        wanted, held = [*answer[self._num_confirmed :], *path], self._consumed[self._num_confirmed :]
        shared = next((i for i, (a, b) in enumerate(zip(wanted, held, strict=False)) if a != b), None)
        shared = min(len(wanted), len(held)) if shared is None else shared
        if shared < len(held):
            self.matcher.rollback(len(held) - shared)
        taken = self.matcher.try_consume_tokens(wanted[shared:]) if shared < len(wanted) else 0
        self._consumed[self._num_confirmed + shared :] = wanted[shared : shared + taken]
        self._num_confirmed = min(len(answer), len(self._consumed))
        return shared + taken == len(wanted)


class GrammarConstraint:
    """The grammar state of one request. A `path` is the draft tokens that follow the recorded tokens.

    llguidance keeps its last mask across a rollback, and may give it again in another branch. So masks come from a
    matcher that follows the answer, and from copies of it that only go forward. A copy takes time in proportion to
    the answer, so the other queries, which are many, go to a second matcher that rolls back.

    The grammar admits every valid spelling, so it forces few tokens. The `usual` matcher admits only the spelling
    that models mostly write, and while the answer keeps to that, the tokens that it forces are drafted.

    No token is allowed after a path on which the grammar fails, which matters only if the answer gets there.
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
        self.option = option  # the name of the request option that the grammar comes from
        self._restart = restart
        self._vocab_size = vocab_size
        self._end_tokens = [token for token in end_tokens if 0 <= token < vocab_size]
        self._answer: list[int] = []
        self._masks: dict[tuple[int, ...], NDArray[np.bool_]] = {}  # by path; the draft and the target both ask
        self._failed_paths: list[list[int]] = []  # the paths that failed, since a failure may take long to repeat
        self.failure: str | None = None  # why the grammar last failed
        self._branch: tuple[list[int], LLMatcher] | None = None  # the latest copy of `_forward`, with its path
        self._usual = usual and _Cursor(usual)
        self._reset(matcher)

    def copy(self) -> "GrammarConstraint":
        """A constraint for another answer under the same grammar. Call it before any token is recorded."""
        matcher, usual = self._forward.matcher.deep_copy(), self._usual.matcher.deep_copy() if self._usual else None
        return GrammarConstraint(matcher, self._restart, self._vocab_size, self._end_tokens, self.option, usual)

    def record(self, token: int) -> None:
        self._answer.append(token)
        self._branch = None
        self._masks.clear()
        self._failed_paths.clear()

    def token_mask(self, path: Sequence[int]) -> NDArray[np.bool_]:
        """A mask over the vocabulary of the tokens that may follow `path`."""
        if (key := tuple(path)) not in self._masks:
            mask = self._query(path, self._mask, self._advance_to)
            self._masks[key] = np.zeros(self._vocab_size, np.bool_) if mask is None else mask
        return self._masks[key]

    def admits(self, path: Sequence[int], token: int) -> bool:
        """Whether `token` may follow `path`. Far cheaper than `allowed`, but admits any split of a forced text."""
        if token in self._end_tokens:
            return bool(self._query(path, lambda matcher: matcher.is_accepting(), self._rewind_to))
        return bool(self._query(path, lambda matcher: matcher.validate_tokens([token]), self._rewind_to))

    def forced_tokens(self, path: Sequence[int]) -> list[int] | None:
        """The tokens that must follow `path` in the usual spelling, perhaps none. None if nothing can follow."""
        if usual := self._usual:
            is_usual = usual.go_to(self._answer, path) and not usual.matcher.is_stopped()
            if is_usual and len(usual.matcher.compute_ff_bytes()) <= MAX_FORCED_BYTES:
                return usual.matcher.compute_ff_tokens()
            if not path:  # The answer itself has left the usual spelling.
                self._usual = None
        return self._query(
            path, lambda matcher: None if matcher.is_stopped() else matcher.compute_ff_tokens(), self._rewind_to
        )

    def is_complete(self, path: Sequence[int]) -> bool:
        """Whether the text up to the end of `path` is complete, and the grammar allows nothing more."""
        if not self._query(path, lambda matcher: matcher.is_accepting(), self._rewind_to):
            return False
        # The matcher may learn only from a mask that it is done. Usually an end token then follows.
        return self._rewinding.matcher.is_stopped() or not (
            self._end_tokens or self.token_mask(path).any() or self._has_failed(list(path))
        )

    def _reset(self, matcher: "LLMatcher") -> None:
        self._forward, self._rewinding = _Cursor(matcher), _Cursor(matcher.deep_copy())
        self._branch = None

    def _rewind_to(self, path: list[int]) -> tuple["LLMatcher", bool]:
        return self._rewinding.matcher, self._rewinding.go_to(self._answer, path)

    def _advance_to(self, path: list[int]) -> tuple["LLMatcher", bool]:
        """Returns a matcher at `path` that has never rolled back, and whether the grammar allows the path."""
        if not (is_reached := self._forward.go_to(self._answer, ())) or not path:
            return self._forward.matcher, is_reached
        if self._branch and path[: len(self._branch[0])] == self._branch[0]:
            held, matcher = self._branch
        else:
            held, matcher = [], self._forward.matcher.deep_copy()
        taken = len(held) + matcher.try_consume_tokens(path[len(held) :])
        self._branch = path[:taken], matcher
        return matcher, taken == len(path)

    def _mask(self, matcher: "LLMatcher") -> NDArray[np.bool_]:
        bits = np.frombuffer(matcher.compute_bitmask(), np.uint8)
        mask = np.unpackbits(bits, count=self._vocab_size, bitorder="little").view(np.bool_)
        mask[self._end_tokens] = matcher.is_accepting()
        return mask

    def _has_failed(self, path: list[int]) -> bool:
        return any(path[: len(bad)] == bad for bad in self._failed_paths)

    def _query(
        self,
        path: Sequence[int],
        query: Callable[["LLMatcher"], Reply],
        go_to: Callable[[list[int]], tuple["LLMatcher", bool]],
    ) -> Reply | None:
        """Queries a matcher at `path`. Retries once on a new one, since other paths may use up the lexer's limits."""
        path = list(path)
        if any(token in self._end_tokens for token in path) or self._has_failed(path):
            return None
        for is_new in (False, True):
            matcher, is_reached = go_to(path)
            if is_reached and len(matcher.compute_ff_bytes()) > MAX_FORCED_BYTES:
                self.failure = f"it dictates more than {MAX_FORCED_BYTES:,} bytes in a row."
                break
            found = query(matcher) if is_reached else None
            if not matcher.is_error() and (is_reached or is_new):
                return found
            if is_new:
                self.failure = readable_error(matcher.get_error())
            self._reset(self._restart())  # A matcher never recovers.
        self._failed_paths.append(path)
        return None


def readable_error(error: str) -> str:
    """Shortens one of llguidance's errors, dropping its position in a grammar that the user never saw."""
    lines = error.partition("<non-verbose/>")[0].splitlines()
    text = " ".join(line.strip() for line in lines if not re.match(r"\s*(\d+ )?\||[\s^]*$", line))
    text = re.sub(r"^at \d+\(\d+\): |failed to compile JSON schema: |\. Enable 'coerce_one_of.*", "", text).rstrip(".")
    if text == "NoExtensionBias":
        return "no token can continue the text."
    return (text if len(text) <= 300 else f"{text[:150]}...{text[-150:]}") + "."
