"""Drafting with a small model that has another tokenizer.

The tree is in the target's tokens. To expand a node, the model reads the text up to there in its own tokens, and its
candidates are translated back. The two tokenizers may disagree on where the last token ends:

- The text may end inside one of the draft model's tokens. So its longer tokens compete with the last one that it read.
- A node may be only the beginning of the target's token. So a candidate that would merge with the node moves its share
  of the node's probability to a new sibling.
"""

import math
import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Self

import numpy as np

from forecheck.backends.protocol import Logits, Row
from forecheck.backends.sequence_cache import SequenceCache
from forecheck.drafting.draft_token import DraftToken
from forecheck.drafting.proposers.draft_model import DraftModelProposer, LoadedDraft
from forecheck.sampling.filters import filtered
from forecheck.sampling.host import HostSampler, has_finite_max
from forecheck.sampling.rules import GREEDY_MAX_GAP, MatchRule
from forecheck.sampling.sampler import Sampler
from forecheck.sampling.settings import SamplingParams
from forecheck.text.translation import OPEN_TARGET_TOKENS, Tokens

_CANDIDATE_FILTER = SamplingParams(temperature=1, top_k=48)
# Only a candidate this likely is worth tokenising again in its context.
_MIN_RETOKENISED_PROB = 0.03
_MAX_LONGER_TOKENS = 6

_TargetProbs = defaultdict[int, float]  # the translated probabilities of the target's tokens after one node


