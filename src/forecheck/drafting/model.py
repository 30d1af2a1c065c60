"""Drafting with a small model."""

from collections.abc import Sequence

from forecheck.backends.cached_text import CachedText
from forecheck.backends.protocol import Row
from forecheck.drafting.costs import CostCurve
from forecheck.drafting.tree import Guess
from forecheck.sampling.rules import Proposal
from forecheck.sampling.sampler import Sampler


class ModelDrafter:
    """Keeps a draft model's cache in step with one request."""

    def __init__(self, cache: CachedText, costs: CostCurve, context: int, takes_trees: bool, sampler: Sampler) -> None:
        self.costs = costs
        self.takes_trees = takes_trees
        self._cache = cache
        self._context = context
        self._sampler = sampler
        self._start = 0  # where in the request's tokens the cache begins
        self._slots: dict[Guess, int] = {}

    def read_prompt(self, tokens: Sequence[int]) -> None:
        self._slide(len(tokens))
        self._cache.rewind_for(self._readable(tokens[self._start :]))
        self._catch_up(tokens, leave=0)

    def expand(self, tokens: Sequence[int], guesses: Sequence[Guess]) -> list[Proposal | None]:
        """What follows each guess, from one pass. None where the model's output is not finite.

        A tree's root comes first, and every guess after its parent. Sets `favourite` and `draw` on each.
        """
        cache, pending, rows = self._cache, [], []
        if not guesses[0].depth:
            self._slide(len(tokens))
            pending = self._catch_up(tokens, leave=cache.prefill_rows // 4)
            rows = cache.rows(pending, wants_logits=True)
            self._slots = {guesses[0]: len(cache.tokens) + len(pending) - 1}
        for guess in guesses[1:] if pending else guesses:
            self._slots[guess] = len(cache.tokens) + len(pending) + len(self._slots) - 1
            (token,) = self._readable([guess.token])
            rows.append(Row(token, cache.sequence, self._slots[guess.parent], True))
        questions = [guess.question(len(tokens), guess.children.values()) for guess in guesses]
        with self.costs.timing(len(rows)):
            answers = self._sampler.propose(cache.backend.run(rows), questions)
        cache.extend(pending)
        proposals = list(answers)
        for guess, proposal in zip(guesses, proposals, strict=True):
            if proposal:
                ids, confidences, guess.draw = proposal
                guess.favourite = guess.draw.token if guess.draw else int(ids[confidences.argmax()])
        return proposals

    def deepest(self, tokens: Sequence[int]) -> int:
        """How far ahead it can guess without reading past its context, where it may have no positions."""
        return self._context - (len(tokens) - self._start_for(len(tokens))) + 1

    def unread(self, tokens: Sequence[int]) -> int:
        return len(tokens) - self._start - len(self._cache.tokens)

    def has_read(self, guess: Guess) -> bool:
        return guess in self._slots

    def keep(self, accepted: Sequence[Guess]) -> None:
        """Keeps the accepted guesses that the model has read, and forgets the rest of the tree."""
        if read := [guess for guess in accepted if guess in self._slots]:
            tokens = self._readable([guess.token for guess in read])
            self._cache.keep_branch(tokens, [self._slots[guess] for guess in read])
        self._slots = {}

    def _start_for(self, length: int) -> int:
        """Past its context the model rereads the last half, so the cost per token stays constant."""
        return self._start if length - self._start <= self._context else length - self._context // 2

    def _slide(self, length: int) -> None:
        if (start := self._start_for(length)) != self._start:
            self._start = start
            self._cache.clear()

    def _catch_up(self, tokens: Sequence[int], leave: int) -> list[int]:
        """Reads the tokens that the cache lacks until at most `leave` remain, and returns those."""
        unread = self._readable(tokens[self._start + len(self._cache.tokens) :])
        while len(unread) > leave:
            count = min(self._cache.prefill_rows, len(unread) - min(leave, 1))
            chunk, unread = unread[:count], unread[count:]
            rows = self._cache.rows(chunk, wants_logits=False)
            with self.costs.timing(len(rows)):
                self._cache.backend.run(rows)
            self._cache.extend(chunk)
        return unread

    def _readable(self, tokens: Sequence[int]) -> list[int]:
        """Any id will do for one that only the target's padded vocabulary has."""
        size = self._cache.backend.vocab_size
        return [token if token < size else 0 for token in tokens]
