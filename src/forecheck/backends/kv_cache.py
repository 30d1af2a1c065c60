"""A loaded model's KV cache: the texts of the running requests, and the prefix cache of those that are over."""

import contextlib
import math
from collections.abc import Callable, Container
from typing import NamedTuple

from forecheck.backends.boundaries import ReuseBoundaries
from forecheck.backends.cache_spec import PAGE_TOKENS
from forecheck.backends.cached_text import CachedText
from forecheck.backends.costs import CostModel
from forecheck.backends.prompt_cache import PromptCache
from forecheck.backends.protocol import Backend
from forecheck.errors import CacheMemoryError

# Each new request is compared with all of them.
_MOST_IDLE = 64
_QUESTION = 256  # tokens


class Prefix(NamedTuple):
    """What the cache has of some tokens."""

    text: CachedText | None = None
    length: int = 0  # that can be restored from this text
    matched: int = 0  # the most that any text has read, though its layers may have freed them since


class KVCacheManager:
    """Starts a request from the longest prefix that can be restored from any other, be that one running or over.

    Sliding and recurrent layers can restore only the end of a text. So where another is likely to branch off, a
    checkpoint joins the prefix cache: a text of its own, which shares its pages with the longer one.
    """

    def __init__(
        self,
        backend: Backend,
        takes_trees: bool,
        costs: CostModel,
        end_tokens: Container[int] = (),
        disk: PromptCache | None = None,
    ) -> None:
        self.disk = disk
        self._end_tokens = end_tokens
        self.backend = backend
        self.takes_trees = takes_trees  # If not, each branch of one costs a pass.
        self.spec = costs.spec
        self.costs = costs
        self.idle: list[CachedText] = []  # the least recently used first
        self._in_use: list[CachedText] = []

    def empty_text(self, boundaries: ReuseBoundaries | None = None) -> CachedText:
        return CachedText(self.backend, self.spec, boundaries)

    def longest_prefix(self, reader: CachedText, tokens: list[int]) -> Prefix:
        """The most of `tokens` that the reader may reuse. Among texts that restore equally much, the shortest wins."""
        best, most, matched = None, 0, 0
        for text in sorted(self.idle + self._in_use, key=lambda text: len(text.tokens)):
            if most < min(len(tokens), len(text.tokens)):
                matched = max(matched, length := text.reusable_length(reader, tokens))
                if length > most and length >= text.floor:
                    best, most = text, length
        return Prefix(best, most, matched)

    def check_out(self, cache: CachedText, tokens: list[int]) -> int:
        """Fills an empty cache with as much of `tokens` as can be restored, and returns that length."""
        best, length, matched = self.longest_prefix(cache, tokens)
        self._in_use.append(cache)
        if best:
            cache.inherit_ends(best)
        keeps_all = self.spec.slack is None
        if self.disk and self.disk.restore(cache, tokens, length):
            best, length = None, len(cache.tokens)
        if not keeps_all:
            self._plan_checkpoints(cache, tokens, length, matched)
        elif self.disk:
            cache.saved_lengths = {len(tokens)}
        if best is None:
            return length
        if best in self.idle:
            self.idle.remove(best)
            if keeps_all and length == len(best.tokens):
                cache.swap(best)
                return length
            self.idle.append(best)
        cache.copy_prefix(best, length)
        return length

    def check_in(self, cache: CachedText) -> None:
        """Empties a cache that was checked out, and keeps its text for whoever needs it next."""
        if cache not in self._in_use:
            return
        with contextlib.suppress(CacheMemoryError):
            if self.spec.slack == 0 and cache.tokens:
                cache.shrink()
            elif cache.saved_lengths & cache.checkpoint_lengths:
                cache.rows([], wants_logits=False)  # It makes the checkpoints that are due.
            elif self.disk and self.spec.slack is None:
                self.disk.save(cache)
        self.collect_checkpoints()
        self._in_use.remove(cache)
        kept = cache.blank()
        kept.swap(cache)
        self._add(kept)

    def collect_checkpoints(self) -> None:
        for text in self._in_use:
            # A prompt is saved once it is read, since the process may not see the end of a long answer.
            if self.disk and self.spec.slack is None and len(text.tokens) >= min(text.saved_lengths, default=math.inf):
                text.saved_lengths.clear()
                self.disk.save(text)
            while text.checkpoints:
                checkpoint = text.checkpoints.pop()
                if self.disk and len(checkpoint.tokens) in text.saved_lengths:
                    self.disk.save(checkpoint)
                self._add(checkpoint)

    def evict(self) -> None:
        if self.idle:
            self._drop(self.idle[0])

    def clear(self) -> None:
        self.collect_checkpoints()
        while self.idle:
            self.evict()

    def _plan_checkpoints(self, cache: CachedText, tokens: list[int], restored: int, matched: int) -> None:
        """Where one prompt has branched off, more will. And the next turn may leave out this answer's reasoning, and
        with it the prompt's last few tokens.

        A state cannot be cut back by those. So it is also saved after the first message and the last two, and for
        another question on a long document. Each is large, so only a few go to disk.
        """
        ends = [length for length, token in enumerate(tokens, 1) if token in self._end_tokens]
        lengths = {matched, len(tokens)}
        if self.spec.slack == 0:
            is_document = len(tokens) - max([0, *ends[-2:-1]]) > 2 * _QUESTION
            lengths |= {*ends[:1], *ends[-2:], cache.last_boundary(len(tokens))}
            if is_document:
                lengths.add(cache.last_boundary(len(tokens) - _QUESTION))
        if self.disk:
            saved = {*ends[:1], *(ends[-1:] or [len(tokens)])}
            # A conversation's next turn is no branch.
            if (branch := max(matched, self.disk.matched(tokens, cache.salt))) > restored + PAGE_TOKENS:
                saved.add(branch)
            # A file is found by its tokens alone, so it must end at a boundary.
            cache.saved_lengths = set(map(cache.last_boundary, saved))
        cache.checkpoint_lengths = {each for each in lengths | cache.saved_lengths if each > restored}

    def _add(self, text: CachedText) -> None:
        """No text stays that a longer one can restore."""
        self.idle.append(text)
        checkpoints = []
        for other in self.idle[:-1]:
            shorter, longer = sorted((text, other), key=lambda each: (len(each.tokens), -each.floor))
            if longer.reusable_length(shorter, shorter.tokens) < len(shorter.tokens):
                continue
            if longer.floor <= shorter.floor:
                longer.inherit_ends(shorter)
                self._drop(shorter)
                if longer is other:
                    return
            elif shorter is other:
                checkpoints.append(other)
        # Each holds a window or a state. The first may end a system prompt, and the last few serve this turn's edits.
        for checkpoint in sorted(checkpoints, key=lambda each: len(each.tokens))[1 : -2 if self.spec.slack else -4]:
            self._drop(checkpoint)
        if not text.tokens:
            self._drop(text)
        if len(self.idle) > _MOST_IDLE:
            self.evict()

    def _drop(self, text: CachedText) -> None:
        self.idle.remove(text)
        text.clear()


class Allocation(NamedTuple):
    """A request's text in one model's cache."""

    kv_cache: KVCacheManager
    cache: CachedText
    length: int  # once the model has read all that there is
    reusable: Callable[[], list[int]]  # the leading tokens for which another text's cache may stand in