class TranslatedProposer(DraftModelProposer):
    lookahead = 1

    def __init__(
        self, prompt: list[int], max_length: int, draft: LoadedDraft, sampler: Sampler, cache: SequenceCache
    ) -> None:
        """`prompt` is in the draft model's tokens, and becomes this proposer's text."""
        super().__init__(prompt, max_length, draft, sampler, cache)
        assert draft.translator
        self._translator = draft.translator
        # The text's last few tokens may merge with what follows, so they stay out of `_text` and the cache.
        settled, self._unsettled = self._translator.split_stable(tuple(prompt))
        del self._text[len(settled) :]
        # Translated probabilities get the target's noise. Nothing is drawn, so `rejection` sees fixed proposals.
        rule = sampler.rule if isinstance(sampler.rule, MatchRule) else MatchRule(SamplingParams(temperature=0), 0)
        self._host_sampler = HostSampler(sampler.penalties, rule, None, sampler.grammar)
        self._forget_tree()

    @classmethod
    def expand(cls, batch: Mapping[Self, Sequence[DraftToken]]) -> None:
        parts = [proposer._new_rows(nodes) for proposer, nodes in batch.items()]
        first, logits = next(iter(batch)), iter(())
        if rows := [row for _, part, _ in parts for row in part]:
            logits = iter(first._sampler.fetch(first._cache.backend.run(rows)))  # [new suffixes, draft vocabulary]
        for (proposer, nodes), (pending, _, suffixes) in zip(batch.items(), parts, strict=True):
            proposer._cache.extend(pending)
            proposer._logits.update(zip(suffixes, logits, strict=False))
            for node in nodes:
                proposer._translate(node)

    def extend(self, new_tokens: Sequence[int]) -> None:
        for token in new_tokens:
            settled, self._unsettled = self._translator.split_stable(self._translator.extend(self._unsettled, token))
            self._text += settled

    def is_expanded(self, node: DraftToken) -> bool:
        return node in self._suffixes

    def max_draft_depth(self) -> int:
        """No limit here: how many nodes fit depends on their tokenisation, so `_new_rows` enforces the context."""
        return sys.maxsize

    def commit(self, accepted: Sequence[DraftToken]) -> None:
        tail = tuple(self._text[self._cache.offset + len(self._cache.tokens) :][: len(self._suffix_slots)])
        if computed := [tail[:length] for length in range(1, len(tail) + 1) if tail[:length] in self._logits]:
            self._cache.keep_branch(computed[-1], [self._suffix_slots[suffix] for suffix in computed])
        self._forget_tree()

    def _forget_tree(self) -> None:
        # A suffix is the draft model's tokens after `_text`, for the text up to some node. Nodes may share one.
        self._suffixes: dict[DraftToken, Tokens] = {}
        self._suffix_slots: dict[Tokens, int] = {}
        self._logits: dict[Tokens, Logits] = {}
        self._target_probs: dict[DraftToken, _TargetProbs] = {}

    def _new_rows(self, nodes: Sequence[DraftToken]) -> tuple[list[int], list[Row], list[Tokens]]:
        """The uncomputed tokens that go in this pass too, the rows for those and for `nodes`, and the new suffixes."""
        cache, pending, rows, suffixes = self._cache, [], [], []
        if not nodes[0].depth:
            self._forget_tree()
            rows = cache.rows(pending := self._pending_tokens(), wants_logits=False)
        slots, length = self._suffix_slots, len(cache.tokens) + len(pending)
        for node in nodes:
            suffix = self._translator.extend(self._suffixes[node.parent], node.token) if node.depth else self._unsettled
            self._suffixes[node] = suffix
            # The model may have no position embeddings beyond its context.
            for prefix in (suffix[:count] for count in range(1, min(len(suffix), self._context - length) + 1)):
                if prefix not in slots:
                    parent = slots.get(prefix[:-1], length - 1 if length else None)
                    rows.append(Row(prefix[-1], cache.sequence, parent, True))
                    slots[prefix] = length + len(slots)
                    suffixes.append(prefix)
        return pending, rows, suffixes

    def _translate(self, node: DraftToken) -> None:
        """Turns the model's logits after `node` into children of it, and corrects its ancestors' probabilities."""
        probs = self._target_probs[node] = defaultdict(float)
        if (logits := self._logits.get(self._suffixes[node])) is None:
            return
        if not has_finite_max(logits):
            self.add_children(node, None)
            return
        translator, text = self._translator, [self._tree.root.token, *node.branch_tokens()][-OPEN_TARGET_TOKENS:]
        for token, weight in self._inside_longer_tokens(self._suffixes[node], text):
            probs[token] += weight
        candidates = filtered(logits, _CANDIDATE_FILTER, GREEDY_MAX_GAP)
        remaining, max_changed = 1 + sum(probs.values()), 0
        for candidate, prob in zip(candidates.ids.tolist(), candidates.probabilities().tolist(), strict=True):
            changed, new = 0, translator.to_target(candidate)
            if new is not None and prob >= _MIN_RETOKENISED_PROB:
                changed, new = translator.retokenise_tail(text, translator.draft.bytes_of(candidate))
            if new is not None and not changed:
                probs[new] += prob
            elif new is not None and changed <= node.depth:  # The root is the target's own token, and cannot change.
                self._move_prob(node, changed, new, prob / remaining)
                remaining, max_changed = remaining - prob, max(max_changed, changed)
        for affected in (*node.ancestors[node.depth - max_changed :], node):
            self._add_translated(affected, float(logits[candidates.ids].max()))

    def _inside_longer_tokens(self, suffix: Tokens, text: Sequence[int]) -> Iterator[tuple[int, float]]:
        """The target's next tokens if the draft model's last token is part of a longer one, and the odds of each."""
        translator, last = self._translator, suffix[-1]
        if (logits := self._logits.get(suffix[:-1])) is None or not math.isfinite(logits[last]):
            return
        longer = translator.longer_tokens(last)
        longer = longer[logits[longer] > logits[last] + math.log(_MIN_RETOKENISED_PROB)]
        for token in longer[np.argsort(-logits[longer])[:_MAX_LONGER_TOKENS]].tolist():
            rest = translator.draft.bytes_of(token)[len(translator.draft.bytes_of(last)) :]
            changed, new = translator.retokenise_tail(text, rest)
            # A token that merges with the text was a candidate after the parent, and has been counted there.
            if new is not None and not changed:
                yield new, math.exp(min(logits[token] - logits[last], 20))

    def _move_prob(self, node: DraftToken, changed: int, token: int, share: float) -> None:
        """Moves a `share` of a node's probability to `token`, which replaces the last `changed` nodes of its branch."""
        for _ in range(changed):
            probs = self._target_probs[node.parent]
            moved = probs[node.token] * min(share, 1)
            share = moved and moved / sum(probs.values())
            probs[node.token] -= moved
            node = node.parent
        probs[token] += moved

    def _add_translated(self, node: DraftToken, best_logit: float) -> None:
        """Adds a node's children. Logits are shifted to the model's scale, on which the repetition penalty depends."""
        probs = {token: prob for token, prob in self._target_probs[node].items() if prob > 0}
        logits = np.full((1, self._sampler.penalties.vocab_size), -np.inf, np.float32)
        logits[0, list(probs)] = np.log(list(probs.values())) + best_logit
        (proposal,) = self._host_sampler.propose(logits, [node.sampling_input(len(self._tree.tokens), ())])
        if proposal:
            self.add_children(node, proposal)
