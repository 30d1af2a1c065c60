"""Drafting with a small model. Unless a subclass translates, it reads the target's tokens as they are."""

import math
from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Self

from forecheck.backends.boundaries import ReuseBoundaries
from forecheck.backends.kv_cache import Allocation
from forecheck.backends.protocol import Row
from forecheck.backends.runner import ModelRunner
from forecheck.drafting.draft_token import DraftToken
from forecheck.drafting.proposers.stepping import SteppingProposer
from forecheck.sampling.sampler import Sampler


class DraftModelProposer(SteppingProposer):
    """Keeps a draft model's cache in step with one request."""

    def __init__(
        self,
        prompt: list[int],
        end: int,
        model: ModelRunner,
        context: int,
        sampler: Sampler,
        boundaries: ReuseBoundaries | None,
    ) -> None:
        super().__init__(end, model.costs, model.supports_trees)
        self._text = prompt  # what the draft model is to read: a list of its own, which `extend` lengthens
        self._kv_cache = model.kv_cache
        self._cache = model.kv_cache.new_sequence(boundaries)
        self._context = context
        self._sampler = sampler
        self._slots: dict[DraftToken, int] = {}

    @classmethod
    def expand(cls, places: Mapping[Self, Sequence[DraftToken]]) -> None:
        parts = [proposer._rows(guesses) for proposer, guesses in places.items()]
        rows, first, proposals = [row for _, own in parts for row in own], next(iter(places)), []
        bounds = pairwise(accumulate(map(len, places.values()), initial=0))
        logits = first._cache.backend.run(rows)  # [places, vocabulary]
        for (proposer, guesses), (start, end) in zip(places.items(), bounds, strict=True):
            proposals.append(proposer._sampler.propose(logits[start:end], proposer._sampling_inputs(guesses)))
        for (proposer, guesses), (pending, _), own in zip(places.items(), parts, proposals, strict=True):
            proposer._cache.extend(pending)
            for guess, proposal in zip(guesses, list(own), strict=True):
                proposer.add_children(guess, proposal)

    def extend(self, new_tokens: Sequence[int]) -> None:
        self._text += new_tokens

    def commit(self, root: DraftToken, accepted: Sequence[DraftToken], last_token: int) -> None:
        self._keep(accepted)

    def allocation(self) -> Allocation:
        return Allocation(self._kv_cache, self._cache, self._length(), self._reusable)

    def num_computed_tokens(self) -> int:
        return len(self._cache.tokens)

    def num_uncomputed_tokens(self) -> int:
        return self._length() - len(self._cache.tokens)

    def catch_up(self, count: int) -> None:
        unread, cache = self._unread_tokens()[:count], self._cache
        for start in range(0, len(unread), cache.spec.prefill_rows):
            chunk = unread[start : start + cache.spec.prefill_rows]
            cache.backend.run(cache.rows(chunk, wants_logits=False))
            cache.extend(chunk)

    def deepest(self) -> int:
        """Past its context it may have no positions."""
        return self._context - self._length() + 1

    def has_read(self, guess: DraftToken) -> bool:
        return guess in self._slots

    def _keep(self, accepted: Sequence[DraftToken]) -> None:
        """Keeps what the model has read of the accepted guesses, and forgets the rest of the tree."""
        if read := [guess for guess in accepted if guess in self._slots]:
            tokens = self._readable([guess.token for guess in read])
            self._cache.keep_branch(tokens, [self._slots[guess] for guess in read])
        self._slots = {}

    def _rows(self, guesses: Sequence[DraftToken]) -> tuple[list[int], list[Row]]:
        """The certain tokens that must be read too, and the rows for those and the guesses."""
        cache, pending, rows = self._cache, [], []
        if not guesses[0].depth:
            pending = self._pending()
            rows = cache.rows(pending, wants_logits=True)
            self._slots = {guesses[0]: len(cache.tokens) + len(pending) - 1}
        for guess in guesses[1:] if pending else guesses:
            self._slots[guess] = len(cache.tokens) + len(pending) + len(self._slots) - 1
            (token,) = self._readable([guess.token])
            rows.append(Row(token, cache.sequence, self._slots[guess.parent], True))
        return pending, rows

    def _pending(self) -> list[int]:
        """The unread tokens that go in one pass with a tree's root. Many would be read by themselves first."""
        if self.num_uncomputed_tokens() > max(1, self._cache.spec.prefill_rows // 4):
            self.catch_up(self.num_uncomputed_tokens() - 1)
        return self._unread_tokens()

    def _length(self) -> int:
        """What its cache would hold if it had read every token.

        Past its context the model drops half of it and rereads the rest, so the cost per token stays constant. It does
        so at fixed places, so that the next turn finds the same text in the cache.
        """
        if len(self._text) - self._cache.offset > self._context:
            half = self._context // 2
            self._cache.offset = math.ceil((len(self._text) - self._context) / half) * half
            self._cache.clear()
        return len(self._text) - self._cache.offset

    def _reusable(self) -> list[int]:
        return self._readable(self._text[-self._length() : -1])

    def _unread_tokens(self) -> list[int]:
        return self._readable(self._text[len(self._text) - self.num_uncomputed_tokens() :])

    def _readable(self, tokens: Sequence[int]) -> list[int]:
        """Any id will do for one that only the target's padded vocabulary has."""
        size = self._cache.backend.vocab_size
        return [token if token < size else 0 for token in tokens]
