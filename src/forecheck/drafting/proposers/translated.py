"""Drafting with a small model that has another tokenizer.

The tree is in the target's tokens. To read a guess, the model reads the text up to there in its own tokens, and its
candidates are translated back. The two may disagree on where the last token ends:

- The text may end inside one of the draft's tokens. So its longer tokens compete with the last one that it read.
- A guess may be only the beginning of the target's token. So a candidate that would merge with it takes its share of
  that guess's probability to a new sibling.
"""

import math
import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Self

import numpy as np

from forecheck.backends.boundaries import ReuseBoundaries
from forecheck.backends.protocol import Logits, Row
from forecheck.backends.runner import ModelRunner
from forecheck.drafting.draft_token import DraftToken
from forecheck.drafting.proposers.draft_model import DraftModelProposer
from forecheck.sampling.filters import filtered
from forecheck.sampling.host import HostSampler, is_sound
from forecheck.sampling.penalties import Penalties
from forecheck.sampling.rules import GREEDY_MAX_GAP, MatchRule, Rule
from forecheck.sampling.sampler import Sampler
from forecheck.sampling.settings import SamplingParams
from forecheck.text.structured.constraint import Constraint
from forecheck.text.translation import OPEN_TARGET_TOKENS, Tokens, Translator

_CANDIDATES = SamplingParams(temperature=1, top_k=48)
# Only a candidate this likely is worth tokenising in its context.
_LIKELY = 0.03
_LONGER_TOKENS = 6

_Beliefs = defaultdict[int, float]  # the probabilities of the target's tokens at one place


