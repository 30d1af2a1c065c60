"""Go's values, and how `fmt` and `encoding/json` write them.

A string, an integer, a float, a boolean and nil are Python's own. A subclass of the compound types here may override
`marshal`, which stands for Go's `MarshalJSON` and returns the value to write.
"""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from decimal import Decimal
from typing import Any, Self

from forecheck.text.chat.go.syntax import GoTemplateError

# Go's JSON is safe to embed in HTML.
_JSON_ESCAPES = {ord(character): f"\\u{ord(character):04x}" for character in "<>&\u2028\u2029"}


class Stringer(ABC):
    """A compound type with its own `String` method, which `fmt` treats as one string."""

    @abstractmethod
    def __str__(self) -> str: ...


class Slice:
    """A window on a list, which is nil if the list is None.

    Templates find the last message by slicing at every message, so a copy would make them quadratic.
    """

    def __init__(self, items: Sequence[Any] | None, window: range | None = None) -> None:
        self.is_nil, self._items = items is None, items or ()
        self._window = range(len(self._items)) if window is None else window

    def __len__(self) -> int:
        return len(self._window)

    def __iter__(self) -> Iterator[Any]:
        return map(self._items.__getitem__, self._window)

    def __getitem__(self, index: int) -> Any:
        return self._items[self._window[index]]

    def part(self, start: int, stop: int) -> Self:
        return type(self)(None if self.is_nil else self._items, self._window[start:stop])

    def __str__(self) -> str:
        return f"[{' '.join(map(to_text, self))}]"

    def marshal(self) -> Any:
        return None if self.is_nil else list(self)


class Map:
    """A map with string keys. Go sorts the keys whenever it prints a map or ranges over it."""

    def __init__(self, entries: Mapping[str, Any]) -> None:
        self.entries = {key: entries[key] for key in sorted(entries)}

    def __len__(self) -> int:
        return len(self.entries)

    def get(self, key: str) -> Any:
        return self.entries.get(key)

    def __str__(self) -> str:
        return f"map[{' '.join(f'{key}:{to_text(value)}' for key, value in self.entries.items())}]"

    def marshal(self) -> Any:
        return self.entries


class Struct:
    def __init__(self, **fields: Any) -> None:
        self.fields = fields

    def get(self, name: str) -> Any:
        if name not in self.fields:
            raise GoTemplateError(f"there is no field .{name}, only .{', .'.join(self.fields)}")
        return self.fields[name]

    def __str__(self) -> str:
        return f"{{{' '.join(map(to_text, self.fields.values()))}}}"

    def marshal(self) -> Any:
        return self.fields


def from_json(value: Any) -> Any:
    """JSON data as Go decodes it, with floats for numbers. An integer that a float would round is kept."""
    if isinstance(value, Mapping):
        return Map({str(key): from_json(each) for key, each in value.items()})
    if isinstance(value, list | tuple):
        return Slice([from_json(each) for each in value])
    return float(value) if type(value) is int and abs(value) <= 2**53 else value


def to_text(value: Any) -> str:
    """What `%v` prints."""
    if isinstance(value, str):
        return value
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, float):
        return _format_float(value, range(-4, 6), exponent_digits=2)
    return "<nil>" if value is None else str(value)


def to_json(value: Any) -> str:
    if isinstance(value, Slice | Map | Struct):
        value = value.marshal()
    if isinstance(value, dict):
        return f"{{{','.join(f'{to_json(key)}:{to_json(each)}' for key, each in value.items())}}}"
    if isinstance(value, list):
        return f"[{','.join(map(to_json, value))}]"
    if isinstance(value, float):
        return _format_float(value, range(-6, 21), exponent_digits=1)
    return json.dumps(value, ensure_ascii=False).translate(_JSON_ESCAPES)


def type_name(value: Any) -> str:
    names = {bool: "a boolean", int: "an integer", float: "a float", str: "a string"}
    names |= {Slice: "a list", Map: "a map", Struct: "a struct"}
    return next((name for kind, name in names.items() if isinstance(value, kind)), "nil")


def _format_float(value: float, plain_exponents: range, exponent_digits: int) -> str:
    """The shortest digits that give the value back, in scientific notation outside `plain_exponents`."""
    number = Decimal(repr(value)).normalize()
    if (exponent := number.adjusted()) in plain_exponents:
        return f"{number:f}"
    return f"{number.scaleb(-exponent):f}e{exponent:+0{exponent_digits + 1}}"
