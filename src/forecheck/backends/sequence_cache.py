"""Which tokens a backend holds for one sequence."""

import itertools
from collections.abc import Sequence

from forecheck.backends.boundaries import ReuseBoundaries, shared_length
from forecheck.backends.cache_spec import PAGE_TOKENS, CacheSpec
from forecheck.backends.protocol import Backend, Row
from forecheck.backends.turns import Turn

_sequence_numbers, _page_numbers = itertools.count(), itertools.count()


class SequenceCache:
    """`tokens` never lists a token that the backend lacks, wherever an exception strikes.

    The backend may hold more, such as a rejected draft. `rows` drops that before the next pass.
    """

    def __init__(self, backend: Backend, spec: CacheSpec, boundaries: ReuseBoundaries | None = None) -> None:
        self.backend = backend
        self.spec = spec
        self.boundaries = boundaries  # None for a request without a `cache_salt`, whose text can be reused anywhere
        self.offset = 0  # the request's tokens before these, which a draft model with a short context leaves out
        self.turn: Turn | None = None  # of the last request to use all of it. None while its own waits to resume.
        self.is_dead = False  # whether its conversation has gone on without its end
        self.sequence = next(_sequence_numbers)
        self.tokens: list[int] = []
        self.min_restorable_length = 0  # the shortest of its prefixes that the backend can still restore
        self.snapshot_lengths: set[int] = set()  # prefixes to copy before they are lost
        self.saved_lengths: set[int] = set()  # the prefixes that go to disk
        self.snapshots: list[SequenceCache] = []  # those copies
        self._pages: list[int] = []

    @property
    def salt(self) -> str | None:
        return self.boundaries.salt if self.boundaries else None

    def blank(self) -> "SequenceCache":
        """An empty text that belongs to the same request."""
        text = SequenceCache(self.backend, self.spec, self.boundaries)
        text.offset, text.turn = self.offset, self.turn
        return text

    def permitted(self, reader: "SequenceCache", tokens: list[int]) -> list[int]:
        """The reader's `tokens`, cut to those that it may look for in this text. A request's own text has no limit."""
        if self.boundaries is reader.boundaries:
            return tokens
        if not (self.boundaries and reader.boundaries):
            return []
        return tokens[: max(0, self.boundaries.last_shared(reader.boundaries) - reader.offset)]

    def reusable_length(self, reader: "SequenceCache", tokens: list[int]) -> int:
        """How many of the reader's `tokens` this text may stand in for."""
        return shared_length(self.tokens, self.permitted(reader, tokens))

    def last_boundary(self, length: int) -> int:
        """The longest prefix, of at most `length` tokens, that another request could reuse."""
        return self.boundaries.last_within(self.offset + length) - self.offset if self.boundaries else length

    def inherit_ends(self, earlier: "SequenceCache") -> None:
        if self.boundaries and earlier.boundaries:
            self.boundaries.inherit_ends(earlier.boundaries)

    def pages(self) -> list[int]:
        """A number for each full page. A copy of a prefix has the same ones, since a full page never changes."""
        self._pages += itertools.islice(_page_numbers, len(self.tokens) // PAGE_TOKENS - len(self._pages))
        return self._pages

    def swap(self, other: "SequenceCache") -> None:
        mine = self.sequence, self.tokens, self.min_restorable_length, self._pages
        self.sequence, self.tokens, self.min_restorable_length, self._pages = (
            other.sequence,
            other.tokens,
            other.min_restorable_length,
            other._pages,
        )
        other.sequence, other.tokens, other.min_restorable_length, other._pages = mine

    def copy_prefix(self, other: "SequenceCache", length: int) -> None:
        self.tokens, self.min_restorable_length, self._pages = [], 0, []
        self.backend.fork(other.sequence, self.sequence, length)
        self.tokens, self.min_restorable_length = other.tokens[:length], other.min_restorable_length
        self._pages = other.pages()[: length // PAGE_TOKENS]

    def rows(self, tokens: Sequence[int], wants_logits: bool) -> list[Row]:
        """Rows that continue the text with `tokens`. Only the last may want logits."""
        start = len(self.tokens)
        self.backend.keep(self.sequence, start)
        if not self.spec.keeps_all_tokens and start > self.spec.rollback_tokens:
            self._release(start - self.spec.rollback_tokens)
        last = start + len(tokens) - 1
        return [
            Row(token, self.sequence, slot - 1 if slot else None, wants_logits and slot == last)
            for slot, token in enumerate(tokens, start)
        ]

    def extend(self, tokens: Sequence[int]) -> None:
        """Records that a pass has run the rows for `tokens`."""
        self.tokens.extend(tokens)

    def keep_branch(self, tokens: Sequence[int], slots: Sequence[int]) -> None:
        """Makes one branch of a draft part of the text, and drops the rest of the draft."""
        self.backend.keep(self.sequence, len(self.tokens), slots)
        self.tokens.extend(tokens)

    def shrink(self) -> None:
        """Moves its states on to its end, and frees the inputs that they have taken in, which may be larger."""
        self.rows([], wants_logits=False)
        copy = self.blank()
        copy.copy_prefix(self, len(self.tokens))
        self.swap(copy)
        copy.clear()

    def clear(self) -> None:
        self.tokens, self.min_restorable_length, self._pages = [], 0, []
        self.snapshot_lengths.clear()
        self.backend.keep(self.sequence, 0)

    def _release(self, length: int) -> None:
        for wanted in sorted(wanted for wanted in self.snapshot_lengths if wanted <= len(self.tokens)):
            self.snapshot_lengths.remove(wanted)
            if self.spec.is_recurrent:  # The copy then needs only the state.
                self._free(wanted)
            self.snapshots.append(self.blank())
            self.snapshots[-1].copy_prefix(self, wanted)
        self._free(length)

    def _free(self, length: int) -> None:
        self.min_restorable_length = max(
            self.min_restorable_length, length
        )  # It errs upwards if the call is interrupted.
        self.min_restorable_length = self.backend.release(self.sequence, length)
