"""Reads the sampling settings in a GGUF file, with the meaning that llama.cpp gives them."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from forecheck import checks
from forecheck.checkpoints.gguf.metadata import Metadata
from forecheck.checkpoints.ollama import OllamaModel
from forecheck.checkpoints.stored_sampling import StoredSampling

# From llama.cpp's `common_params_sampling` and Ollama's `DefaultOptions`. Neither has a repetition penalty.
_LLAMA_CPP_DEFAULTS = {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05, "repetition_window": 64}
_OLLAMA_DEFAULTS = {"temperature": 0.8, "top_k": 40, "top_p": 0.9, "repetition_window": 64}

_PREFIX = "general.sampling."
_FLOAT_KEYS = {"temp": "temperature", "top_p": "top_p", "min_p": "min_p", "penalty_repeat": "repetition_penalty"}
_INTEGER_KEYS = {"top_k": "top_k", "penalty_last_n": "repetition_window"}

# The samplers that Forecheck has, in llama.cpp's default order, each with the options that turn it off.
_SAMPLERS: dict[str, dict[str, float]] = {
    "penalties": {"repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0},
    "topk": {"top_k": 0},
    "topp": {"top_p": 1},
    "minp": {"min_p": 0},
    "temperature": {"temperature": 1},
}
_ALIASES = {"nucleus": "topp", "temp": "temperature"}


def gguf_sampling(metadata: Metadata, ollama_model: OllamaModel | None) -> StoredSampling:
    """Ollama's parameters override the file's keys, and those override the defaults of llama.cpp or of Ollama."""
    options: dict[str, Any] = dict(_OLLAMA_DEFAULTS if ollama_model else _LLAMA_CPP_DEFAULTS)
    for keys, kind in [(_FLOAT_KEYS, float), (_INTEGER_KEYS, int)]:
        stored = {ours: _PREFIX + theirs for theirs, ours in keys.items() if _PREFIX + theirs in metadata.values}
        options |= {ours: metadata.get(key, kind) for ours, key in stored.items()}
    parameters = ollama_model.sampling() if ollama_model else StoredSampling({}, {})
    options = _in_our_ranges(options | parameters.defaults)
    unsupported = dict(parameters.unsupported)

    sequence = metadata.values.get(_PREFIX + "sequence")
    order = _sampler_names(sequence) if isinstance(sequence, str) and sequence else [*_SAMPLERS, "xtc"]
    for name in _SAMPLERS.keys() - order:
        options |= {option: off for option, off in _SAMPLERS[name].items() if option in options}
    # Only the samplers that are turned on count. llama.cpp skips unknown names, and no key turns on DRY or its like.
    active = [name for name in order if _is_on(name, options)]
    if "infill" in order or not _is_supported_order(active):
        unsupported["sequence"] = sequence
    options["temperature_last"] = _is_temperature_last(order, active)

    if mirostat := metadata.get(_PREFIX + "mirostat", int, 0):
        unsupported["mirostat"] = mirostat
    xtc_probability = metadata.get(_PREFIX + "xtc_probability", float, 0.0)
    # XTC acts only where two tokens reach its threshold.
    if "xtc" in order and xtc_probability > 0 and metadata.get(_PREFIX + "xtc_threshold", float, 0.1) <= 0.5:
        unsupported["xtc_probability"] = xtc_probability

    if options.get("presence_penalty") or options.get("frequency_penalty"):
        options["penalties_share_window"] = True
    if isinstance(suppressed := metadata.values.get("tokenizer.ggml.suppress_tokens"), np.ndarray):
        options["suppress_tokens"] = suppressed.tolist()
    return StoredSampling(options, unsupported)


def _in_our_ranges(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Restates llama.cpp's ways to say "none" and "no limit". The engine's own checks refuse any other bad value."""
    options = dict(stored)
    if options["repetition_window"] == 0:  # A window of no tokens, whereas the engine's 0 is the whole text.
        options = {name: value for name, value in options.items() if name not in _SAMPLERS["penalties"]}
        options["repetition_window"] = _LLAMA_CPP_DEFAULTS["repetition_window"]
    for name in ("repetition_window", "top_k", "temperature"):
        if (checks.is_integer(value := options[name]) or isinstance(value, float)) and value < 0:
            options[name] = 0
    if options["top_p"] == 0:
        options |= {"top_p": 1, "top_k": 1}
    return options


def _sampler_names(sequence: str) -> list[str]:
    """llama.cpp takes "top_k", "top-k" and "topk" alike, in any letter case."""
    names = re.sub("[-_]", "", sequence.lower()).split(";")
    return [_ALIASES.get(name, name) for name in names]


def _is_on(sampler: str, options: Mapping[str, Any]) -> bool:
    return any(options.get(option, off) != off for option, off in _SAMPLERS.get(sampler, {}).items())


def _is_supported_order(active: list[str]) -> bool:
    """The temperature may come anywhere but between top-p and min-p. The rest must keep their default order."""
    others = [name for name in active if name != "temperature"]
    if len(set(active)) < len(active) or others != [name for name in _SAMPLERS if name in others]:
        return False
    return active[-3:] != ["topp", "temperature", "minp"]


def _is_temperature_last(order: list[str], active: list[str]) -> bool:
    """Whether it follows the filters that depend on it. If neither is on, a request may still turn one on."""
    filters = {"topp", "minp"}.intersection(active) or {"topp", "minp"}
    return "temperature" not in order or filters.isdisjoint(order[order.index("temperature") :])