class TranslatedProposer(DraftModelProposer):
    lookahead = 1

    def __init__(
        self,
        prompt: list[int],
        end: int,
        model: ModelRunner,
        context: int,
        sampler: Sampler,
        boundaries: ReuseBoundaries | None,
        translator: Translator,
        penalties: Penalties,
        rule: Rule,
        grammar: Constraint | None,
    ) -> None:
        """`prompt` and `boundaries` are in the draft's tokens. The list `prompt` becomes this proposer's text."""
        super().__init__(prompt, end, model, context, sampler, boundaries)
        self._translator = translator
        # Only tokens that can no longer change count as its text, and so stay in the cache.
        closed, self._open = translator.split(tuple(prompt))
        del self._text[len(closed) :]
        # Beliefs get the target's noise. A guess is not drawn from them, so for `rejection` it is a fixed one.
        self._guesser = HostSampler(
            penalties,
            rule if isinstance(rule, MatchRule) else MatchRule(SamplingParams(temperature=0), 0),
            None,
            grammar,
        )
        self._vocab_size = penalties.vocab_size
        self._forget_tree()

    @classmethod
    def expand(cls, places: Mapping[Self, Sequence[DraftToken]]) -> None:
        parts = [proposer._new_rows(guesses) for proposer, guesses in places.items()]
        first, logits = next(iter(places)), iter(())
        if rows := [row for _, own, _ in parts for row in own]:
            logits = iter(first._sampler.fetch(first._cache.backend.run(rows)))  # [new endings, its vocabulary]
        for (proposer, guesses), (pending, _, endings) in zip(places.items(), parts, strict=True):
            proposer._cache.extend(pending)
            proposer._logits.update(zip(endings, logits, strict=False))
            for guess in guesses:
                proposer._translate(guess)

    def extend(self, new_tokens: Sequence[int]) -> None:
        for token in new_tokens:
            closed, self._open = self._translator.split(self._translator.extend(self._open, token))
            self._text += closed

    def has_read(self, guess: DraftToken) -> bool:
        return guess in self._endings

    def deepest(self) -> int:
        """That depends on the guesses, so `_new_rows` sees to it."""
        return sys.maxsize

    def _keep(self, accepted: Sequence[DraftToken]) -> None:
        unread = tuple(self._text[self._cache.offset + len(self._cache.tokens) :][: len(self._ending_slots)])
        read = [unread[:length] for length in range(1, len(unread) + 1) if unread[:length] in self._logits]
        if read:
            self._cache.keep_branch(read[-1], [self._ending_slots[ending] for ending in read])
        self._forget_tree()

    def _forget_tree(self) -> None:
        # An ending is a run of the draft's tokens after its text.
        self._endings: dict[DraftToken, Tokens] = {}
        self._ending_slots: dict[Tokens, int] = {}
        self._logits: dict[Tokens, Logits] = {}
        self._beliefs: dict[DraftToken, _Beliefs] = {}

    def _new_rows(self, guesses: Sequence[DraftToken]) -> tuple[list[int], list[Row], list[Tokens]]:
        """The tokens of the text that must be read too, the rows for those and the guesses, and the new endings."""
        cache, pending, rows, endings = self._cache, [], [], []
        if not guesses[0].depth:
            self._forget_tree()
            rows = cache.rows(pending := self._pending(), wants_logits=False)
        slots, length = self._ending_slots, len(cache.tokens) + len(pending)
        for guess in guesses:
            ending = self._translator.extend(self._endings[guess.parent], guess.token) if guess.depth else self._open
            self._endings[guess] = ending
            # Past its context the model may have no positions.
            for start in (ending[:count] for count in range(1, min(len(ending), self._context - length) + 1)):
                if start not in slots:
                    rows.append(
                        Row(start[-1], cache.sequence, slots.get(start[:-1], length - 1 if length else None), True)
                    )
                    slots[start] = length + len(slots)
                    endings.append(start)
        return pending, rows, endings

    def _translate(self, place: DraftToken) -> None:
        """Works out the beliefs at a place, and corrects those above it."""
        beliefs = self._beliefs[place] = defaultdict(float)
        if (logits := self._logits.get(self._endings[place])) is None:
            return
        if not is_sound(logits):
            self.add_children(place, None)
            return
        translator, text = self._translator, [self._tree.root.token, *place.tokens()][-OPEN_TARGET_TOKENS:]
        for token, weight in self._inside_longer_tokens(self._endings[place], text):
            beliefs[token] += weight
        candidates, left, highest = filtered(logits, _CANDIDATES, GREEDY_MAX_GAP), 1 + sum(beliefs.values()), 0
        for candidate, probability in zip(candidates.ids.tolist(), candidates.probabilities().tolist(), strict=True):
            changed, new = 0, translator.to_target(candidate)
            if new is not None and probability >= _LIKELY:
                changed, new = translator.attach(text, translator.draft.bytes_of(candidate))
            if new is not None and not changed:
                beliefs[new] += probability
            elif new is not None and changed <= place.depth:  # The target has ruled out any change to the root.
                self._move(place, changed, new, probability / left)
                left, highest = left - probability, max(highest, changed)
        for guess in (*place.path[place.depth - highest :], place):
            self._propose(guess, float(logits[candidates.ids].max()))

    def _inside_longer_tokens(self, ending: Tokens, text: Sequence[int]) -> Iterator[tuple[int, float]]:
        """The target's next tokens if the draft's last token goes on, and their odds against its ending."""
        translator, last = self._translator, ending[-1]
        if (logits := self._logits.get(ending[:-1])) is None or not math.isfinite(logits[last]):
            return
        longer = translator.longer_tokens(last)
        longer = longer[logits[longer] > logits[last] + math.log(_LIKELY)]
        for token in longer[np.argsort(-logits[longer])[:_LONGER_TOKENS]].tolist():
            changed, new = translator.attach(
                text, translator.draft.bytes_of(token)[len(translator.draft.bytes_of(last)) :]
            )
            # One that merges was a candidate at the place above, and has been counted there.
            if new is not None and not changed:
                yield new, math.exp(min(logits[token] - logits[last], 20))

    def _move(self, guess: DraftToken, changed: int, token: int, share: float) -> None:
        """For this `share` of a guess's probability, `token` stands in place of the last `changed` on its branch."""
        for _ in range(changed):
            beliefs = self._beliefs[guess.parent]
            moved = beliefs[guess.token] * min(share, 1)
            share = moved and moved / sum(beliefs.values())
            beliefs[guess.token] -= moved
            guess = guess.parent
        beliefs[token] += moved

    def _propose(self, place: DraftToken, best_logit: float) -> None:
        """The beliefs become logits of the usual size, on which the repetition penalty depends."""
        beliefs = {token: belief for token, belief in self._beliefs[place].items() if belief > 0}
        logits = np.full((1, self._vocab_size), -np.inf, np.float32)
        logits[0, list(beliefs)] = np.log(list(beliefs.values())) + best_logit
        (proposal,) = self._guesser.propose(logits, [place.sampling_input(len(self._tree.tokens), ())])
        if proposal:
            self.add_children(place, proposal)
