"""Whether some models fit in memory, and with what context and cache."""

import bisect
from typing import NamedTuple

from forecheck import machine
from forecheck.backends.cache_spec import CacheSpec
from forecheck.engine.loading.memory_limit import require_mappable
from forecheck.engine.loading.platform import Platform
from forecheck.errors import ModelError, OptionError

# For activations, logits and the interpreter.
_WORKING_BYTES = 200 << 20
# A model that leaves room for fewer tokens than this is taken not to fit.
_SMALLEST_CONTEXT = 512
# Of the memory that the weights leave, for the cache by default.
_CACHE_SHARE = 0.25


class ModelFootprint(NamedTuple):
    """A target or its draft."""

    name: str
    format: str  # as users know it
    weight_bytes: int
    spec: CacheSpec
    context: int


class Fit(NamedTuple):
    context: int
    cache_budget: int


def needed_memory(footprints: list[ModelFootprint], context: int) -> int:
    """For the weights, a pass, and the cache of one text."""
    return _WORKING_BYTES + sum(each.weight_bytes + each.spec.size(min(context, each.context)) for each in footprints)


def fit_memory(platform: Platform, footprints: list[ModelFootprint], context: int | None, budget: int | None) -> Fit:
    """The context asked for, or else the target's own as far as memory and the cache's budget allow."""
    own, packed = footprints[0].context, sum(footprint.weight_bytes for footprint in footprints)
    require_mappable(packed)
    fixed = _WORKING_BYTES + packed
    available, headroom = platform.available_memory(), sum(footprint.spec.headroom for footprint in footprints)

    def size(length: int) -> int:
        return needed_memory(footprints, length) - fixed

    def longest(memory: int) -> int:
        return bisect.bisect(range(1, own + 1), memory, key=size)

    room = longest(available - fixed)
    wanted = context or min(_SMALLEST_CONTEXT, own)
    if room >= wanted and budget is None:
        free = min(available - fixed, machine.mappable_memory() - packed)
        return Fit(context or room, int(free * _CACHE_SHARE))
    if room >= wanted and budget is not None:
        if budget > available - fixed:
            raise OptionError(f"cache_gb is too large: {(available - fixed) / 1e9:.3g} GB is free beside the weights.")
        if (room := longest(budget - headroom)) < wanted:
            needed = (size(wanted) + headroom) / 1e9
            raise OptionError(f"cache_gb is too small: a context of {wanted} takes {needed:.3g} GB. Change either.")
        return Fit(context or room, budget)
    remedies = [f"a context of at most {room}"] * (room > 1) + ["no draft"] * (len(footprints) > 1)
    raise ModelError(
        f"{' with '.join(footprint.name for footprint in footprints)} needs "
        f"{(fixed + size(wanted)) / 1e9:.1f} GB of memory as {footprints[0].format} at a context of {wanted}, but "
        f"{available / 1e9:.1f} GB is available. Use {', or '.join([*remedies, *platform.savings, 'a smaller model'])}."
    )
