"""Keeps one thread off the network, while others may download. `HF_HUB_OFFLINE` would hold for the whole process."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from forecheck.errors import ModelError

_is_offline = ContextVar("is_offline", default=False)


@contextmanager
def offline() -> Iterator[None]:
    """Within the block, models and their drafts are taken from this machine or not at all."""
    token = _is_offline.set(True)
    try:
        yield
    finally:
        _is_offline.reset(token)


def is_offline() -> bool:
    return _is_offline.get()


def require_online(model: object) -> None:
    if is_offline():
        raise ModelError(f"{model} is not wholly on this machine. `forecheck pull {model}` fetches it.")
