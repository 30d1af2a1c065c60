"""Restates llama.cpp's list of samplers as the engine's options. A GGUF file may store one, and a request send one."""

import re
from collections.abc import Iterable, Mapping
from itertools import combinations
from typing import Any

# The samplers that Forecheck has, in llama.cpp's default order, each with the options that turn it off.
SAMPLERS: dict[str, dict[str, float]] = {
    "penalties": {"repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0},
    "topk": {"top_k": 0},
    "topp": {"top_p": 1},
    "minp": {"min_p": 0},
    "temperature": {"temperature": 1},
}
_ALIASES = {"nucleus": "topp", "temp": "temperature"}
_LETTERS = {"e": "penalties", "k": "topk", "p": "topp", "m": "minp", "t": "temperature", "i": "infill"}
# Sampler pairs that, in this order, give another result than in the engine's order. Top-k and min-p commute.
_BAD_PAIRS = {("topk", "penalties"), ("topp", "penalties"), ("minp", "penalties"), ("topp", "topk"), ("minp", "topp")}


def from_names(names: Iterable[str]) -> list[str]:
    """llama.cpp takes "top_k", "top-k" and "topk" alike, in any letter case, and skips a name that it does not know."""
    plain = (re.sub("[-_]", "", name.lower()) for name in names)
    return [_ALIASES.get(name, name) for name in plain]


def from_letters(letters: str) -> list[str]:
    return [_LETTERS[letter] for letter in letters if letter in _LETTERS]


def disable_unlisted(options: Mapping[str, Any], order: list[str]) -> dict[str, Any]:
    """The options with the samplers that `order` leaves out turned off, and with `temperature_last`."""
    left_out = [SAMPLERS[name] for name in SAMPLERS.keys() - order]
    result = {**options, **{option: off for each in left_out for option, off in each.items() if option in options}}
    # If neither of the filters that depend on the temperature is on, a request may still turn one on.
    filters = {"topp", "minp"}.intersection(_active(result, order)) or {"topp", "minp"}
    is_last = "temperature" not in order or filters.isdisjoint(order[order.index("temperature") :])
    return result | {"temperature_last": is_last}


def is_supported(options: Mapping[str, Any], order: list[str]) -> bool:
    """Whether the engine's own order gives the same distribution. Only the samplers that are turned on count."""
    active = _active(options, order)
    if len(set(active)) < len(active):
        return False
    pairs = set(combinations(active, 2))
    if options["temperature"] == 0 and "temperature" in active:  # Every filter keeps the best token.
        return "penalties" not in active[1:]
    subtracts = options.get("presence_penalty") or options.get("frequency_penalty")
    if subtracts and ("temperature", "penalties") in pairs:
        return False
    return pairs.isdisjoint(_BAD_PAIRS) and not pairs >= {("topp", "temperature"), ("temperature", "minp")}


def _active(options: Mapping[str, Any], order: list[str]) -> list[str]:
    on = {name for name, offs in SAMPLERS.items() if any(options.get(key, off) != off for key, off in offs.items())}
    return [name for name in order if name in on]
