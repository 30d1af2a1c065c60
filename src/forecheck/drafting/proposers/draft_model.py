"""Drafting with a separate small model that shares the target's tokenizer. `translated.py` handles the others."""

import math
from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple, Self

from forecheck.backends.kv_cache import Allocation
from forecheck.backends.protocol import Row
from forecheck.backends.runner import ModelRunner
from forecheck.backends.sequence_cache import SequenceCache
from forecheck.drafting.draft_token import DraftToken
from forecheck.drafting.proposers.stepping import SteppingProposer
from forecheck.models.checkpoint import Checkpoint
from forecheck.sampling.sampler import Sampler
from forecheck.text.translation import Translator


class LoadedDraft(NamedTuple):
    checkpoint: Checkpoint
    runner: ModelRunner
    context: int
    translator: Translator | None  # set if the draft's tokenizer differs from the target's


class DraftModelProposer(SteppingProposer):
    """Keeps a draft model's KV cache in step with one request, and expands the request's tree with the model."""

    def __init__(
        self, prompt: list[int], max_length: int, draft: LoadedDraft, sampler: Sampler, cache: SequenceCache
    ) -> None:
        """`cache` is a new sequence in the draft model's KV cache."""
        super().__init__(max_length, draft.runner.costs, draft.runner.supports_trees, cache, sampler)
        self._text = prompt  # in the draft model's tokens; a list of its own, which `extend` lengthens
        self._kv_cache, self._loading = draft.runner.kv_cache, draft.runner.loading
        self._context = draft.context

    @classmethod
    def expand(cls, batch: Mapping[Self, Sequence[DraftToken]]) -> None:
        parts = [proposer._rows(nodes) for proposer, nodes in batch.items()]
        rows, first, proposals = [row for _, part in parts for row in part], next(iter(batch)), []
        bounds = pairwise(accumulate(map(len, batch.values()), initial=0))
        logits = first._cache.backend.run(rows)  # [nodes, vocabulary]
        for (proposer, nodes), (start, end) in zip(batch.items(), bounds, strict=True):
            proposals.append(proposer._proposals(logits[start:end], nodes))
        for (proposer, nodes), (pending, _), results in zip(batch.items(), parts, proposals, strict=True):
            proposer._cache.extend(pending)
            for node, proposal in zip(nodes, results, strict=True):
                proposer.add_children(node, proposal)

    def extend(self, new_tokens: Sequence[int]) -> None:
        self._text += new_tokens

    def commit(self, accepted: Sequence[DraftToken]) -> None:
        """Keeps the expanded nodes of the accepted branch in the cache, and drops the rest of the tree."""
        if expanded := [node for node in accepted if node in self._slots]:
            tokens = self._in_vocabulary([node.token for node in expanded])
            self._cache.keep_branch(tokens, [self._slots[node] for node in expanded])
        self._slots = {}

    def allocation(self) -> Allocation:
        return Allocation(self._kv_cache, self._cache, self._window_length(), self._reusable_prefix)

    def num_uncomputed_tokens(self) -> int:
        return self._window_length() - len(self._cache.tokens)

    def prefill(self, count: int) -> None:
        tokens, cache = self._uncomputed_tokens()[:count], self._cache
        for start in range(0, len(tokens), cache.spec.prefill_rows):
            chunk = tokens[start : start + cache.spec.prefill_rows]
            cache.backend.run(cache.rows(chunk, wants_logits=False))
            cache.extend(chunk)

    def max_draft_depth(self) -> int:
        """Drafts stay within the model's context, since it may have no position embeddings beyond."""
        return self._context - self._window_length() + 1

    def _rows(self, nodes: Sequence[DraftToken]) -> tuple[list[int], list[Row]]:
        """The uncomputed tokens that go in this pass too, and the rows for those tokens and for `nodes`."""
        cache, pending, rows = self._cache, [], []
        if not nodes[0].depth:
            pending = self._pending_tokens()
            rows = cache.rows(pending, wants_logits=True)
            self._slots = {nodes[0]: len(cache.tokens) + len(pending) - 1}
        for node in nodes[1:] if pending else nodes:
            self._slots[node] = len(cache.tokens) + len(pending) + len(self._slots) - 1
            (token,) = self._in_vocabulary([node.token])
            rows.append(Row(token, cache.sequence, self._slots[node.parent], True))
        return pending, rows

    def _pending_tokens(self) -> list[int]:
        """The uncomputed tokens to run in one pass with the root. A long backlog is prefilled first."""
        if self.num_uncomputed_tokens() > max(1, self._cache.spec.prefill_rows // 4):
            self.prefill(self.num_uncomputed_tokens() - 1)
        return self._uncomputed_tokens()

    def _window_length(self) -> int:
        """The cache's length once every token is computed. Slides the window if the text has outgrown the context.

        The window drops half the context and recomputes the rest, so the cost per token stays constant. It moves at
        fixed offsets, so that the next turn of a chat finds the same text in the prefix cache.
        """
        if len(self._text) - self._cache.offset > self._context:
            half = self._context // 2
            self._cache.offset = math.ceil((len(self._text) - self._context) / half) * half
            self._cache.clear()
        return len(self._text) - self._cache.offset

    def _reusable_prefix(self) -> list[int]:
        return self._in_vocabulary(self._text[-self._window_length() : -1])

    def _uncomputed_tokens(self) -> list[int]:
        return self._in_vocabulary(self._text[len(self._text) - self.num_uncomputed_tokens() :])

    def _in_vocabulary(self, tokens: Sequence[int]) -> list[int]:
        """Replaces ids that only the target's padded vocabulary has. Any id will do, since this is only a draft."""
        size = self._cache.backend.vocab_size
        return [token if token < size else 0 for token in tokens]
