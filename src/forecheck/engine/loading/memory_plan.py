"""Decides whether the models fit in memory, and with what context and KV cache budget."""

import bisect
from typing import NamedTuple

from forecheck import machine
from forecheck.backends.cache_spec import CacheSpec
from forecheck.engine.loading.memory_limit import require_mappable
from forecheck.engine.loading.platform import Platform
from forecheck.errors import ModelError, OptionError

# Memory for activations, logits and the interpreter.
_WORKING_BYTES = 200 << 20
# A model that leaves room for fewer tokens than this is taken not to fit.
_MIN_CONTEXT = 512
# The cache's default share of the memory that the weights leave free.
_CACHE_SHARE = 0.25


class ModelFootprint(NamedTuple):
    """The memory that a target or its draft needs."""

    name: str
    format: str  # the weights' format, as shown to users
    weight_bytes: int
    spec: CacheSpec
    context: int


class MemoryPlan(NamedTuple):
    context: int
    cache_budget: int


def needed_memory(models: list[ModelFootprint], context: int) -> int:
    """The bytes for the weights, a pass, and the KV cache of one sequence."""
    return _WORKING_BYTES + sum(model.weight_bytes + model.spec.size(min(context, model.context)) for model in models)


def plan_memory(
    platform: Platform, models: list[ModelFootprint], context: int | None, budget: int | None
) -> MemoryPlan:
    """Uses the context that was asked for, or else the target's own as far as memory and the cache budget allow."""
    max_context, weight_bytes = models[0].context, sum(model.weight_bytes for model in models)
    require_mappable(weight_bytes)
    fixed = _WORKING_BYTES + weight_bytes
    available, headroom = platform.available_memory(), sum(model.spec.headroom for model in models)

    def cache_bytes(length: int) -> int:
        return needed_memory(models, length) - fixed

    def longest_context(memory: int) -> int:
        return bisect.bisect(range(1, max_context + 1), memory, key=cache_bytes)

    possible = longest_context(available - fixed)
    wanted = context or min(_MIN_CONTEXT, max_context)
    if possible >= wanted and budget is None:
        free = min(available - fixed, machine.mappable_memory() - weight_bytes)
        return MemoryPlan(context or possible, int(free * _CACHE_SHARE))
    if possible >= wanted and budget is not None:
        if budget > available - fixed:
            raise OptionError(f"cache_gb is too large: {(available - fixed) / 1e9:.3g} GB is free beside the weights.")
        if (possible := longest_context(budget - headroom)) < wanted:
            needed = (cache_bytes(wanted) + headroom) / 1e9
            raise OptionError(f"cache_gb is too small: a context of {wanted} takes {needed:.3g} GB. Change either.")
        return MemoryPlan(context or possible, budget)
    remedies = [f"a context of at most {possible}"] * (possible > 1) + ["no draft"] * (len(models) > 1)
    remedies += [*platform.memory_remedies, "a smaller model"]
    raise ModelError(
        f"{' with '.join(model.name for model in models)} needs "
        f"{(fixed + cache_bytes(wanted)) / 1e9:.1f} GB of memory as {models[0].format} at a context of {wanted}, but "
        f"{available / 1e9:.1f} GB is available. Use {', or '.join(remedies)}."
    )
