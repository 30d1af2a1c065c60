"""A loaded model's KV cache: the texts of the running requests, and the prefix cache of those that are over."""

import contextlib
import math
from collections.abc import Callable, Container, Sequence
from typing import NamedTuple

from forecheck.backends.boundaries import ReuseBoundaries
from forecheck.backends.cache_spec import PAGE_TOKENS, CacheSpec
from forecheck.backends.prompt_cache import PromptCache
from forecheck.backends.protocol import Backend
from forecheck.backends.sequence_cache import SequenceCache
from forecheck.backends.turns import Turn
from forecheck.errors import CacheMemoryError

# Each new request is compared with all of them.
_MOST_IDLE = 64
# A few dead branches stay, for a user who goes back to an earlier answer.
_MOST_DEAD = 8
_QUESTION = 256  # tokens


class Prefix(NamedTuple):
    """What the cache has of some tokens."""

    text: SequenceCache | None = None
    length: int = 0  # that can be restored from this text
    matched: int = 0  # the most that any text has read, though its layers may have freed them since


class KVCacheManager:
    """Starts a request from the longest prefix that can be restored from any other, be that one running or over.

    Sliding and recurrent layers can restore only the end of a text. So where another is likely to branch off, a
    snapshot joins the prefix cache: a text of its own, which shares its pages with the longer one.

    A retry, an edit, or a next turn without the answer's reasoning leaves a dead branch, which is evicted first.
    """

    def __init__(
        self, backend: Backend, spec: CacheSpec, end_tokens: Container[int] = (), disk: PromptCache | None = None
    ) -> None:
        self.disk = disk
        self._end_tokens = end_tokens
        self.backend = backend
        self.spec = spec
        self.idle: list[SequenceCache] = []  # the least recently used first
        self._in_use: list[SequenceCache] = []

    def new_sequence(self, boundaries: ReuseBoundaries | None = None) -> SequenceCache:
        return SequenceCache(self.backend, self.spec, boundaries)

    def longest_prefix(self, reader: SequenceCache, tokens: list[int]) -> Prefix:
        """The most of `tokens` that the reader may reuse. Among texts that restore equally much, the shortest wins."""
        best, most, matched = None, 0, 0
        for text in sorted(self.idle + self._in_use, key=lambda text: len(text.tokens)):
            if most < min(len(tokens), len(text.tokens)):
                matched = max(matched, length := text.reusable_length(reader, tokens))
                if length > most and length >= text.min_restorable_length:
                    best, most = text, length
        return Prefix(best, most, matched)

    def check_out(self, cache: SequenceCache, tokens: list[int]) -> int:
        """Fills an empty cache with as much of `tokens` as can be restored, and returns that length."""
        best, length, matched = self.longest_prefix(cache, tokens)
        self._in_use.append(cache)
        if best:
            cache.inherit_ends(best)
        closing_tokens = cache.boundaries.closing_tokens if cache.boundaries else self._end_tokens
        ends = [end for end, token in enumerate(tokens, 1) if token in closing_tokens]
        self._begin_turn(cache, tokens, ends, matched)
        keeps_all = self.spec.keeps_all_tokens
        if self.disk and self.disk.restore(cache, tokens, length):
            best, length = None, len(cache.tokens)
        if not keeps_all:
            self._plan_snapshots(cache, tokens, ends, length, matched)
        elif self.disk:
            cache.saved_lengths = {len(tokens)}
        if best is None:
            return length
        if best in self.idle:
            if keeps_all and length == len(best.tokens):
                self.idle.remove(best)
                cache.swap(best)
                return length
            self._touch(best)
        cache.copy_prefix(best, length)
        return length

    def check_in(self, cache: SequenceCache, will_resume: bool = False) -> None:
        """Empties a cache that was checked out, and keeps its text for whoever needs it next."""
        if cache not in self._in_use:
            return
        with contextlib.suppress(CacheMemoryError):
            if self.spec.is_recurrent and cache.tokens:
                cache.shrink()
            elif cache.saved_lengths & cache.snapshot_lengths:
                cache.rows([], wants_logits=False)  # It makes the snapshots that are due.
            elif self.disk and self.spec.keeps_all_tokens:
                self.disk.save(cache)
        self.collect_snapshots()
        self._in_use.remove(cache)
        kept = cache.blank()
        kept.swap(cache)
        if will_resume:
            kept.turn = None
        self._add(kept)

    def collect_snapshots(self) -> None:
        for text in self._in_use:
            # A prompt is saved once it is read, since the process may not see the end of a long answer.
            if (
                self.disk
                and self.spec.keeps_all_tokens
                and len(text.tokens) >= min(text.saved_lengths, default=math.inf)
            ):
                text.saved_lengths.clear()
                self.disk.save(text)
            while text.snapshots:
                snapshot = text.snapshots.pop()
                if self.disk and len(snapshot.tokens) in text.saved_lengths:
                    self.disk.save(snapshot)
                self._add(snapshot)

    @property
    def dead_branches(self) -> list[SequenceCache]:
        return [text for text in self.idle if text.is_dead]

    def evict(self) -> None:
        if self.idle:
            self._drop((self.dead_branches or self.idle)[0])

    def clear(self) -> None:
        self.collect_snapshots()
        while self.idle:
            self.evict()

    def _begin_turn(self, cache: SequenceCache, tokens: list[int], ends: Sequence[int], matched: int) -> None:
        """Marks as dead the branches that a prompt leaves behind. Its messages close at the `ends`.

        Only the texts that share the most messages with it count as its conversation, since others may open alike.
        """
        turn = cache.turn = Turn.of_prompt(len(tokens), ends)
        least_shared = max([1, *(end for end in ends if end <= matched)])
        # New chats need the first message, which may be a system prompt. Only a text that has not freed it can serve.
        needs_first = ends and not self.spec.keeps_all_tokens
        first = self.longest_prefix(cache, tokens[: ends[0]]).text if needs_first else None
        for text in self.idle:
            shared = text.reusable_length(cache, tokens)
            earlier = text.turn if shared >= least_shared else None
            if earlier:
                turn.follow(earlier, shared)
            if shared == len(text.tokens):
                text.turn, text.is_dead = turn, False
            elif earlier and text is not first and not text.is_dead and turn.replaces(earlier, shared):
                text.is_dead = True
                if self.disk:
                    self.disk.demote(text, shared)
        if first and first in self.idle:
            first.is_dead = False
            self._touch(first)

    def _plan_snapshots(
        self, cache: SequenceCache, tokens: list[int], ends: Sequence[int], restored: int, matched: int
    ) -> None:
        """Where one prompt has branched off, more will. And the next turn may leave out this answer's reasoning, and
        with it the prompt's last few tokens. A new chat needs the first message, and an edit all but the last.

        A state cannot be cut back at all. So it is also saved after the last message, and for another question on a
        long document. Each is large, so only a few go to disk.
        """
        lengths = {matched, len(tokens), *ends[:1], *ends[-2:-1]}
        if self.spec.is_recurrent:
            is_document = len(tokens) - max([0, *ends[-2:-1]]) > 2 * _QUESTION
            lengths |= {*ends[-1:], cache.last_boundary(len(tokens))}
            if is_document:
                lengths.add(cache.last_boundary(len(tokens) - _QUESTION))
        if self.disk:
            saved = {*ends[:1], *(ends[-1:] or [len(tokens)])}
            # A conversation's next turn is no branch.
            if (branch := max(matched, self.disk.matched(tokens, cache.salt))) > restored + PAGE_TOKENS:
                saved.add(branch)
            # A file is found by its tokens alone, so it must end at a boundary.
            cache.saved_lengths = set(map(cache.last_boundary, saved))
        cache.snapshot_lengths = {each for each in lengths | cache.saved_lengths if each > restored}

    def _add(self, text: SequenceCache) -> None:
        """No text stays that a longer one can restore."""
        self.idle.append(text)
        snapshots = []
        for other in self.idle[:-1]:
            shorter, longer = sorted((text, other), key=lambda each: (len(each.tokens), -each.min_restorable_length))
            if longer.reusable_length(shorter, shorter.tokens) < len(shorter.tokens):
                continue
            if longer.min_restorable_length <= shorter.min_restorable_length:
                longer.inherit_ends(shorter)
                longer.is_dead &= shorter.is_dead
                self._drop(shorter)
                if longer is other:
                    return
            elif shorter is other:
                snapshots.append(other)
        # Each holds a window or a state. The first may end a system prompt, and the last few serve this turn's edits.
        for snapshot in sorted(snapshots, key=lambda each: len(each.tokens))[1 : -4 if self.spec.is_recurrent else -2]:
            self._drop(snapshot)
        if not text.tokens:
            self._drop(text)
        while len(self.idle) > _MOST_IDLE or len(self.dead_branches) > _MOST_DEAD:
            self.evict()

    def _touch(self, text: SequenceCache) -> None:
        self.idle.remove(text)
        self.idle.append(text)

    def _drop(self, text: SequenceCache) -> None:
        self.idle.remove(text)
        text.clear()


class Allocation(NamedTuple):
    """A request's text in one model's cache."""

    kv_cache: KVCacheManager
    cache: SequenceCache
    length: int  # once the model has read all that there is
    reusable: Callable[[], list[int]]  # the leading tokens for which another text's cache may stand in
