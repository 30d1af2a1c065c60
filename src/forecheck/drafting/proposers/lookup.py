"""Prompt lookup: drafts what followed the longest earlier match of the text's suffix, within the same request."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Self

from forecheck.drafting.budget import RowBudget
from forecheck.drafting.draft_token import Origin
from forecheck.drafting.proposers.base import Proposer
from forecheck.drafting.tree import DraftTree

# A search stops at a match this long, which bounds its cost on repetitive text. Following a match may make it longer.
_MAX_SEARCHED_MATCH = 64
_CHARACTER_MASK = (1 << 20) - 1


class LookupProposer(Proposer):
    """Follows the current match for as long as it holds, and otherwise scans the text for a new one.

    A scan takes far less time than attention over the same text. An index would be quicker still, but the other
    requests would have to wait while it was built.
    """

    origin: Origin = "lookup"

    def __init__(self) -> None:
        self._text = ""  # one character for each token, so that a scan is one call of `str.rfind`
        self._match_end, self._match_length = 0, 0  # of the earlier copy of the text's suffix

    @classmethod
    def propose(cls, trees: Mapping[Self, DraftTree], budget: RowBudget) -> None:
        for lookup, tree in trees.items():
            tree.add_chain(*lookup.continuation(tree.tokens, tree.max_depth), lookup)

    def continuation(self, tokens: Sequence[int], limit: int) -> tuple[Iterator[int], int]:
        """Up to `limit` draft tokens, and the length of the match that they follow."""
        new = "".join([chr(token & _CHARACTER_MASK) for token in tokens[len(self._text) :]])
        text = self._text = self._text + new
        if self._match_length and text.startswith(new, self._match_end):
            self._match_end, self._match_length = self._match_end + len(new), self._match_length + len(new)
        else:
            self._match_end, self._match_length = _longest_repeat(text)
        # A copy that reaches the end of the text goes on by copying itself.
        start, period = self._match_end, len(text) - self._match_end
        return (tokens[start + i % period] for i in range(limit if self._match_length else 0)), self._match_length


def _longest_repeat(text: str) -> tuple[int, int]:
    """The end and the length of the longest earlier copy of a suffix of `text`. The latest copy wins a tie."""
    end, match = len(text) - 1, 0
    # A longer copy ends no later than the last copy of a shorter one.
    while match < _MAX_SEARCHED_MATCH and (start := text.rfind(text[-1 - match :], 0, end)) >= 0:
        match += 1
        end = start + match
    return end, match
