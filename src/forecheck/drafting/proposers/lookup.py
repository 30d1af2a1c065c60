"""Drafting from the request's own text: what followed its longest repeated suffix last time."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Self

from forecheck.drafting.budget import RowBudget
from forecheck.drafting.draft_token import Origin
from forecheck.drafting.proposers.base import Proposer
from forecheck.drafting.tree import DraftTree

# A search looks back no further, which bounds its cost on a text that repeats itself. Longer matches grow by following.
_LONGEST_SEARCH = 64
_CHARACTERS = (1 << 20) - 1


class LookupProposer(Proposer):
    """It follows a match for as long as that holds, and otherwise scans the text.

    A scan takes far less than attention over the same text. An index would be quicker still, but the other
    requests would have to wait while it was built.
    """

    origin: Origin = "lookup"

    def __init__(self) -> None:
        self._text = ""  # a character for each token, so that a scan is one call
        self._end, self._match = 0, 0  # where the earlier copy of the text's suffix ends, and its length

    @classmethod
    def propose(cls, trees: Mapping[Self, DraftTree], budget: RowBudget) -> None:
        for lookup, tree in trees.items():
            tree.add_chain(*lookup.continuation(tree.tokens, tree.depth), lookup)

    def continuation(self, tokens: Sequence[int], limit: int) -> tuple[Iterator[int], int]:
        """The guesses, and the length of the match."""
        new = "".join([chr(token & _CHARACTERS) for token in tokens[len(self._text) :]])
        text = self._text = self._text + new
        if self._match and text.startswith(new, self._end):
            self._end, self._match = self._end + len(new), self._match + len(new)
        else:
            self._end, self._match = _longest_repeat(text)
        # A copy that reaches the end of the text goes on by copying itself.
        start, period = self._end, len(text) - self._end
        return (tokens[start + i % period] for i in range(limit if self._match else 0)), self._match


def _longest_repeat(text: str) -> tuple[int, int]:
    """The end and the length of the longest earlier copy of a suffix. Of several, the latest."""
    end, match = len(text) - 1, 0
    # A longer copy ends no later than the last copy of a shorter one.
    while match < _LONGEST_SEARCH and (start := text.rfind(text[-1 - match :], 0, end)) >= 0:
        match += 1
        end = start + match
    return end, match
