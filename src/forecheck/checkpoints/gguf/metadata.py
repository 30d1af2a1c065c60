"""A GGUF file's keys and values, each checked for its type as it is asked for."""

import reprlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from forecheck.checkpoints.gguf import advice
from forecheck.checkpoints.source import damaged
from forecheck.errors import ModelError

Scalar = TypeVar("Scalar", int, float, bool, str)
Value = int | float | bool | str | list[str] | NDArray[Any]

_KIND_NAMES = {int: "a whole number", float: "a number", bool: "true or false", str: "a string"}


class Metadata:
    def __init__(self, path: Path, values: Mapping[str, Value]) -> None:
        self.path = path
        self.values = values

    def __or__(self, changes: Mapping[str, Value]) -> "Metadata":
        return Metadata(self.path, {**self.values, **changes})

    def get(self, key: str, kind: type[Scalar], default: Scalar | None = None) -> Scalar:
        """The key's value, which must be of type `kind`. Without a default, the key is required."""
        value = self.values.get(key, default)
        if type(value) is not kind and not (kind is float and type(value) is int):
            raise self.refusal(key, _KIND_NAMES[kind])
        return kind(value)

    def strings(self, key: str) -> list[str]:
        if not isinstance(value := self.values.get(key), list):
            raise self.refusal(key, "a list of strings")
        return value

    def numbers(self, key: str, count: int) -> NDArray[Any]:
        value = self.values.get(key)
        if not isinstance(value, np.ndarray) or len(value) != count or not np.isfinite(value).all():
            raise self.refusal(key, f"a list of {count} numbers")
        return value

    def require_neutral(self, key: str, *neutral: int | float | str) -> None:
        """Refuses the file if it sets `key`, or any entry of a list there, to a value that is not in `neutral`."""
        if (value := self.values.get(key)) is None:
            return
        if not (np.isin(value, neutral).all() if isinstance(value, np.ndarray) else value in neutral):
            raise self.unsupported(key)

    def describe(self, key: str) -> str:
        value = self.values[key]
        return f"a list of {len(value)}" if isinstance(value, list | np.ndarray) else reprlib.repr(value)

    def unsupported(self, key: str) -> ModelError:
        return ModelError(
            f"{self.path} sets {key:.80} to {self.describe(key)}, which is not supported. "
            + advice.for_setting(self.values)
        )

    def refusal(self, key: str, allowed: str) -> ModelError:
        if key not in self.values:
            return damaged(self.path, f"it lacks {key}")
        return damaged(self.path, f"{key} must be {allowed}, not {self.describe(key)}")
