"""Reads how long an idle model stays loaded, as Ollama's `keep_alive` says it."""

import math
import re
import reprlib

from forecheck import OptionError

DEFAULT_SECONDS = 300.0  # Ollama's
# The units of Go's durations, which has micro with both of Unicode's signs for it.
_UNIT_SECONDS = {"ns": 1e-9, "us": 1e-6, "\u00b5s": 1e-6, "\u03bcs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_NUMBER = r"\d+(?:\.\d*)?|\.\d+"
_PART = re.compile(rf"({_NUMBER})({'|'.join(_UNIT_SECONDS)})", re.ASCII)
_DURATION = re.compile(rf"[-+]?(?:(?P<seconds>{_NUMBER})|(?:{_PART.pattern})+)", re.ASCII)
_MAX_LENGTH = 64
_CENTURY = 100 * 365 * 86400


def keep_alive_seconds(given: object, name: str = "keep_alive") -> float | None:
    """Reads seconds, or a duration such as "1h30m". A negative one is infinite, and None leaves things as they are."""
    if given is None or given == "":
        return None
    if isinstance(given, int | float) and not isinstance(given, bool):
        seconds = given
    elif isinstance(given, str) and len(given) <= _MAX_LENGTH and (found := _DURATION.fullmatch(given)):
        parts = [(found["seconds"], "s")] if found["seconds"] else _PART.findall(given)
        seconds = sum(float(number) * _UNIT_SECONDS[unit] for number, unit in parts) * (-1 if given[0] == "-" else 1)
    else:
        message = f'{name} must be seconds or a duration such as "10m", or -1 for ever, not {reprlib.repr(given)}.'
        raise OptionError(message, param=name)
    return float(seconds) if 0 <= seconds < _CENTURY else math.inf
