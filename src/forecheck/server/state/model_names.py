"""The names under which the server lists its models."""

import os
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from forecheck import OptionError


class ModelName(NamedTuple):
    shown: str  # the name in replies
    alias: str | None = None  # another name that requests may use: the path that the model was given by

    def matches(self, requested: object) -> bool:
        return isinstance(requested, str) and _normalized(requested) in map(_normalized, filter(None, self))


def model_names(sources: Sequence[str], given: Sequence[str]) -> list[ModelName]:
    """Names each model as `given`, or else after its source. A path gives its last part, numbered if that is taken."""
    if given and len(given) != len(sources):
        raise OptionError(f"Give one --name for each --model, or none. There are {len(given)} and {len(sources)}.")
    for name, count in Counter(map(_normalized, given or sources)).items():
        if count > 1:
            raise OptionError(f"Two models are called {name!r}. Leave one out, or give each its own --name.")
    if given:
        return [ModelName(name or _last_part(source)) for name, source in zip(given, sources, strict=True)]
    names: list[ModelName] = []
    for source in sources:
        taken = [*names, *(ModelName(other) for other in sources if other != source)]
        shown, number = _last_part(source), 1
        while any(name.matches(shown) for name in taken):
            number += 1
            shown = f"{_last_part(source)}-{number}"
        names.append(ModelName(shown, source))
    return names


def _last_part(source: str) -> str:
    """A path's last part, or a whole Hub id or Ollama name. `os.path` never raises, and follows no link."""
    path = os.path.abspath(os.path.expanduser(source))  # noqa: PTH100, PTH111
    return os.path.basename(path) if os.path.exists(path) else source  # noqa: PTH110, PTH119


def _normalized(name: str) -> str:
    """A name for comparing. Ollama's clients add the tag "latest", and ignore letter case."""
    return name.lower().removesuffix(":latest")
