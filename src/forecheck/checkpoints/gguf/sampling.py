"""Reads the sampling settings in a GGUF file, with the meaning that llama.cpp gives them."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from forecheck import checks
from forecheck.checkpoints.gguf.metadata import Metadata
from forecheck.checkpoints.ollama import OllamaModel
from forecheck.checkpoints.sampler_order import SAMPLERS, disable_unlisted, from_names, is_supported
from forecheck.checkpoints.stored_sampling import StoredSampling

# From llama.cpp's `common_params_sampling` and Ollama's `DefaultOptions`. Neither has a repetition penalty.
_LLAMA_CPP_DEFAULTS = {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05, "repetition_window": 64}
_OLLAMA_DEFAULTS = {"temperature": 0.8, "top_k": 40, "top_p": 0.9, "repetition_window": 64}

_PREFIX = "general.sampling."
_FLOAT_KEYS = {"temp": "temperature", "top_p": "top_p", "min_p": "min_p", "penalty_repeat": "repetition_penalty"}
_INTEGER_KEYS = {"top_k": "top_k", "penalty_last_n": "repetition_window"}


def gguf_sampling(metadata: Metadata, ollama_model: OllamaModel | None) -> StoredSampling:
    """Ollama's parameters override the file's keys, and those override the defaults of llama.cpp or of Ollama."""
    options: dict[str, Any] = dict(_OLLAMA_DEFAULTS if ollama_model else _LLAMA_CPP_DEFAULTS)
    for keys, kind in [(_FLOAT_KEYS, float), (_INTEGER_KEYS, int)]:
        stored = {ours: _PREFIX + theirs for theirs, ours in keys.items() if _PREFIX + theirs in metadata.values}
        options |= {ours: metadata.get(key, kind) for ours, key in stored.items()}
    parameters = ollama_model.sampling() if ollama_model else StoredSampling({}, {})
    options = _in_engine_ranges(options | parameters.defaults)
    unsupported = dict(parameters.unsupported)

    sequence = metadata.values.get(_PREFIX + "sequence")
    order = from_names(sequence.split(";")) if isinstance(sequence, str) and sequence else [*SAMPLERS, "xtc"]
    options = disable_unlisted(options, order)
    if "infill" in order or not is_supported(options, order):  # No key turns on DRY or its like.
        unsupported["sequence"] = sequence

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


def _in_engine_ranges(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Restates llama.cpp's ways to say "none" and "no limit". The engine's own checks refuse any other bad value."""
    options = dict(stored)
    if options["repetition_window"] == 0:  # To llama.cpp, 0 turns penalties off. To the engine, it means no limit.
        options = {name: value for name, value in options.items() if name not in SAMPLERS["penalties"]}
        options["repetition_window"] = _LLAMA_CPP_DEFAULTS["repetition_window"]
    for name in ("repetition_window", "top_k", "temperature"):
        if (checks.is_integer(value := options[name]) or isinstance(value, float)) and value < 0:
            options[name] = 0
    if options["top_p"] == 0:
        options |= {"top_p": 1, "top_k": 1}
    return options
