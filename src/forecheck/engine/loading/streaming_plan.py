"""Divides a memory budget that is too small for the target's weights."""

from dataclasses import replace

from forecheck.backends.cache_spec import MAX_DRAFT_TOKENS
from forecheck.backends.streaming import StreamingPlan
from forecheck.engine.loading.memory_limit import require_mappable
from forecheck.engine.loading.memory_plan import MemoryLimits, MemoryPlan, ModelFootprint, plan_memory, usable_memory
from forecheck.engine.loading.platform import Platform
from forecheck.errors import ModelError
from forecheck.models.architecture import Architecture

_READ_AHEAD_SHARE, _MAX_READ_AHEAD_BYTES = 1 / 32, 256 << 20
# While a pass waits for the disk its rows are free, so it may have many. Their activations take at most this share of
# the budget, and so do their logits.
_MAX_PREFILL_ROWS, _MAX_DRAFT_TOKENS, _BUFFER_SHARE = 256, 255, 1 / 8
_ACTIVATION_BYTES_PER_COLUMN = 128  # of one row, for each column of the hidden state
# A draft about triples the tokens of a pass, so it may make each reading of the weights this many times longer.
_MAX_DRAFT_SLOWDOWN = 2
_MEMORY_TO_DISK_SPEED = 20


def plan_streaming(
    platform: Platform, shape: Architecture, models: list[ModelFootprint], limits: MemoryLimits, has_head: bool
) -> MemoryPlan:
    """Reserves only the draft and the buffers. The target's weights make way for the KV cache as that grows."""
    (target, *drafts), usable = models, usable_memory(platform, limits, is_streamed=True)
    read_ahead = max(1, min(int(usable * _READ_AHEAD_SHARE), _MAX_READ_AHEAD_BYTES))
    row_bytes, logit_bytes = _ACTIVATION_BYTES_PER_COLUMN * shape.hidden_size, 4 * shape.vocab_size
    prefill_rows = max(target.spec.prefill_rows, min(int(usable * _BUFFER_SHARE / row_bytes), _MAX_PREFILL_ROWS))
    draft_tokens = min(int(usable * _BUFFER_SHARE / logit_bytes), _MAX_DRAFT_TOKENS, prefill_rows - 1)
    spec = replace(target.spec, prefill_rows=prefill_rows, max_draft_tokens=max(MAX_DRAFT_TOKENS, draft_tokens))
    # The buffers of a pass of the usual size count as working memory, as they do for a model in memory.
    buffers = 2 * read_ahead + (prefill_rows - target.spec.prefill_rows) * row_bytes
    buffers += (spec.max_draft_tokens - MAX_DRAFT_TOKENS) * logit_bytes
    # A draft head reads the LM head in every step, so that stays in memory.
    lm_head = has_head * target.weight_bytes * shape.vocab_size * shape.hidden_size // shape.parameters
    plan = plan_memory(platform, [target._replace(weight_bytes=buffers + lm_head, spec=spec), *drafts], limits, usable)
    require_mappable(min(usable, sum(model.weight_bytes for model in models)))
    budget = usable - sum(draft.weight_bytes for draft in drafts)
    return plan._replace(streaming=StreamingPlan(budget, read_ahead, prefill_rows, spec.max_draft_tokens))


def require_draft_to_pay(target: ModelFootprint, draft: ModelFootprint, plan: StreamingPlan) -> None:
    """Refuses a draft that displaces so many of a streamed target's weights that it would slow decoding down."""
    streamed_alone = target.weight_bytes - plan.budget - draft.weight_bytes
    slowest = _MAX_DRAFT_SLOWDOWN * max(streamed_alone, target.weight_bytes / _MEMORY_TO_DISK_SPEED)
    if streamed_alone + draft.weight_bytes > slowest:
        raise ModelError(f"{draft.name} would take memory that gains more as {target.name}'s weights.")
