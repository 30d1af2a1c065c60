"""Decides the format and the context of an embedding model or a reranker, without loading it."""

import logging
from typing import NamedTuple

from forecheck import machine
from forecheck.backends.cache_spec import CacheSpec
from forecheck.backends.native import NativeRuntime
from forecheck.checkpoints.pooling import Pooling
from forecheck.engine.description import ModelInfo
from forecheck.engine.loading.loader import format_name
from forecheck.engine.loading.memory_plan import MemoryLimits
from forecheck.engine.loading.native_platform import target_weights
from forecheck.errors import ContextLimitError, ModelError
from forecheck.models.checkpoint import Checkpoint

# Short texts share a pass up to this many rows: enough to amortise the weights, and few enough for the CPU's cache.
PASS_ROWS = 256
# A row's activations take at most about this many bytes for each dimension of the hidden state.
_ACTIVATION_BYTES = 160
_MIN_CONTEXT = 512

_log = logging.getLogger("forecheck")


class PoolingPlan(NamedTuple):
    checkpoint: Checkpoint
    pooling: Pooling
    weights: str
    context: int
    is_chunked: bool  # whether a long text takes several passes
    threads: int
    memory_bytes: int  # with a text as long as the context
    description: ModelInfo

    @property
    def weights_name(self) -> str:
        return format_name(self.checkpoint, self.weights)


def plan_pooling(
    checkpoint: Checkpoint, pooling: Pooling, weights: str | None, threads: int, limits: MemoryLimits
) -> PoolingPlan:
    """Downloads the weights, after every check that can be made without them."""
    architecture, weights = checkpoint.architecture, target_weights(checkpoint, weights)
    usual = min(pooling.max_tokens or architecture.context, architecture.context)
    if (context := limits.context or usual) > architecture.context:
        message = f"For {checkpoint.name}, context must be at most {architecture.context}, not {context}."
        raise ContextLimitError(message, usual)
    weight_bytes = NativeRuntime(1).weight_bytes(checkpoint, weights)
    # Only the last token of a causal model can stand for rows that have left the batch.
    is_chunked = architecture.is_causal and pooling.mode == "last"

    def needed_bytes(length: int) -> int:
        rows = PASS_ROWS if is_chunked else max(length, PASS_ROWS)
        cache = CacheSpec(architecture.layer_groups, rows).size(length) if architecture.is_causal else 0
        return weight_bytes + cache + rows * architecture.hidden_size * _ACTIVATION_BYTES

    free_bytes = limits.total_bytes or machine.available_memory()
    while needed_bytes(context) > free_bytes and not limits.context and context > _MIN_CONTEXT:
        context = max(context // 2, _MIN_CONTEXT)
    if needed_bytes(context) > free_bytes:
        raise ModelError(
            f"{checkpoint.name} needs {needed_bytes(context) / 1e9:.2f} GB for a context of {context} tokens, and "
            f"{free_bytes / 1e9:.2f} GB can be used. Use a shorter context, smaller weights or a smaller model."
        )
    if context < usual and not limits.context:
        _log.warning("Memory is short, so %s reads %d tokens of a text, and not %d.", checkpoint.name, context, usual)
    tensors = checkpoint.tensors()
    last_layer = tensors.find(f"{pooling.dense[-1].name}.weight") if pooling.dense else None
    description = ModelInfo(
        architecture=architecture.model_type,
        parameters=architecture.parameters,
        weight_bytes=weight_bytes,
        is_gguf=checkpoint.gguf_format is not None,
        chat_template=None,
        opening_messages=[],
        named_tokens=dict(checkpoint.named_tokens),
        sampling_defaults={},
        can_think=False,
        can_call_tools=False,
        can_infill=False,
        task=pooling.task,
        dimensions=last_layer.rows if last_layer else architecture.hidden_size,
    )
    return PoolingPlan(checkpoint, pooling, weights, context, is_chunked, threads, needed_bytes(context), description)
