"""A loaded model's KV cache: the texts of the running requests, and the prefix cache of those that are over."""

from forecheck.backends.cached_text import PREFILL_ROWS, CachedText, shared_length
from forecheck.backends.protocol import Backend
from forecheck.drafting.costs import CostCurve

# Tokens that a text may take beyond its length: a draft, a page that is partly filled, and a copy of a shared one.
HEADROOM = 192
# Each new request is compared with all of them.
_MOST_IDLE = 64


class KVCacheManager:
    """Starts a request from the longest prefix that any other has read, be that one running or over."""

    def __init__(
        self, backend: Backend, takes_trees: bool, bytes_per_token: int, prefill_rows: int = PREFILL_ROWS
    ) -> None:
        self.backend = backend
        self.takes_trees = takes_trees  # If not, each branch of one costs a pass.
        self.bytes_per_token = bytes_per_token
        self.prefill_rows = prefill_rows
        self.costs = CostCurve()
        self.idle: list[CachedText] = []  # the least recently used first
        self._in_use: list[CachedText] = []

    def empty_text(self) -> CachedText:
        return CachedText(self.backend, self.prefill_rows)

    def longest_prefix(self, tokens: list[int]) -> tuple[CachedText | None, int]:
        """The shortest of the texts that have read the most of `tokens`, and how many."""
        best, most = None, 0
        for text in sorted(self.idle + self._in_use, key=lambda text: len(text.tokens)):
            if most < min(len(tokens), len(text.tokens)) and (length := shared_length(text.tokens, tokens)) > most:
                best, most = text, length
        return best, most

    def check_out(self, cache: CachedText, tokens: list[int]) -> None:
        """Fills an empty cache with as much of `tokens` as has been read before."""
        best, length = self.longest_prefix(tokens)
        self._in_use.append(cache)
        if best is None:
            return
        if best in self.idle and length == len(best.tokens):
            self.idle.remove(best)
            cache.swap(best)
            return
        if best in self.idle:
            self.idle.remove(best)
            self.idle.append(best)
        cache.copy_prefix(best, length)

    def check_in(self, cache: CachedText) -> None:
        """Empties a cache that was checked out, and keeps its text for whoever needs it next."""
        if cache not in self._in_use:
            return
        self._in_use.remove(cache)
        kept = self.empty_text()
        kept.swap(cache)
        self.idle.append(kept)
        for other in self.idle[:-1]:
            shorter, longer = sorted((kept, other), key=lambda text: len(text.tokens))
            if shared_length(kept.tokens, other.tokens) == len(shorter.tokens):
                self._drop(shorter)
                if longer is other:
                    return
        if not kept.tokens:
            self._drop(kept)
        if len(self.idle) > _MOST_IDLE:
            self.evict()

    def evict(self) -> None:
        if self.idle:
            self._drop(self.idle[0])

    def clear(self) -> None:
        while self.idle:
            self.evict()

    def _drop(self, text: CachedText) -> None:
        self.idle.remove(text)
        text.clear()
