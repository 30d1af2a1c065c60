"""A model's KV cache manager: the running requests' sequences, and the prefix cache of finished ones."""

import contextlib
import math
from collections.abc import Callable, Container, Sequence
from typing import NamedTuple

from forecheck._core import PAGE_TOKENS
from forecheck.backends.boundaries import ReuseBoundaries
from forecheck.backends.cache_spec import CacheSpec
from forecheck.backends.conversation import ConversationTurn
from forecheck.backends.prompt_cache import PromptCache
from forecheck.backends.protocol import Backend
from forecheck.backends.sequence_cache import SequenceCache
from forecheck.errors import CacheMemoryError

# The prefix cache is small, since each new request is compared with every sequence in it.
_MAX_IDLE_SEQUENCES = 64
# A few dead branches stay, for a user who goes back to an earlier answer.
_MAX_DEAD_BRANCHES = 8
_QUESTION_TOKENS = 256  # the assumed length of a question at the end of a long document


class PrefixMatch(NamedTuple):
    source: SequenceCache | None = None
    length: int = 0  # how many tokens can be restored from the source
    matched: int = 0  # the longest match in any sequence, even if its layers have freed those tokens since


class KVCacheManager:
    """Starts each request from the longest prefix that any other sequence, running or finished, can restore.

    Sliding and recurrent layers can restore only the end of a sequence. So where another prompt is likely to branch
    off, a snapshot joins the prefix cache: a sequence of its own, which shares its pages with the longer one.

    A retry, an edit, or a next turn without the answer's reasoning leaves a dead branch, which is evicted first.
    """

    def __init__(
        self, backend: Backend, spec: CacheSpec, end_tokens: Container[int] = (), disk: PromptCache | None = None
    ) -> None:
        self.backend, self.spec, self.disk = backend, spec, disk
        self._end_tokens = end_tokens  # These close the messages of a request without `boundaries`.
        self.idle: list[SequenceCache] = []  # the prefix cache, least recently used first
        self._in_use: list[SequenceCache] = []

    def new_sequence(self, boundaries: ReuseBoundaries | None = None) -> SequenceCache:
        return SequenceCache(self.backend, self.spec, boundaries)

    def longest_prefix(self, reader: SequenceCache, tokens: list[int]) -> PrefixMatch:
        """The longest prefix of `tokens` that `reader` may reuse. On a tie, the shortest source wins."""
        best, best_length, matched = None, 0, 0
        for seq in sorted(self.idle + self._in_use, key=lambda seq: len(seq.tokens)):
            if best_length < min(len(tokens), len(seq.tokens)):
                matched = max(matched, length := seq.reusable_length(reader, tokens))
                if length > best_length and length >= seq.min_restorable_length:
                    best, best_length = seq, length
        return PrefixMatch(best, best_length, matched)

    def check_out(self, cache: SequenceCache, tokens: list[int]) -> int:
        """Fills an empty cache with as much of `tokens` as can be restored, and returns that length."""
        best, length, matched = self.longest_prefix(cache, tokens)
        self._in_use.append(cache)
        if best:
            cache.inherit_ends(best)
        closing_tokens = cache.boundaries.closing_tokens if cache.boundaries else self._end_tokens
        message_ends = [end for end, token in enumerate(tokens, 1) if token in closing_tokens]
        self._mark_dead(cache, tokens, message_ends, matched)
        keeps_all = self.spec.keeps_all_tokens
        if self.disk and self.disk.restore(cache, tokens, length):
            best, length = None, len(cache.tokens)
        if not keeps_all:
            self._plan_snapshots(cache, tokens, message_ends, length, matched)
        elif self.disk:
            cache.disk_lengths = {len(tokens)}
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
        """Moves the content of a checked-out cache into the prefix cache."""
        if cache not in self._in_use:
            return
        with contextlib.suppress(CacheMemoryError):
            if self.spec.is_recurrent and cache.tokens:
                cache.compact_state()
            elif cache.disk_lengths & cache.snapshot_lengths:
                cache.rows([], wants_logits=False)  # This takes the snapshots that are due.
            elif self.disk and self.spec.keeps_all_tokens:
                self.disk.save(cache)
        self.collect_snapshots()
        self._in_use.remove(cache)
        kept = cache.new_empty()
        kept.swap(cache)
        if will_resume:
            kept.turn = None
        self._add_idle(kept)

    def collect_snapshots(self) -> None:
        """Moves the running sequences' new snapshots into the prefix cache, and saves to disk what is due."""
        for seq in self._in_use:
            # A prompt is saved right after its prefill, since the process may not live to the end of a long answer.
            is_due = len(seq.tokens) >= min(seq.disk_lengths, default=math.inf)
            if is_due and self.disk and self.spec.keeps_all_tokens:
                seq.disk_lengths.clear()
                self.disk.save(seq)
            while seq.snapshots:
                snapshot = seq.snapshots.pop()
                if self.disk and len(snapshot.tokens) in seq.disk_lengths:
                    self.disk.save(snapshot)
                self._add_idle(snapshot)

    @property
    def dead_branches(self) -> list[SequenceCache]:
        return [seq for seq in self.idle if seq.is_dead]

    def evict(self) -> None:
        if self.idle:
            self._drop((self.dead_branches or self.idle)[0])

    def clear(self) -> None:
        self.collect_snapshots()
        while self.idle:
            self.evict()

    def _mark_dead(self, cache: SequenceCache, tokens: list[int], message_ends: Sequence[int], matched: int) -> None:
        """Marks as dead the branches that a new prompt leaves behind.

        Only the sequences that share the most messages with the prompt are its conversation: others may start alike.
        """
        turn = cache.turn = ConversationTurn.of_prompt(len(tokens), message_ends)
        min_shared = max([1, *(end for end in message_ends if end <= matched)])
        # New chats need the first message, which may be a system prompt, so a sequence that can restore it stays alive.
        needs_first = message_ends and not self.spec.keeps_all_tokens
        first = self.longest_prefix(cache, tokens[: message_ends[0]]).source if needs_first else None
        for seq in self.idle:
            shared = seq.reusable_length(cache, tokens)
            earlier = seq.turn if shared >= min_shared else None
            if earlier:
                turn.continue_from(earlier, shared)
            if shared == len(seq.tokens):
                seq.turn, seq.is_dead = turn, False
            elif earlier and seq is not first and not seq.is_dead and turn.replaces(earlier, shared):
                seq.is_dead = True
                if self.disk:
                    self.disk.demote(seq, shared)
        if first and first in self.idle:
            first.is_dead = False
            self._touch(first)

    def _plan_snapshots(
        self, cache: SequenceCache, tokens: list[int], message_ends: Sequence[int], restored: int, matched: int
    ) -> None:
        """Chooses the prefixes to snapshot, for a model with sliding or recurrent layers.

        They end where this prompt branched off (more will), at its end (the next turn may drop the answer's reasoning),
        after its first message (for a new chat) and after its last but one (for an edit). A recurrent state cannot roll
        back at all, so it is also kept after the last message, and before the question on a long document.
        """
        lengths = {matched, len(tokens), *message_ends[:1], *message_ends[-2:-1]}
        if self.spec.is_recurrent:
            is_document = len(tokens) - max([0, *message_ends[-2:-1]]) > 2 * _QUESTION_TOKENS
            lengths |= {*message_ends[-1:], cache.last_boundary(len(tokens))}
            if is_document:
                lengths.add(cache.last_boundary(len(tokens) - _QUESTION_TOKENS))
        if self.disk:  # Snapshots are large, so only a few go to disk.
            saved = {*message_ends[:1], *(message_ends[-1:] or [len(tokens)])}
            # A conversation's next turn is no branch.
            if (branch := max(matched, self.disk.matched_length(tokens, cache.salt))) > restored + PAGE_TOKENS:
                saved.add(branch)
            # A file is found by its tokens alone, so it must end at a boundary.
            cache.disk_lengths = set(map(cache.last_boundary, saved))
        cache.snapshot_lengths = {length for length in lengths | cache.disk_lengths if length > restored}

    def _add_idle(self, seq: SequenceCache) -> None:
        """Adds a sequence to the prefix cache, and drops any that a longer one makes redundant."""
        self.idle.append(seq)
        snapshots = []
        for other in self.idle[:-1]:
            shorter, longer = sorted((seq, other), key=lambda seq: (len(seq.tokens), -seq.min_restorable_length))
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
        # Snapshots are large. Keep the first, which may end a system prompt, and the last few, for edits of this turn.
        for snapshot in sorted(snapshots, key=lambda seq: len(seq.tokens))[1 : -4 if self.spec.is_recurrent else -2]:
            self._drop(snapshot)
        if not seq.tokens:
            self._drop(seq)
        while len(self.idle) > _MAX_IDLE_SEQUENCES or len(self.dead_branches) > _MAX_DEAD_BRANCHES:
            self.evict()

    def _touch(self, seq: SequenceCache) -> None:
        self.idle.remove(seq)
        self.idle.append(seq)

    def _drop(self, seq: SequenceCache) -> None:
        self.idle.remove(seq)
        seq.clear()


class Allocation(NamedTuple):
    """A request's sequence in one model's KV cache."""

    kv_cache: KVCacheManager
    cache: SequenceCache
    length: int  # the sequence's length once the model has caught up with the request
    reusable_tokens: Callable[[], list[int]]  # the leading tokens that may come from the prefix cache
