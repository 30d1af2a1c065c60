"""Translates llama.cpp's `repeat_penalty` and `repeat_last_n` into the engine's options."""

from forecheck.server.parsing.body import Json

_LLAMA_CPP_WINDOW = 64


def translate_repeat_penalty(given: Json, defaults: Json) -> Json:
    """The options with both fields translated. The engine's own name for a setting wins over llama.cpp's."""
    options = dict(given)
    penalty, last_n = options.pop("repeat_penalty", None), options.pop("repeat_last_n", None)
    if "repetition_window" not in options and last_n == 0:
        # llama.cpp's 0 is an empty window, whereas the engine's 0 is the whole text.
        options["repetition_penalty"] = 1
        if (defaults | options).get("penalties_share_window"):
            options |= {"frequency_penalty": 0, "presence_penalty": 0}
    elif last_n is not None:
        options.setdefault("repetition_window", max(0, last_n))
    if penalty is not None and "repetition_penalty" not in options:
        options["repetition_penalty"] = penalty
        options.setdefault("repetition_window", defaults.get("repetition_window", _LLAMA_CPP_WINDOW))
    return options
