"""The boundaries at which one request may reuse the KV cache of another.

If reuse could end at any token, `cached_tokens` and the time to the first token would tell a client how much of its
prompt matches another's. It could then read that prompt by guessing one token at a time. So with a `cache_salt`, reuse
ends only at a boundary, and a guess must be right all the way to the next one before it shows anything.
"""

from collections.abc import Container
from dataclasses import dataclass

from forecheck._core import PAGE_TOKENS


def shared_length(first: list[int], second: list[int]) -> int:
    """The length of the common prefix. Comparing whole blocks first is far quicker than token by token."""
    limit, block = min(len(first), len(second)), 64
    start = next((i for i in range(0, limit, block) if first[i : i + block] != second[i : i + block]), limit)
    return next((i for i in range(start, limit) if first[i] != second[i]), limit)


@dataclass(eq=False)
class ReuseBoundaries:
    """The boundaries in one request's tokens: each full page, each closed message, and each whole prompt or answer.

    The point at which a request was preempted or cancelled is no boundary, since another client can cause a preemption.
    """

    salt: str  # Requests with different salts share nothing.
    tokens: list[int]  # the request's prompt and answer, which grow in place
    closing_tokens: Container[int]  # the tokens that close a chat message
    ends: set[int]  # the lengths at which a whole prompt or answer ends

    def last_within(self, length: int) -> int:
        """The last boundary in the first `length` tokens."""
        page_end = length - length % PAGE_TOKENS
        later = range(length, page_end, -1)
        return next((n for n in later if n in self.ends or self.tokens[n - 1] in self.closing_tokens), page_end)

    def last_shared(self, reader: "ReuseBoundaries") -> int:
        """The last boundary within the prefix that `reader` has in common with these tokens."""
        return self.last_within(shared_length(self.tokens, reader.tokens)) if self.salt == reader.salt else 0

    def inherit_ends(self, earlier: "ReuseBoundaries") -> None:
        """Keeps an earlier sequence's prompts and answers reusable once this sequence has replaced it in the cache."""
        shared = earlier.last_shared(self)
        self.ends |= {end for end in earlier.ends if end <= shared}
