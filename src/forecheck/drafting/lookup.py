"""Drafting from the request's own text: what followed its longest repeated suffix last time."""

from collections.abc import Sequence

from forecheck.drafting.sources import Continuation
from forecheck.drafting.tree import Origin


class Lookup:
    """A suffix automaton, which takes constant amortised time per token however long the text is.

    A state stands for the substrings that end at the same places. Its link is the state of
    their longest suffix that also ends elsewhere. State 0 is the empty string.
    """

    origin: Origin = "lookup"

    def __init__(self) -> None:
        self._edges: list[dict[int, int]] = [{}]
        self._links = [-1]
        self._lengths = [0]  # of a state's longest substring
        self._ends = [0]  # a recent place where its substrings end
        self._whole = 0  # the state of the whole text

    def continuation(self, tokens: Sequence[int], limit: int) -> Continuation:
        for token in tokens[self._lengths[self._whole] :]:
            self._append(token)
        repeated = self._links[self._whole]
        if repeated <= 0:
            return Continuation((), 0)
        # A copy that reaches the end of the text goes on by copying itself.
        start, period = self._ends[repeated], len(tokens) - self._ends[repeated]
        return Continuation((tokens[start + i % period] for i in range(limit)), self._lengths[repeated])

    def _append(self, token: int) -> None:
        edges, links, lengths = self._edges, self._links, self._lengths
        state, length = self._whole, lengths[self._whole]
        if state:
            self._ends[links[state]] = length
        self._whole = self._add_state({}, 0, length + 1, length + 1)
        while state >= 0 and token not in edges[state]:
            edges[state][token] = self._whole
            state = links[state]
        if state < 0:
            return
        found = edges[state][token]
        if lengths[found] > lengths[state] + 1:
            # Only the shorter substrings of `found` end here too, so they get a state of their own.
            shorter = self._add_state(dict(edges[found]), links[found], lengths[state] + 1, self._ends[found])
            while state >= 0 and edges[state].get(token) == found:
                edges[state][token] = shorter
                state = links[state]
            links[found] = shorter
            found = shorter
        links[self._whole] = found

    def _add_state(self, edges: dict[int, int], link: int, length: int, end: int) -> int:
        self._edges.append(edges)
        self._links.append(link)
        self._lengths.append(length)
        self._ends.append(end)
        return len(self._edges) - 1
