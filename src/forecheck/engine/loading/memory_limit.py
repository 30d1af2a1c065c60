"""Turns a want of memory while loading into an error that says so, above all under `ulimit -v`."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

from forecheck import machine
from forecheck.errors import ForecheckError, ModelError

# The tokenizer's library aborts the process if an allocation fails, so it is never let that close to the limit.
_TO_RUN = 24 << 20
_TOKENIZER_BYTES = 200 << 20


@contextmanager
def within_memory_limit() -> Iterator[None]:
    """Goes around all of loading."""
    require_mappable(_TOKENIZER_BYTES)
    try:
        yield
    except ForecheckError:
        raise
    except Exception as cause:
        # Near the limit a thread or an import fails too, each with an error of its own.
        if isinstance(cause, MemoryError) or machine.mappable_memory() < _TO_RUN:
            raise _refusal() from cause
        raise
    require_mappable(0)


def require_mappable(size: int) -> None:
    """Leaves room to run beside `size` bytes."""
    if machine.mappable_memory() < size + _TO_RUN:
        raise _refusal()


def _refusal() -> ModelError:
    if math.isinf(machine.mappable_memory()):
        return ModelError("Memory ran out while loading the model. Use smaller weights or a smaller model.")
    return ModelError(
        "The model does not fit in the memory that this process is limited to. "
        "Raise `ulimit -v` or `ulimit -d`, or use smaller weights or a smaller model."
    )
