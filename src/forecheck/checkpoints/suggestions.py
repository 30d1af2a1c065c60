"""Suggests the local model that a mistyped name may have meant."""

import difflib
from collections.abc import Iterable

_LEAST_SIMILARITY = 0.75


def nearest_name(given: str, names: Iterable[str]) -> str | None:
    """Compares with each whole name, and with what is left of it without its owner, its tag or its repository."""
    wanted, scores = given.lower()[:200], {}
    for name in names:
        repository, _, choice = name.lower().partition(":")
        end = repository.rpartition("/")[2]
        parts = {name.lower(), repository, end, f"{end}:{choice}", choice if choice.endswith(".gguf") else end}
        scores[name] = max(difflib.SequenceMatcher(None, wanted, part).ratio() for part in parts)
    if given in scores:  # The name is right, and something else is wrong.
        return None
    return max((name for name in scores if scores[name] >= _LEAST_SIMILARITY), key=scores.__getitem__, default=None)


def did_you_mean(given: str, names: Iterable[str]) -> str:
    """A sentence to append to an error, or ""."""
    return f" Did you mean {nearest}?" if (nearest := nearest_name(given, names)) else ""
