"""Divides a memory budget that is too small for the target's weights."""

import bisect

from forecheck.backends.cache_spec import CacheSpec
from forecheck.backends.streaming import StreamingPlan
from forecheck.engine.loading.memory_limit import require_mappable
from forecheck.engine.loading.memory_plan import (
    MemoryLimits,
    MemoryPlan,
    ModelFootprint,
    cache_bytes,
    does_not_fit,
    longest_context,
    min_context,
    plan_memory,
    usable_memory,
)
from forecheck.engine.loading.platform import Platform
from forecheck.errors import ModelError
from forecheck.models.architecture import Architecture

_READ_AHEAD_SHARE, _MAX_READ_AHEAD_BYTES = 1 / 32, 256 << 20
# While a pass waits for the disk its rows are free, so it may have many. Their activations take at most this share of
# the budget, and so do their logits.
_MAX_PREFILL_ROWS, _MAX_TREE_ROWS, _BUFFER_SHARE = 512, 256, 1 / 8
_ACTIVATION_BYTES_PER_COLUMN = 128  # of one row, for each column of the hidden state
# A draft about triples the tokens of a pass, so it may make each reading of the weights this many times longer.
_MAX_DRAFT_SLOWDOWN = 2
_MEMORY_TO_DISK_SPEED = 20


def plan_streaming(
    platform: Platform, shape: Architecture, models: list[ModelFootprint], limits: MemoryLimits, has_head: bool
) -> MemoryPlan:
    """Reserves only the draft and the buffers. The target's weights make way for the KV cache as that grows."""
    (target, *drafts), usable = models, usable_memory(platform, limits, is_streamed=True)
    draft_bytes = sum(draft.weight_bytes for draft in drafts)
    # A draft head reads the LM head in every step, so that stays in memory.
    lm_head_bytes = has_head * target.weight_bytes * shape.vocab_size * shape.hidden_size // shape.parameters
    kv_bytes = cache_bytes(models, min_context(models, limits))

    def spare_bytes(budget: int) -> int:
        return budget - _size_buffers(budget, shape, target.spec)[1] - lm_head_bytes - draft_bytes

    streaming, buffer_bytes = _size_buffers(usable, shape, target.spec)
    if spare_bytes(usable) < kv_bytes:  # The buffers grow with the budget, so the least that would do is searched for.
        needed = bisect.bisect_left(range(1 << 50), kv_bytes, key=spare_bytes)
        raise does_not_fit(models, limits, needed, usable, longest_context(models, spare_bytes(usable)), [])
    resident = target._replace(weight_bytes=buffer_bytes + lm_head_bytes, spec=streaming.applied_to(target.spec))
    require_mappable(min(usable, target.weight_bytes + draft_bytes))
    plan = plan_memory(platform, [resident, *drafts], limits, usable)
    return plan._replace(streaming=streaming._replace(budget=usable - draft_bytes))


def _size_buffers(budget: int, shape: Architecture, usual: CacheSpec) -> tuple[StreamingPlan, int]:
    """Also returns the buffers' bytes. Those for a pass of the usual size are working memory, as for any model."""
    read_ahead = max(1, min(int(budget * _READ_AHEAD_SHARE), _MAX_READ_AHEAD_BYTES))
    row_bytes, logit_bytes = _ACTIVATION_BYTES_PER_COLUMN * shape.hidden_size, 4 * shape.vocab_size
    prefill_rows = max(usual.prefill_rows, min(int(budget * _BUFFER_SHARE / row_bytes), _MAX_PREFILL_ROWS))
    tree_rows = min(int(budget * _BUFFER_SHARE / logit_bytes), _MAX_TREE_ROWS, prefill_rows)
    draft_tokens = max(usual.max_draft_tokens, tree_rows - 1)
    extra_activation_bytes = (prefill_rows - usual.prefill_rows) * row_bytes
    extra_logit_bytes = (draft_tokens - usual.max_draft_tokens) * logit_bytes
    plan = StreamingPlan(budget, read_ahead, prefill_rows, draft_tokens)
    return plan, plan.read_buffer_bytes + extra_activation_bytes + extra_logit_bytes


def require_draft_to_pay(target: ModelFootprint, draft: ModelFootprint, plan: StreamingPlan) -> None:
    """Refuses a draft that displaces so many of a streamed target's weights that it would slow decoding down."""
    streamed_alone = target.weight_bytes - plan.budget - draft.weight_bytes
    slowest = _MAX_DRAFT_SLOWDOWN * max(streamed_alone, target.weight_bytes / _MEMORY_TO_DISK_SPEED)
    if streamed_alone + draft.weight_bytes > slowest:
        raise ModelError(f"{draft.name} would take memory that gains more as {target.name}'s weights.")
