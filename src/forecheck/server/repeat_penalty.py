"""Restates llama.cpp's `repeat_penalty` and `repeat_last_n` as the engine's options, given a model's defaults."""

from forecheck.server.body import Json

_LLAMA_CPP_WINDOW = 64


def with_engine_penalty(given: Json, defaults: Json) -> Json:
    """Each of the two fields sets only itself. The engine's own name for the same thing comes first."""
    options = dict(given)
    penalty, last_n = options.pop("repeat_penalty", None), options.pop("repeat_last_n", None)
    if "repetition_window" not in options and last_n == 0:
        # That is a window of no tokens, whereas the engine's 0 is the whole text.
        options["repetition_penalty"] = 1
        if (defaults | options).get("penalties_share_window"):
            options |= {"frequency_penalty": 0, "presence_penalty": 0}
    elif last_n is not None:
        options.setdefault("repetition_window", max(0, last_n))
    if penalty is not None and "repetition_penalty" not in options:
        options["repetition_penalty"] = penalty
        options.setdefault("repetition_window", defaults.get("repetition_window", _LLAMA_CPP_WINDOW))
    return options
